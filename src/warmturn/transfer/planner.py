"""From two layouts and two block tables to a list of byte copies. Pure, and the same for every transport."""

from dataclasses import dataclass
from functools import cache
from typing import Any, TypeAlias

import numpy as np
from numpy.typing import NDArray

from warmturn.wire.transfer import PageLayout

ByteCounts: TypeAlias = NDArray[np.int64]


class TransferError(Exception):
    """A pull cannot be trusted or completed. The reader computes those blocks instead."""


@dataclass(frozen=True)
class BlockTable:
    layout: PageLayout
    page_count: int
    pages: NDArray[np.integer[Any]]


@dataclass(frozen=True)
class CopyPlan:
    source_offsets: ByteCounts
    target_offsets: ByteCounts
    lengths: ByteCounts

    @property
    def total_bytes(self) -> int:
        return int(self.lengths.sum())

    def split(self, max_bytes: int) -> "CopyPlan":
        """The same bytes, in copies no longer than `max_bytes`."""
        if self.lengths.max(initial=0) <= max_bytes:
            return self
        counts = -(-self.lengths // max_bytes)
        within = (np.arange(counts.sum()) - np.repeat(counts.cumsum() - counts, counts)) * max_bytes
        return CopyPlan(
            np.repeat(self.source_offsets, counts) + within,
            np.repeat(self.target_offsets, counts) + within,
            np.minimum(np.repeat(self.lengths, counts) - within, max_bytes),
        )


def plan_copies(source: BlockTable, target: BlockTable) -> CopyPlan:
    """Block pairs times a per-block template, with copies that touch on both sides merged."""
    template = _block_template(source.layout, target.layout)
    if len(source.pages) != len(target.pages):
        raise TransferError(f"{len(source.pages)} source blocks cannot fill {len(target.pages)}")
    return _merge_adjacent(
        CopyPlan(
            (_page_offsets(source)[:, None] + template.source_offsets).ravel(),
            (_page_offsets(target)[:, None] + template.target_offsets).ravel(),
            np.tile(template.lengths, len(source.pages)),
        )
    )


def lies_within(table: BlockTable, offsets: ByteCounts, lengths: ByteCounts) -> bool:
    """Whether these ranges touch no page but the table's, and amount to no more than those pages."""
    page_bytes = table.layout.page_bytes
    pool_bytes = table.page_count * page_bytes
    if len(offsets) != len(lengths) or np.any((offsets < 0) | (lengths <= 0) | (lengths > pool_bytes - offsets)):
        return False
    first, last = offsets // page_bytes, (offsets + lengths - 1) // page_bytes
    pages = np.sort(table.pages)
    covered = np.searchsorted(pages, last, "right") - np.searchsorted(pages, first)
    return bool(np.all(covered == last - first + 1) and lengths.sum() <= len(pages) * page_bytes)


@cache
def _block_template(source: PageLayout, target: PageLayout) -> CopyPlan:
    if source != target:
        raise TransferError(f"the layouts differ: {source} and {target}")
    start = np.zeros(1, np.int64)
    return CopyPlan(start, start, np.array([source.page_bytes], np.int64))


def _page_offsets(table: BlockTable) -> ByteCounts:
    if np.any((table.pages < 0) | (table.pages >= table.page_count)):
        raise TransferError("a page lies outside its pool")
    return table.pages.astype(np.int64) * table.layout.page_bytes


def _merge_adjacent(plan: CopyPlan) -> CopyPlan:
    if len(plan.lengths) < 2:
        return plan
    continues = (np.diff(plan.source_offsets) == plan.lengths[:-1]) & (
        np.diff(plan.target_offsets) == plan.lengths[:-1]
    )
    starts = np.flatnonzero(np.concatenate([[True], ~continues]))
    return CopyPlan(plan.source_offsets[starts], plan.target_offsets[starts], np.add.reduceat(plan.lengths, starts))
