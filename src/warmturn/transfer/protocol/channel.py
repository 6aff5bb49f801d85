"""A blocking connection between two workers: framed messages, and raw bytes by vectored calls."""

import math
import socket
import struct
import time
from collections.abc import Callable, Iterable
from contextlib import suppress
from typing import Self, TypeVar

import msgspec
import numpy as np

from warmturn.common.network import give_up_on_silence
from warmturn.transfer.errors import Disconnected, Silent, TransferError
from warmturn.wire.transfer import Message, Refusal

# The keys of 8 million tokens.
MAX_MESSAGE_BYTES = 16 * 2**20

_GREETING_BYTES = 4096
_VANISHED_PEER_S = 60
# A message's length, and its number on this connection.
_HEADER = struct.Struct("<II")
_decoder: msgspec.msgpack.Decoder[Message] = msgspec.msgpack.Decoder(Message)

Expected = TypeVar("Expected", bound=Message)


class Channel:
    """Each message, and each batch of bytes, has the timeout as a whole. So a peer cannot hold us by trickling."""

    def __init__(self, connection: socket.socket, timeout_s: float) -> None:
        connection.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)
        # The kernel keeps the time. Python's own timeout would cut a batch into many small calls.
        connection.settimeout(None)
        self.timeout_s = timeout_s
        # Until the peer has proved itself.
        self.max_message_bytes = _GREETING_BYTES
        self._connection = give_up_on_silence(connection, _VANISHED_PEER_S)
        self._sent_count = 0
        self._received_count = 0

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *exception: object) -> None:
        self.close()

    def close(self) -> None:
        self._connection.close()

    def send(self, message: Message) -> None:
        payload = msgspec.msgpack.encode(message)
        self._sent_count += 1
        self.send_bytes([[memoryview(_HEADER.pack(len(payload), self._sent_count) + payload)]])

    def receive(self) -> Message:
        deadline_s = time.monotonic() + self.timeout_s
        payload = self._next_payload(deadline_s)
        try:
            message = _decoder.decode(payload)
        except (msgspec.DecodeError, UnicodeDecodeError, RecursionError) as error:
            raise TransferError(f"a malformed message: {error}") from error
        if isinstance(message, Refusal):
            raise TransferError(f"the peer refused: {' '.join(message.reason[:1000].split())}")
        return message

    def expect(self, kind: type[Expected]) -> Expected:
        message = self.receive()
        if not isinstance(message, kind):
            raise TransferError(f"expected {kind.__name__}, got {type(message).__name__}")
        return message

    def ask(self, message: Message, kind: type[Expected]) -> Expected:
        self.send(message)
        return self.expect(kind)

    def has_ended(self) -> bool:
        """Waits until the peer either sends more or hangs up."""
        deadline_s = time.monotonic() + self.timeout_s
        peeked_bytes = self._call(lambda: len(self._connection.recv(1, socket.MSG_PEEK)), deadline_s)
        return peeked_bytes == 0

    def wait_for_more(self) -> bool:
        """With no limit of time. False once the peer has hung up."""
        try:
            self._limit_calls(0)
            return bool(self._connection.recv(1, socket.MSG_PEEK))
        except OSError:
            return False

    def wait_for_close(self) -> None:
        with suppress(OSError):
            self._limit_calls(0)
            while self._connection.recv(_GREETING_BYTES):
                pass

    def hang_up(self) -> None:
        """From any thread."""
        with suppress(OSError):
            self._connection.shutdown(socket.SHUT_RDWR)

    def send_bytes(self, batches: Iterable[list[memoryview]]) -> None:
        for buffers in batches:
            self._move_all(self._connection.sendmsg, buffers, time.monotonic() + self.timeout_s)

    def receive_bytes(self, batches: Iterable[list[memoryview]]) -> None:
        for buffers in batches:
            self._move_all(self._receive_some, buffers, time.monotonic() + self.timeout_s)

    def _next_payload(self, deadline_s: float) -> memoryview:
        """A message that comes again is passed over, and one that is missing is an error."""
        while True:
            length, number = _HEADER.unpack(self._receive_exactly(_HEADER.size, deadline_s))
            if not 0 < length <= self.max_message_bytes:
                raise TransferError(f"a message of {length} bytes is outside the limit of {self.max_message_bytes}")
            if number not in (self._received_count, self._received_count + 1):
                raise TransferError("a message is missing")
            payload = self._receive_exactly(length, deadline_s)
            if number > self._received_count:
                self._received_count = number
                return payload

    def _receive_exactly(self, length: int, deadline_s: float) -> memoryview:
        # Unlike a bytearray, this takes memory only as bytes arrive.
        content = np.empty(length, np.uint8).data
        self._move_all(self._receive_some, [content], deadline_s)
        return content

    def _receive_some(self, buffers: list[memoryview]) -> int:
        return self._connection.recvmsg_into(buffers, 0, socket.MSG_WAITALL)[0]

    def _move_all(self, move: Callable[[list[memoryview]], int], buffers: list[memoryview], deadline_s: float) -> None:
        while buffers:
            moved = self._call(lambda: move(buffers), deadline_s)
            if moved == 0:
                raise Disconnected("no answer from the peer: it closed the connection")
            whole = 0
            while whole < len(buffers) and moved >= len(buffers[whole]):
                moved -= len(buffers[whole])
                whole += 1
            del buffers[:whole]
            if moved:
                buffers[0] = buffers[0][moved:]

    def _call(self, call: Callable[[], int], deadline_s: float) -> int:
        try:
            if (left_s := deadline_s - time.monotonic()) <= 0:
                raise TimeoutError
            self._limit_calls(math.ceil(left_s * 10**6))
            return call()
        except OSError as error:
            raise failure_of(error) from error

    def _limit_calls(self, microseconds: int) -> None:
        """0 is no limit."""
        for option in (socket.SO_RCVTIMEO, socket.SO_SNDTIMEO):
            self._connection.setsockopt(socket.SOL_SOCKET, option, struct.pack("ll", *divmod(microseconds, 10**6)))


def failure_of(error: Exception) -> TransferError:
    if isinstance(error, TimeoutError | BlockingIOError):
        return Silent("no answer from the peer: timed out")
    return Disconnected(f"no answer from the peer: {error}")
