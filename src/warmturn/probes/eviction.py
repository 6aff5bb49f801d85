"""Which cached prefixes survive one long request.

The prompts are the same in every run, so two servers' output ids can be compared. That is why the cache is flushed.
"""

import asyncio
import time
from collections.abc import Callable

import msgspec

from warmturn.common.errors import RunError
from warmturn.common.statistics import distribution, total
from warmturn.cost.architecture.reader import architecture_of
from warmturn.cost.configs import find_config
from warmturn.measure.exchange import Exchange, MetaInfo
from warmturn.measure.prompts import EXACT_OUTPUT, seed_of
from warmturn.probes.results import EvictionPhase, EvictionRequest, EvictionResult
from warmturn.probes.settings import EvictionSettings
from warmturn.probes.target import PreparedRequest, Target, require_answer

USUAL_PRESSURE_TOKENS = 7000

_USUAL_BURST_REQUESTS = 30
# A probe leaves its prefix this far from the end, so a checkpoint kept only at a prompt's end cannot serve it.
_SUFFIX_TOKENS = 16
# A built-in worker takes so many in each prefix of a hybrid model.
_CHECKPOINTS = 2


def tight_cache_tokens(settings: EvictionSettings, model_path: str, element_bytes: int) -> int:
    """Returns room for the long request and two thirds of the prefixes, and at least for all the prefixes."""
    state_tokens = 0
    if config := find_config(model_path):
        model = architecture_of(config, model_path)
        state_tokens = model.state_bytes(element_bytes) // model.kv_bytes_per_token(element_bytes)
    warm_tokens = settings.warm_prefixes * (settings.prefix_len + settings.output_len + _CHECKPOINTS * state_tokens)
    longest_answer = max(settings.output_len, settings.probe_output_len or 0)
    pressure_tokens = max(settings.pressure_len or USUAL_PRESSURE_TOKENS, settings.prefix_len) + longest_answer
    return max(pressure_tokens + 2 * warm_tokens // 3, warm_tokens) + 4 * _SUFFIX_TOKENS


class EvictionProbe:
    def __init__(self, target: Target, settings: EvictionSettings) -> None:
        self._target = target
        self._settings = settings
        self._result: EvictionResult | None = None
        context_tokens = target.facts.context_tokens or 2 * USUAL_PRESSURE_TOKENS
        # Engines keep a few tokens of their context to themselves.
        fitting_tokens = context_tokens - settings.output_len - 8
        self._pressure_tokens = settings.pressure_len or min(USUAL_PRESSURE_TOKENS, fitting_tokens)
        self._probe_output_tokens = settings.probe_output_len or settings.output_len
        target.require_fit(max(self._pressure_tokens, 1) + settings.output_len, "--pressure-len")
        target.require_fit(settings.prefix_len + max(settings.output_len, self._probe_output_tokens), "--prefix-len")
        if settings.burst_target_index is None:
            self._indices = list(reversed(range(settings.warm_prefixes)))
        else:
            self._indices = [settings.burst_target_index] * (settings.burst_requests or _USUAL_BURST_REQUESTS)
        self.step_count = settings.warm_prefixes + 1 + len(self._indices)

    async def run(self, on_step: Callable[[bool], None]) -> None:
        target = self._target
        settings = self._settings
        slots = asyncio.Semaphore(settings.probe_concurrency)

        async def ask(index: int | None, prompt: list[int], output_tokens: int) -> EvictionRequest:
            exchange = await self._generate(prompt, output_tokens)
            on_step(exchange.error is not None)
            return _request_of(exchange, index, len(prompt))

        async def probe(number: int, index: int) -> EvictionRequest:
            async with slots:
                return await ask(index, self._prompt(index, f"probe {number}"), self._probe_output_tokens)

        await self._start_cold()
        warm = []
        started_s = time.monotonic()
        for index in range(settings.warm_prefixes):
            warm.append(await ask(index, self._prompt(index, "warm"), settings.output_len))
            if warm[0].cached_tokens:
                raise RunError(f"{target.url} said that it had flushed its cache, and still had a prompt cached")
        warm_phase = _phase_of(warm, time.monotonic() - started_s, retractions=None)
        await target.idle.verify()

        pressure_prompt = target.prompt(self._pressure_tokens, seed_of("pressure", 0))
        pressure = await ask(None, pressure_prompt, settings.output_len)

        preemptions_before = await self._preemptions()
        started_s = time.monotonic()
        probes = await asyncio.gather(*(probe(number, index) for number, index in enumerate(self._indices)))
        duration_s = time.monotonic() - started_s
        preemptions_after = await self._preemptions()
        retractions = None
        if preemptions_before is not None and preemptions_after is not None:
            retractions = int(preemptions_after - preemptions_before)
        await target.idle.verify()

        self._result = EvictionResult(
            model=target.card.id,
            servers=[target.describe()],
            simulated=target.facts.engine == "timed",
            failed=sum(request.error is not None for request in (*warm, pressure, *probes)),
            label=settings.label,
            config=self.config(),
            capacity_tokens=target.facts.capacity_tokens,
            warm=warm_phase,
            warm_requests=warm,
            pressure=pressure,
            probe=_phase_of(probes, duration_s, retractions),
            probe_requests=probes,
            probe_indices=self._indices,
            output_ids=[request.output_ids for request in probes],
        )

    def result(self) -> EvictionResult | None:
        return self._result

    async def _start_cold(self) -> None:
        """The warm-up also shows that hits are reported, and leaves a prompt by which a failed flush would show."""
        await self._target.flush()
        require_answer(await self._generate(self._prompt(0, "warm"), 1), "the warm-up")
        again = require_answer(await self._generate(self._prompt(0, "warm-up"), 1), "the warm-up")
        self._target.require_hit(again, "prefix", ", or raise --prefix-len above its block size")
        await self._target.idle.verify()
        await self._target.flush()

    def _prompt(self, index: int, ending: str) -> list[int]:
        prefix = self._target.prompt(self._settings.prefix_len - _SUFFIX_TOKENS, seed_of("prefix", index))
        return prefix + self._target.prompt(_SUFFIX_TOKENS, seed_of(ending, index))

    async def _generate(self, prompt: list[int], output_tokens: int) -> Exchange:
        """Uses `/generate` where there is one, since it gives the server's own times and retractions."""
        target = self._target
        if target.profile is None and target.facts.engine != "sglang":
            return await target.complete(prompt, output_tokens)
        sampling = {"max_new_tokens": output_tokens, **EXACT_OUTPUT}
        body = msgspec.json.encode({"input_ids": prompt, "sampling_params": sampling})
        return await target.send(PreparedRequest("/generate", body, len(prompt)))

    async def _preemptions(self) -> float | None:
        if self._target.facts.engine != "vllm":
            return None
        return (await self._target.inspector.metrics()).total("vllm:num_preemptions_total")

    def config(self) -> dict[str, int | None]:
        settings = self._settings
        is_burst = settings.burst_target_index is not None
        return {
            "warm_prefixes": settings.warm_prefixes,
            "prefix_len": settings.prefix_len,
            "pressure_len": self._pressure_tokens,
            "output_len": settings.output_len,
            "probe_output_len": self._probe_output_tokens,
            "probe_concurrency": settings.probe_concurrency,
            "burst_target_index": settings.burst_target_index,
            "burst_requests": len(self._indices) if is_burst else None,
        }


def _request_of(exchange: Exchange, index: int | None, prompt_tokens: int) -> EvictionRequest:
    meta = exchange.meta_info or MetaInfo()
    prefill_latency_s = None
    if meta.forward_entry_time and meta.prefill_finished_time:
        prefill_latency_s = meta.prefill_finished_time - meta.forward_entry_time
    return EvictionRequest(
        index=index,
        prompt_tokens=prompt_tokens,
        # The warm-up has shown that this server reports hits, so silence means none.
        cached_tokens=None if exchange.error else exchange.cached_tokens or 0,
        completion_tokens=exchange.output_tokens,
        e2e_latency_s=meta.e2e_latency,
        client_latency_s=exchange.latency_s,
        prefill_latency_s=prefill_latency_s,
        retractions=meta.num_retractions,
        output_ids=exchange.token_ids,
        error=exchange.error,
    )


def _phase_of(requests: list[EvictionRequest], duration_s: float, retractions: int | None) -> EvictionPhase:
    answered = [request for request in requests if request.error is None]
    # In a burst the first request caches the prefix again, so only that one says whether it had survived.
    first_of = {request.index: request for request in reversed(requests)}
    survivors = sum(bool(request.cached_tokens) for request in first_of.values())
    cached_tokens = sum(request.cached_tokens or 0 for request in answered)
    e2e = distribution(request.e2e_latency_s for request in answered)
    client = distribution(request.client_latency_s for request in answered)
    prefill = distribution(request.prefill_latency_s for request in answered)
    return EvictionPhase(
        requests=len(requests),
        duration_s=duration_s,
        cached_prefixes=survivors,
        cache_survival_rate=survivors / len(first_of),
        total_cached_tokens=cached_tokens,
        mean_cached_tokens=cached_tokens / max(len(answered), 1),
        mean_e2e_latency_s=e2e.mean if e2e else None,
        p95_e2e_latency_s=e2e.p95 if e2e else None,
        mean_client_latency_s=client.mean if client else None,
        p95_client_latency_s=client.p95 if client else None,
        mean_prefill_latency_s=prefill.mean if prefill else None,
        p95_prefill_latency_s=prefill.p95 if prefill else None,
        request_throughput_rps=len(answered) / duration_s,
        output_throughput_tps=sum(request.completion_tokens or 0 for request in answered) / duration_s,
        total_retractions=total([retractions, *(request.retractions for request in answered)]),
    )
