"""KV in host memory, and the shared memory that peers on this machine read it through.

A shared region is an anonymous file that peers open through /proc. It has no name in /dev/shm, so the kernel
frees it with its last user, however that user ends.
"""

import mmap
import os
import secrets
import sys
import weakref
from collections.abc import Iterator, Sequence
from functools import partial
from pathlib import Path
from typing import Any, TypeAlias

import msgspec
import numpy as np
from numpy.typing import NDArray

from warmturn.common.errors import require
from warmturn.common.units import format_bytes
from warmturn.transfer.plan.ranges import Copies, Ranges
from warmturn.transfer.protocol.greeting import Terms
from warmturn.transfer.transports.base import Batches, Mapped, Memory, Transport, handle_in
from warmturn.transfer.transports.shares import in_shares
from warmturn.wire.layouts import Layout
from warmturn.wire.transfer import RankCard

Bytes: TypeAlias = NDArray[np.uint8]

_BATCH_BYTES = 4 * 2**20
# Within every system's limit on the buffers of one vectored call.
_BUFFERS_PER_CALL = 128
# Shorter ranges cost more to name one by one than to gather through a buffer.
_LEAST_SINGLE_BYTES = 4096
# It stays in the processor's cache.
_GATHER_BYTES = 256 * 2**10


class _Files(msgspec.Struct, frozen=True):
    pid: int
    name: str
    descriptors: list[int]


class HostMemory:
    """`regions` are arrays of bytes that exist already. Without them it makes its own, which peers can map."""

    device_index: int | None = None

    def __init__(self, layout: Layout, regions: Sequence[Bytes] | None = None) -> None:
        self.layout = layout
        self._files = None
        if regions is None and sys.platform == "linux":
            self._files = _Files(os.getpid(), f"warmturn-{secrets.token_hex(16)}", [])
            regions = [self._shared_region(self._files, size) for size in layout.region_bytes]
        self.regions = list(regions or (np.zeros(size, np.uint8) for size in layout.region_bytes))
        for region, size in zip(self.regions, layout.region_bytes, strict=True):
            if region.dtype != np.uint8 or region.shape != (size,) or not region.flags.c_contiguous:
                raise ValueError(f"each region must be a contiguous array of uint8, and this one of {size}")
        self.addresses: Sequence[int] = [region.ctypes.data for region in self.regions]

    def select_device(self) -> None:
        pass

    def mappings(self) -> list[Transport]:
        return [SharedMemory(self._files)]

    def host_tier(self, layout: Layout) -> "HostMemory":
        require_host_memory(layout)
        return HostMemory(layout)

    def exchange_with(self, host: Memory, plan: Sequence[Copies], is_outgoing: bool) -> None:
        assert isinstance(host, HostMemory)
        if is_outgoing:
            host.copy_from([(Mapped(self.regions), [copies.backwards() for copies in plan])])
        else:
            self.copy_from([(Mapped(host.regions), plan)])

    def copy_from(self, parts: Sequence[tuple[Mapped, Sequence[Copies]]]) -> None:
        for peer, plan in parts:
            in_shares(plan, partial(self._copy_from, peer), _BATCH_BYTES)

    def outgoing(self, ranges: Ranges) -> Batches:
        region = self.regions[ranges.region]
        if not _is_fine_grained(ranges):
            yield from _views(region, ranges)
            return
        for units, starts in _gathers(region, ranges, _unit_bytes(ranges)):
            yield [units[starts].view(np.uint8).data]

    def incoming(self, ranges: Ranges) -> Batches:
        region = self.regions[ranges.region]
        if not _is_fine_grained(ranges):
            yield from _views(region, ranges)
            return
        for units, starts in _gathers(region, ranges, _unit_bytes(ranges)):
            arrived = np.empty(len(starts), units.dtype)
            yield [arrived.view(np.uint8).data]
            units[starts] = arrived

    def _copy_from(self, peer: Mapped, plan: Sequence[Copies]) -> None:
        for copies in plan:
            _copy_between(peer.regions[copies.source.region], self.regions[copies.target.region], copies)

    def _shared_region(self, files: _Files, size: int) -> Bytes:
        descriptor = os.memfd_create(files.name)
        weakref.finalize(self, os.close, descriptor)
        os.ftruncate(descriptor, size)
        files.descriptors.append(descriptor)
        return np.frombuffer(mmap.mmap(descriptor, size), np.uint8)


class SharedMemory:
    name = "shm"

    def __init__(self, files: _Files | None) -> None:
        self._files = files

    def handle(self) -> bytes | None:
        return msgspec.msgpack.encode(self._files) if self._files else None

    def attach(self, peer: RankCard, terms: Terms) -> Mapped | None:
        files = handle_in(peer, self.name, _Files)
        regions = []
        try:
            for descriptor, size in zip(files.descriptors, peer.layout.region_bytes, strict=True):
                path = Path(f"/proc/{files.pid}/fd/{descriptor}")
                # On another host the same numbers may name any file at all.
                if not files.name.startswith("warmturn-") or str(path.readlink()) != f"/memfd:{files.name} (deleted)":
                    return None
                with path.open("rb") as file:
                    regions.append(np.frombuffer(mmap.mmap(file.fileno(), size, access=mmap.ACCESS_READ), np.uint8))
        except (OSError, ValueError):
            return None
        return Mapped(regions)


def require_host_memory(layout: Layout) -> None:
    """A tier's pages are taken as they are first written, so a size that cannot be met would show only under load."""
    size = sum(layout.region_bytes)
    memory_bytes = os.sysconf("SC_PHYS_PAGES") * os.sysconf("SC_PAGE_SIZE")
    require(
        size <= memory_bytes,
        f"--host-cache-bytes is {format_bytes(size)}, and this machine has {format_bytes(memory_bytes)}",
    )


def _copy_between(source: Bytes, target: Bytes, copies: Copies) -> None:
    if _is_fine_grained(copies.source):
        unit_bytes = _unit_bytes(copies.source)
        sides = _gathers(source, copies.source, unit_bytes), _gathers(target, copies.target, unit_bytes)
        for (source_units, reads), (target_units, writes) in zip(*sides, strict=True):
            target_units[writes] = source_units[reads]
        return
    for batch in copies.descriptors(max_count=2**14, max_bytes=2**32):
        # Ascending writes are a tenth faster.
        order = batch[1].argsort()
        for read, write, length in zip(*(column[order].tolist() for column in batch), strict=True):
            target[write : write + length] = source[read : read + length]


def _is_fine_grained(ranges: Ranges) -> bool:
    return ranges.bytes_per_base < _LEAST_SINGLE_BYTES * len(ranges.lengths)


def _unit_bytes(ranges: Ranges) -> int:
    return int(np.gcd.reduce(ranges.lengths))


def _views(region: Bytes, ranges: Ranges) -> Batches:
    memory = region.data
    for batch in ranges.batches(_BATCH_BYTES):
        starts, lengths = batch.written_out()
        views = [memory[start:end] for start, end in zip(starts.tolist(), (starts + lengths).tolist(), strict=True)]
        for first in range(0, len(views), _BUFFERS_PER_CALL):
            yield views[first : first + _BUFFERS_PER_CALL]


def _gathers(region: Bytes, ranges: Ranges, unit_bytes: int) -> Iterator[tuple[NDArray[Any], NDArray[np.int64]]]:
    """The region as units that begin at every byte, with batches of those that make up the ranges."""
    units: NDArray[Any] = np.ndarray(len(region) - unit_bytes + 1, f"V{unit_bytes}", region, strides=(1,))
    for batch in ranges.in_units(unit_bytes).batches(_GATHER_BYTES):
        yield units, batch.starts()
