"""KV on a GPU. Its copies run on streams of their own, beside the forward passes."""

import threading
import weakref
from collections.abc import Sequence

import msgspec
import numpy as np
import torch

from warmturn.transfer.device import driver
from warmturn.transfer.device.copy import copy_together
from warmturn.transfer.device.ipc import CudaIpcHandle, export_allocation, map_allocation
from warmturn.transfer.device.relay import RelayReader, RelaySender
from warmturn.transfer.device.staging import SideStreams
from warmturn.transfer.plan.ranges import Copies, Ranges
from warmturn.transfer.protocol.greeting import Terms
from warmturn.transfer.transports.base import Batches, Mapped, Memory, Transport, handle_in
from warmturn.transfer.transports.host import HostMemory, require_host_memory
from warmturn.wire.layouts import Layout
from warmturn.wire.transfer import RankCard

# Each send has staging buffers of its own, so those beyond this many wait.
_MAX_SENDS = 64
# A step's own small copies wait behind one batch at most.
_BATCH_COPIES = 1024
_BATCH_BYTES = 128 * 2**20


class DeviceMemory:
    """`regions` are contiguous tensors on one GPU, which is the one that all its threads use."""

    def __init__(self, layout: Layout, regions: Sequence[torch.Tensor]) -> None:
        self.layout = layout
        self.regions = list(regions)
        self.device = self.regions[0].device
        for region, size in zip(self.regions, layout.region_bytes, strict=True):
            is_on_device = region.is_cuda and region.device == self.device
            if not (is_on_device and region.is_contiguous() and region.nbytes == size):
                raise ValueError(f"each region must be a contiguous tensor on one GPU, and this one of {size} bytes")
        self.addresses: Sequence[int] = [region.data_ptr() for region in self.regions]
        self.device_index: int | None = self.device.index
        self._sending = threading.Semaphore(_MAX_SENDS)
        self.streams = SideStreams(self.device)
        with self.streams.take():
            self._warm_up()

    def select_device(self) -> None:
        torch.cuda.set_device(self.device)

    def mappings(self) -> list[Transport]:
        return [_CudaIpc(self), RelayReader(self, self.streams)]

    def host_tier(self, layout: Layout) -> HostMemory:
        return _PinnedTier(layout, self.streams)

    def exchange_with(self, host: Memory, plan: Sequence[Copies], is_outgoing: bool) -> None:
        with self.streams.take() as side:
            for copies in plan:
                for on_host, on_device, lengths in copies.descriptors(_BATCH_COPIES, _BATCH_BYTES):
                    in_host = on_host + host.addresses[copies.source.region]
                    in_device = on_device + self.addresses[copies.target.region]
                    sources = in_device if is_outgoing else in_host
                    targets = in_host if is_outgoing else in_device
                    side.stream.synchronize()
                    driver.copy_batch(sources, targets, lengths, side.stream.cuda_stream)

    def copy_from(self, parts: Sequence[tuple[Mapped, Sequence[Copies]]]) -> None:
        placed = []
        for peer, plan in parts:
            for copies in plan:
                source_address = peer.regions[copies.source.region].address
                target_address = self.addresses[copies.target.region]
                placed.append((copies.source, source_address, copies.target, target_address))
        with self.streams.take():
            copy_together(placed)

    def outgoing(self, ranges: Ranges) -> Batches:
        with self._sending, self.streams.take() as side:
            yield from side.outgoing(ranges, self.addresses[ranges.region])

    def incoming(self, ranges: Ranges) -> Batches:
        with self.streams.take() as side:
            yield from side.incoming(ranges, self.addresses[ranges.region])

    def _warm_up(self) -> None:
        """Compile the kernel for each group's whole blocks now, and not during the first pull."""
        for group in {shard.blocks.group for shard in self.layout.shards}:
            shards = [shard for shard in self.layout.shards if shard.blocks.group == group]
            lengths = np.array([shard.cell_bytes * shard.heads.count * shard.strides.kernel_slots for shard in shards])
            block = Ranges(0, np.zeros(1, np.int64), np.zeros_like(lengths), lengths)
            scratch = torch.empty(int(lengths.max()), dtype=torch.uint8, device=self.device)
            copy_together([(block, scratch.data_ptr(), block, scratch.data_ptr())])


class _PinnedTier(HostMemory):
    def __init__(self, layout: Layout, streams: SideStreams) -> None:
        require_host_memory(layout)
        super().__init__(layout)
        self._streams = streams
        with streams.take():
            for address, region in zip(self.addresses, self.regions, strict=True):
                driver.pin(address, len(region))
                weakref.finalize(self, driver.unpin, address).atexit = False

    def mappings(self) -> list[Transport]:
        return [*super().mappings(), RelaySender(self, self._streams)]


class _CudaIpc:
    name = "cuda-ipc"

    def __init__(self, memory: DeviceMemory) -> None:
        self._memory = memory

    def handle(self) -> bytes | None:
        with self._memory.streams.take():
            handles = list(map(export_allocation, self._memory.addresses))
        return msgspec.msgpack.encode(handles) if all(handles) else None

    def attach(self, peer: RankCard, terms: Terms) -> Mapped | None:
        regions = zip(handle_in(peer, self.name, list[CudaIpcHandle]), peer.layout.region_bytes, strict=True)
        with self._memory.streams.take():
            mapped = [each for handle, size in regions if (each := map_allocation(handle, size))]
        return Mapped(mapped) if len(mapped) == len(peer.layout.region_bytes) else None
