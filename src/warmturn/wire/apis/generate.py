"""SGLang's `/generate`."""

from typing import Any

import msgspec
from msgspec import Struct

from warmturn.wire import sse
from warmturn.wire.apis.base import (
    FAILED_FINISH_REASONS,
    Api,
    Event,
    TokenCount,
    Usage,
    UsageFields,
    failure_from,
)
from warmturn.wire.bodies import Fields, count_in, fields_within


class _GenerationCounts(UsageFields):
    prompt_tokens: TokenCount | None = None
    completion_tokens: TokenCount | None = None
    cached_tokens: TokenCount | None = None
    finish_reason: dict[str, Any] | None = None

    def as_usage(self) -> Usage:
        return Usage(self.prompt_tokens, self.completion_tokens, self.cached_tokens)


class _Generated(Struct, gc=False):
    text: str | None = None
    output_ids: list[int] | None = None
    meta_info: _GenerationCounts | None = None
    error: Any = None


_decode = msgspec.json.Decoder(_Generated).decode


class Generate(Api):
    """Each event repeats the text and the ids so far, unless the server was started with incremental output."""

    path = "/generate"
    prompt_fields = ("text", "input_ids")
    # Within `sampling_params`.
    length_field = "max_new_tokens"
    usage_fields = _GenerationCounts

    def read_event(self, payload: bytes) -> Event:
        if payload == sse.DONE:
            return Event(is_last=True)
        generated = _decode(payload)
        event = Event(text=generated.text or "", token_ids=generated.output_ids)
        event.has_token = bool(event.text or event.token_ids)
        if generated.error:
            event.failure = failure_from(generated.error)
        if counts := generated.meta_info:
            event.usage = counts.as_usage()
            if counts.finish_reason:
                event.finish_reason = str(counts.finish_reason.get("type"))
            if event.finish_reason in FAILED_FINISH_REASONS:
                event.failure = failure_from(counts.finish_reason)
        return event

    def max_output_tokens(self, fields: Fields) -> int | None:
        return count_in(fields_within(fields, "sampling_params"), self.length_field)


GENERATE = Generate()
