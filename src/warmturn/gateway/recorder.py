"""Served traffic as a trace: lengths, times and salted hashes. The salt is never written down."""

import hashlib
import logging
import secrets
import time
from collections import OrderedDict
from collections.abc import Hashable
from pathlib import Path

import msgspec
import numpy as np

from warmturn.common.chains import ATTACHMENT_TOKENS, TEXT_BYTES_PER_TOKEN
from warmturn.common.errors import require
from warmturn.common.files import prepare_to_write
from warmturn.gateway.parsing import ParsedRequest
from warmturn.routing.turn import Turn
from warmturn.wire.apis import Usage
from warmturn.wire.served import FORMAT_VERSION, KEY_BYTES, ServedHeader, ServedTurn

log = logging.getLogger(__name__)

# About 32 tokens of text.
_BLOCK_BYTES = 128
_ATTACHMENT_BYTES = ATTACHMENT_TOKENS * TEXT_BYTES_PER_TOKEN
# Clients retry within 75 s. A prompt that comes again later than this was sent by its user.
_LONGEST_RETRY_GAP_S = 120.0
_MAX_UNSERVED = 20_000
_HEADER = msgspec.json.encode(ServedHeader(FORMAT_VERSION))


class _Tries(msgspec.Struct, frozen=True, gc=False):
    first_arrived_s: float
    last_ended_s: float


class Recorder:
    def __init__(self, path: Path) -> None:
        prepare_to_write(path)
        self._salt = secrets.token_bytes(16)
        self._unserved: OrderedDict[Hashable, _Tries] = OrderedDict()
        self._file = path.open("a+b", buffering=0)
        self._file.seek(0)
        opening = self._file.read(len(_HEADER))
        require(opening in (b"", _HEADER), f"{path} exists, and is not an earlier --record in this version's format")
        if opening:
            # This closes any line that a full disk tore.
            self._file.write(b"\n")
        self._file.write(_HEADER + b"\n")

    def close(self) -> None:
        self._file.close()

    def note_unserved(self, request: ParsedRequest, turn: Turn) -> None:
        """If it is sent again, the time between was no pause of its user's."""
        first_arrived_s = self._pop_first_arrival_s(request, turn)
        self._unserved[_retry_key(request, turn)] = _Tries(first_arrived_s, time.monotonic())
        if len(self._unserved) > _MAX_UNSERVED:
            self._unserved.popitem(last=False)

    def write(self, request: ParsedRequest, turn: Turn, routed_s: float, usage: Usage, is_counted: bool) -> None:
        if self._file.closed:
            return
        parts = request.parts
        duration_s = time.monotonic() - routed_s
        waited_s = routed_s - self._pop_first_arrival_s(request, turn)
        assert turn.reservation is not None
        # The format has equal blocks, and a prompt has parts of any size. A block takes the key of the part it ends in.
        part_ends = parts.text_bytes + _ATTACHMENT_BYTES * parts.attachments
        known_keys = turn.reservation.lookup.known_keys
        # Earlier lines have the blocks of the keys that the router knew. The last of those is repeated, as the link.
        first_block = max(0, part_ends.item(known_keys - 1) // _BLOCK_BYTES - 1) if known_keys else 0
        end_block = part_ends.item(-1) // _BLOCK_BYTES if len(part_ends) else 0
        blocks = np.arange(first_block, end_block, dtype=np.uint64)
        # Adding its number keeps the blocks of one part apart.
        keys = parts.keys[np.searchsorted(part_ends, (blocks + 1) * _BLOCK_BYTES)] + blocks
        session = turn.conversation.session.name or turn.conversation.name
        # Models share no cache, so in the trace they share no block and no session.
        salt = hashlib.blake2b(request.pool.name.encode(), key=self._salt).digest()
        served = ServedTurn(
            model=request.pool.name,
            arrival_unix=round(time.time() - duration_s, 4),
            duration_s=round(duration_s, 4),
            session=_salted(session.encode(), salt).hex(),
            input_length=usage.prompt_tokens or turn.prompt.tokens,
            output_length=usage.output_tokens or 0,
            block_count=(parts.total_text_bytes + _ATTACHMENT_BYTES * parts.total_attachments) / _BLOCK_BYTES,
            first_block=first_block,
            keys=b"".join(_salted(key.to_bytes(8), salt) for key in keys.tolist()),
            cached_tokens=usage.cached_tokens,
            is_estimated=not (is_counted and usage.prompt_tokens),
            # Coarse, so that the time to read and route a turn is no wait.
            waited_s=round(waited_s, 2),
        )
        try:
            self._append(msgspec.json.encode(served) + b"\n")
        except OSError as error:
            log.error("recording has stopped, and serving goes on: %s", error)
            self.close()

    def _append(self, line: bytes) -> None:
        """A rotation may empty the file at any moment, so only where the line has landed tells."""
        written = self._file.write(line)
        if self._file.tell() == written:
            self._file.truncate(0)
            self._file.write(_HEADER + b"\n" + line)

    def _pop_first_arrival_s(self, request: ParsedRequest, turn: Turn) -> float:
        tries = self._unserved.pop(_retry_key(request, turn), None)
        if tries and request.arrived_s - tries.last_ended_s < _LONGEST_RETRY_GAP_S:
            return tries.first_arrived_s
        return request.arrived_s


def _salted(content: bytes, salt: bytes) -> bytes:
    return hashlib.blake2b(content, digest_size=KEY_BYTES, key=salt).digest()


def _retry_key(request: ParsedRequest, turn: Turn) -> Hashable:
    return request.pool.name, turn.conversation.session.name, turn.prompt_id
