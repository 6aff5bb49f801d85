"""From cells to bytes, within one rank."""

from collections.abc import Sequence
from functools import lru_cache
from itertools import pairwise

import numpy as np

from warmturn.transfer.errors import TransferError
from warmturn.transfer.plan.ranges import Ranges, merge_adjacent
from warmturn.transfer.plan.tables import Integers, Tables, pages_of, unpack_array
from warmturn.wire.layouts import Blocks, Layout, Shard, Strides
from warmturn.wire.transfer import Selection

OUTSIDE_POOL = "a page lies outside its pool"

_MAX_ADDRESS = 2**62


def block_bases(blocks: Blocks, strides: Strides, tables: Tables, slots: Integers) -> Integers:
    """Where each slot is, counted from its shard's first head."""
    pages = pages_of(blocks, tables, slots)
    kernels_per_block = blocks.slot_count // strides.kernel_slots
    if (int(pages.max()) + 1) * kernels_per_block * strides.kernel_bytes > _MAX_ADDRESS:
        raise TransferError(OUTSIDE_POOL)
    kernels, within = np.divmod(slots % blocks.slot_count, strides.kernel_slots)
    bases: Integers = (pages * kernels_per_block + kernels) * strides.kernel_bytes + within * strides.slot_bytes
    return bases


def cells_of(heads: Sequence[tuple[Shard, int]], slot_count: int) -> tuple[Integers, Integers]:
    """Offsets from a base, and lengths, for a run of slots in each of these heads. Their strides are the same."""
    strides = heads[0][0].strides
    offsets = np.array([shard.offset_bytes + (head - shard.heads.first) * strides.head_bytes for shard, head in heads])
    lengths = np.array([shard.cell_bytes for shard, _ in heads])
    return (offsets[:, None] + np.arange(slot_count) * strides.slot_bytes).ravel(), lengths.repeat(slot_count)


def selected_ranges(layout: Layout, tables: Tables, selection: Selection) -> Ranges:
    """What a peer has asked for. Whatever it says, these lie in the tables' pages."""
    shard, offsets, lengths = _selected_template(layout, selection.heads, selection.slot_count)
    slots = unpack_array(selection.first_slots, "<i8")
    kernel_slots = shard.strides.kernel_slots
    if not len(slots) or slots.min() < 0 or np.any(np.diff(slots) < selection.slot_count):
        raise TransferError("a read's slots must ascend")
    if np.any(slots % kernel_slots + selection.slot_count > kernel_slots):
        raise TransferError("a read runs past the end of a block")
    bases = block_bases(shard.blocks, shard.strides, tables, slots)
    if int(bases.max()) + int((offsets + lengths).max()) > layout.region_bytes[shard.region]:
        raise TransferError(OUTSIDE_POOL)
    return Ranges(shard.region, bases, offsets, lengths)


@lru_cache(256)
def _selected_template(layout: Layout, packed_heads: bytes, slot_count: int) -> tuple[Shard, Integers, Integers]:
    if not 0 < len(packed_heads) <= 8 * sum(shard.heads.count for shard in layout.shards):
        raise TransferError("a read names no head, or more than this rank has")
    pairs = unpack_array(packed_heads, "<i4,<i4").tolist()
    if any(left >= right for left, right in pairwise(pairs)):
        raise TransferError("a read's heads must ascend")
    if not all(0 <= index < len(layout.shards) and head in layout.shards[index].heads.owned for index, head in pairs):
        raise TransferError("a read names a head that this rank lacks")
    heads = [(layout.shards[index], head) for index, head in pairs]
    if len({(shard.region, shard.blocks, shard.strides) for shard, _ in heads}) > 1:
        raise TransferError("a read's shards must share their blocks and strides")
    if slot_count > heads[0][0].strides.kernel_slots:
        raise TransferError("a read runs past the end of a block")
    offsets, lengths = cells_of(heads, slot_count)
    order = offsets.argsort(kind="stable")
    lengths, offsets = merge_adjacent(lengths[order], offsets[order])
    return heads[0][0], offsets, lengths
