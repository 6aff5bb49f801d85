"""Reading a few figures from a server's Prometheus page."""

from prometheus_client.parser import text_string_to_metric_families
from prometheus_client.samples import Sample


class MetricsPage:
    def __init__(self, content: bytes) -> None:
        self._lines = content.decode(errors="replace").splitlines()

    def samples(self, *names: str) -> list[Sample]:
        # Parsing all of an engine's histograms would hold up the requests in flight.
        wanted = "\n".join(line for line in self._lines if line.startswith(names))
        try:
            families = list(text_string_to_metric_families(wanted))
        except (ValueError, OverflowError):
            return []
        return [sample for family in families for sample in family.samples if sample.name in names]

    def total(self, *names: str, **labels: str) -> float | None:
        values = [sample.value for sample in self.samples(*names) if labels.items() <= sample.labels.items()]
        return sum(values) if values else None
