"""A page pool on a GPU. Its copies run on a stream of their own, beside the forward passes."""

from collections.abc import Iterator

import numpy as np
import torch

from warmturn.transfer.device.copy import SEGMENT_BYTES, ScatteredCopy
from warmturn.transfer.device.ipc import export_allocation, map_allocation
from warmturn.transfer.planner import ByteCounts, CopyPlan
from warmturn.transfer.storage import DirectCopy
from warmturn.wire.transfer import CudaIpcHandle, Offer, PageLayout, PoolHandle

_SEGMENTS_PER_BATCH = 16


class DeviceStorage:
    direct_transport = "cuda-ipc"

    def __init__(self, layout: PageLayout, page_count: int, device: torch.device) -> None:
        self.layout = layout
        self.page_count = page_count
        self.bytes = torch.zeros(page_count * layout.page_bytes, dtype=torch.uint8, device=device)
        self._address = self.bytes.data_ptr()
        self._stream = torch.cuda.Stream(device, priority=-1)
        torch.cuda.synchronize(device)
        self.handle: PoolHandle | None = export_allocation(self._address)
        # Compile the kernel now, and not during the first pull.
        start = np.zeros(1, np.int64)
        self._copy(CopyPlan(start, start, start + layout.page_bytes), self._address, self._address)

    def attach(self, offer: Offer) -> DirectCopy | None:
        if not isinstance(offer.handle, CudaIpcHandle):
            return None
        with torch.cuda.device(self.bytes.device):
            # Any runtime call gives this thread the context that the driver needs.
            self._stream.synchronize()
            peer = map_allocation(offer.handle, offer.page_count * offer.layout.page_bytes)
        if peer is None:
            return None
        return lambda plan: self._copy(plan, peer.address, self._address)

    def outgoing(self, offsets: ByteCounts, lengths: ByteCounts) -> Iterator[list[memoryview]]:
        for unpack, packed, pinned in self._batches(offsets, lengths):
            pack = CopyPlan(unpack.target_offsets, unpack.source_offsets, unpack.lengths)
            self._copy(pack, self._address, packed.data_ptr())
            with torch.cuda.stream(self._stream):
                pinned.copy_(packed)
            yield [pinned.numpy().data]

    def incoming(self, offsets: ByteCounts, lengths: ByteCounts) -> Iterator[list[memoryview]]:
        for unpack, packed, pinned in self._batches(offsets, lengths):
            yield [pinned.numpy().data]
            with torch.cuda.stream(self._stream):
                packed.copy_(pinned)
            self._copy(unpack, packed.data_ptr(), self._address)

    def _batches(
        self, offsets: ByteCounts, lengths: ByteCounts
    ) -> Iterator[tuple[CopyPlan, torch.Tensor, torch.Tensor]]:
        """Plans from a packed buffer into the pool, each with that buffer on the device and on the host."""
        whole = CopyPlan(offsets, offsets, lengths).split(SEGMENT_BYTES)
        with torch.cuda.stream(self._stream):
            packed = self.bytes.new_empty(_SEGMENTS_PER_BATCH * SEGMENT_BYTES)
            pinned = torch.empty(len(packed), dtype=torch.uint8, pin_memory=True)
        for first in range(0, len(whole.lengths), _SEGMENTS_PER_BATCH):
            batch = slice(first, first + _SEGMENTS_PER_BATCH)
            plan = CopyPlan(
                whole.lengths[batch].cumsum() - whole.lengths[batch],
                whole.target_offsets[batch],
                whole.lengths[batch],
            )
            yield plan, packed[: plan.total_bytes], pinned[: plan.total_bytes]

    def _copy(self, plan: CopyPlan, source_address: int, target_address: int) -> None:
        with torch.cuda.device(self.bytes.device), torch.cuda.stream(self._stream):
            ScatteredCopy(plan, source_address, target_address, self.bytes.device).launch()
            self._stream.synchronize()
