"""The plug-in's figures on vLLM's `/metrics`."""

from collections import Counter
from typing import Any

from vllm.distributed.kv_transfer.kv_connector.v1.metrics import KVConnectorPromMetrics, KVConnectorStats

from warmturn.wire.kv import PLUGIN_HOST_METRIC, PLUGIN_PORT_METRIC

_COUNTERS = {
    "pulled_bytes": "Bytes of KV read from peers, over all ranks.",
    "failed_pulls": "Pulls that failed, so that their tokens were computed.",
    "dropped_blocks": "Blocks freed because their session had moved.",
    "dropped_host_blocks": "The same, in the host tier.",
    "restored_blocks": "Blocks brought back from the host tier.",
    "restored_bytes": "Their bytes, over all ranks.",
}


class Figures(KVConnectorStats):
    """Totals since the engine's start, so the latest stands for all before it."""

    def reset(self) -> None:
        self.data: dict[str, int] = {}

    def aggregate(self, other: "Figures") -> "Figures":
        return other

    def reduce(self) -> dict[str, int]:
        return self.data

    def is_empty(self) -> bool:
        return not self.data


class PrometheusFigures(KVConnectorPromMetrics):
    def __init__(self, first_port: int, *arguments: Any) -> None:
        super().__init__(*arguments)
        self._counted: Counter[tuple[int, str]] = Counter()
        self._counters = {
            name: self._counter_cls(f"vllm:warmturn_{name}", text, self._labelnames) for name, text in _COUNTERS.items()
        }
        self._pinned = self._gauge("vllm:warmturn_pinned_blocks", "Blocks pinned for peers, by holds and leases.")
        self._host_capacity = self._gauge(PLUGIN_HOST_METRIC, "Tokens that the host tier can hold.")
        ports = self._gauge(PLUGIN_PORT_METRIC, "Where peers pull KV from.")
        for engine, labels in self.per_engine_labelvalues.items():
            ports.labels(*labels).set(first_port + engine)
            self.observe(dict.fromkeys([*_COUNTERS, "pinned_blocks", "host_capacity_tokens"], 0), engine)

    def observe(self, transfer_stats_data: dict[str, int], engine_idx: int = 0) -> None:
        labels = self.per_engine_labelvalues[engine_idx]
        self._pinned.labels(*labels).set(transfer_stats_data["pinned_blocks"])
        self._host_capacity.labels(*labels).set(transfer_stats_data["host_capacity_tokens"])
        for name, counter in self._counters.items():
            counter.labels(*labels).inc(max(0, transfer_stats_data[name] - self._counted[engine_idx, name]))
            self._counted[engine_idx, name] = transfer_stats_data[name]

    def _gauge(self, name: str, text: str) -> Any:
        return self._gauge_cls(name, text, self._labelnames, multiprocess_mode="mostrecent")
