"""vLLM. Its metrics describe its cache and its traffic, and only in development mode does it say the rest."""

import re

from msgspec import Struct, field
from msgspec.structs import replace

from warmturn.common.errors import UsageError
from warmturn.probes.engines.base import Inspector, Traffic, WorkerDescription, features_in_use
from warmturn.probes.facts import Count, WorkerFacts, hub_name_of
from warmturn.wire.prometheus import MetricsPage, count_label, vllm_capacity_tokens

_SPECULATION = "speculative decoding"


class _ModelConfig(Struct):
    dtype: str
    quantization: str | None = None
    enforce_eager: bool | None = None


class _ParallelConfig(Struct):
    tensor_parallel_size: Count
    data_parallel_size: Count = 1
    pipeline_parallel_size: Count = 1
    prefill_context_parallel_size: Count = 1
    decode_context_parallel_size: Count = 1
    enable_expert_parallel: bool = False


class _SchedulerConfig(Struct):
    max_num_batched_tokens: Count
    # Above 0, the most that one prompt gets of a step.
    long_prefill_token_threshold: int = 0
    async_scheduling: bool | None = None


class _DeviceConfig(Struct):
    device: str | None = None


class _VllmConfig(Struct):
    model_config: _ModelConfig
    parallel_config: _ParallelConfig
    scheduler_config: _SchedulerConfig
    device_config: _DeviceConfig = field(default_factory=_DeviceConfig)
    speculative_config: object = None


class _SystemEnv(Struct):
    nvidia_gpu_models: str | None = None


class _VllmInfo(Struct):
    # Releases that know no `config_format` give a line of text, which lacks the chunk size.
    vllm_config: _VllmConfig | str
    system_env: _SystemEnv = field(default_factory=_SystemEnv)


class _VllmVersion(Struct):
    version: str


class VllmInspector(Inspector):
    to_report_hits = "start it with --enable-prompt-tokens-details"
    to_cache_prefixes = "start it with --enable-prefix-caching"

    async def describe(self) -> WorkerDescription:
        metrics = await self.metrics()
        caches = {sample.labels.get("engine"): sample.labels for sample in metrics.samples("vllm:cache_config_info")}
        cache = next(iter(caches.values()), {})
        capacity_tokens = vllm_capacity_tokens(cache, len(caches))
        if not capacity_tokens or "cache_dtype" not in cache:
            raise self._lacks_metrics("its cache")
        facts = WorkerFacts(
            engine="vllm",
            served_model_name=self._card.id,
            model_path=self._card.root and hub_name_of(self._card.root),
            kv_cache_dtype=cache["cache_dtype"],
            capacity_tokens=capacity_tokens,
            context_tokens=self._card.max_model_len,
            block_tokens=count_label(cache, "block_size"),
        )
        dp_size = len(caches)
        unmodelled = [_SPECULATION] if _speculates(metrics) else []
        info = await self._document("/server_info?config_format=json", _VllmInfo)
        if info and isinstance(config := info.vllm_config, _VllmConfig):
            facts = _with_config(facts, config, info.system_env)
            dp_size = max(dp_size, config.parallel_config.data_parallel_size)
            unmodelled += _unmodelled(config)
        version = await self._document("/version", _VllmVersion)
        versions = {"vllm": version.version} if version else {}
        return WorkerDescription(facts=facts, versions=versions, dp_size=dp_size, unmodelled=unmodelled)

    async def traffic(self) -> Traffic:
        metrics = await self.metrics()
        in_flight = metrics.total("vllm:num_requests_running", "vllm:num_requests_waiting")
        prompt_tokens = metrics.total("vllm:prompt_tokens_total")
        if in_flight is None or prompt_tokens is None or not 0 <= in_flight + prompt_tokens < 2**63:
            raise self._lacks_metrics("its requests")
        return Traffic(int(in_flight), int(prompt_tokens))

    def _lacks_metrics(self, subject: str) -> UsageError:
        return UsageError(
            f"{self._url}/metrics does not describe {subject}: start vLLM without --disable-log-stats, "
            "and name the worker itself, not a router or a proxy"
        )


def _speculates(metrics: MetricsPage) -> bool:
    """Without speculation the Rust front end still has a count of drafts, at 0, but none by position."""
    has_positions = bool(metrics.samples("vllm:spec_decode_num_accepted_tokens_per_pos_total"))
    return has_positions or bool(metrics.total("vllm:spec_decode_num_drafts_total"))


def _with_config(facts: WorkerFacts, config: _VllmConfig, system: _SystemEnv) -> WorkerFacts:
    step_tokens = config.scheduler_config.max_num_batched_tokens
    if (prompt_limit := config.scheduler_config.long_prefill_token_threshold) > 0:
        step_tokens = min(step_tokens, prompt_limit)
    return replace(
        facts,
        hardware="CPU" if config.device_config.device == "cpu" else _gpu_names(system.nvidia_gpu_models or ""),
        tp_size=config.parallel_config.tensor_parallel_size,
        dtype=config.model_config.dtype.removeprefix("torch."),
        quantization=config.model_config.quantization or "none",
        max_step_tokens=step_tokens,
        is_eager=config.model_config.enforce_eager,
        has_async_scheduling=config.scheduler_config.async_scheduling,
    )


def _unmodelled(config: _VllmConfig) -> list[str]:
    parallel = config.parallel_config
    context_size = parallel.prefill_context_parallel_size * parallel.decode_context_parallel_size
    features = features_in_use(
        {"pipeline parallelism": parallel.pipeline_parallel_size, "context parallelism": context_size}
    )
    if parallel.enable_expert_parallel:
        features.append("expert parallelism")
    if config.speculative_config:
        features.append(_SPECULATION)
    return features


def _gpu_names(listing: str) -> str | None:
    """It lists every card of its machine, as `nvidia-smi -L` does."""
    names = {re.sub(r"^GPU \d+: ", "", line).strip() for line in listing.splitlines() if line.strip()}
    return " or ".join(sorted(names)) or None
