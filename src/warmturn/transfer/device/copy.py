"""Any number of scattered device copies in one kernel launch."""

import numpy as np
import torch
import triton
import triton.language as tl

from warmturn.transfer.planner import CopyPlan, TransferError

# Long copies are cut to this, so that one long copy does not widen the grid for all the short ones.
SEGMENT_BYTES = 2**20

_ALIGNMENT_BYTES = 16
_TILE_BYTES = 16 * 2**10


class ScatteredCopy:
    """A plan between two base addresses, uploaded and ready to launch on the current stream."""

    def __init__(self, plan: CopyPlan, source_address: int, target_address: int, device: torch.device) -> None:
        plan = plan.split(SEGMENT_BYTES)
        columns = np.stack([plan.source_offsets + source_address, plan.target_offsets + target_address, plan.lengths])
        if np.bitwise_or.reduce(columns, axis=None) % _ALIGNMENT_BYTES:
            raise TransferError(f"device copies must be aligned to {_ALIGNMENT_BYTES} bytes")
        self._columns = torch.from_numpy(columns).to(device)
        self._grid = len(plan.lengths), triton.cdiv(int(plan.lengths.max()), _TILE_BYTES)

    def launch(self) -> None:
        _copy_tiles[self._grid](self._columns, tile_words=_TILE_BYTES // 8, num_warps=8)


@triton.jit
def _copy_tiles(columns: tl.tensor, tile_words: tl.constexpr) -> None:
    copy, copies = tl.program_id(0), tl.num_programs(0)
    source = tl.load(columns + copy).to(tl.pointer_type(tl.int64))
    target = tl.load(columns + copies + copy).to(tl.pointer_type(tl.int64))
    word_count = tl.multiple_of((tl.load(columns + 2 * copies + copy) // 8).to(tl.int32), 2)
    words = tl.program_id(1) * tile_words + tl.arange(0, tile_words)
    inside = words < word_count
    content = tl.load(tl.multiple_of(source + words, [16]), mask=inside)
    tl.store(tl.multiple_of(target + words, [16]), content, mask=inside)
