"""The router's Prometheus metrics."""

from functools import partial

from prometheus_client import CollectorRegistry, Counter, Gauge, Histogram

from warmturn.routing.router import Router

_FIRST_BYTE_BUCKETS_S = (0.01, 0.025, 0.05, 0.1, 0.25, 0.5, 1, 2.5, 5, 10, 30, 60, 300)


class Metrics:
    def __init__(self, router: Router) -> None:
        self.registry = CollectorRegistry()
        self.requests = Counter(
            "warmturn_requests",
            "Turns that have ended.",
            ["route", "worker", "outcome"],
            registry=self.registry,
        )
        self.first_byte = Histogram(
            "warmturn_first_byte_seconds",
            "From routing a turn to the first byte of its answer.",
            ["route"],
            buckets=_FIRST_BYTE_BUCKETS_S,
            registry=self.registry,
        )
        in_flight = Gauge("warmturn_worker_requests", "Legs in flight.", ["worker"], registry=self.registry)
        for name, load in router.loads.items():
            in_flight.labels(name).set_function(partial(getattr, load, "requests"))
