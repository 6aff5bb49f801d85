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
        by_blocks.setdefault((id(part[0].bases), id(part[2].bases)), []).append(part)
    for sharing in by_blocks.values():
        sources, source_addresses, targets, target_addresses = zip(*sharing, strict=True)
        _launch(_joined(sources, source_addresses), _joined(targets, target_addresses))


def _joined(ranges: Sequence[Ranges], addresses: Sequence[int]) -> Ranges:
    offsets = np.concatenate([each.offsets for each in ranges]) + np.repeat(addresses, [len(e.offsets) for e in ranges])
    return Ranges(0, ranges[0].bases, offsets, np.concatenate([each.lengths for each in ranges]))


def _launch(source: Ranges, target: Ranges) -> None:
    unit_bytes = math.gcd(_TILE_BYTES, int(np.bitwise_or.reduce(source.lengths)))
    source, target = source.in_units(unit_bytes), target.in_units(unit_bytes)
    # In the target's order, so that short pieces from several ranks are written as long ones.
    order = target.offsets.argsort(kind="stable")
    columns = np.concatenate([source.bases, target.bases, source.offsets[order], target.offsets[order]])
    alignment_bytes = math.gcd(_WIDEST_ACCESS_BYTES, unit_bytes, int(np.bitwise_or.reduce(columns)))
    counts, units_per_tile = (len(source.bases), len(order)), min(_TILE_BYTES // unit_bytes, 1024)
    uploaded = torch.from_numpy(columns).pin_memory().cuda(non_blocking=True)
    grid = (triton.cdiv(math.prod(counts), units_per_tile),)
    _copy_units[grid](uploaded, *counts, units_per_tile, unit_bytes, alignment_bytes, num_warps=8)


@triton.jit(do_not_specialize=["base_count", "offset_count"])
def _copy_units(
    columns: tl.tensor,
    base_count: tl.tensor,
    offset_count: tl.tensor,
    units_per_tile: tl.constexpr,
    unit_bytes: tl.constexpr,
    alignment_bytes: tl.constexpr,
) -> None:
    units = tl.program_id(0).to(tl.int64) * units_per_tile + tl.arange(0, units_per_tile)
    bases, offsets = units // offset_count, 2 * base_count + units % offset_count
    inside = bases < base_count
    source = tl.load(columns + bases, mask=inside) + tl.load(columns + offsets)
    target = tl.load(columns + base_count + bases, mask=inside) + tl.load(columns + offset_count + offsets)
    element: tl.constexpr = tl.int32 if alignment_bytes >= 4 else tl.int8
    within = tl.arange(0, unit_bytes * 8 // element.primitive_bitwidth)[None, :]
    reads = tl.multiple_of(source.to(tl.pointer_type(element))[:, None] + within, (alignment_bytes, alignment_bytes))
    writes = tl.multiple_of(target.to(tl.pointer_type(element))[:, None] + within, (alignment_bytes, alignment_bytes))
    tl.store(writes, tl.load(reads, mask=inside[:, None]), mask=inside[:, None])
