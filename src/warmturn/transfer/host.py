"""A page pool in host memory, which peers on this machine read as shared memory.

The memory is an anonymous file that peers open through /proc. It has no name in /dev/shm, so the kernel
frees it with its last user, however that user ends.
"""

import mmap
import os
import sys
import weakref
from collections.abc import Iterator
from pathlib import Path

import numpy as np

from warmturn.transfer.planner import ByteCounts, CopyPlan
from warmturn.transfer.storage import DirectCopy
from warmturn.wire.transfer import Offer, PageLayout, PoolHandle, SharedMemoryHandle

# Within every system's limit on the buffers of one vectored call.
_BUFFERS_PER_CALL = 512


class HostStorage:
    direct_transport = "shm"

    def __init__(self, layout: PageLayout, page_count: int, engine_id: str) -> None:
        self.layout = layout
        self.page_count = page_count
        self.handle: PoolHandle | None = None
        size = page_count * layout.page_bytes
        descriptor = -1
        if sys.platform == "linux":
            descriptor = os.memfd_create(_file_name(engine_id))
            weakref.finalize(self, os.close, descriptor)
            os.ftruncate(descriptor, size)
            self.handle = SharedMemoryHandle(os.getpid(), descriptor)
        self.bytes = np.frombuffer(mmap.mmap(descriptor, size), np.uint8)

    def attach(self, offer: Offer) -> DirectCopy | None:
        if not isinstance(offer.handle, SharedMemoryHandle):
            return None
        path = Path(f"/proc/{offer.handle.pid}/fd/{offer.handle.descriptor}")
        try:
            # On another host the same numbers may name any file at all.
            if str(path.readlink()) != f"/memfd:{_file_name(offer.engine_id)} (deleted)":
                return None
            with path.open("rb") as file:
                peer = np.frombuffer(mmap.mmap(file.fileno(), 0, access=mmap.ACCESS_READ), np.uint8)
        except OSError:
            return None

        def copy(plan: CopyPlan) -> None:
            copies = zip(plan.source_offsets.tolist(), plan.target_offsets.tolist(), plan.lengths.tolist(), strict=True)
            for source, target, length in copies:
                self.bytes[target : target + length] = peer[source : source + length]

        return copy

    def outgoing(self, offsets: ByteCounts, lengths: ByteCounts) -> Iterator[list[memoryview]]:
        memory = self.bytes.data
        ranges = list(zip(offsets.tolist(), (offsets + lengths).tolist(), strict=True))
        for first in range(0, len(ranges), _BUFFERS_PER_CALL):
            yield [memory[start:end] for start, end in ranges[first : first + _BUFFERS_PER_CALL]]

    # The socket writes straight into the pages.
    incoming = outgoing


def _file_name(engine_id: str) -> str:
    return f"warmturn-{engine_id}"
