"""A request's prompt as a chain of keys, with no tokenizer.

Two prompts share their leading keys as far as the model would see the same in both. A turn repeats nearly all of the
one before it, so each message is parsed once and then known by the digest of its bytes.
"""

from array import array
from collections.abc import Sequence
from itertools import groupby
from typing import Any

import numpy as np
import xxhash
from msgspec import Raw, Struct
from numpy.typing import NDArray

from warmturn.common.chains import CHAIN_PART_BYTES, KeyChain, chain_of_bytes, chain_of_digests
from warmturn.wire.apis.base import Api
from warmturn.wire.apis.content import NamedAttachment, visible_content
from warmturn.wire.bodies import Fields, decode_body, is_given, opens_with
from warmturn.wire.errors import ApiError

# Each parsed value costs memory and time, whatever its bytes. Commas stand for values, as they are quick to count.
MAX_COMMAS = 2**21

# A long message is cut into such parts, so that what comes before a change in it still matches.
_MESSAGE_PART_BYTES = 512
_MESSAGE_LISTS = ("messages", "input")
_PLAIN_FIELDS = ("prompt", "text", "input_ids")
_SALT_FIELDS = ("cache_salt", "extra_key")
_GENERATE_ATTACHMENTS = ("image_data", "audio_data", "video_data")
_MEMO_GENERATION_BYTES = 16 * 2**20
_MEMO_ENTRY_BYTES = 150


class PromptParts(Struct, frozen=True, kw_only=True):
    keys: KeyChain
    # Up to the end of each key's part.
    text_bytes: NDArray[Any]
    attachments: NDArray[Any]
    # Of the whole prompt. A plain one may end in less than a part, which has no key.
    total_text_bytes: int
    total_attachments: int = 0
    has_named_attachments: bool = False
    # For a prompt of token ids.
    exact_tokens: int | None = None
    # The digests of the messages that were new to its reader.
    learnt: Sequence[int] = ()


class PromptReader:
    def __init__(self) -> None:
        # From the digest of a message's bytes to its parts. What has not been used for a generation is forgotten.
        self._memo: dict[int, bytes] = {}
        self._older_memo: dict[int, bytes] = {}
        self._memo_bytes = 0

    def read(self, api: Api, fields: Fields, salt: bytes = b"") -> PromptParts:
        """Prompts with different salts share no key."""
        salts = [bytes(fields[name]) for name in _SALT_FIELDS if is_given(fields, name)]
        seed = xxhash.xxh3_64_intdigest(b"".join([salt, *salts]))
        given = [name for name in api.prompt_fields if is_given(fields, name)]
        if given and given[0] in _PLAIN_FIELDS:
            return _read_plain(fields[given[0]], fields, seed)
        packed: list[bytes] = []
        learnt: list[int] = []
        for name in given:
            _require_few_values(fields[name])
            if name in _MESSAGE_LISTS and opens_with(fields[name], b"["):
                packed += self._read_messages(decode_body(fields[name], list[Raw]), learnt)
            else:
                packed += self._read_messages([fields[name]], learnt)
        return _chained(packed, seed, learnt)

    def forget(self, prompt: PromptParts) -> None:
        """Drops the messages that this prompt added, so that a flood of refused prompts leaves nothing behind."""
        for digest in prompt.learnt:
            if (parts := self._memo.pop(digest, None)) is not None:
                self._memo_bytes -= len(parts) + _MEMO_ENTRY_BYTES

    def _read_messages(self, messages: list[Raw], learnt: list[int]) -> list[bytes]:
        digests = list(map(xxhash.xxh3_64_intdigest, messages))
        known = map(self._memo.get, digests)
        return [parts or self._learn(digests[index], messages[index], learnt) for index, parts in enumerate(known)]

    def _learn(self, digest: int, message: Raw, learnt: list[int]) -> bytes:
        parts = self._older_memo.get(digest) or _parts_of(message)
        if self._memo_bytes > _MEMO_GENERATION_BYTES:
            self._older_memo = self._memo
            self._memo = {}
            self._memo_bytes = 0
        self._memo[digest] = parts
        learnt.append(digest)
        self._memo_bytes += len(parts) + _MEMO_ENTRY_BYTES
        return parts


def _chained(packed: list[bytes], seed: int, learnt: list[int]) -> PromptParts:
    """`packed` has what `_parts_of` gave for each message."""
    parts = np.frombuffer(b"".join(packed), np.uint64).reshape(-1, 4)
    totals = parts.cumsum(axis=0)
    _, text_bytes, attachments, named_attachments = totals[-1].tolist() if len(parts) else (0, 0, 0, 0)
    return PromptParts(
        keys=chain_of_digests(parts[:, 0], seed),
        text_bytes=totals[:, 1],
        attachments=totals[:, 2],
        total_text_bytes=text_bytes,
        total_attachments=attachments,
        has_named_attachments=named_attachments > 0,
        learnt=learnt,
    )


def _parts_of(message: Raw) -> bytes:
    """Four numbers for each part: its digest, its bytes of text, its attachments, and those of them with a name."""
    try:
        pieces = list(visible_content(decode_body(message, object)))
    except RecursionError as error:
        raise ApiError("The body is nested too deeply") from error
    parts: list[int] = []
    for kind, run in groupby(pieces, type):
        if kind is not bytes:
            for digest in run:
                parts += int(digest), 0, 1, kind is NamedAttachment
            continue
        text = b"\n".join(run)  # type: ignore[arg-type]
        for start in range(0, len(text), _MESSAGE_PART_BYTES):
            part = text[start : start + _MESSAGE_PART_BYTES]
            parts += xxhash.xxh3_64_intdigest(part), len(part), 0, 0
    return array("Q", parts).tobytes()


def _read_plain(prompt: Raw, fields: Fields, seed: int) -> PromptParts:
    """The next turn goes on in the middle of a part, so only whole parts have keys."""
    exact_tokens = None
    if opens_with(prompt, b'"'):
        content = decode_body(prompt, str).encode()
    else:
        # Token ids, which are counted by their commas and not decoded.
        content = bytes(prompt).translate(None, b"[] \t\r\n")
        if content[:1].isdigit():
            exact_tokens = content.count(b",") + 1
    attachment_count = 0
    for name in _GENERATE_ATTACHMENTS:
        if is_given(fields, name):
            # Where the text refers to them is not known, so they come first.
            seed = xxhash.xxh3_64_intdigest(fields[name], seed)
            attachment_count += _element_count(fields[name])
    keys = chain_of_bytes(content, seed)
    return PromptParts(
        keys=keys,
        text_bytes=np.arange(1, len(keys) + 1) * CHAIN_PART_BYTES,
        attachments=np.full(len(keys), attachment_count),
        total_text_bytes=len(content),
        total_attachments=attachment_count,
        exact_tokens=exact_tokens,
    )


def _element_count(value: Raw) -> int:
    _require_few_values(value)
    return len(decode_body(value, list[Raw])) if opens_with(value, b"[") else 1


def _require_few_values(value: Raw) -> None:
    if len(value) > MAX_COMMAS and np.count_nonzero(np.frombuffer(value, np.uint8) == ord(",")) > MAX_COMMAS:
        raise ApiError(f"The prompt has more than {MAX_COMMAS} commas", status=413)
