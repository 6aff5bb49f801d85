"""A logged request's prompt, as hashes and estimated lengths."""

from array import array
from dataclasses import dataclass
from typing import Annotated, Any

from msgspec import Meta, Struct

from warmturn.common.chains import ATTACHMENT_TOKENS, CHAIN_PART_BYTES, TEXT_BYTES_PER_TOKEN, KeyChain, chain_of_bytes
from warmturn.trace.model import MAX_REQUEST_TOKENS
from warmturn.wire.apis.content import Attachment, visible_content

_TokenId = Annotated[int, Meta(ge=0, lt=2**31)]


class LoggedBody(Struct, kw_only=True):
    tools: Any = None
    system: Any = None
    instructions: Any = None
    messages: list[Any] | None = None
    input: str | list[Any] | None = None
    # Completions takes a list of prompts too, which count as one.
    prompt: str | list[_TokenId | str | list[_TokenId]] | None = None
    max_tokens: int | None = None
    max_completion_tokens: int | None = None
    max_output_tokens: int | None = None
    # With either, the server has the history, and `input` is only what the turn adds.
    previous_response_id: str | None = None
    conversation: Any = None

    @property
    def has_prompt(self) -> bool:
        return bool(self.content or self.previous_response_id)

    @property
    def content(self) -> list[Any]:
        if self.prompt and not (self.messages or self.input):
            return [self.prompt]
        given = self.messages or self.input or []
        return [given] if isinstance(given, str) else given


@dataclass(frozen=True)
class HashedPrompt:
    keys: KeyChain
    # With the padding between parts, in blocks.
    block_count: float
    estimated_tokens: int
    # Without the tools and instructions.
    content_tokens: int
    # The estimated length of each of the assistant's messages, by the last key of the prompt that it answered.
    answer_tokens: dict[int, int]


def hashed_prompt(body: LoggedBody) -> HashedPrompt:
    content = _parts(body.content)
    if isinstance(body.prompt, list) and body.prompt:
        content = [(False, b"".join(map(_bytes_of, body.prompt)) or b" ")]
    # In the order of chat templates.
    parts = _parts([body.tools, body.system, body.instructions]) + content
    if not parts:
        # Even an empty prompt needs a key.
        parts = [(False, b" ")]
    # Each part fills whole blocks, so that a prompt's end is a block's end.
    padded = [text + bytes(-len(text) % CHAIN_PART_BYTES) for _, text in parts]
    if body.prompt and len(parts[-1][1]) > CHAIN_PART_BYTES:
        # The next turn goes on in the middle of this part.
        padded[-1] = parts[-1][1]
    keys = chain_of_bytes(b"".join(padded))
    answer_tokens = {}
    blocks_before = 0
    for (is_answer, text), blocks in zip(parts, padded, strict=True):
        if is_answer and blocks_before:
            answer_tokens[keys[blocks_before - 1].item()] = _estimated_tokens(len(text))
        blocks_before += len(blocks) // CHAIN_PART_BYTES
    return HashedPrompt(
        keys=keys,
        block_count=sum(map(len, padded)) / CHAIN_PART_BYTES,
        estimated_tokens=sum(_estimated_tokens(len(text)) for _, text in parts),
        content_tokens=sum(_estimated_tokens(len(text)) for _, text in content),
        answer_tokens=answer_tokens,
    )


def _bytes_of(piece: int | str | list[int]) -> bytes:
    """At four bytes each, token ids need no estimate."""
    if isinstance(piece, str):
        return piece.encode()
    return array("i", piece if isinstance(piece, list) else [piece]).tobytes()


def _parts(values: list[Any]) -> list[tuple[bool, bytes]]:
    """Returns the text of each value that is not empty, after whether it is the assistant's."""
    parts = []
    # Counted as it grows, since a line of tiny attachments stands for far more than its size.
    room_bytes = 2 * MAX_REQUEST_TOKENS * TEXT_BYTES_PER_TOKEN
    for value in values:
        text = bytearray()
        for piece in visible_content(value):
            text += _stand_in_for(piece) if isinstance(piece, Attachment) else piece
            text += b"\n"
            if len(text) > room_bytes:
                raise ValueError(f"the prompt is over the limit of {MAX_REQUEST_TOKENS} tokens")
        room_bytes -= len(text) + CHAIN_PART_BYTES
        if len(text) > 1:
            parts.append((isinstance(value, dict) and value.get("role") == "assistant", bytes(text[:-1])))
    return parts


def _stand_in_for(attachment: Attachment) -> bytes:
    """Returns text of about as many tokens."""
    return (b"%016x" % attachment).ljust(ATTACHMENT_TOKENS * TEXT_BYTES_PER_TOKEN)


def _estimated_tokens(byte_count: int) -> int:
    return -(-byte_count // TEXT_BYTES_PER_TOKEN)
