"""Following a worker's KV events, so that the routing core knows what it has evicted."""

import asyncio
import logging
import time
from collections.abc import Callable
from contextlib import suppress

import msgspec
import zmq
import zmq.asyncio

from warmturn.routing.kv_events import KvEventIndex
from warmturn.routing.router import Router
from warmturn.wire.bodies import UNREADABLE
from warmturn.wire.events import END_OF_REPLAY, KvEvent, KvEventBatch
from warmturn.wire.info import KvEventSource
from warmturn.wire.kv import Tier

log = logging.getLogger(__name__)

_REPLAY_SILENCE_S = 2.0
_MAX_BATCH_BYTES = 256 * 2**20
_decoder = msgspec.msgpack.Decoder(KvEventBatch)


class EventFollower:
    def __init__(self, worker: str, source: KvEventSource, router: Router) -> None:
        self._worker = worker
        self._source = source
        self._router = router
        self._index = KvEventIndex()
        self._next_sequence = 0
        self._last_sent_unix = 0.0

    async def follow(self, on_caught_up: Callable[[], None]) -> None:
        try:
            with self._connected(zmq.SUB, self._source.endpoint) as subscription:
                subscription.subscribe(self._source.topic)
                await self._replay(is_history=True)
                self._router.recall(self._worker, self._index.resident_tokens(), time.monotonic())
                on_caught_up()
                while True:
                    await self._take_live(await subscription.recv_multipart())
                    # A queue that is never empty would otherwise keep requests waiting.
                    await asyncio.sleep(0)
        except zmq.ZMQError as error:
            log.warning("%s's KV events cannot be followed: %s", self._worker, error)
        finally:
            self._forget()

    async def _take_live(self, frames: list[bytes]) -> None:
        sequence, batch = _read(frames)
        if batch and sequence < self._next_sequence and batch.sent_unix > self._last_sent_unix:
            log.info("%s numbers its KV events afresh, so it has restarted", self._worker)
            self._note_empty()
            self._next_sequence = 0
        if sequence > self._next_sequence:
            await self._replay()
        self._take(sequence, batch)

    async def _replay(self, is_history: bool = False) -> None:
        """Asks for the batches that we lack. `is_history` is for those from before we began to follow."""
        if self._source.replay_endpoint is None:
            return
        with self._connected(zmq.DEALER, self._source.replay_endpoint) as replay, suppress(TimeoutError):
            await replay.send_multipart([b"", self._next_sequence.to_bytes(8, "big")])
            while True:
                # Python 3.11's `wait_for` loses a cancellation that comes with a result, and the router would not stop.
                async with asyncio.timeout(_REPLAY_SILENCE_S):
                    frames = await replay.recv_multipart()
                # It stands where a batch has its sequence number.
                if END_OF_REPLAY in frames[-2:-1]:
                    return
                self._take(*_read(frames), is_history)

    def _take(self, sequence: int, batch: KvEventBatch | None, is_history: bool = False) -> None:
        if batch is None or sequence < self._next_sequence:
            return
        if sequence > self._next_sequence:
            log.debug("%s's KV events %d to %d are lost", self._worker, self._next_sequence, sequence - 1)
            self._forget()
        self._next_sequence = sequence + 1
        self._last_sent_unix = batch.sent_unix
        for event in batch.events:
            self._apply(event, is_history)

    def _apply(self, event: KvEvent, is_history: bool) -> None:
        # The router keeps its own count of a disk tier that it knows of, and takes events for what is in memory.
        if event.medium == Tier.DISK and self._router.workers.specs[self._worker].disk_capacity_tokens:
            return
        place = event.medium, event.group_idx or 0
        # A copy to a lower tier does not name its session.
        is_copy = event.session_id is None and event.medium not in (None, Tier.DEVICE)
        match event.type:
            case "BlockStored" if is_copy:
                self._index.copy(event.block_hashes, place)
            case "BlockStored":
                losses = self._index.store(
                    event.session_id, event.parent_block_hash, event.block_hashes, event.block_size, place
                )
                self._router.note_losses(self._worker, losses)
            case "BlockRemoved":
                self._router.note_losses(self._worker, self._index.remove(event.block_hashes, place))
            case "AllBlocksCleared" if is_history:
                # An old flush says nothing of the turns that the router has served since.
                self._forget()
            case "AllBlocksCleared":
                self._note_empty()

    def _forget(self) -> None:
        """The router goes back to its own estimate."""
        self._router.note_losses(self._worker, self._index.clear())

    def _note_empty(self) -> None:
        self._forget()
        self._router.note_emptied(self._worker)

    def _connected(self, kind: int, endpoint: str) -> zmq.asyncio.Socket:
        socket = zmq.asyncio.Context.instance().socket(kind)
        socket.linger = 0
        socket.ipv6 = int("[" in endpoint)
        socket.maxmsgsize = _MAX_BATCH_BYTES
        # Without these, a publisher whose host has restarted would never be connected to again.
        socket.heartbeat_ivl = 15_000
        socket.heartbeat_timeout = 60_000
        if self._source.password:
            socket.plain_username = b"router"
            socket.plain_password = self._source.password.encode()
        socket.connect(endpoint)
        return socket


def _read(frames: list[bytes]) -> tuple[int, KvEventBatch | None]:
    """A batch and its sequence number. One that cannot be read becomes a gap in the sequence."""
    try:
        return int.from_bytes(frames[-2], "big"), _decoder.decode(frames[-1])
    except (IndexError, *UNREADABLE):
        return -1, None
