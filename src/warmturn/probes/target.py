"""A server under a probe: prompts of exact lengths for it, and what it can be asked."""

import asyncio
import random
import time
from collections.abc import Sequence

import msgspec

from warmturn.common.errors import RunError, require
from warmturn.cost.steps import prefill_seconds
from warmturn.measure.client import COMPLETIONS_PATH, STREAMING, Client
from warmturn.measure.exchange import Exchange
from warmturn.measure.prompts import EXACT_OUTPUT, IdPrompts
from warmturn.measure.servers import Server
from warmturn.probes.results import Probed

_UNIX_OFFSET_S = time.time() - time.monotonic()
# A default size that would take a built-in worker longer than this to prefill is left out.
_MOST_PREFILL_S = 5.0
_VLLM_FLUSH = "/reset_prefix_cache?reset_external=true"
_FLUSH_WAIT_S = 5


class _Flushed(msgspec.Struct):
    success: bool = True


class Target:
    def __init__(self, client: Client, server: Server) -> None:
        self.client = client
        self.server = server
        self.url = server.url
        self.profile = server.model.warmturn
        self._ids = IdPrompts(server.vocab_size)

    def describe(self) -> Probed:
        hardware, placement = (self.profile.hardware, self.profile.placement) if self.profile else (None, None)
        return Probed(self.url, self.server.engine, self.server.versions, hardware, placement)

    def prompt(self, tokens: int, seed: int | None = None) -> list[int]:
        """Without a seed, one that no cache has seen."""
        return self._ids.filler(random.getrandbits(63) if seed is None else seed, tokens)

    def body(self, prompt: list[int], max_tokens: int, stream: bool = True, **fields: object) -> bytes:
        named = {"model": self.server.model.id, "prompt": prompt, "max_tokens": max_tokens, "return_token_ids": True}
        return msgspec.json.encode(named | EXACT_OUTPUT | (STREAMING if stream else {}) | fields)

    async def send(self, body: bytes) -> Exchange:
        return await self.client.generate(self.url + COMPLETIONS_PATH, body)

    async def complete(self, prompt: list[int], max_tokens: int = 1) -> Exchange:
        return await self.send(self.body(prompt, max_tokens))

    async def flush(self) -> None:
        """vLLM answers 200 even when blocks are in use and nothing was flushed."""
        is_sglang = self.server.engine == "sglang"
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
        return tokens <= (self.server.model.max_model_len or tokens)

    def require_fit(self, tokens: int, flag: str) -> None:
        context = self.server.model.max_model_len
        require(self.fits(tokens), f"{flag} makes a request of {tokens} tokens, and {self.url} takes {context}")

    def fitting_sizes(self, usual: Sequence[int], spare_tokens: int) -> list[int]:
        """The usual sizes that fit the context and end soon. Smaller ones stand in until there are two."""

        def suits(size: int) -> bool:
            is_quick = (
                not self.profile or prefill_seconds(self.profile.estimated_step_times, 0, size) <= _MOST_PREFILL_S
            )
            return is_quick and self.fits(size + spare_tokens)

        sizes = list(filter(suits, usual))
        smaller = filter(suits, (usual[0] >> shift for shift in range(1, usual[0].bit_length() - 5)))
        while len(sizes) < 2 and (size := next(smaller, None)):
            sizes.insert(0, size)
        require(bool(sizes), f"no default size suits {self.url}: give the sizes")
        return sizes


def unix_time(monotonic_s: float) -> float:
    return monotonic_s + _UNIX_OFFSET_S


def require_answer(exchange: Exchange, what: str) -> Exchange:
    if exchange.error:
        raise RunError(f"{what} failed: {exchange.error}")
    return exchange
