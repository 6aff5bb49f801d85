"""A blocking connection between two workers: framed messages, and raw bytes by vectored calls.

Transfers run on threads, since these calls release the interpreter's lock for as long as they copy.
"""

import socket
from collections.abc import Callable, Iterable
from contextlib import suppress
from typing import Any, TypeVar

import msgspec
import numpy as np
from numpy.typing import NDArray

from warmturn.transfer.planner import TransferError
from warmturn.wire.transfer import Message, Refusal

# The keys of 16 million tokens.
MAX_MESSAGE_BYTES = 16 * 2**20

_LENGTH_BYTES = 4
_decoder: msgspec.msgpack.Decoder[Message] = msgspec.msgpack.Decoder(Message)

Expected = TypeVar("Expected", bound=Message)


class Channel:
    def __init__(self, connection: socket.socket, timeout_s: float) -> None:
        connection.settimeout(timeout_s)
        connection.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)
        self._connection = connection

    def send(self, message: Message) -> None:
        payload = msgspec.msgpack.encode(message)
        self._connection.sendall(len(payload).to_bytes(_LENGTH_BYTES, "little") + payload)

    def receive(self) -> Message:
        length = int.from_bytes(self._receive_exactly(_LENGTH_BYTES), "little")
        if length > MAX_MESSAGE_BYTES:
            raise TransferError(f"a message of {length} bytes is over the limit of {MAX_MESSAGE_BYTES}")
        try:
            message = _decoder.decode(self._receive_exactly(length))
        except (msgspec.DecodeError, UnicodeDecodeError, RecursionError) as error:
            raise TransferError(f"a malformed message: {error}") from error
        if isinstance(message, Refusal):
            raise TransferError(f"the peer refused: {message.reason}")
        return message

    def expect(self, kind: type[Expected]) -> Expected:
        message = self.receive()
        if not isinstance(message, kind):
            raise TransferError(f"expected {kind.__name__}, got {type(message).__name__}")
        return message

    def wait_for_close(self) -> None:
        self._connection.settimeout(None)
        self._connection.recv(1)

    def hang_up(self) -> None:
        """From any thread."""
        with suppress(OSError):
            self._connection.shutdown(socket.SHUT_RDWR)

    def send_bytes(self, batches: Iterable[list[memoryview]]) -> None:
        for buffers in batches:
            _move_all(self._connection.sendmsg, buffers)

    def receive_bytes(self, batches: Iterable[list[memoryview]]) -> None:
        for buffers in batches:
            _move_all(lambda rest: self._connection.recvmsg_into(rest)[0], buffers)

    def _receive_exactly(self, length: int) -> bytearray:
        content = bytearray(length)
        self.receive_bytes([[memoryview(content)]] if length else [])
        return content


def unpack_array(content: bytes, dtype: str) -> NDArray[Any]:
    try:
        return np.frombuffer(content, dtype)
    except ValueError as error:
        raise TransferError(f"a malformed array: {error}") from error


def _move_all(move_some: Callable[[list[memoryview]], int], buffers: list[memoryview]) -> None:
    first = 0
    while first < len(buffers):
        moved = move_some(buffers[first:])
        if moved == 0:
            raise TransferError("the peer closed the connection")
        while first < len(buffers) and moved >= len(buffers[first]):
            moved -= len(buffers[first])
            first += 1
        if moved:
            buffers[first] = buffers[first][moved:]
