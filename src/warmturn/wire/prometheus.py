"""Reading a few figures from a server's Prometheus page."""

import re
from collections.abc import Mapping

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


def count_in(labels: Mapping[str, str], name: str) -> int | None:
    text = labels.get(name, "")
    return int(text) if re.fullmatch(r"[1-9][0-9]{0,11}", text) else None


def vllm_capacity_tokens(cache: Mapping[str, str], rank_count: int) -> int:
    """Of one data-parallel rank, from the labels of `vllm:cache_config_info`. 0 if they do not say.

    Its blocks are summed over the ranks, and overstate a hybrid model's cache. So its figure in tokens comes first.
    """
    blocks = (count_in(cache, "num_gpu_blocks") or 0) // max(1, rank_count)
    return count_in(cache, "kv_cache_size_tokens") or blocks * (count_in(cache, "block_size") or 0)


def vllm_host_tokens(page: MetricsPage, rank: int, rank_count: int) -> int:
    """Of either of its own connectors. They say so from the first step, and until then this is 0."""
    tiers = _labels_of(page, "vllm:kv_offload_config_info", rank)
    stated = max((count_in(labels, "cpu_kv_cache_size_tokens") or 0 for labels in tiers), default=0)
    return stated or _simple_offload_tokens(page, "cpu", rank, rank_count)


def vllm_disk_tokens(page: MetricsPage, rank: int, rank_count: int) -> int:
    return _simple_offload_tokens(page, "disk", rank, rank_count)


def sglang_host_tokens(page: MetricsPage, rank: int) -> int:
    """Of its hierarchical cache. Each TP rank may report the same pool."""
    pools = page.samples("sglang:hicache_host_total_tokens")
    own = (pool.value for pool in pools if pool.labels.get("dp_rank", "0") == str(rank))
    return int(max((tokens for tokens in own if 0 < tokens < 2**53), default=0))


def _simple_offload_tokens(page: MetricsPage, backend: str, rank: int, rank_count: int) -> int:
    """That connector counts blocks, which hold as many tokens as the device's do."""
    tiers = [each for each in _labels_of(page, "vllm:simple_kv_offload_info", rank) if each.get("backend") == backend]
    caches = _labels_of(page, "vllm:cache_config_info", rank) if tiers else []
    if not caches:
        return 0
    device_blocks = (count_in(caches[0], "num_gpu_blocks") or 0) // rank_count
    tier_blocks = count_in(tiers[0], "capacity_blocks") or 0
    return tier_blocks * vllm_capacity_tokens(caches[0], rank_count) // device_blocks if device_blocks else 0


def _labels_of(page: MetricsPage, name: str, rank: int) -> list[dict[str, str]]:
    return [sample.labels for sample in page.samples(name) if sample.labels.get("engine", "0") == str(rank)]
