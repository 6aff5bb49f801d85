"""Built-in and timed workers, which report everything."""

from warmturn.probes.engines.base import Inspector, Traffic, WorkerDescription
from warmturn.probes.facts import WorkerFacts
from warmturn.wire.info import ServerInfo


class BuiltinInspector(Inspector):
    to_report_hits = "upgrade it"
    to_cache_prefixes = "raise its --kv-cache-bytes"

    async def describe(self) -> WorkerDescription:
        profile = (await self._server_info(ServerInfo)).profile
        facts = WorkerFacts(
            engine=profile.engine,
            served_model_name=profile.model,
            hardware=profile.hardware,
            tp_size=1,
            dtype=profile.dtype,
            quantization="none",
            kv_cache_dtype="auto",
            capacity_tokens=profile.capacity_tokens,
            context_tokens=profile.max_model_len,
            block_tokens=profile.block_tokens,
            max_step_tokens=profile.max_step_tokens,
        )
        return WorkerDescription(facts=facts, versions=profile.versions)

    async def traffic(self) -> Traffic:
        info = await self._server_info(ServerInfo)
        prompt_tokens = info.prompt_tokens.total if info.prompt_tokens else 0
        return Traffic(info.load.running_requests + info.load.waiting_requests, prompt_tokens)
