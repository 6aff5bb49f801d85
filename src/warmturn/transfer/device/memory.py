"""KV on a GPU. Its copies run on streams of their own, beside the forward passes."""

import weakref
from collections.abc import Iterator, Sequence
from contextlib import closing, contextmanager
from functools import partial
from itertools import cycle

import msgspec
import numpy as np
import torch

from warmturn.transfer.device import driver
from warmturn.transfer.device.copy import copy_together
from warmturn.transfer.device.ipc import CudaIpcHandle, export_allocation, map_allocation
from warmturn.transfer.plan.ranges import Copies, Ranges
from warmturn.transfer.protocol.greeting import Terms
from warmturn.transfer.transports.base import Batches, Link, Mapped, Memory, Transport, handle_in
from warmturn.transfer.transports.host import HostMemory, SharedMemory, copy_between, new_host_tier
from warmturn.wire.layouts import Layout
from warmturn.wire.transfer import RankCard

_STAGE_BYTES = 8 * 2**20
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
        with self.own_stream():
            self._warm_up()

    def select_device(self) -> None:
        torch.cuda.set_device(self.device)

    def mappings(self) -> list[Transport]:
        return [_CudaIpc(self), _PeerHostTier(self)]

    def host_tier(self, layout: Layout) -> HostMemory:
        host = new_host_tier(layout)
        with self.own_stream() as stream:
            stream.synchronize()
            for address, region in zip(host.addresses, host.regions, strict=True):
                driver.pin(address, len(region))
                weakref.finalize(host, driver.unpin, address).atexit = False
        return host

    def exchange_with(self, host: Memory, plan: Sequence[Copies], is_outgoing: bool) -> None:
        with self.own_stream() as stream:
            for copies in plan:
                for on_host, on_device, lengths in copies.descriptors(_BATCH_COPIES, _BATCH_BYTES):
                    sides = [
                        on_host + host.addresses[copies.source.region],
                        on_device + self.addresses[copies.target.region],
                    ]
                    sources, targets = sides[::-1] if is_outgoing else sides
                    stream.synchronize()
                    driver.copy_batch(sources, targets, lengths, stream.cuda_stream)

    def copy_from(self, parts: Sequence[tuple[Mapped, Sequence[Copies]]]) -> None:
        with self.own_stream():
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

    @contextmanager
    def own_stream(self) -> Iterator[torch.cuda.Stream]:
        """However the block is left, all that it started has ended."""
        stream = torch.cuda.Stream(self.device, priority=-1)
        with torch.cuda.device(self.device), torch.cuda.stream(stream):
            try:
                yield stream
            finally:
                stream.synchronize()

    def outgoing(self, ranges: Ranges) -> Batches:
        """While one batch is being sent, the next is packed and brought to the host."""
        with self.own_stream():
            ready: list[_Stage] = []
            for batch, stage in self._staged(ranges, _STAGE_BYTES):
                self._copy(batch, self.addresses[ranges.region], batch.packed(), stage.packed.data_ptr())
                stage.pinned.copy_(stage.packed, non_blocking=True)
                stage.idle.record()
                yield from ([each.wait_for_host()] for each in ready)
                ready = [stage]
            yield from ([each.wait_for_host()] for each in ready)

    def incoming(self, ranges: Ranges, stage_bytes: int = _STAGE_BYTES) -> Batches:
        with self.own_stream():
            for batch, stage in self._staged(ranges, stage_bytes):
                yield [stage.wait_for_host()]
                stage.packed.copy_(stage.pinned, non_blocking=True)
                self._copy(batch.packed(), stage.packed.data_ptr(), batch, self.addresses[ranges.region])
                stage.idle.record()

    def _staged(self, ranges: Ranges, stage_bytes: int) -> Iterator[tuple[Ranges, "_Stage"]]:
        size = min(ranges.total_bytes, max(stage_bytes, ranges.bytes_per_base))
        stages = [_Stage(size, self.device) for _ in range(2)]
        for batch, stage in zip(ranges.batches(size), cycle(stages)):
            stage.packed, stage.pinned = stage.packed[: batch.total_bytes], stage.pinned[: batch.total_bytes]
            yield batch, stage

    def _copy(self, source: Ranges, source_address: int, target: Ranges, target_address: int) -> None:
        copy_together([(source, source_address, target, target_address)])

    def _warm_up(self) -> None:
        """Compile the kernel for whole blocks now, and not during the first pull."""
        shards = self.layout.shards
        block_bytes = sum(shard.cell_bytes * shard.heads.count * shard.strides.kernel_slots for shard in shards)
        scratch = torch.empty(block_bytes, dtype=torch.uint8, device=self.device)
        block = Ranges(0, np.zeros(1, np.int64), np.zeros(1, np.int64), np.array([block_bytes]))
        self._copy(block, scratch.data_ptr(), block, scratch.data_ptr())


class _Stage:
    """A buffer on the device, and its twin in pinned memory."""

    def __init__(self, size: int, device: torch.device) -> None:
        self.packed = torch.empty(size, dtype=torch.uint8, device=device)
        self.pinned = torch.empty(size, dtype=torch.uint8, pin_memory=True)
        self.idle = torch.cuda.Event()

    def wait_for_host(self) -> memoryview:
        self.idle.synchronize()
        return self.pinned.numpy().data


class _CudaIpc:
    name = "cuda-ipc"

    def __init__(self, memory: DeviceMemory) -> None:
        self._memory = memory

    def handle(self) -> bytes | None:
        with self._memory.own_stream() as stream:
            # Any runtime call gives this thread the context that the driver needs.
            stream.synchronize()
            handles = list(map(export_allocation, self._memory.addresses))
        return msgspec.msgpack.encode(handles) if all(handles) else None

    def attach(self, peer: RankCard, terms: Terms) -> Mapped | None:
        regions = zip(handle_in(peer, self.name, list[CudaIpcHandle]), peer.layout.region_bytes, strict=True)
        with self._memory.own_stream() as stream:
            stream.synchronize()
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
        for copies in plan:
            with closing(self._memory.incoming(copies.target, _BATCH_BYTES)) as stages:
                for (stage,), batch in zip(stages, copies.source.batches(_BATCH_BYTES), strict=True):
                    packing = Copies(batch, batch.packed(), copies.selection)
                    copy_between(peer.regions[batch.region], np.frombuffer(stage, np.uint8), packing)
