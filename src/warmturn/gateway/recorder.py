"""Served traffic as a trace: lengths, times and salted hashes. The salt is never written down."""

import hashlib
import logging
import secrets
import time
from pathlib import Path

import msgspec

from warmturn.common.errors import require
from warmturn.common.files import prepare_to_write
from warmturn.gateway.apis import Usage
from warmturn.routing.model import Route
from warmturn.wire.served import FORMAT_VERSION, KEY_BYTES, ServedHeader, ServedTurn

log = logging.getLogger(__name__)

# One key in so many is kept, which is about one for 32 tokens of text.
_KEYS_PER_BLOCK = 2


class Recorder:
    def __init__(self, path: Path) -> None:
        prepare_to_write(path)
        self._salt = secrets.token_bytes(16)
        self._file = path.open("a+b", buffering=0)
        self._file.seek(0)
        header = msgspec.json.encode(ServedHeader(FORMAT_VERSION))
        opening = self._file.read(len(header))
        require(opening in (b"", header), f"{path} exists, and is not an earlier --record in this version's format")
        # The line break closes whatever a full disk tore.
        self._file.write(b"\n" * bool(opening) + header + b"\n")

    def close(self) -> None:
        self._file.close()

    def write(self, route: Route, known_keys: int, duration_s: float, usage: Usage, output_tokens: int) -> None:
        if self._file.closed:
            return
        prompt = route.prompt
        first_block = max(0, known_keys // _KEYS_PER_BLOCK - 1)
        keys = prompt.keys[_KEYS_PER_BLOCK - 1 :: _KEYS_PER_BLOCK][first_block:]
        turn = ServedTurn(
            arrival_unix=round(time.time() - duration_s, 4),
            duration_s=round(duration_s, 4),
            session=self._salted(route.session_id.encode()).hex(),
            input_length=usage.prompt_tokens or prompt.tokens,
            output_length=output_tokens,
            block_count=(len(prompt.keys) + 0.5) / _KEYS_PER_BLOCK,
            first_block=first_block,
            keys=b"".join(self._salted(key.to_bytes(8)) for key in keys.tolist()),
            cached_tokens=usage.cached_tokens,
            is_estimated=usage.prompt_tokens is None or usage.output_tokens is None,
        )
        try:
            self._file.write(msgspec.json.encode(turn) + b"\n")
        except OSError as error:
            log.error("recording has stopped, and serving goes on: %s", error)
            self.close()

    def _salted(self, content: bytes) -> bytes:
        return hashlib.blake2b(content, digest_size=KEY_BYTES, key=self._salt).digest()
