"""What a logged response says of its request, however a logger has wrapped the API's answer or events."""

import json
import re
from collections.abc import Callable, Iterator
from contextlib import suppress
from dataclasses import dataclass
from typing import Any

import msgspec

from warmturn.common.lines import USUAL_LIMIT
from warmturn.trace.model import MAX_REQUEST_TOKENS
from warmturn.wire.apis import CHAT, MESSAGES, RESPONSES, Event, Usage

# Where events and loggers keep the next level.
_WRAPPERS = ("response", "message", "data", "body", "body_raw", "chunks", "events")
_STATUS_FIELDS = ("status", "status_code", "statusCode", "http_status", "response_status")
_FAILED_STATES = ("error", "failed", "failure")
_FIRST_HTTP_ERROR = 400
_JSON_LINE = re.compile(r"^(?:data:)?[ \t]*(\{.*)", re.MULTILINE)


@dataclass(frozen=True, kw_only=True)
class LoggedOutcome:
    # The whole prompt, cached or not.
    input_tokens: int | None
    output_tokens: int | None
    cached_tokens: int | None
    response_id: str | None
    # False for an error, an embedding and a count of tokens.
    is_answer: bool


def outcome_of(response: object, stated: dict[str, Any]) -> LoggedOutcome:
    """`stated` is what the row itself says, such as a status or a usage. It overrides the response."""
    usage = Usage()
    response_id = None
    is_answer = not _is_logged_as_failed(stated)
    for logged, is_opening in _events(response):
        if _is_logged_as_failed(logged) or _is_other_service(logged) or _read(logged).failure:
            is_answer = False
        if isinstance(logged.get("id"), str) and not response_id:
            response_id = logged["id"]
        usage = usage.merged(_usage_in(logged.get("usage"), is_opening))
    stated_usage = _first_known(_usage_in(stated.get("usage")), _usage_in(stated))
    if stated_usage.prompt_tokens:
        # A logger's own count of the prompt need not agree with the response's parts of it.
        usage = Usage(output_tokens=usage.output_tokens)
    usage = _first_known(stated_usage, usage)
    return LoggedOutcome(
        input_tokens=usage.prompt_tokens,
        output_tokens=usage.output_tokens,
        cached_tokens=usage.cached_tokens,
        response_id=response_id,
        is_answer=is_answer,
    )


def _events(logged: object, is_opening: bool = False) -> Iterator[tuple[dict[str, Any], bool]]:
    """Yields every object that may hold a usage, and whether it is part of Anthropic's `message_start`."""
    if isinstance(logged, str):
        yield from _events(_decoded(logged), is_opening)
    elif isinstance(logged, list):
        for item in logged:
            yield from _events(item)
    elif isinstance(logged, dict):
        is_opening |= "message_start" in (logged.get("type"), logged.get("event"))
        yield logged, is_opening
        for name in _WRAPPERS:
            yield from _events(logged.get(name), is_opening)


def _decoded(text: str) -> object:
    """Decodes JSON, or server-sent events, or a chunk on each line."""
    USUAL_LIMIT.check(text.encode())
    with suppress(ValueError):
        return json.loads(text)
    events = []
    for line in _JSON_LINE.finditer(text):
        with suppress(ValueError):
            events.append(json.loads(line[1]))
    return events


def _read(logged: dict[str, Any]) -> Event:
    """Reads an object by the API whose shape it has. Loggers' wrappers have none, and say nothing."""
    kind = str(logged.get("type"))
    read: Callable[[bytes], Event]
    if "choices" in logged or logged.get("object") == "error":
        read = CHAT.read_event
    elif logged.get("object") == "response":
        read = RESPONSES.read_answer
    elif kind.startswith("response.") or kind == "error":
        # It reads the error event of Messages too.
        read = RESPONSES.read_event
    else:
        return Event()
    with suppress(msgspec.DecodeError):
        return read(json.dumps(logged).encode())
    return Event()


def _usage_in(logged: object, is_opening: bool = False) -> Usage:
    """Proxies that translate between APIs mix their names, so each API reads it."""
    if not isinstance(logged, dict):
        return Usage()
    try:
        readings = [api.read_usage(logged) for api in (CHAT, MESSAGES, RESPONSES)]
    except msgspec.ValidationError as error:
        raise ValueError(f"in `usage`, {error}") from error
    usage = _first_known(*map(_without_placeholders, readings))
    if max(usage.prompt_tokens or 0, usage.output_tokens or 0) > MAX_REQUEST_TOKENS:
        raise ValueError(f"in `usage`, a count is over the limit of {MAX_REQUEST_TOKENS} tokens")
    # At the opening, that is not yet the answer's length.
    return msgspec.structs.replace(usage, output_tokens=None) if is_opening else usage


def _without_placeholders(usage: Usage) -> Usage:
    """Proxies write 0 for what they do not know."""
    return usage if usage.prompt_tokens else Usage(output_tokens=usage.output_tokens or None)


def _first_known(*usages: Usage) -> Usage:
    """Takes each count from the first usage that has it."""
    merged = []
    for counts in zip(*map(msgspec.structs.astuple, usages), strict=True):
        merged.append(next((count for count in counts if count is not None), None))
    return Usage(*merged)


def _is_logged_as_failed(logged: dict[str, Any]) -> bool:
    statuses = [str(logged[name])[:20].lower() for name in _STATUS_FIELDS if logged.get(name)]
    codes = [int(status[:3]) for status in statuses if status[:3].isdecimal()]
    return (
        bool(logged.get("error"))
        or any(status in _FAILED_STATES for status in statuses)
        or any(code >= _FIRST_HTTP_ERROR for code in codes)
    )


def _is_other_service(event: dict[str, Any]) -> bool:
    return event.get("object") in ("embedding", "response.input_tokens") or event.keys() == {"input_tokens"}
