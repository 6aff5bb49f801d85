"""Byte ranges and copies, kept as blocks times a template. Written out, a long prompt has millions."""

from collections.abc import Iterator

import numpy as np
from msgspec import Struct
from msgspec.structs import replace

from warmturn.transfer.plan.tables import Integers
from warmturn.wire.transfer import Selection


class Ranges(Struct, frozen=True, eq=False):
    """For each base in turn, `lengths` bytes at each of `offsets` from it."""

    region: int
    bases: Integers
    offsets: Integers
    lengths: Integers

    @property
    def bytes_per_base(self) -> int:
        return int(self.lengths.sum())

    @property
    def total_bytes(self) -> int:
        return len(self.bases) * self.bytes_per_base

    def base_batches(self, max_bytes: int) -> Iterator[range]:
        """Indices into `bases`, at least one at a time."""
        step = max(1, max_bytes // self.bytes_per_base)
        count = len(self.bases)
        return (range(first, min(first + step, count)) for first in range(0, count, step))

    def batches(self, max_bytes: int) -> Iterator["Ranges"]:
        return (replace(self, bases=self.bases[each.start : each.stop]) for each in self.base_batches(max_bytes))

    def starts(self) -> Integers:
        return (self.bases[:, None] + self.offsets).ravel()

    def written_out(self) -> tuple[Integers, Integers]:
        """Starts and lengths, merged."""
        lengths, starts = merge_adjacent(np.tile(self.lengths, len(self.bases)), self.starts())
        return starts, lengths

    def in_units(self, unit_bytes: int) -> "Ranges":
        """The same bytes in equal ranges. The unit divides every length."""
        counts = self.lengths // unit_bytes
        within = np.arange(counts.sum()) - np.repeat(counts.cumsum() - counts, counts)
        offsets = np.repeat(self.offsets, counts) + within * unit_bytes
        return replace(self, offsets=offsets, lengths=np.full_like(offsets, unit_bytes))

    def packed(self) -> "Ranges":
        """Where these bytes go in a buffer that holds nothing else."""
        bases = np.arange(len(self.bases)) * self.bytes_per_base
        return Ranges(0, bases, self.lengths.cumsum() - self.lengths, self.lengths)


class Copies(Struct, frozen=True, eq=False):
    """From one region of one rank into one of ours. Both sides have the same lengths and as many bases."""

    source: Ranges
    target: Ranges
    # The source's ranges by name.
    selection: Selection

    def backwards(self) -> "Copies":
        return replace(self, source=self.target, target=self.source)

    def share(self, index: int, count: int) -> "Copies":
        """One of so many that have nearly as many bases each."""
        base_count = len(self.source.bases)
        own = slice(index * base_count // count, (index + 1) * base_count // count)
        first_slots = np.frombuffer(self.selection.first_slots, "<i8")[own].tobytes()
        return Copies(
            replace(self.source, bases=self.source.bases[own]),
            replace(self.target, bases=self.target.bases[own]),
            replace(self.selection, first_slots=first_slots),
        )

    def descriptors(self, max_count: int, max_bytes: int) -> Iterator[tuple[Integers, Integers, Integers]]:
        """Batches of source offsets, target offsets and lengths. Copies that touch on both sides are merged."""
        source = self.source
        target = self.target
        # A batch is some rows of the template, at each of some bases.
        longest_bytes = int(source.lengths.max())
        base_step = max(1, min(max_count, len(source.bases), max_bytes // longest_bytes))
        row_step = max(1, min(max_count // base_step, max_bytes // (base_step * longest_bytes)))
        for first_row in range(0, len(source.lengths), row_step):
            rows = slice(first_row, first_row + row_step)
            for first_base in range(0, len(source.bases), base_step):
                bases = slice(first_base, first_base + base_step)
                sources = (source.offsets[rows, None] + source.bases[bases]).ravel()
                targets = (target.offsets[rows, None] + target.bases[bases]).ravel()
                lengths = np.repeat(source.lengths[rows], len(source.bases[bases]))
                lengths, sources, targets = merge_adjacent(lengths, sources, targets)
                yield sources, targets, lengths


def merge_adjacent(lengths: Integers, *sides: Integers) -> tuple[Integers, ...]:
    """Join each range to the one before, where it follows that on every side. Returns lengths, then each side."""
    begins = np.zeros(len(lengths), bool)
    begins[0] = True
    for starts in sides:
        begins[1:] |= np.diff(starts) != lengths[:-1]
    firsts = np.flatnonzero(begins)
    return np.add.reduceat(lengths, firsts), *(starts[firsts] for starts in sides)
