"""What `route --record` writes: a header at each start, then a line for each turn. It holds no text."""

from typing import Final

from msgspec import Struct

FORMAT_NAME: Final = "warmturn-served"
FORMAT_VERSION = 1
KEY_BYTES = 8


class ServedHeader(Struct, frozen=True, tag_field="format", tag=FORMAT_NAME):
    format_version: int


class ServedTurn(Struct, frozen=True, omit_defaults=True, tag_field="format", tag="turn"):
    arrival_unix: float
    duration_s: float
    session: str
    input_length: int
    output_length: int
    # The prompt is cut into `block_count` equal blocks. Those before `first_block` came in earlier lines, and are
    # named by the first key here. Each key is a salted hash of a block and all before it.
    block_count: float
    first_block: int
    keys: bytes
    cached_tokens: int | None = None
    # The engine reported no usage.
    is_estimated: bool = False
    # For which its client had been waiting by `arrival_unix`, when it was routed. That includes any earlier tries.
    waited_s: float = 0.0
    # The base model, as its workers name it.
    model: str | None = None
