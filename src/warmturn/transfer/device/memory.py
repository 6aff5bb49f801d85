"""KV on a GPU. Its copies run on streams of their own, beside the forward passes."""

import weakref
from collections.abc import Sequence
from contextlib import closing
from functools import partial

import msgspec
import numpy as np
import torch

from warmturn.transfer.device import driver
from warmturn.transfer.device.copy import copy_together
from warmturn.transfer.device.ipc import CudaIpcHandle, export_allocation, map_allocation
from warmturn.transfer.device.staging import STAGE_BYTES, SideStreams
from warmturn.transfer.plan.ranges import Copies, Ranges
from warmturn.transfer.protocol.greeting import Terms
from warmturn.transfer.transports.base import Batches, Link, Mapped, Memory, Transport, handle_in
from warmturn.transfer.transports.host import HostMemory, SharedMemory, copy_between, new_host_tier
from warmturn.transfer.transports.shares import in_shares
from warmturn.wire.layouts import Layout
from warmturn.wire.transfer import RankCard

# A step's own small copies wait behind one batch at most.
_BATCH_COPIES, _BATCH_BYTES = 1024, 128 * 2**20


class DeviceMemory:
    """`regions` are contiguous tensors on one GPU, which is the one that all its threads use."""

    def __init__(self, layout: Layout, regions: Sequence[torch.Tensor]) -> None:
        self.layout = layout
        self.regions = list(regions)
        self.device = self.regions[0].device
        for region, size in zip(self.regions, layout.region_bytes, strict=True):
            if not (
                region.is_cuda and region.device == self.device and region.is_contiguous() and region.nbytes == size
            ):
                raise ValueError(f"each region must be a contiguous tensor on one GPU, and this one of {size} bytes")
        self.addresses: Sequence[int] = [region.data_ptr() for region in self.regions]
        self.device_index: int | None = self.device.index
        self.streams = SideStreams(self.device)
        with self.streams.take():
            self._warm_up()

    def select_device(self) -> None:
        torch.cuda.set_device(self.device)

    def mappings(self) -> list[Transport]:
        return [_CudaIpc(self), _PeerHostTier(self)]

    def host_tier(self, layout: Layout) -> HostMemory:
        host = new_host_tier(layout)
        with self.streams.take() as side:
            side.stream.synchronize()
            for address, region in zip(host.addresses, host.regions, strict=True):
                driver.pin(address, len(region))
                weakref.finalize(host, driver.unpin, address).atexit = False
        return host

    def exchange_with(self, host: Memory, plan: Sequence[Copies], is_outgoing: bool) -> None:
        with self.streams.take() as side:
            for copies in plan:
                for on_host, on_device, lengths in copies.descriptors(_BATCH_COPIES, _BATCH_BYTES):
                    sides = [
                        on_host + host.addresses[copies.source.region],
                        on_device + self.addresses[copies.target.region],
                    ]
                    sources, targets = sides[::-1] if is_outgoing else sides
                    side.stream.synchronize()
                    driver.copy_batch(sources, targets, lengths, side.stream.cuda_stream)

    def copy_from(self, parts: Sequence[tuple[Mapped, Sequence[Copies]]]) -> None:
        with self.streams.take():
            copy_together(
                [
                    (
                        each.source,
                        peer.regions[each.source.region].address,
                        each.target,
                        self.addresses[each.target.region],
                    )
                    for peer, plan in parts
                    for each in plan
                ]
            )

    def outgoing(self, ranges: Ranges) -> Batches:
        with self.streams.take() as side:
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


class _CudaIpc:
    name = "cuda-ipc"

    def __init__(self, memory: DeviceMemory) -> None:
        self._memory = memory

    def handle(self) -> bytes | None:
        with self._memory.streams.take() as side:
            # Any runtime call gives this thread the context that the driver needs.
            side.stream.synchronize()
            handles = list(map(export_allocation, self._memory.addresses))
        return msgspec.msgpack.encode(handles) if all(handles) else None

    def attach(self, peer: RankCard, terms: Terms) -> Mapped | None:
        regions = zip(handle_in(peer, self.name, list[CudaIpcHandle]), peer.layout.region_bytes, strict=True)
        with self._memory.streams.take() as side:
            side.stream.synchronize()
            mapped = [each for handle, size in regions if (each := map_allocation(handle, size))]
        return Mapped(mapped) if len(mapped) == len(peer.layout.region_bytes) else None


class _PeerHostTier:
    """Shared memory of another process. It is not pinned for us, so it passes through buffers that are."""

    name = SharedMemory.name

    def __init__(self, memory: DeviceMemory) -> None:
        self._memory = memory

    def handle(self) -> None:
        return None

    def attach(self, peer: RankCard, terms: Terms) -> Link | None:
        mapped = SharedMemory(None).attach(peer, terms)
        return partial(self._read, mapped) if mapped else None

    def _read(self, peer: Mapped, plan: Sequence[Copies], lease_id: str) -> None:
        in_shares(plan, partial(self._read_share, peer), STAGE_BYTES)

    def _read_share(self, peer: Mapped, plan: Sequence[Copies]) -> None:
        for copies in plan:
            with closing(self._memory.incoming(copies.target)) as stages:
                for (stage,), batch in zip(stages, copies.source.merged().batches(STAGE_BYTES), strict=True):
                    packing = Copies(batch, batch.packed(), copies.selection)
                    copy_between(peer.regions[batch.region], np.frombuffer(stage, np.uint8), packing)
