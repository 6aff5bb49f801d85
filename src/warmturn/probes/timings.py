"""A worker's prefill and decode times, from outside, over the sizes that it manages."""

import asyncio
import math
import statistics
import time
from collections.abc import Callable
from dataclasses import dataclass
from itertools import accumulate, product

from msgspec.structs import replace

from warmturn.cost.profile import Point
from warmturn.measure.exchange import Exchange
from warmturn.probes.streams import BatchStreams, first_token_delay_s
from warmturn.probes.target import Target, require_answer

_COLD_TOKENS = (16, 64, 256, 512, 1024, 2048, 4096, 8192, 16_384, 32_768, 65_536, 131_072)
_APPENDED_TOKENS = (16, 256, 768, 2048)
_MIXED_TOKENS = (64, 768)
_BATCHES = (1, 2, 4, 8, 16, 32, 64)
_LONG_BATCHES = (1, 3, 6, 12)
_SHORT_CONTEXT_TOKENS = 257
_DECODED_TOKENS = 48
_REPEATS = 3
_MIXED_REPEATS = 5
# The steps between two appends beside a batch.
_PAUSE_STEPS = 4
# The most steps that such an append takes beyond its time on an idle worker.
_WAITED_STEPS = 3
_WHAT = "a request of the calibration"


@dataclass(frozen=True)
class _Batch:
    prompts: list[list[int]]
    step_s: float
    # How many steps the first stream may make before the last one has begun.
    lead_steps: int
    first_stream: Exchange


class TimingProbe:
    def __init__(
        self, target: Target, capacity_tokens: int, step_tokens: int, longest_s: float, on_point: Callable[[], None]
    ) -> None:
        self.points: list[Point] = []
        # What all the hits that it has reported are multiples of.
        self.block_tokens = 0
        # What a prompt's token adds to the wait for a first token that the engine has made already.
        self.per_echoed_token_s = 0.0
        self._target = target
        self._capacity_tokens = capacity_tokens
        self._step_tokens = step_tokens
        self._longest_s = longest_s
        self._on_point = on_point

    async def run(self) -> None:
        # A worker's first request pays for its start.
        await self._first_token(self._target.prompt(_COLD_TOKENS[0]))
        cold_prompts = await self._time_cold_prefills()

        longest = cold_prompts[-1]
        contexts = (longest, longest[: len(longest) // 4 + 48])
        for context, tokens in product(contexts, _APPENDED_TOKENS):
            if tokens <= len(longest) // 2 and self._target.fits(len(context) + tokens + 1):
                await self._time_prefills([context + self._target.prompt(tokens) for _ in range(_REPEATS)])

        short_tokens = min(_SHORT_CONTEXT_TOKENS, len(longest))
        short_prompts = [self._target.prompt(short_tokens) for _ in range(_BATCHES[-1])]
        short_batches = await self._time_batches(short_prompts, _BATCHES)
        # The longest come first, without the one that is appended to.
        long_prompts = list(reversed(cold_prompts[:-1]))
        long_batches = await self._time_batches(long_prompts, _LONG_BATCHES)
        if short_batches and long_batches:
            self._note_echo(short_batches[0], long_batches[0])

        # Appends are timed beside the lightest batch that has several requests, and beside the heaviest.
        batches = short_batches[1:2] + long_batches[-1:]
        for batch, context, tokens in product(batches, contexts, _MIXED_TOKENS):
            if tokens <= min(len(longest), self._step_tokens) // 2:
                await self._time_appends_beside(batch, context, tokens)

    async def _time_cold_prefills(self) -> list[list[int]]:
        """Returns the prompts, shortest first."""
        prompts: list[list[int]] = []
        for tokens in _COLD_TOKENS:
            fits = self._target.fits(tokens + 4 * _DECODED_TOKENS) and 2 * tokens <= self._capacity_tokens
            # Each size takes at least twice as long as the last.
            ends_in_time = bool(self.points) and self.points[-1].measured_s <= self._longest_s / 2
            if prompts and not (fits and ends_in_time):
                break
            prompts += [self._target.prompt(tokens) for _ in range(_REPEATS)]
            await self._time_prefills(prompts[-_REPEATS:])
        return prompts

    async def _first_token(self, prompt: list[int]) -> Exchange:
        exchange = require_answer(await self._target.complete(prompt), _WHAT)
        self.block_tokens = math.gcd(self.block_tokens, exchange.cached_tokens or 0)
        return exchange

    async def _time_prefills(self, prompts: list[list[int]]) -> None:
        exchanges = [await self._first_token(prompt) for prompt in prompts]
        await self._keep(_middle_prefill(exchanges, len(prompts[0])))

    async def _time_batches(self, prompts: list[list[int]], sizes: tuple[int, ...]) -> list[_Batch]:
        """Times batches of ever more of the prompts, while they fit half the cache, run at once and end soon."""
        needed_tokens = list(accumulate(len(prompt) + _DECODED_TOKENS for prompt in prompts))
        batches: list[_Batch] = []
        for size in sizes:
            if size > len(prompts) or (batches and 2 * needed_tokens[size - 1] > self._capacity_tokens):
                break
            batch = await self._time_decodes(prompts[:size], batches[-1].step_s if batches else math.inf)
            if batch is None:
                break
            batches.append(batch)
            if batch.step_s * _DECODED_TOKENS > 2 * self._longest_s:
                break
        return batches

    async def _time_decodes(self, prompts: list[list[int]], least_step_s: float) -> _Batch | None:
        """Returns None if the worker does not run so many requests at once."""
        await asyncio.gather(*map(self._first_token, prompts))
        # With their prompts cached, the streams start as close together as the front end lets them.
        started_s = time.monotonic()
        await asyncio.gather(*map(self._first_token, prompts))
        lead_steps = math.ceil((time.monotonic() - started_s) / least_step_s)
        output_tokens = self._fitting_output(prompts, _DECODED_TOKENS + lead_steps)
        streams = await asyncio.gather(*(self._target.complete(prompt, output_tokens) for prompt in prompts))
        step_s = BatchStreams([require_answer(stream, _WHAT) for stream in streams]).step_s
        if step_s is None:
            await self._target.idle.verify()
            return None
        context_tokens = sum(map(len, prompts)) // len(prompts) + output_tokens // 2
        await self._keep(Point(kind="decode", batch=len(prompts), cached_tokens=context_tokens, measured_s=step_s))
        return _Batch(prompts, step_s, lead_steps, streams[0])

    def _note_echo(self, short: _Batch, long: _Batch) -> None:
        added_tokens = len(long.prompts[0]) - len(short.prompts[0])
        added_s = first_token_delay_s(long.first_stream) - first_token_delay_s(short.first_stream)
        if added_tokens > 0:
            self.per_echoed_token_s = max(0.0, added_s / added_tokens)

    async def _time_appends_beside(self, batch: _Batch, context: list[int], tokens: int) -> None:
        """Times how long an append waits on a busy worker, and how long it holds the others up."""
        prompts = [context + self._target.prompt(tokens) for _ in range(_MIXED_REPEATS)]
        if not self._target.fits(len(prompts[0]) + 1):
            return
        await asyncio.gather(*map(self._first_token, [context, *batch.prompts]))
        intake_steps = math.ceil((await self._first_token(context)).latency_s / batch.step_s)
        steps = (_MIXED_REPEATS + 1) * (intake_steps + _WAITED_STEPS + _PAUSE_STEPS)
        output_tokens = self._fitting_output(batch.prompts, batch.lead_steps + steps)
        batch_tokens = sum(len(prompt) + output_tokens // 2 for prompt in batch.prompts)
        final_batch_tokens = batch_tokens + len(batch.prompts) * output_tokens // 2
        needed_tokens = final_batch_tokens + len(prompts[0]) + _MIXED_REPEATS * tokens
        if needed_tokens > self._capacity_tokens or steps * batch.step_s > 4 * self._longest_s:
            await self._target.idle.verify()
            return
        streams, appends = await self._run_beside(batch, output_tokens, prompts)
        # An append that had to wait for a stream to end has no step among them.
        timed_appends = []
        steps_s = []
        for append in appends:
            if step_s := streams.mixed_step_s(append, batch.step_s):
                timed_appends.append(append)
                steps_s.append(step_s)
        if 2 * len(timed_appends) <= len(appends):
            await self._target.idle.verify()
            return
        prefill = _middle_prefill(timed_appends, len(prompts[0]))
        point = replace(prefill, kind="mixed_prefill", batch=len(batch.prompts), batch_tokens=batch_tokens)
        await self._keep(point)
        await self._keep(replace(point, kind="mixed_step", measured_s=statistics.median(steps_s)))

    async def _run_beside(
        self, batch: _Batch, output_tokens: int, prompts: list[list[int]]
    ) -> tuple[BatchStreams, list[Exchange]]:
        begun = [asyncio.Event() for _ in batch.prompts]

        async def stream(prompt: list[int], has_begun: asyncio.Event) -> Exchange:
            exchange = await self._target.send(self._target.prepare(prompt, output_tokens), has_begun.set)
            # A stream that fails before its first token must not keep the appends waiting.
            has_begun.set()
            return exchange

        async def append() -> list[Exchange]:
            await asyncio.gather(*(event.wait() for event in begun))
            exchanges = []
            for index, request in enumerate(requests):
                # Each comes at another point of a step.
                await asyncio.sleep((_PAUSE_STEPS - index / len(requests)) * batch.step_s)
                exchanges.append(await self._target.send(request))
            return exchanges

        requests = [self._target.prepare(prompt, 1) for prompt in prompts]
        streams, appends = await asyncio.gather(asyncio.gather(*map(stream, batch.prompts, begun)), append())
        for exchange in (*streams, *appends):
            require_answer(exchange, _WHAT)
        return BatchStreams(streams), appends

    def _fitting_output(self, prompts: list[list[int]], tokens: int) -> int:
        context_tokens = min(self._target.facts.context_tokens or self._capacity_tokens, self._capacity_tokens)
        return min(tokens, context_tokens - max(map(len, prompts)))

    async def _keep(self, point: Point) -> None:
        await self._target.idle.verify()
        if point.measured_s > 0:
            self.points.append(point)
            self._on_point()


def _middle_prefill(exchanges: list[Exchange], prompt_tokens: int) -> Point:
    middle = sorted(exchanges, key=lambda exchange: exchange.ttft_s or 0)[len(exchanges) // 2]
    cached = middle.cached_tokens or 0
    return Point(kind="prefill", cached_tokens=cached, new_tokens=prompt_tokens - cached, measured_s=middle.ttft_s or 0)
