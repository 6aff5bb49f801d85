"""Which source rank gives each of a reader's cells. It depends on the layouts alone, so it is worked out once."""

from collections import Counter, defaultdict
from collections.abc import Hashable, Iterator
from dataclasses import dataclass, field
from functools import lru_cache
from typing import NamedTuple

import numpy as np
from msgspec.structs import replace

from warmturn.transfer.errors import TransferError
from warmturn.transfer.plan.addresses import cells_of
from warmturn.transfer.plan.ranges import merge_adjacent
from warmturn.transfer.plan.tables import Integers
from warmturn.wire.layouts import Layout, Shard


class _Holder(NamedTuple):
    """One shard of one source rank."""

    rank: int
    # In that rank's layout.
    shard_index: int
    shard: Shard


@dataclass(frozen=True)
class Template:
    """The copies for one run of slots, from a base on each side."""

    heads: bytes
    lengths: Integers
    source_offsets: Integers
    target_offsets: Integers
    # The last base on each side from which they stay within their region.
    source_limit: int
    target_limit: int


@dataclass(eq=False)
class Supply:
    """Heads that come from one rank, and that are found through the same pairs of blocks."""

    # None where no rank has them, which matters only if they are needed.
    rank: int | None
    # One of each side's shards. The others have its region, blocks and strides.
    source: Shard
    target: Shard
    region_bytes: tuple[int, int]
    # Equal where the block pairs are.
    geometry: int
    # Each is the source shard's index, a head, and the two shards.
    heads: list[tuple[int, int, Shard, Shard]] = field(default_factory=list)
    _templates: dict[int, Template] = field(default_factory=dict)

    def template(self, slot_count: int) -> Template:
        if slot_count not in self._templates:
            heads = sorted(self.heads, key=lambda each: each[:2])
            sources, lengths = cells_of([(source, head) for _, head, source, _ in heads], slot_count)
            targets, _ = cells_of([(target, head) for _, head, _, target in heads], slot_count)
            order = sources.argsort(kind="stable")
            named = np.array([each[:2] for each in heads], "<i4").tobytes()
            merged_lengths, source_offsets, target_offsets = merge_adjacent(
                lengths[order], sources[order], targets[order]
            )
            source_bytes, target_bytes = self.region_bytes
            self._templates[slot_count] = Template(
                heads=named,
                lengths=merged_lengths,
                source_offsets=source_offsets,
                target_offsets=target_offsets,
                source_limit=source_bytes - int((sources + lengths).max()),
                target_limit=target_bytes - int((targets + lengths).max()),
            )
        return self._templates[slot_count]


def cover(sources: tuple[Layout, ...], target: Layout, replica: int) -> list[Supply]:
    """Each cell is in exactly one supply. Of the ranks that have it, `replica` chooses."""
    return _cover(sources, target, replica % _most_replicas(sources))


@lru_cache(256)
def _most_replicas(sources: tuple[Layout, ...]) -> int:
    holders = Counter((each.name, each.heads, each.blocks.cp_rank) for layout in sources for each in layout.shards)
    return max(holders.values(), default=1)


@lru_cache(256)
def _cover(sources: tuple[Layout, ...], target: Layout, replica: int) -> list[Supply]:
    holders: dict[str, list[_Holder]] = defaultdict(list)
    for holder, layout in enumerate(sources):
        for index, shard in enumerate(layout.shards):
            holders[shard.name].append(_Holder(holder, index, shard))
    supplies: dict[Hashable, Supply] = {}
    geometries: dict[Hashable, int] = {}
    for wanted in target.shards:
        _require_same_cells(wanted, [each.shard for each in holders[wanted.name]])
        for rank, index, shard, head in _choose(wanted, holders[wanted.name], replica):
            shapes = (shard.blocks, shard.strides, wanted.blocks, wanted.strides)
            key = (rank, shard.region, wanted.region, shapes)
            if key not in supplies:
                source_bytes = 0 if rank is None else sources[rank].region_bytes[shard.region]
                supplies[key] = Supply(
                    rank=rank,
                    source=shard,
                    target=wanted,
                    region_bytes=(source_bytes, target.region_bytes[wanted.region]),
                    geometry=geometries.setdefault(shapes, len(geometries)),
                )
            supplies[key].heads.append((index, head, shard, wanted))
    return list(supplies.values())


def _choose(wanted: Shard, holders: list[_Holder], replica: int) -> Iterator[tuple[int | None, int, Shard, int]]:
    """The holder of each wanted head, and the head, for each context-parallel rank's blocks. None is for no holder."""
    some = holders[0].shard
    for cp_rank in range(some.blocks.cp_size):
        with_blocks = [each for each in holders if each.shard.blocks.cp_rank == cp_rank]
        for head in wanted.heads.owned:
            if replicas := [each for each in with_blocks if head in each.shard.heads.owned]:
                yield *replicas[replica % len(replicas)], head
            else:
                yield None, 0, replace(some, blocks=replace(some.blocks, cp_rank=cp_rank)), head
                break


def _require_same_cells(wanted: Shard, held: list[Shard]) -> None:
    if not held:
        raise TransferError(f"the source has no tensor named {wanted.name}")
    if len({(shard.blocks.tokens, shard.blocks.slot_count, shard.blocks.cp_size) for shard in held}) > 1:
        raise TransferError(f"the source's ranks cut {wanted.name} into different blocks")
    for shard in held:
        if _cells(shard) != _cells(wanted):
            traits = zip(_TRAITS, _cells(shard), _cells(wanted), strict=True)
            differences = "; ".join(
                f"{name} {there} there, {here} here" for name, there, here in traits if there != here
            )
            raise TransferError(f"the layouts of {wanted.name} cannot be matched: {differences}")


_TRAITS = ("encoding", "bytes per cell", "heads", "tokens per slot", "slots of state")


def _cells(shard: Shard) -> tuple[object, ...]:
    return shard.encoding, shard.cell_bytes, shard.heads.total, shard.blocks.slot_tokens, shard.blocks.state_slots
