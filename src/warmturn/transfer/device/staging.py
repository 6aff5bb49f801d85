"""Streams beside the forward passes, and the buffers through which a stream's bytes reach the host."""

from collections import deque
from collections.abc import Iterator
from contextlib import contextmanager
from itertools import cycle

import torch

from warmturn.transfer.device.copy import BlockCopy
from warmturn.transfer.plan.ranges import Ranges
from warmturn.transfer.transports.base import Batches

_STAGE_BYTES = 16 * 2**20


class SideStreams:
    """A pool of streams. PyTorch caches memory for each stream, so new ones for every copy would hoard it."""

    def __init__(self, device: torch.device) -> None:
        self._device = device
        self._idle: deque[SideStream] = deque()

    @contextmanager
    def take(self) -> Iterator["SideStream"]:
        """Makes an idle stream the current one, and waits for its work on the way out, even after an error."""
        try:
            side = self._idle.pop()
        except IndexError:
            side = SideStream(self._device)
        with torch.cuda.device(self._device), torch.cuda.stream(side.stream):
            # Calls to the driver need a context, which a new thread gets only with its first call to the runtime.
            side.stream.synchronize()
            try:
                yield side
            finally:
                side.stream.synchronize()
                self._idle.append(side)


class SideStream:
    def __init__(self, device: torch.device) -> None:
        self.stream = torch.cuda.Stream(device, priority=-1)
        self._packed = torch.empty(0, dtype=torch.uint8, device=device)
        self._stages: list[_Stage] = []

    def outgoing(self, ranges: Ranges, address: int) -> Batches:
        """While one batch is being sent, the next is packed and brought to the host."""
        packed_address = self._make_room(ranges)
        packing = BlockCopy([(ranges, address, ranges.packed(), packed_address)])
        ready: list[memoryview] = []
        earlier = self._stages[-1]
        for bases, size, stage in self._batches(ranges):
            packing.launch(bases, target_shift=-bases.start * ranges.bytes_per_base)
            stage.pinned[:size].copy_(self._packed[:size], non_blocking=True)
            stage.idle.record()
            if ready:
                earlier.idle.synchronize()
                yield ready
            ready = [stage.view[:size]]
            earlier = stage
        earlier.idle.synchronize()
        yield ready

    def incoming(self, ranges: Ranges, address: int) -> Batches:
        packed_address = self._make_room(ranges)
        unpacking = BlockCopy([(ranges.packed(), packed_address, ranges, address)])
        for bases, size, stage in self._batches(ranges):
            stage.idle.synchronize()
            yield [stage.view[:size]]
            self._packed[:size].copy_(stage.pinned[:size], non_blocking=True)
            stage.idle.record()
            unpacking.launch(bases, source_shift=-bases.start * ranges.bytes_per_base)

    def _make_room(self, ranges: Ranges) -> int:
        """Returns the address of the buffer on the device."""
        size = max(_STAGE_BYTES, ranges.bytes_per_base)
        if size > len(self._packed):
            self._packed = self._packed.new_empty(size)
            self._stages = [_Stage(size), _Stage(size)]
        return self._packed.data_ptr()

    def _batches(self, ranges: Ranges) -> Iterator[tuple[range, int, "_Stage"]]:
        """Each batch's bases and bytes."""
        for bases, stage in zip(ranges.base_batches(_STAGE_BYTES), cycle(self._stages)):
            yield bases, len(bases) * ranges.bytes_per_base, stage


class _Stage:
    def __init__(self, size: int) -> None:
        self.pinned = torch.empty(size, dtype=torch.uint8, pin_memory=True)
        self.view = self.pinned.numpy().data
        self.idle = torch.cuda.Event()
