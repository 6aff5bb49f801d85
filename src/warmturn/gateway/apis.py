"""The APIs that pass through, as far as the router has to know them: lengths, usage, endings and errors."""

import operator
import re
from collections.abc import Callable
from dataclasses import dataclass
from functools import cache, partial

from warmturn.wire import sse
from warmturn.wire.errors import ApiError

_USAGE_BYTES = 2048
# A built-in worker sends it even where no usage was asked for.
_OUR_REPORT = b'"warmturn":'


@dataclass(frozen=True)
class Api:
    path: str
    # What limits the output. In `/generate` it stands inside `sampling_params`.
    length_field: str
    # How a whole stream ends. None where only the connection can tell.
    last_words: bytes | None
    error_event: Callable[[ApiError], bytes]
    error_body: Callable[[ApiError], object] = ApiError.body


def _anthropic_error(error: ApiError) -> object:
    kind = {401: "authentication_error", 429: "rate_limit_error"}.get(error.status, "invalid_request_error")
    return {"type": "error", "error": {"type": "api_error" if error.status >= 500 else kind, "message": str(error)}}


def _openai_event(error: ApiError) -> bytes:
    return sse.encode_event(error.body())


def _responses_event(error: ApiError) -> bytes:
    flat = {"type": "error", "code": "server_error", "message": str(error), "param": None}
    return b"event: error\n" + sse.encode_event(flat | error.body())


def _anthropic_event(error: ApiError) -> bytes:
    return b"event: error\n" + sse.encode_event(_anthropic_error(error))


GENERATE = Api("/generate", "max_new_tokens", sse.DONE, _openai_event)
MESSAGES = Api("/v1/messages", "max_tokens", b"message_stop", _anthropic_event, _anthropic_error)
APIS = {
    api.path: api
    for api in (
        Api("/v1/completions", "max_tokens", sse.DONE, _openai_event),
        Api("/v1/chat/completions", "max_tokens", sse.DONE, _openai_event),
        Api("/v1/responses", "max_output_tokens", None, _responses_event),
        MESSAGES,
        GENERATE,
    )
}


@dataclass(frozen=True, slots=True)
class Usage:
    """The one account of a turn, whichever API it came through."""

    prompt_tokens: int | None = None
    output_tokens: int | None = None
    cached_tokens: int | None = None

    @classmethod
    def read(cls, content: bytes) -> "Usage":
        """From an answer's bytes, unparsed. The real usage comes after anything that a tool call could imitate."""
        start = _start_of_usage(content)
        sections = [content[start : start + _USAGE_BYTES]] if start >= 0 else []
        if content.startswith(b"event: message_start"):
            sections.append(content[content.find(b'"usage"') :].partition(b"\n")[0])
        if not sections:
            return cls()

        def count(*names: bytes) -> int | None:
            found = (_count_of(name).search(section) for section in sections for name in names)
            return next((int(each[2]) for each in found if each), None)

        prompt_tokens, read_tokens = count(b"prompt_tokens", b"input_tokens"), count(b"cache_read_input_tokens")
        if prompt_tokens is not None and read_tokens is not None:
            # Anthropic's API counts the prompt in three parts.
            prompt_tokens += read_tokens + (count(b"cache_creation_input_tokens") or 0)
        cached_tokens = count(b"cached_tokens") if read_tokens is None else read_tokens
        if content.startswith(_OUR_REPORT, start):
            # Its counts are those of single legs.
            cached_tokens = None
        return cls(prompt_tokens, count(b"completion_tokens", b"output_tokens"), cached_tokens)


def with_cached_tokens(content: bytes, most_tokens: int) -> bytes:
    """In each line's usage. Anthropic's input tokens are those that were not cached, so they rise."""
    if b'"usage"' not in content:
        return content
    lines = []
    for line in content.splitlines(keepends=True):
        before, mark, usage = line.rpartition(b'"usage"')
        if mark:
            read = _count_of(b"cache_read_input_tokens").search(usage)
            excess = max(0, int(read[2]) - most_tokens) if read else 0
            usage = _changed(usage, b"cached_tokens", lambda count: min(count, most_tokens))
            usage = _changed(usage, b"cache_read_input_tokens", partial(operator.add, -excess))
            usage = _changed(usage, b"input_tokens", partial(operator.add, excess))
        lines.append(before + mark + usage)
    return b"".join(lines)


def _start_of_usage(content: bytes) -> int:
    for mark in (b'"usage":', b'"meta_info":', _OUR_REPORT):
        if (start := content.rfind(mark)) >= 0 and not content.startswith((b"null", b" null"), start + len(mark)):
            return start
    return -1


def _changed(usage: bytes, name: bytes, change: Callable[[int], int]) -> bytes:
    return _count_of(name).sub(lambda found: b"%s%d" % (found[1], change(int(found[2]))), usage, count=1)


@cache
def _count_of(name: bytes) -> re.Pattern[bytes]:
    # No request has more tokens than seven digits can say.
    return re.compile(rb'("%s":\s*)(\d{1,7})(?!\d)' % name)
