"""OpenAI's completions, whose answers have the same frame as its chat completions."""

from typing import Any

import msgspec
from msgspec import Struct

from warmturn.wire import sse
from warmturn.wire.apis.base import FAILED_FINISH_REASONS, Api, Event, TokenCount, Usage, UsageFields, failure_from


class _ChatMessage(Struct, gc=False):
    content: str | None = None
    reasoning: str | None = None
    reasoning_content: str | None = None
    tool_calls: list[msgspec.Raw] | None = None


class _OpenAiChoice(Struct, gc=False):
    text: str | None = None
    delta: _ChatMessage | None = None
    message: _ChatMessage | None = None
    token_ids: list[int] | None = None
    finish_reason: str | None = None


class CachedTokens(Struct, gc=False):
    cached_tokens: TokenCount | None = None


class _OpenAiUsage(UsageFields):
    prompt_tokens: TokenCount | None = None
    completion_tokens: TokenCount | None = None
    prompt_tokens_details: CachedTokens | None = None

    def as_usage(self) -> Usage:
        details = self.prompt_tokens_details
        return Usage(self.prompt_tokens, self.completion_tokens, details.cached_tokens if details else None)


class _Completion(Struct, gc=False):
    choices: list[_OpenAiChoice] | None = None
    usage: _OpenAiUsage | None = None
    error: Any = None
    # SGLang's errors may be flat.
    object: str | None = None


_decode = msgspec.json.Decoder(_Completion).decode
_NO_MESSAGE = _ChatMessage()


class Completions(Api):
    path = "/v1/completions"
    prompt_fields: tuple[str, ...] = ("prompt",)
    length_field = "max_tokens"
    usage_fields = _OpenAiUsage
    has_optional_usage = True

    def read_event(self, payload: bytes) -> Event:
        if payload == sse.DONE:
            return Event(is_last=True)
        completion = _decode(payload)
        event = Event()
        for choice in completion.choices or ():
            _add_choice(event, choice)
        if completion.usage:
            event.usage = completion.usage.as_usage()
        if completion.error:
            event.failure = failure_from(completion.error)
        elif completion.object == "error":
            event.failure = failure_from(msgspec.json.decode(payload))
        elif event.finish_reason in FAILED_FINISH_REASONS:
            event.failure = failure_from(f"The answer was cut short, with the reason {event.finish_reason}")
        return event


def _add_choice(event: Event, choice: _OpenAiChoice) -> None:
    message = choice.delta or choice.message or _NO_MESSAGE
    event.text += choice.text or message.content or ""
    event.reasoning += message.reasoning or message.reasoning_content or ""
    if choice.token_ids:
        event.token_ids = (event.token_ids or []) + choice.token_ids
    event.finish_reason = choice.finish_reason or event.finish_reason
    if event.text or event.reasoning or event.token_ids or message.tool_calls:
        event.has_token = True
    # A chat stream opens with the role alone.
    event.is_opening = choice.delta is not None and not (event.has_token or event.finish_reason)


COMPLETIONS = Completions()
