"""A host tier's way to another GPU of its machine: through two slots on its own GPU, which readers map.

Only its owner has the tier pinned. A reader that pinned it too would need page tables for every peer's tier, and one
that copied it with its cores would get a quarter of what the bus carries.
"""

import threading
from functools import partial

import msgspec
import torch

from warmturn.transfer.device import driver
from warmturn.transfer.device.copy import BlockCopy
from warmturn.transfer.device.ipc import CudaIpcHandle, MappedAllocation, export_allocation, map_allocation
from warmturn.transfer.device.staging import SideStreams
from warmturn.transfer.errors import TransferError
from warmturn.transfer.plan.ranges import Ranges
from warmturn.transfer.protocol.channel import Channel
from warmturn.transfer.protocol.greeting import Terms
from warmturn.transfer.tiers import block_bytes
from warmturn.transfer.transports.base import Link, Memory, handle_in
from warmturn.transfer.transports.tcp import ask_for
from warmturn.wire.layouts import Layout
from warmturn.wire.transfer import RankCard, Receipt

NAME = "cuda-relay"

# One fills in about the time that the other takes to be announced, read and given back.
_SLOT_BYTES = 64 * 2**20
_SLOT_ALIGNMENT_BYTES = 256


class RelaySender:
    """It sends one read at a time, since they would only share the bus."""

    name = NAME

    def __init__(self, host: Memory, streams: SideStreams) -> None:
        self._addresses = host.addresses
        self._streams = streams
        self._slot_bytes = _slot_bytes(host.layout)
        self._slots: torch.Tensor | None = None
        self._turn = threading.Lock()

    def handle(self) -> bytes | None:
        with self._streams.take() as side:
            slots = torch.empty((2, self._slot_bytes), dtype=torch.uint8, device=side.stream.device)
            exported = export_allocation(slots.data_ptr())
        if exported is None:
            return None
        self._slots = slots
        return msgspec.msgpack.encode(exported)

    def attach(self, peer: RankCard, terms: Terms) -> None:
        return None

    def send(self, channel: Channel, ranges: Ranges) -> None:
        """A slot is filled again only once its reader has answered. One that answers late finds its read failed."""
        if self._slots is None or ranges.bytes_per_base > self._slot_bytes:
            raise TransferError("a read does not fit the relay's slots")
        if not self._turn.acquire(timeout=channel.timeout_s):
            raise TransferError("the relay is taken by another read")
        try:
            with self._streams.take() as side:
                filled = None
                for index, batch in enumerate(ranges.batches(self._slot_bytes)):
                    self._fill(self._slots[index % 2], batch, side.stream)
                    earlier = filled
                    filled = side.stream.record_event()
                    # The reader empties the other slot while this one fills.
                    _hand_over(channel, earlier)
                _hand_over(channel, filled)
        finally:
            self._turn.release()

    def _fill(self, slot: torch.Tensor, batch: Ranges, stream: torch.cuda.Stream) -> None:
        starts, lengths = batch.written_out()
        targets = slot.data_ptr() + lengths.cumsum() - lengths
        driver.copy_batch(starts + self._addresses[batch.region], targets, lengths, stream.cuda_stream)


class RelayReader:
    name = NAME

    def __init__(self, memory: Memory, streams: SideStreams) -> None:
        self._addresses = memory.addresses
        self._streams = streams

    def handle(self) -> None:
        return None

    def attach(self, peer: RankCard, terms: Terms) -> Link | None:
        slot_bytes = _slot_bytes(peer.layout)
        with self._streams.take():
            slots = map_allocation(handle_in(peer, self.name, CudaIpcHandle), 2 * slot_bytes)
        if slots is None:
            return None
        return partial(ask_for, peer, terms, self.name, partial(self._receive, slots, slot_bytes))

    def _receive(self, slots: MappedAllocation, slot_bytes: int, channel: Channel, ranges: Ranges) -> None:
        if ranges.bytes_per_base > slot_bytes:
            raise TransferError("a read does not fit the relay's slots")
        with self._streams.take() as side:
            unpacking = BlockCopy([(ranges.packed(), slots.address, ranges, self._addresses[ranges.region])])
            for index, bases in enumerate(ranges.base_batches(slot_bytes)):
                channel.expect(Receipt)
                slot_offset = index % 2 * slot_bytes
                unpacking.launch(bases, source_shift=slot_offset - bases.start * ranges.bytes_per_base)
                side.stream.synchronize()
                channel.send(Receipt())


def _slot_bytes(layout: Layout) -> int:
    size = max(min(_SLOT_BYTES, sum(layout.region_bytes)), block_bytes(layout))
    return -(-size // _SLOT_ALIGNMENT_BYTES) * _SLOT_ALIGNMENT_BYTES


def _hand_over(channel: Channel, filled: torch.Event | torch.cuda.Event | None) -> None:
    if filled:
        filled.synchronize()
        channel.ask(Receipt(), Receipt)
