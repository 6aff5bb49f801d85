"""The plan of one reading rank."""

import math
from collections.abc import Sequence
from dataclasses import dataclass
from typing import TypeAlias

import numpy as np

from warmturn.transfer.errors import TransferError
from warmturn.transfer.plan.addresses import OUTSIDE_POOL, block_bases
from warmturn.transfer.plan.cover import cover
from warmturn.transfer.plan.ranges import Copies, Ranges
from warmturn.transfer.plan.tables import Integers, Tables, needed_slots, owns
from warmturn.wire.layouts import Layout, Shard
from warmturn.wire.transfer import Selection

# By the index of the source rank. A rank that has nothing to give is left out.
Plan: TypeAlias = dict[int, list[Copies]]


@dataclass(frozen=True)
class _Pairs:
    """Runs of equally many slots, each within one kernel block on both sides."""

    slot_count: int
    first_slots: bytes
    source_bases: Integers
    target_bases: Integers
    last_source_base: int
    last_target_base: int


def plan_copies(
    sources: Sequence[Layout],
    source_tables: Tables,
    target: Layout,
    target_tables: Tables,
    tokens: range,
    replica: int = 0,
) -> Plan:
    """Copies that write, exactly once, each byte that the target owns of these tokens. Anything less is an error."""
    _require_distinct_pages(target_tables)
    plan: Plan = {}
    pairs_by_geometry: dict[int, list[_Pairs]] = {}
    for supply in cover(tuple(sources), target, replica):
        given = supply.source
        wanted = supply.target
        if supply.geometry not in pairs_by_geometry:
            pairs_by_geometry[supply.geometry] = _block_pairs(given, source_tables, wanted, target_tables, tokens)
        for pairs in pairs_by_geometry[supply.geometry]:
            if supply.rank is None:
                raise TransferError(f"no rank of the source has all that is needed of {wanted.name}")
            template = supply.template(pairs.slot_count)
            if pairs.last_source_base > template.source_limit or pairs.last_target_base > template.target_limit:
                raise TransferError(OUTSIDE_POOL)
            read = Ranges(given.region, pairs.source_bases, template.source_offsets, template.lengths)
            written = Ranges(wanted.region, pairs.target_bases, template.target_offsets, template.lengths)
            selection = Selection(template.heads, pairs.first_slots, pairs.slot_count)
            plan.setdefault(supply.rank, []).append(Copies(read, written, selection))
    return plan


def planned_bytes(plan: Plan) -> int:
    targets = [copies.target for each in plan.values() for copies in each]
    return sum(len(target.bases) * sum(target.lengths.tolist()) for target in targets)


def _block_pairs(
    source: Shard, source_tables: Tables, target: Shard, target_tables: Tables, tokens: range
) -> list[_Pairs]:
    needed = needed_slots(target.blocks, tokens.start, tokens.stop)
    if not needed:
        return []
    table = source_tables.get(source.blocks.group)
    if source.blocks.state_slots and table and table.position != tokens.stop:
        raise TransferError(f"the source's state is at token {table.position}, and not at {tokens.stop}")
    firsts, counts = _runs(needed, source.strides.kernel_slots, target.strides.kernel_slots)
    is_shared = owns(source.blocks, firsts, tokens.stop) & owns(target.blocks, firsts, tokens.stop)
    firsts = firsts[is_shared]
    counts = counts[is_shared]
    pairs = []
    for count in sorted(set(counts.tolist())):
        slots = firsts[counts == count]
        source_bases = block_bases(source.blocks, source.strides, source_tables, slots)
        target_bases = block_bases(target.blocks, target.strides, target_tables, slots)
        pairs.append(
            _Pairs(
                slot_count=count,
                first_slots=slots.astype("<i8").tobytes(),
                source_bases=source_bases,
                target_bases=target_bases,
                last_source_base=int(source_bases.max()),
                last_target_base=int(target_bases.max()),
            )
        )
    return pairs


def _runs(slots: range, one_size: int, other_size: int) -> tuple[Integers, Integers]:
    """First slots and lengths, cut wherever a kernel block of either size begins."""
    step = math.gcd(one_size, other_size)
    cuts = np.arange(slots.start // step * step + step, slots.stop, step)
    if step < min(one_size, other_size):
        cuts = cuts[(cuts % one_size == 0) | (cuts % other_size == 0)]
    edges = np.concatenate([[slots.start], cuts, [slots.stop]])
    return edges[:-1], np.diff(edges)


def _require_distinct_pages(tables: Tables) -> None:
    for group, table in tables.items():
        pages = np.sort(table.pages[table.pages >= 0])
        if np.any(pages[1:] == pages[:-1]):
            raise TransferError(f"the reader's block table for {group!r} names a page twice")
