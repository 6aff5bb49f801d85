"""What a router among several adds to its metrics."""

from collections.abc import Iterator

from prometheus_client.core import CounterMetricFamily, GaugeMetricFamily, Metric
from prometheus_client.registry import Collector

from warmturn.gateway.peers.forwarding import Forwarder


class PeerMetrics(Collector):
    def __init__(self, forwarder: Forwarder) -> None:
        self._forwarder = forwarder

    def collect(self) -> Iterator[Metric]:
        links = self._forwarder.group.links.values()
        up_count = sum(link.trouble is None for link in links)
        yield GaugeMetricFamily("warmturn_routers_listed", "With this one.", len(links))
        yield GaugeMetricFamily("warmturn_routers_up", "Of those, the ones that answer this one.", up_count)
        forwarded = CounterMetricFamily("warmturn_forwarded", "Turns sent on to other routers.", labels=["outcome"])
        for outcome, count in self._forwarder.outcomes.items():
            forwarded.add_metric([outcome], count)
        yield forwarded
