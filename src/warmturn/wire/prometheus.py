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


def count_label(labels: Mapping[str, str], name: str) -> int | None:
    """A label that is a positive whole number. vLLM writes `None` for one that it lacks."""
    text = labels.get(name, "")
    return int(text) if re.fullmatch(r"[1-9][0-9]{0,11}", text) else None


def vllm_capacity_tokens(cache: Mapping[str, str], rank_count: int) -> int:
    """Of one data-parallel rank, from the labels of `vllm:cache_config_info`. 0 if they do not say.

    Its blocks are summed over the ranks, and overstate a hybrid model's cache. So its figure in tokens comes first.
    """
    blocks = (count_label(cache, "num_gpu_blocks") or 0) // max(1, rank_count)
    return count_label(cache, "kv_cache_size_tokens") or blocks * (count_label(cache, "block_size") or 0)


def vllm_host_tokens(page: MetricsPage, rank: int, rank_count: int) -> int:
    """The host tier of either of vLLM's offloading connectors. It is 0 until the engine's first step."""
    tiers = _labels_of(page, "vllm:kv_offload_config_info", rank)
    stated = max((count_label(labels, "cpu_kv_cache_size_tokens") or 0 for labels in tiers), default=0)
    return stated or _simple_offload_tokens(page, "cpu", rank, rank_count)


def vllm_disk_tokens(page: MetricsPage, rank: int, rank_count: int) -> int:
    return _simple_offload_tokens(page, "disk", rank, rank_count)


def sglang_host_tokens(page: MetricsPage, rank: int) -> int:
    """The host tier of SGLang's hierarchical cache. Each TP rank may report the same pool."""
    pools = page.samples("sglang:hicache_host_total_tokens")
    own = (pool.value for pool in pools if pool.labels.get("dp_rank", "0") == str(rank))
    return int(max((tokens for tokens in own if 0 < tokens < 2**53), default=0))


def _simple_offload_tokens(page: MetricsPage, backend: str, rank: int, rank_count: int) -> int:
    """That connector counts blocks, which hold as many tokens as the device's do."""
    tiers = [each for each in _labels_of(page, "vllm:simple_kv_offload_info", rank) if each.get("backend") == backend]
    if not tiers:
        return 0
    caches = _labels_of(page, "vllm:cache_config_info", rank)
    if not caches:
        return 0
    device_blocks = (count_label(caches[0], "num_gpu_blocks") or 0) // rank_count
    if not device_blocks:
        return 0
    tier_blocks = count_label(tiers[0], "capacity_blocks") or 0
    return tier_blocks * vllm_capacity_tokens(caches[0], rank_count) // device_blocks


def _labels_of(page: MetricsPage, name: str, rank: int) -> list[dict[str, str]]:
    return [sample.labels for sample in page.samples(name) if sample.labels.get("engine", "0") == str(rank)]
