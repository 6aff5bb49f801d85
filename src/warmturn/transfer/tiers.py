"""A rank's host tier as the connector sees it: one more rank, whose block tables have names of their own.

A loan's tables say which tier it is in, so a reader needs no word for tiers and a read cannot cross between them.
"""

from collections import Counter, defaultdict

from msgspec.structs import replace

from warmturn.engine.work import TierMove
from warmturn.transfer.plan.planner import plan_copies, planned_bytes
from warmturn.transfer.plan.tables import BlockTable, Tables
from warmturn.transfer.transports.base import Memory
from warmturn.wire.kv import Tier
from warmturn.wire.layouts import ATTENTION, Layout, Shard, Strides

_HOST_PREFIX = "host/"


def tables_in(tier: Tier, tables: Tables) -> Tables:
    return {_HOST_PREFIX + group: table for group, table in tables.items()} if tier is Tier.HOST else tables


def on_host(layout: Layout) -> Layout:
    shards = (
        replace(each, blocks=replace(each.blocks, group=_HOST_PREFIX + each.blocks.group)) for each in layout.shards
    )
    return Layout(layout.region_bytes, tuple(shards))


def block_bytes(layout: Layout) -> int:
    """Of its largest group. The groups share one pool of blocks."""
    sizes: Counter[str] = Counter()
    for shard in layout.shards:
        sizes[shard.blocks.group] += _shard_bytes(shard)
    return max(sizes.values())


def packed_for_host(layout: Layout, page_count: int) -> Layout:
    """So many pages, each of which holds all layers of one block of any group, in one piece."""
    shards = []
    page_bytes = block_bytes(layout)
    offsets: Counter[str] = Counter()
    for shard in layout.shards:
        slots = shard.blocks.slot_count
        cell = shard.cell_bytes
        strides = shard.strides
        # It keeps the device's order of heads and slots, for long copies.
        has_heads_outside = strides.kernel_slots > 1 and strides.head_bytes >= strides.slot_bytes
        head_bytes = slots * cell if has_heads_outside else cell
        slot_bytes = cell if has_heads_outside else shard.heads.count * cell
        packed = Strides(kernel_slots=slots, kernel_bytes=page_bytes, head_bytes=head_bytes, slot_bytes=slot_bytes)
        shards.append(replace(shard, strides=packed, region=0, offset_bytes=offsets[shard.blocks.group]))
        offsets[shard.blocks.group] += _shard_bytes(shard)
    return on_host(Layout((page_count * page_bytes,), tuple(shards)))


class PageCopier:
    """Copies whole pages between a rank's memory and its host tier. Calls may come from many threads."""

    def __init__(self, device: Memory, host_layout: Layout) -> None:
        self.host = device.host_tier(host_layout)
        self._device = device
        self._device_layouts = _pages_by_group(device.layout)
        self._host_layouts = _pages_by_group(host_layout)

    def carry_out(self, move: TierMove, group: str = ATTENTION) -> int:
        """Returns the bytes."""
        if group not in self._device_layouts:
            # Its layers are on other pipeline stages.
            return 0
        device_layout = self._device_layouts[group]
        host_layout = self._host_layouts[_HOST_PREFIX + group]
        # Neighbours become one copy.
        order = move.device_pages.argsort()
        there = tables_in(Tier.HOST, {group: BlockTable(move.host_pages[order])})
        here = {group: BlockTable(move.device_pages[order])}
        tokens = range(len(move.host_pages) * device_layout.shards[0].blocks.tokens)
        plan = plan_copies([host_layout], there, device_layout, here, tokens)
        self._device.exchange_with(self.host, plan[0], is_outgoing=move.target is Tier.HOST)
        return planned_bytes(plan)


def _shard_bytes(shard: Shard) -> int:
    return shard.blocks.slot_count * shard.heads.count * shard.cell_bytes


def _pages_by_group(layout: Layout) -> dict[str, Layout]:
    """A move names its pages, so no window narrows it. A state that is cut into pages of KV moves as those."""
    shards = defaultdict(list)
    for shard in layout.shards:
        if not shard.blocks.state_slots:
            whole = replace(shard.blocks, window_tokens=None, chunk_tokens=None)
            shards[whole.group].append(replace(shard, blocks=whole))
    return {group: Layout(layout.region_bytes, tuple(each)) for group, each in shards.items()}
