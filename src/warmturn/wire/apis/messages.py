"""Anthropic's Messages."""

from typing import Any

import msgspec
from msgspec import Struct

from warmturn.wire import sse
from warmturn.wire.apis.base import Api, Event, TokenCount, Usage, UsageFields, failure_from
from warmturn.wire.errors import ApiError

_OPENING_EVENTS = ("message_start", "ping", "content_block_start")
_ERROR_TYPES = {
    401: "authentication_error",
    403: "permission_error",
    404: "not_found_error",
    413: "request_too_large",
    429: "rate_limit_error",
}


class _AnthropicUsage(UsageFields):
    input_tokens: TokenCount | None = None
    output_tokens: TokenCount | None = None
    cache_read_input_tokens: TokenCount | None = None
    cache_creation_input_tokens: TokenCount | None = None

    def as_usage(self) -> Usage:
        """The prompt is counted in three parts."""
        parts = (self.input_tokens, self.cache_read_input_tokens, self.cache_creation_input_tokens)
        given = [tokens for tokens in parts if tokens is not None]
        return Usage(sum(given) if given else None, self.output_tokens, self.cache_read_input_tokens)


class _ContentBlock(Struct, gc=False):
    """A content block, or a delta to a block or to the message."""

    text: str | None = None
    thinking: str | None = None
    stop_reason: str | None = None


class _AnthropicMessage(Struct, gc=False):
    content: list[_ContentBlock] | None = None
    stop_reason: str | None = None
    usage: _AnthropicUsage | None = None
    error: Any = None


class _AnthropicEvent(Struct, gc=False):
    type: str | None = None
    message: _AnthropicMessage | None = None
    delta: _ContentBlock | None = None
    usage: _AnthropicUsage | None = None
    error: Any = None


_decode_event = msgspec.json.Decoder(_AnthropicEvent).decode
_decode_message = msgspec.json.Decoder(_AnthropicMessage).decode


class Messages(Api):
    path = "/v1/messages"
    prompt_fields = ("tools", "system", "messages")
    length_field = "max_tokens"
    usage_fields = _AnthropicUsage

    def read_event(self, payload: bytes) -> Event:
        if payload == sse.DONE:
            # Some releases of vLLM send it after `message_stop`.
            return Event()
        sent = _decode_event(payload)
        event = Event(
            is_opening=sent.type in _OPENING_EVENTS,
            has_token=sent.type == "content_block_delta",
            is_last=sent.type == "message_stop",
        )
        if sent.delta:
            event.text = sent.delta.text or ""
            event.reasoning = sent.delta.thinking or ""
            event.finish_reason = sent.delta.stop_reason
        # `message_start` has it within the message, and `message_delta` beside it.
        usage = sent.message.usage if sent.message else sent.usage
        if usage:
            event.usage = usage.as_usage()
        if sent.error:
            event.failure = failure_from(sent.error)
        return event

    def read_answer(self, content: bytes) -> Event:
        message = _decode_message(content)
        blocks = message.content or []
        return Event(
            has_token=bool(blocks),
            is_last=True,
            text="".join(block.text or "" for block in blocks),
            reasoning="".join(block.thinking or "" for block in blocks),
            finish_reason=message.stop_reason,
            usage=message.usage.as_usage() if message.usage else None,
            failure=failure_from(message.error) if message.error else None,
        )

    def error_body(self, error: ApiError) -> object:
        kind = "api_error" if error.status >= 500 else _ERROR_TYPES.get(error.status, "invalid_request_error")
        return {"type": "error", "error": {"type": kind, "message": str(error)}}

    def error_event(self, error: ApiError) -> bytes:
        return b"event: error\n" + super().error_event(error)


MESSAGES = Messages()
