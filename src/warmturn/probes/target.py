"""A server under a probe: prompts of exact lengths for it, and what it can be asked."""

import asyncio
import random
import time
from collections.abc import Callable, Sequence
from dataclasses import dataclass

import msgspec
from msgspec.structs import replace

from warmturn.common.errors import RunError, flag_name, require
from warmturn.cost.steps import prefill_seconds
from warmturn.measure.client import COMPLETIONS_PATH, STREAMING, Client
from warmturn.measure.exchange import Exchange
from warmturn.measure.prompts import EXACT_OUTPUT, IdPrompts
from warmturn.probes.engines.base import Inspector, WorkerDescription
from warmturn.probes.idleness import IdleCheck
from warmturn.probes.results import ProbedServer
from warmturn.wire.info import ModelCard

_UNIX_OFFSET_S = time.time() - time.monotonic()
# A default size that would take a built-in worker longer than this to prefill is left out.
_MOST_PREFILL_S = 5.0
_LEAST_SIZE = 32
_VLLM_FLUSH = "/reset_prefix_cache?reset_external=true"
_FLUSH_WAIT_S = 5
_REPEATED_TOKENS = 257


class _Flushed(msgspec.Struct):
    success: bool = True


@dataclass(frozen=True)
class PreparedRequest:
    path: str
    content: bytes
    prompt_tokens: int


class Target:
    def __init__(
        self,
        *,
        client: Client,
        url: str,
        card: ModelCard,
        inspector: Inspector,
        description: WorkerDescription,
        idle: IdleCheck,
    ) -> None:
        self.client = client
        self.url = url
        self.card = card
        self.inspector = inspector
        self.description = description
        self.idle = idle
        self.facts = description.facts
        self.profile = card.warmturn
        self._ids = IdPrompts(self.profile.vocab_size if self.profile else None)

    def describe(self) -> ProbedServer:
        return ProbedServer(
            url=self.url,
            engine=self.facts.engine,
            versions=self.description.versions,
            hardware=self.facts.hardware,
            placement=self.profile.placement if self.profile else None,
            facts=self.facts,
        )

    def take_flags(self, **given: int | str | None) -> None:
        """Our flags fill in what the worker does not report, and may not contradict what it does."""
        for name, value in given.items():
            reported = getattr(self.facts, name)
            is_either_16_bit = name == "dtype" and reported == "auto" and value in ("bfloat16", "float16")
            require(
                None in (value, reported) or value == reported or is_either_16_bit,
                f"{self.url} reports {reported}, and {flag_name(name)} says {value}: leave the flag out",
            )
            if value is not None:
                self.facts = replace(self.facts, **{name: value})

    def prompt(self, tokens: int, seed: int | None = None) -> list[int]:
        """Returns a prompt of token ids. Without a seed, it is one that no cache has seen."""
        return self._ids.filler(random.getrandbits(63) if seed is None else seed, tokens)

    def prepare(self, prompt: list[int], max_tokens: int, stream: bool = True, **fields: object) -> PreparedRequest:
        body = {"model": self.card.id, "prompt": prompt, "max_tokens": max_tokens, "return_token_ids": True}
        body |= EXACT_OUTPUT | (STREAMING if stream else {}) | fields
        return PreparedRequest(COMPLETIONS_PATH, msgspec.json.encode(body), len(prompt))

    async def send(self, request: PreparedRequest, on_first_token: Callable[[], None] | None = None) -> Exchange:
        self.idle.note_sent(request.prompt_tokens)
        exchange = await self.client.generate(self.url + request.path, request.content, on_first_token=on_first_token)
        if exchange.error is None:
            self.idle.note_answered(request.prompt_tokens)
        return exchange

    async def complete(self, prompt: list[int], max_tokens: int = 1) -> Exchange:
        return await self.send(self.prepare(prompt, max_tokens))

    async def require_reported_hits(self) -> None:
        """A hit that is not reported would pass for a very fast prefill."""
        facts = self.facts
        tokens = max(_REPEATED_TOKENS, 2 * (facts.block_tokens or 0) + 1)
        room_tokens = min(filter(None, (facts.context_tokens, facts.capacity_tokens)))
        prompt = self.prompt(max(1, min(tokens, room_tokens - 2)))
        require_answer(await self.complete(prompt), f"the first request to {self.url}")
        again = require_answer(await self.complete(prompt), f"the second request to {self.url}")
        await self.idle.verify()
        self.require_hit(again, "prompt")

    def require_hit(self, exchange: Exchange, repeated: str, more_advice: str = "") -> None:
        """Checks the answer to a request that `repeated` a prompt or a prefix of the one before."""
        inspector = self.inspector
        require(exchange.cached_tokens is not None, f"{self.url} reports no cached_tokens: {inspector.to_report_hits}")
        require(
            bool(exchange.cached_tokens),
            f"{self.url} had nothing cached of a {repeated} that it had just seen: "
            f"{inspector.to_cache_prefixes}{more_advice}",
        )

    async def flush(self) -> None:
        """vLLM answers 200 even when blocks are in use and nothing was flushed."""
        is_sglang = self.facts.engine == "sglang"
        path = f"/flush_cache?timeout={_FLUSH_WAIT_S}" if is_sglang or self.profile else _VLLM_FLUSH
        # The last turn's blocks may still be on their way to a host tier.
        for pause_s in (0, 0.1, 0.5):
            await asyncio.sleep(pause_s)
            status, content = await self.client.control("POST", self.url + path)
            require(status != 404, f"{self.url} has no way to flush its cache (vLLM needs VLLM_SERVER_DEV_MODE=1)")
            if status != 200:
                break
            if not content.startswith(b"{") or msgspec.json.decode(content, type=_Flushed).success:
                return
        said = self.client.printable(content.decode(errors="replace"))
        raise RunError(f"{self.url} did not flush its cache, which may be in use (HTTP {status}: {said})")

    def fits(self, tokens: int) -> bool:
        return tokens <= (self.facts.context_tokens or tokens)

    def require_fit(self, tokens: int, flag: str) -> None:
        context = self.facts.context_tokens
        require(self.fits(tokens), f"{flag} makes a request of {tokens} tokens, and {self.url} takes {context}")

    def fitting_sizes(self, usual: Sequence[int], spare_tokens: int) -> list[int]:
        """Returns the usual sizes that fit the context and end soon. Smaller ones stand in until there are two."""

        def suits(size: int) -> bool:
            if self.profile and prefill_seconds(self.profile.estimated_step_times, 0, size) > _MOST_PREFILL_S:
                return False
            return self.fits(size + spare_tokens)

        sizes = list(filter(suits, usual))
        smaller = usual[0] // 2
        while len(sizes) < 2 and smaller >= _LEAST_SIZE:
            if suits(smaller):
                sizes.insert(0, smaller)
            smaller //= 2
        require(bool(sizes), f"no default size suits {self.url}: give the sizes")
        return sizes


def unix_time(monotonic_s: float) -> float:
    return monotonic_s + _UNIX_OFFSET_S


def require_answer(exchange: Exchange, what: str) -> Exchange:
    if exchange.error:
        raise RunError(f"{what} failed: {exchange.error}")
    return exchange
