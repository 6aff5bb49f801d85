"""The one streaming client: sends a completion, and times what comes back."""

import time
from collections.abc import Mapping
from dataclasses import dataclass, field
from typing import Any

import aiohttp
import msgspec

from warmturn.wire import sse
from warmturn.wire.kv import RequestReport

_ERROR_CHARACTERS = 300


class _Choice(msgspec.Struct):
    text: str | None = None
    token_ids: list[int] | None = None
    finish_reason: str | None = None


class _PromptDetails(msgspec.Struct):
    cached_tokens: int | None = None


class Usage(msgspec.Struct):
    prompt_tokens: int | None = None
    completion_tokens: int | None = None
    prompt_tokens_details: _PromptDetails | None = None


class _Event(msgspec.Struct):
    choices: list[_Choice] = []
    usage: Usage | None = None
    warmturn: RequestReport | None = None
    error: Any = None


_decode_event = msgspec.json.Decoder(_Event).decode


@dataclass
class Exchange:
    """Times are from `time.monotonic`."""

    sent_s: float
    first_token_s: float | None = None
    last_token_s: float | None = None
    ended_s: float | None = None
    headers: Mapping[str, str] = field(default_factory=dict)
    token_ids: list[int] = field(default_factory=list)
    finish_reason: str | None = None
    usage: Usage = field(default_factory=Usage)
    report: RequestReport | None = None
    error: str | None = None

    @property
    def output_tokens(self) -> int | None:
        """Never the number of chunks, which may hold any number of tokens."""
        return self.usage.completion_tokens or len(self.token_ids) or None

    def take(self, payload: bytes, now_s: float) -> None:
        event = _decode_event(payload)
        if event.error:
            self.error = _describe_error(event.error)
        for choice in event.choices:
            if choice.token_ids or choice.text:
                self.first_token_s = self.first_token_s or now_s
                self.last_token_s = now_s
            self.token_ids += choice.token_ids or ()
            self.finish_reason = choice.finish_reason or self.finish_reason
        self.usage = event.usage or self.usage
        self.report = event.warmturn or self.report


async def complete(
    http: aiohttp.ClientSession,
    url: str,
    body: bytes,
    headers: dict[str, str],
    limits: aiohttp.ClientTimeout,
) -> Exchange:
    """Never raises for what the server does. An answer without tokens or without an end is a failure."""
    exchange = Exchange(sent_s=time.monotonic())
    try:
        headers = headers | {"Content-Type": "application/json"}
        async with http.post(f"{url}/v1/completions", data=body, headers=headers, timeout=limits) as reply:
            exchange.headers = reply.headers
            await _receive(reply, exchange)
    except TimeoutError:
        exchange.error = "timed out"
    except (aiohttp.ClientError, msgspec.DecodeError, UnicodeDecodeError) as error:
        exchange.error = f"{type(error).__name__}: {error}"[:_ERROR_CHARACTERS]
    exchange.ended_s = time.monotonic()
    if exchange.first_token_s is None:
        exchange.error = exchange.error or "the answer had no tokens"
    elif exchange.finish_reason is None:
        exchange.error = exchange.error or "the answer was cut short"
    return exchange


async def _receive(reply: aiohttp.ClientResponse, exchange: Exchange) -> None:
    if reply.status != 200:
        text = await reply.text(errors="replace")
        exchange.error = f"HTTP {reply.status}: {' '.join(text.split())[:_ERROR_CHARACTERS]}"
    elif reply.content_type != sse.CONTENT_TYPE:
        exchange.take(await reply.read(), time.monotonic())
    else:
        splitter = sse.EventSplitter()
        async for received in reply.content.iter_any():
            now_s = time.monotonic()
            for payload in splitter.feed(received):
                if payload != sse.DONE:
                    exchange.take(payload, now_s)


def _describe_error(error: object) -> str:
    return str(error.get("message", error) if isinstance(error, dict) else error)[:_ERROR_CHARACTERS]
