"""SGLang, which gives its resolved arguments at `/server_info` and its traffic at `/v1/loads`."""

from msgspec import Struct

from warmturn.common.errors import UsageError
from warmturn.probes.engines.base import Inspector, Traffic, WorkerDescription, features_in_use
from warmturn.probes.facts import Count, WorkerFacts, hub_name_of
from warmturn.wire.sglang import LOADS_PATH, RankCounts, RankLoads

_DTYPE_ALIASES = {"half": "float16", "float": "float32"}


class _MemoryUsage(Struct):
    # In GiB.
    kvcache: float | None = None


class _SchedulerState(Struct):
    memory_usage: _MemoryUsage | None = None


class _SglangInfo(RankCounts):
    tp_size: Count
    max_total_num_tokens: Count
    model_path: str | None = None
    version: str | None = None
    device: str | None = None
    dtype: str | None = None
    quantization: str | None = None
    kv_cache_dtype: str | None = None
    page_size: Count | None = None
    # -1 turns chunking off.
    chunked_prefill_size: int | None = None
    pp_size: Count | None = None
    ep_size: Count | None = None
    attn_cp_size: Count | None = None
    dcp_size: Count | None = None
    speculative_algorithm: str | None = None
    disaggregation_mode: str | None = None
    internal_states: tuple[_SchedulerState, ...] = ()


class SglangInspector(Inspector):
    to_report_hits = "start it with --enable-cache-report"
    to_cache_prefixes = "start it without --disable-radix-cache"

    async def describe(self) -> WorkerDescription:
        info = await self._server_info(_SglangInfo)
        step_tokens = info.chunked_prefill_size
        if step_tokens is not None and step_tokens <= 0:
            step_tokens = self._card.max_model_len
        facts = WorkerFacts(
            engine="sglang",
            served_model_name=self._card.id,
            model_path=info.model_path and hub_name_of(info.model_path),
            hardware="CPU" if info.device == "cpu" else await self._accelerator(),
            tp_size=info.tp_size,
            dtype=_DTYPE_ALIASES.get(info.dtype or "", info.dtype),
            quantization=info.quantization or "none",
            kv_cache_dtype=info.kv_cache_dtype,
            capacity_tokens=info.max_total_num_tokens,
            context_tokens=self._card.max_model_len,
            block_tokens=info.page_size,
            max_step_tokens=step_tokens,
        )
        memory = info.internal_states[0].memory_usage if info.internal_states else None
        return WorkerDescription(
            facts=facts,
            versions={"sglang": info.version} if info.version else {},
            dp_size=info.rank_count,
            unmodelled=_unmodelled(info),
            rank_cache_bytes=memory.kvcache * 2**30 if memory and memory.kvcache else None,
        )

    async def traffic(self) -> Traffic:
        report = await self._document(LOADS_PATH, RankLoads)
        load = report.loads[0] if report and report.loads else None
        if load and load.total_received_tokens is not None and load.total_received_reqs is not None:
            in_flight = load.num_running_reqs + load.num_waiting_reqs
            return Traffic(in_flight, load.total_received_tokens - load.total_received_reqs)
        return await self._traffic_in_metrics()

    def counted_tokens(self, prompt_tokens: int) -> int:
        """Its health check is a request of one token. Leaving out each prompt's first token leaves those out."""
        return prompt_tokens - 1

    async def _traffic_in_metrics(self) -> Traffic:
        """Serves releases whose load report has no totals. A counter appears with the first request."""
        metrics = await self.metrics()
        in_flight = metrics.total("sglang:num_running_reqs", "sglang:num_queue_reqs")
        tokens = metrics.total("sglang:prompt_tokens_total") or 0
        requests = metrics.total("sglang:num_requests_total") or 0
        if in_flight is None or not 0 <= in_flight + tokens + requests < 2**63:
            raise UsageError(f"{self._url} does not say whether it is idle: start it with --enable-metrics")
        return Traffic(int(in_flight), int(tokens - requests))

    async def _accelerator(self) -> str | None:
        report = await self._document(LOADS_PATH, RankLoads)
        return report.accelerator if report else None


def _unmodelled(info: _SglangInfo) -> list[str]:
    features = features_in_use(
        {
            "pipeline parallelism": info.pp_size,
            "expert parallelism": info.ep_size,
            "context parallelism": (info.attn_cp_size or 1) * (info.dcp_size or 1),
        }
    )
    if info.speculative_algorithm:
        features.append("speculative decoding")
    if info.disaggregation_mode in ("prefill", "decode"):
        features.append(f"--disaggregation-mode {info.disaggregation_mode}")
    return features
