"""The side of a pull that has the pages: a listener, with one thread for each reader."""

import contextlib
import logging
import socket
import threading
import uuid
from typing import Protocol

from warmturn.common.chains import KeyChain
from warmturn.engine.pages import PageIds
from warmturn.transfer.channel import Channel, unpack_array
from warmturn.transfer.planner import BlockTable, TransferError, lies_within
from warmturn.transfer.storage import PageStorage
from warmturn.wire.kv import SessionTurn
from warmturn.wire.transfer import KEY_DTYPE, PROTOCOL_VERSION, Ask, Done, Offer, Read, Receipt, Refusal, Watch

log = logging.getLogger(__name__)

_MAX_READERS = 256
_READER_TIMEOUT_S = 30.0


class Lessor(Protocol):
    """The cache's owner. Both calls come from the listener's threads and may block."""

    def lease(self, lease_id: str, keys: KeyChain, first_block: int, hold_id: str | None) -> PageIds: ...

    def end_lease(self, lease_id: str, drop: SessionTurn | None) -> bool: ...


class Source:
    def __init__(
        self,
        listener: socket.socket,
        storage: PageStorage,
        lessor: Lessor,
        engine_id: str,
        fingerprint: bytes,
    ) -> None:
        self._listener = listener
        self._storage = storage
        self._lessor = lessor
        self._engine_id = engine_id
        self._fingerprint = fingerprint
        self._free_threads = threading.Semaphore(_MAX_READERS)
        self._watches: set[Channel] = set()
        threading.Thread(target=self._accept_readers, name="kv-listener", daemon=True).start()

    def close(self) -> None:
        # Closing alone would leave the thread blocked in accept.
        with contextlib.suppress(OSError):
            self._listener.shutdown(socket.SHUT_RDWR)
        self._listener.close()
        for watch in list(self._watches):
            watch.hang_up()

    def _accept_readers(self) -> None:
        while self._listener.fileno() != -1:
            self._free_threads.acquire()
            try:
                connection, _ = self._listener.accept()
            except OSError:
                self._free_threads.release()
                continue
            threading.Thread(target=self._serve_reader, args=(connection,), name="kv-source", daemon=True).start()

    def _serve_reader(self, connection: socket.socket) -> None:
        try:
            with connection:
                channel = Channel(connection, _READER_TIMEOUT_S)
                try:
                    self._serve_opening(channel)
                except TransferError as error:
                    channel.send(Refusal(str(error)))
                    raise
        except (OSError, TransferError) as error:
            log.warning("a reader's pull ended early: %s", error)
        finally:
            self._free_threads.release()

    def _serve_opening(self, channel: Channel) -> None:
        opening = channel.receive()
        if isinstance(opening, Ask):
            self._serve_pull(channel, opening)
        elif isinstance(opening, Watch):
            self._serve_watch(channel)
        else:
            raise TransferError(f"expected Ask, got {type(opening).__name__}")

    def _serve_watch(self, channel: Channel) -> None:
        self._watches.add(channel)
        try:
            if self._listener.fileno() != -1:
                channel.wait_for_close()
        finally:
            self._watches.remove(channel)

    def _serve_pull(self, channel: Channel, ask: Ask) -> None:
        if ask.version != PROTOCOL_VERSION:
            raise TransferError(f"protocol version {ask.version} is not {PROTOCOL_VERSION}")
        if ask.fingerprint != self._fingerprint:
            raise TransferError("the two workers have different weights or data types")
        storage, lease_id, done = self._storage, uuid.uuid4().hex, None
        pages = self._lessor.lease(lease_id, unpack_array(ask.keys, KEY_DTYPE), ask.first_block, ask.hold_id)
        try:
            page_ids = pages.astype("<i4").tobytes()
            channel.send(Offer(self._engine_id, storage.layout, storage.page_count, storage.handle, page_ids))
            message = channel.receive()
            if isinstance(message, Read):
                self._send_ranges(channel, message, BlockTable(storage.layout, storage.page_count, pages))
                message = channel.receive()
            if not isinstance(message, Done):
                raise TransferError(f"expected Done, got {type(message).__name__}")
            done = message
        finally:
            lease_held = self._lessor.end_lease(lease_id, done.drop if done else None)
        channel.send(Receipt(lease_held))

    def _send_ranges(self, channel: Channel, read: Read, offered: BlockTable) -> None:
        offsets, lengths = unpack_array(read.offsets, "<i8"), unpack_array(read.lengths, "<i8")
        if not lies_within(offered, offsets, lengths):
            raise TransferError("the read goes outside the pages offered")
        channel.send_bytes(self._storage.outgoing(offsets, lengths))
