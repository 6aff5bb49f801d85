"""The APIs that pass through, as far as the router has to know them: lengths, usage, endings and errors."""

import re
from collections.abc import Callable
from dataclasses import dataclass

from warmturn.wire import sse
from warmturn.wire.errors import ApiError

_COUNT = re.compile(rb"\s*(\d{1,12})")
_CACHED_COUNT = re.compile(rb'("cached_tokens":\s*)(\d{1,12})')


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
        """From an answer's bytes, unparsed. Generated text cannot imitate a field, since its quotes are escaped."""
        read_tokens = _last_count(content, b'"cache_read_input_tokens":')
        prompt_tokens = _last_count(content, b'"prompt_tokens":', b'"input_tokens":')
        if prompt_tokens is not None and read_tokens is not None:
            # Anthropic's API counts the prompt in three parts.
            prompt_tokens += read_tokens + (_last_count(content, b'"cache_creation_input_tokens":') or 0)
        return cls(
            prompt_tokens,
            _last_count(content, b'"completion_tokens":', b'"output_tokens":'),
            _last_count(content, b'"cached_tokens":') if read_tokens is None else read_tokens,
        )


def with_cached_tokens(content: bytes, most_tokens: int) -> bytes:
    return _CACHED_COUNT.sub(lambda found: b"%s%d" % (found[1], min(int(found[2]), most_tokens)), content)


def _last_count(content: bytes, *names: bytes) -> int | None:
    for name in names:
        if (start := content.rfind(name)) >= 0 and (found := _COUNT.match(content, start + len(name))):
            return int(found[1])
    return None
