"""What each API is asked: what the model sees, which event is the first token, what the usage is, and if it failed."""

import re
from abc import ABC, abstractmethod
from typing import Annotated, Any

import msgspec
from msgspec import Meta, Struct

from warmturn.wire import sse
from warmturn.wire.bodies import Fields, count_in
from warmturn.wire.errors import ApiError

TokenCount = Annotated[int, Meta(ge=0, lt=2**53)]

# An engine that gives a request up may say so only in its reason for finishing.
FAILED_FINISH_REASONS = ("abort", "error")

_STATUS_OF_ERROR_TYPE = {
    "BadRequestError": 400,
    "invalid_request_error": 400,
    "invalid_prompt": 400,
    "context_length_exceeded": 400,
    "authentication_error": 401,
    "permission_error": 403,
    "not_found_error": 404,
    "request_too_large": 413,
    "rate_limit_error": 429,
    "rate_limit_exceeded": 429,
    "overloaded_error": 503,
}
# In a stream of Responses, SGLang calls every error a `server_error`. These say that the prompt is too long.
_TOO_LONG = re.compile(r"(Input length|The input) \(\d+ tokens\) (exceeds|is longer)|Requested token count exceeds")


class Usage(Struct, frozen=True, gc=False):
    """The one account of a turn, whichever API it came through. The prompt includes its cached tokens."""

    prompt_tokens: int | None = None
    output_tokens: int | None = None
    cached_tokens: int | None = None

    def merged(self, later: "Usage | None") -> "Usage":
        """A stream may give its usage in parts. Prompt and output only grow, and a later part may leave some out."""
        if later is None:
            return self
        is_same_prompt = later.prompt_tokens == self.prompt_tokens and later.cached_tokens == self.cached_tokens
        if is_same_prompt and (later.output_tokens or 0) > (self.output_tokens or 0):
            # A running count, which comes with every token.
            return later
        # Some servers write 0 for all that they leave out.
        lacks_cached = later.cached_tokens is None or later.prompt_tokens == 0
        return Usage(
            prompt_tokens=_larger(self.prompt_tokens, later.prompt_tokens),
            output_tokens=_larger(self.output_tokens, later.output_tokens),
            cached_tokens=self.cached_tokens if lacks_cached else later.cached_tokens,
        )


class UsageFields(Struct, gc=False):
    """One API's names for the counts."""

    def as_usage(self) -> Usage:
        raise NotImplementedError


class Event(Struct, kw_only=True, gc=False):
    """What one event of a stream says, or a whole answer."""

    # It may be sent before the prompt is computed, so it does not show that the worker can answer.
    is_opening: bool = False
    # It holds something generated: text, reasoning, a tool call or token ids.
    has_token: bool = False
    is_last: bool = False
    text: str = ""
    reasoning: str = ""
    token_ids: list[int] | None = None
    finish_reason: str | None = None
    usage: Usage | None = None
    failure: ApiError | None = None
    # The name under which the worker may have stored the answer.
    response_id: str | None = None


class Api(ABC):
    """Its readers raise `msgspec.DecodeError` for what is not this API's JSON."""

    path: str
    # What the model sees, in the order in which chat templates place it.
    prompt_fields: tuple[str, ...]
    # What limits the output.
    length_field: str
    usage_fields: type[UsageFields]
    # Its streams carry usage only if `stream_options` asks for it.
    has_optional_usage = False
    # Engines send its opening events at once, and the other APIs' when they have begun to generate.
    opens_before_prefill = False

    @abstractmethod
    def read_event(self, payload: bytes) -> Event:
        """`payload` is what follows `data:`."""

    def read_answer(self, content: bytes) -> Event:
        """An answer that is not streamed. In most APIs it has the shape of an event."""
        event = self.read_event(content)
        event.is_last = True
        return event

    def read_usage(self, logged: object) -> Usage:
        """A usage object from a request log, whose numbers may be strings."""
        return msgspec.convert(logged, self.usage_fields, strict=False).as_usage()

    def max_output_tokens(self, fields: Fields) -> int | None:
        return count_in(fields, self.length_field)

    def error_body(self, error: ApiError) -> object:
        return error.body()

    def error_event(self, error: ApiError) -> bytes:
        return sse.encode_event(self.error_body(error))


def failure_from(error: Any) -> ApiError:
    """Reads any API's error object. An error that names no cause is the worker's fault."""
    if not isinstance(error, dict):
        return ApiError(str(error), status=502)
    message = str(error.get("message") or "The worker reported an error")
    for cause in (error.get("code"), error.get("status_code"), error.get("type")):
        if isinstance(cause, int) and 400 <= cause < 600:
            return ApiError(message, status=cause)
        if isinstance(cause, str) and cause in _STATUS_OF_ERROR_TYPE:
            return ApiError(message, status=_STATUS_OF_ERROR_TYPE[cause])
    return ApiError(message, status=400 if _TOO_LONG.match(message) else 502)


def _larger(earlier: int | None, later: int | None) -> int | None:
    if earlier is None:
        return later
    if later is None:
        return earlier
    return max(earlier, later)
