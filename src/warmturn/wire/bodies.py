"""JSON request bodies: whole, or split into top-level fields whose bytes stay as they came."""

import re
from collections.abc import Mapping
from typing import TypeAlias, TypeVar

import msgspec

from warmturn.wire.errors import ApiError

MAX_BODY_BYTES = 64 * 2**20
_LONG_FIELD_BYTES = 2**16

# All that msgspec raises for bytes that it cannot decode.
UNREADABLE = (msgspec.DecodeError, UnicodeDecodeError, RecursionError)

Fields: TypeAlias = dict[str, msgspec.Raw]
Buffers: TypeAlias = list[bytes | memoryview]
Body = TypeVar("Body")


def decode_body(content: bytes | memoryview | msgspec.Raw, kind: type[Body]) -> Body:
    try:
        return msgspec.json.decode(content, type=kind)
    except msgspec.ValidationError as error:
        # msgspec names the field nowhere but in its message.
        field = re.search(r"(?:`\$\.|field `)(\w+)", str(error))
        raise ApiError(f"Invalid request: {error}", param=field[1] if field else None) from error
    except (msgspec.DecodeError, UnicodeDecodeError) as error:
        raise ApiError(f"The body is not valid JSON: {error}") from error
    except RecursionError as error:
        raise ApiError("The body is nested too deeply") from error


def decode_or_none(content: bytes | None, kind: type[Body]) -> Body | None:
    """For a page that another server may lack, or may spell in a way that we do not know."""
    try:
        return msgspec.json.decode(content or b"", type=kind)
    except UNREADABLE:
        return None


def split_fields(content: bytes | memoryview | msgspec.Raw) -> Fields:
    return decode_body(content, Fields)


def fields_within(fields: Fields, name: str) -> Fields:
    """The fields of a nested object. Empty if it is absent, or is no object."""
    if name in fields and opens_with(fields[name], b"{"):
        return split_fields(fields[name])
    return {}


def text_in(fields: Fields, name: str) -> str | None:
    """None for a field of another type too, which is left for the worker to refuse."""
    if name in fields and opens_with(fields[name], b'"'):
        return decode_body(fields[name], str)
    return None


def count_in(fields: Fields, name: str) -> int | None:
    """None unless it is a whole number of at most nine digits."""
    digits = bytes(fields.get(name, b""))
    return int(digits) if digits.isdigit() and len(digits) < 10 else None


def is_true(fields: Fields, name: str) -> bool:
    return name in fields and fields[name] == msgspec.Raw(b"true")


def is_given(fields: Fields, name: str) -> bool:
    """Null counts as absent."""
    return name in fields and not opens_with(fields[name], b"n")


def opens_with(value: msgspec.Raw, character: bytes) -> bool:
    """A JSON value's first character tells its type, without decoding it."""
    return memoryview(value)[0] == character[0]


def encode_fields(fields: Mapping[str, object]) -> Buffers:
    """A body in pieces, so that its long fields are not copied."""
    long = {name: raw for name, raw in fields.items() if isinstance(raw, msgspec.Raw) and len(raw) > _LONG_FIELD_BYTES}
    short = msgspec.json.encode({name: value for name, value in fields.items() if name not in long})
    # The long fields go after the short ones, before the closing brace.
    pieces: Buffers = [short[:-1]]
    separator = b"" if len(long) == len(fields) else b","
    for name, raw in long.items():
        pieces += [separator + msgspec.json.encode(name) + b":", memoryview(raw)]
        separator = b","
    return [*pieces, b"}"]


def body_too_large() -> ApiError:
    return ApiError(f"The body is larger than {MAX_BODY_BYTES >> 20} MiB", status=413)
