"""Blocks times a template of copies, in one kernel launch."""

import math
from collections.abc import Sequence
from typing import TypeAlias

import numpy as np
import torch
import triton
import triton.language as tl

from warmturn.transfer.plan.ranges import Ranges

# What one program copies: one unit of this size, or several smaller ones.
_TILE_BYTES = 16 * 2**10
_WIDEST_ACCESS_BYTES = 16


# Ranges and the address that they count from: the source's, then the target's.
Part: TypeAlias = tuple[Ranges, int, Ranges, int]


def copy_together(parts: Sequence[Part]) -> None:
    """On the current stream. Parts that share their blocks, as layers and ranks mostly do, take one launch."""
    by_blocks: dict[tuple[int, int], list[Part]] = {}
    for part in parts:
        source, _, target, _ = part
        by_blocks.setdefault((id(source.bases), id(target.bases)), []).append(part)
    for sharing in by_blocks.values():
        copy = BlockCopy(sharing)
        copy.launch(range(copy.base_count))


class BlockCopy:
    """Parts that share their blocks, uploaded once on the current stream."""

    def __init__(self, parts: Sequence[Part]) -> None:
        sources, source_addresses, targets, target_addresses = zip(*parts, strict=True)
        source = _joined(sources, source_addresses)
        target = _joined(targets, target_addresses)
        # The largest power of two, up to a tile, that divides every length.
        self._unit_bytes = math.gcd(_TILE_BYTES, int(np.bitwise_or.reduce(source.lengths)))
        source = source.in_units(self._unit_bytes)
        target = target.in_units(self._unit_bytes)
        # In the target's order, so that short pieces from several ranks are written as long ones.
        order = target.offsets.argsort(kind="stable")
        columns = np.concatenate([source.bases, target.bases, source.offsets[order], target.offsets[order]])
        self._alignment_bytes = math.gcd(_WIDEST_ACCESS_BYTES, self._unit_bytes, int(np.bitwise_or.reduce(columns)))
        self.base_count = len(source.bases)
        self._offset_count = len(order)
        self._columns = torch.from_numpy(columns).pin_memory().cuda(non_blocking=True)

    def launch(self, bases: range, source_shift: int = 0, target_shift: int = 0) -> None:
        """A shift is added to a side's addresses, and is a multiple of what one base copies."""
        units_per_tile = min(_TILE_BYTES // self._unit_bytes, 1024)
        grid = (triton.cdiv(len(bases) * self._offset_count, units_per_tile),)
        _copy_units[grid](
            columns=self._columns,
            base_count=self.base_count,
            offset_count=self._offset_count,
            first_base=bases.start,
            end_base=bases.stop,
            source_shift=source_shift,
            target_shift=target_shift,
            units_per_tile=units_per_tile,
            unit_bytes=self._unit_bytes,
            alignment_bytes=self._alignment_bytes,
            num_warps=8,
        )


def _joined(ranges: Sequence[Ranges], addresses: Sequence[int]) -> Ranges:
    """One template for all, with each one's address added to its offsets."""
    offsets = np.concatenate([each.offsets for each in ranges])
    shifts = np.repeat(addresses, [len(each.offsets) for each in ranges])
    lengths = np.concatenate([each.lengths for each in ranges])
    return Ranges(region=0, bases=ranges[0].bases, offsets=offsets + shifts, lengths=lengths)


@triton.jit(do_not_specialize=["base_count", "offset_count", "first_base", "end_base", "source_shift", "target_shift"])
def _copy_units(
    columns: tl.tensor,
    base_count: tl.tensor,
    offset_count: tl.tensor,
    first_base: tl.tensor,
    end_base: tl.tensor,
    source_shift: tl.int64,
    target_shift: tl.int64,
    units_per_tile: tl.constexpr,
    unit_bytes: tl.constexpr,
    alignment_bytes: tl.constexpr,
) -> None:
    """Grid: (tiles of units). A unit is `unit_bytes` at one offset from one base.

    `columns` holds the source's bases, the target's bases, the source's offsets and the target's offsets.
    """
    units = tl.program_id(0).to(tl.int64) * units_per_tile + tl.arange(0, units_per_tile)
    base_at = first_base + units // offset_count
    offset_at = 2 * base_count + units % offset_count
    inside = base_at < end_base
    source = source_shift + tl.load(columns + base_at, mask=inside) + tl.load(columns + offset_at)
    target_base = target_shift + tl.load(columns + base_count + base_at, mask=inside)
    target = target_base + tl.load(columns + offset_count + offset_at)
    element: tl.constexpr = tl.int32 if alignment_bytes >= 4 else tl.int8
    within = tl.arange(0, unit_bytes * 8 // element.primitive_bitwidth)[None, :]
    # Triton cannot see the alignment of a loaded address, and needs it for wide accesses.
    reads = tl.multiple_of(source.to(tl.pointer_type(element))[:, None] + within, (alignment_bytes, alignment_bytes))
    writes = tl.multiple_of(target.to(tl.pointer_type(element))[:, None] + within, (alignment_bytes, alignment_bytes))
    tl.store(writes, tl.load(reads, mask=inside[:, None]), mask=inside[:, None])
