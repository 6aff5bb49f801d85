"""One request's answer in any API: what it said, and when its tokens came."""

import math
import time
from collections.abc import Mapping
from dataclasses import dataclass, field
from email.utils import parsedate_to_datetime
from typing import Any

import msgspec
from msgspec import Struct

from warmturn.wire import headers
from warmturn.wire.apis import COMPLETIONS, GENERATE, Api, Event, Usage
from warmturn.wire.kv import RequestReport

# Too many requests, unavailable, and Anthropic's overloaded.
_REFUSALS = (429, 503, 529)


class MetaInfo(Struct):
    """What `/generate` says beside its tokens and their counts."""

    num_retractions: int | None = None
    e2e_latency: float | None = None
    forward_entry_time: float | None = None
    prefill_finished_time: float | None = None


class _EngineExtras(Struct, gc=False):
    """What engines add to an API's answer, at its end."""

    meta_info: MetaInfo | None = None
    kv_transfer_params: dict[str, Any] | None = None
    warmturn: RequestReport | None = None


_decode_extras = msgspec.json.Decoder(_EngineExtras).decode


@dataclass(frozen=True, slots=True)
class _AnswerProgress:
    """How much of an answer had come at one time."""

    # By ids or by running usage. 0 where the server sends neither.
    tokens: int
    chunks: int
    characters: int


@dataclass(slots=True)
class Exchange:
    """One request and its answer so far. Times are from `time.monotonic`, and counts are the server's."""

    sent_s: float
    api: Api = COMPLETIONS
    ended_s: float = 0.0
    # Anything generated starts the clock, reasoning and tool calls too.
    first_token_s: float | None = None
    first_content_s: float | None = None
    last_token_s: float | None = None
    longest_chunk_gap_s: float | None = None
    is_streamed: bool = False
    status: int | None = None
    headers: Mapping[str, str] = field(default_factory=dict)
    token_ids: list[int] = field(default_factory=list)
    content: list[str] = field(default_factory=list)
    reasoning_characters: int = 0
    finish_reason: str | None = None
    usage: Usage = field(default_factory=Usage)
    meta_info: MetaInfo | None = None
    kv_transfer_params: dict[str, Any] | None = None
    report: RequestReport | None = None
    error: str | None = None
    # When each chunk with tokens came, and how many there had been by then: 0 where the server does not say.
    chunks: list[tuple[float, int]] = field(default_factory=list)
    _characters: int = 0
    # What came together with the first token.
    _opening: _AnswerProgress | None = None

    @property
    def prompt_tokens(self) -> int | None:
        return self.usage.prompt_tokens or None

    @property
    def cached_tokens(self) -> int | None:
        return self.usage.cached_tokens

    @property
    def output_tokens(self) -> int | None:
        """Chunks are never counted in its place, since one may hold any number of tokens."""
        return self.usage.output_tokens or len(self.token_ids) or None

    @property
    def retry_after_s(self) -> float | None:
        """When a refusal says to come back, in seconds or as a date. None for any other answer."""
        if self.status not in _REFUSALS:
            return None
        value = self.headers.get("retry-after", "")
        try:
            return max(0.0, parsedate_to_datetime(value).timestamp() - time.time())
        except (ValueError, OverflowError):
            return _amount(value)

    @property
    def held_s(self) -> float | None:
        """How long our router's gate held the request."""
        held_ms = _amount(self.headers.get(headers.WAITED_MS, ""))
        return None if held_ms is None else min(held_ms / 1000, self.latency_s)

    @property
    def latency_s(self) -> float:
        return self.ended_s - self.sent_s

    @property
    def ttft_s(self) -> float | None:
        return self.first_token_s - self.sent_s if self.is_streamed and self.first_token_s else None

    @property
    def time_to_content_s(self) -> float | None:
        return self.first_content_s - self.sent_s if self.is_streamed and self.first_content_s else None

    @property
    def tpot_s(self) -> float | None:
        """It counts the tokens after the first chunk. Those that came in one piece say nothing about their pace."""
        span_s = (self.last_token_s or 0) - (self.first_token_s or 0)
        if not (span_s > 0 and self._opening and self.output_tokens):
            return None
        later_tokens = self.output_tokens - self._tokens_in(self._opening, self.output_tokens)
        return span_s / later_tokens if later_tokens > 0 else None

    def _tokens_in(self, opening: _AnswerProgress, output_tokens: int) -> int:
        """Returns how many tokens came together with the first."""
        if 0 < opening.tokens < output_tokens:
            return opening.tokens
        # With only text to go by, a chunk has its share of the characters, and every chunk has a token.
        by_share = round(output_tokens * opening.characters / max(self._characters, 1))
        most = output_tokens - (len(self.chunks) - opening.chunks)
        return max(1, min(max(by_share, opening.chunks), most))

    def take(self, payload: bytes, now_s: float) -> None:
        """Reads one event of a stream, or else the whole answer."""
        event = self.api.read_event(payload) if self.is_streamed else self.api.read_answer(payload)
        has_tokens = self._take_repeated(event) if self.api is GENERATE else self._take_output(event, now_s)
        if event.usage:
            has_tokens |= self._take_usage(event.usage, event.is_opening)
        if has_tokens:
            self._note_tokens(now_s)
        if event.failure:
            self.error = self.error or str(event.failure)
        if event.finish_reason:
            self.finish_reason = event.finish_reason
        # Chunks in mid-answer are most of a replay's work, and are decoded only once.
        if self.finish_reason or not event.has_token:
            self._take_extras(_decode_extras(payload))

    def _take_output(self, event: Event, now_s: float) -> bool:
        """Returns whether it brought tokens."""
        if event.text:
            self._characters += len(event.text)
            self.content.append(event.text)
            self.first_content_s = self.first_content_s or now_s
        if event.reasoning:
            self._characters += len(event.reasoning)
            self.reasoning_characters += len(event.reasoning)
        if event.token_ids:
            self.token_ids += event.token_ids
        return event.has_token

    def _take_repeated(self, event: Event) -> bool:
        """Each event repeats the ids so far, unless the server was started with incremental output."""
        token_ids = event.token_ids or []
        if event.usage and event.usage.output_tokens == len(token_ids):
            token_ids = token_ids[len(self.token_ids) :]
        self.token_ids += token_ids
        return bool(token_ids)

    def _take_usage(self, usage: Usage, is_opening: bool) -> bool:
        """Returns whether a running count has grown, which alone shows a token that has no text."""
        if is_opening and self.first_token_s is None:
            # Its count of the output is a placeholder.
            usage = msgspec.structs.replace(usage, output_tokens=None)
        counted_before = self.usage.output_tokens
        self.usage = self.usage.merged(usage)
        return bool(counted_before) and self.usage.output_tokens != counted_before

    def _take_extras(self, extras: _EngineExtras) -> None:
        self.meta_info = extras.meta_info or self.meta_info
        self.kv_transfer_params = extras.kv_transfer_params or self.kv_transfer_params
        self.report = extras.warmturn or self.report

    def _note_tokens(self, now_s: float) -> None:
        if self.last_token_s is None:
            self.first_token_s = now_s
        elif now_s - self.last_token_s > (self.longest_chunk_gap_s or 0):
            self.longest_chunk_gap_s = now_s - self.last_token_s
        self.last_token_s = now_s
        self.chunks.append((now_s, self.output_tokens or 0))
        if now_s == self.first_token_s:
            self._opening = _AnswerProgress(self.output_tokens or 0, len(self.chunks), self._characters)


def _amount(text: str) -> float | None:
    """Returns a header's number, if it is a finite one and not negative."""
    try:
        amount = float(text)
    except ValueError:
        return None
    return amount if 0 <= amount < math.inf else None
