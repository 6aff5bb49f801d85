"""A rank's host tier as the connector sees it: one more rank, whose block tables have names of their own.

A loan's tables say which tier it is in, so a reader needs no word for tiers and a read cannot cross between them.
"""

import numpy as np
from msgspec.structs import replace

from warmturn.engine.work import Move
from warmturn.transfer.plan.planner import plan_copies
from warmturn.transfer.plan.tables import BlockTable, Tables
from warmturn.transfer.transports.base import Memory
from warmturn.wire.kv import Tier
from warmturn.wire.layouts import Layout, Strides

_HOST_PREFIX = "host/"


def tables_in(tier: Tier, tables: Tables) -> Tables:
    return {_HOST_PREFIX + group: table for group, table in tables.items()} if tier is Tier.HOST else tables


def on_host(layout: Layout) -> Layout:
    shards = (
        replace(each, blocks=replace(each.blocks, group=_HOST_PREFIX + each.blocks.group)) for each in layout.shards
    )
    return Layout(layout.region_bytes, tuple(shards))


def block_bytes(layout: Layout) -> int:
    return sum(shard.blocks.slot_count * shard.heads.count * shard.cell_bytes for shard in layout.shards)


def packed_for_host(layout: Layout, block_count: int) -> Layout:
    """For so many blocks of any attention cache. It keeps the order of heads and slots, for long copies."""
    shards, offset_bytes = [], 0
    for shard in layout.shards:
        slots, heads, cell = shard.strides.kernel_slots, shard.heads.count, shard.cell_bytes
        has_heads_outside = shard.strides.head_bytes >= shard.strides.slot_bytes
        head_bytes, slot_bytes = (slots * cell, cell) if has_heads_outside else (cell, heads * cell)
        strides = Strides(
            kernel_slots=slots, kernel_bytes=heads * slots * cell, head_bytes=head_bytes, slot_bytes=slot_bytes
        )
        shards.append(replace(shard, strides=strides, region=0, offset_bytes=offset_bytes))
        offset_bytes += block_count * shard.blocks.slot_count * heads * cell
    return on_host(Layout((offset_bytes,), tuple(shards)))


class Mover:
    """Copies whole pages between a rank's memory and its host tier. Calls may come from many threads."""

    def __init__(self, device: Memory, host_layout: Layout) -> None:
        self.host = device.host_tier(host_layout)
        self._device = device
        # A state lies in the same pages as KV does, so it moves as if it were that.
        self._device_layout, self._host_layout = (
            Layout(layout.region_bytes, tuple(each for each in layout.shards if not each.blocks.state_slots))
            for layout in (device.layout, host_layout)
        )

    def carry_out(self, move: Move) -> None:
        blocks, order = self._device_layout.shards[0].blocks, np.argsort(move.device_pages)
        there = tables_in(Tier.HOST, {blocks.group: BlockTable(move.host_pages[order])})
        here = {blocks.group: BlockTable(move.device_pages[order])}
        plan = plan_copies([self._host_layout], there, self._device_layout, here, range(len(order) * blocks.tokens))
        self._device.exchange_with(self.host, plan[0], is_outgoing=move.target is Tier.HOST)
