"""Blocks times a template of copies, in one kernel launch."""

import math

import numpy as np
import torch
import triton
import triton.language as tl

from warmturn.transfer.plan.ranges import Ranges

# What one program copies: one unit of this size, or several smaller ones.
_TILE_BYTES = 16 * 2**10
_WIDEST_ACCESS_BYTES = 16


class ScatteredCopy:
    """Ranges from two base addresses, uploaded and ready to launch on the current stream."""

    def __init__(
        self, source: Ranges, source_address: int, target: Ranges, target_address: int, device: torch.device
    ) -> None:
        self._unit_bytes = math.gcd(_TILE_BYTES, int(np.bitwise_or.reduce(source.lengths)))
        source, target = source.in_units(self._unit_bytes), target.in_units(self._unit_bytes)
        columns = np.concatenate(
            [source.bases + source_address, target.bases + target_address, source.offsets, target.offsets]
        )
        self._alignment_bytes = math.gcd(_WIDEST_ACCESS_BYTES, self._unit_bytes, int(np.bitwise_or.reduce(columns)))
        self._counts = len(source.bases), len(source.offsets)
        self._columns = torch.from_numpy(columns).pin_memory().to(device, non_blocking=True)

    def launch(self) -> None:
        units_per_tile = min(_TILE_BYTES // self._unit_bytes, 1024)
        grid = (triton.cdiv(math.prod(self._counts), units_per_tile),)
        _copy_units[grid](
            self._columns, *self._counts, units_per_tile, self._unit_bytes, self._alignment_bytes, num_warps=8
        )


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
    within = tl.arange(0, unit_bytes)[None, :]
    reads = tl.multiple_of(source, alignment_bytes).to(tl.pointer_type(tl.int8))[:, None] + within
    writes = tl.multiple_of(target, alignment_bytes).to(tl.pointer_type(tl.int8))[:, None] + within
    tl.store(writes, tl.load(reads, mask=inside[:, None]), mask=inside[:, None])
