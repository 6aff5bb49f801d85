"""Accepting connections, each on a thread of its own."""

import logging
import socket
import threading
import time
from collections.abc import Callable, Iterator
from contextlib import contextmanager, suppress

from warmturn.transfer.errors import TransferError
from warmturn.transfer.protocol.channel import Channel
from warmturn.transfer.protocol.greeting import Terms, greet_caller
from warmturn.wire.transfer import Message, Refusal

log = logging.getLogger(__name__)

_MAX_CONNECTIONS = 4096
# Strangers can fill only these, so the leases that are open go on.
_MAX_UNGREETED = 128
_ACCEPT_PAUSE_S = 0.05


class Quota:
    """A limit past which work is refused at once, since a queue of readers could wait on each other."""

    def __init__(self, limit: int, what: str) -> None:
        self._free = threading.Semaphore(limit)
        self._refusal = f"the source is busy with {limit} {what}"

    @contextmanager
    def taken(self) -> Iterator[None]:
        if not self._free.acquire(blocking=False):
            raise TransferError(self._refusal)
        try:
            yield
        finally:
            self._free.release()


class Listener:
    def __init__(self, listening: socket.socket, terms: Terms, serve: Callable[[Channel, Message], None]) -> None:
        self._listening = listening
        self._terms = terms
        self._serve = serve
        self._is_closed = False
        self._channels: set[Channel] = set()
        self._greetings = threading.Semaphore(_MAX_UNGREETED)
        self._connections = Quota(_MAX_CONNECTIONS, "connections")
        threading.Thread(target=self._accept, name="kv-listener", daemon=True).start()

    def close(self) -> None:
        self._is_closed = True
        # Closing alone would leave the thread blocked in accept.
        with suppress(OSError):
            self._listening.shutdown(socket.SHUT_RDWR)
        self._listening.close()
        for channel in self._channels.copy():
            channel.hang_up()

    def _accept(self) -> None:
        while not self._is_closed:
            self._greetings.acquire()
            try:
                channel = Channel(self._listening.accept()[0], self._terms.timeout_s)
                threading.Thread(target=self._attend, args=(channel,), name="kv-source", daemon=True).start()
            except (OSError, RuntimeError):
                self._greetings.release()
                time.sleep(_ACCEPT_PAUSE_S)

    def _attend(self, channel: Channel) -> None:
        self._channels.add(channel)
        try:
            try:
                greet_caller(channel, self._terms)
            finally:
                self._greetings.release()
            with self._connections.taken():
                if not self._is_closed:
                    self._serve(channel, channel.receive())
        except Exception as error:
            # Whatever went wrong here, the reader must hear of it and not wait.
            log.warning("a peer's connection ended early: %s", error)
            with suppress(TransferError):
                channel.send(Refusal(str(error) or type(error).__name__))
        finally:
            self._channels.remove(channel)
            channel.close()
