"""OpenAI's Responses."""

from typing import Any

import msgspec
from msgspec import Struct

from warmturn.wire import sse
from warmturn.wire.apis.base import Api, Event, TokenCount, Usage, UsageFields, failure_from
from warmturn.wire.apis.completions import CachedTokens
from warmturn.wire.errors import ApiError

# Engines send the first of these before they prefill.
_OPENING_EVENTS = (
    "response.created",
    "response.queued",
    "response.in_progress",
    "response.output_item.added",
    "response.content_part.added",
    "response.reasoning_part.added",
    "response.reasoning_summary_part.added",
)
_LAST_EVENTS = ("response.completed", "response.incomplete", "response.failed")
_FAILED_STATUSES = ("failed", "cancelled")


class _ResponsesUsage(UsageFields):
    input_tokens: TokenCount | None = None
    output_tokens: TokenCount | None = None
    input_tokens_details: CachedTokens | None = None

    def as_usage(self) -> Usage:
        details = self.input_tokens_details
        return Usage(self.input_tokens, self.output_tokens, details.cached_tokens if details else None)


class _OutputPart(Struct, gc=False):
    text: str | None = None


class _OutputItem(Struct, gc=False):
    type: str | None = None
    content: list[_OutputPart] | None = None


class _ResponseObject(Struct, gc=False):
    id: str | None = None
    status: str | None = None
    output: list[_OutputItem] | None = None
    usage: _ResponsesUsage | None = None
    error: Any = None

    def text_of(self, item_type: str) -> str:
        items = [item for item in self.output or () if item.type == item_type]
        return "".join(part.text or "" for item in items for part in item.content or ())


class _ResponsesEvent(Struct, gc=False):
    type: str = ""
    response: _ResponseObject | None = None
    delta: Any = None
    error: Any = None


_decode_event = msgspec.json.Decoder(_ResponsesEvent).decode
_decode_response = msgspec.json.Decoder(_ResponseObject).decode


class Responses(Api):
    path = "/v1/responses"
    prompt_fields = ("tools", "instructions", "input")
    length_field = "max_output_tokens"
    opens_before_prefill = True
    usage_fields = _ResponsesUsage

    def read_event(self, payload: bytes) -> Event:
        if payload == sse.DONE:
            return Event()
        sent = _decode_event(payload)
        event = Event(is_opening=sent.type in _OPENING_EVENTS, is_last=sent.type in _LAST_EVENTS)
        if sent.type.endswith(".delta") and isinstance(sent.delta, str):
            event.has_token = True
            if sent.type == "response.output_text.delta":
                event.text = sent.delta
            elif sent.type.startswith("response.reasoning"):
                event.reasoning = sent.delta
        if sent.response:
            event.response_id = sent.response.id
            if event.is_last:
                _add_ending(event, sent.response)
        if sent.error:
            event.failure = failure_from(sent.error)
        elif sent.type == "error" or (sent.type == "response.failed" and not event.failure):
            event.failure = failure_from(msgspec.json.decode(payload))
        return event

    def read_answer(self, content: bytes) -> Event:
        response = _decode_response(content)
        event = Event(
            has_token=bool(response.output),
            is_last=True,
            text=response.text_of("message"),
            reasoning=response.text_of("reasoning"),
            response_id=response.id,
        )
        _add_ending(event, response)
        return event

    def error_event(self, error: ApiError) -> bytes:
        # The API's own error event is flat. Its clients look for the nested form.
        flat = {"type": "error", "code": "server_error", "message": str(error), "param": None}
        return b"event: error\n" + sse.encode_event(flat | error.body())


def _add_ending(event: Event, response: _ResponseObject) -> None:
    event.finish_reason = response.status
    if response.usage:
        event.usage = response.usage.as_usage()
    if response.error or response.status in _FAILED_STATUSES:
        event.failure = failure_from(response.error or f"The response has the status {response.status}")


RESPONSES = Responses()
