"""Block tables, and which slots of a prompt a rank needs and owns."""

from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any, TypeAlias

import numpy as np
from numpy.typing import ArrayLike, NDArray

from warmturn.transfer.errors import TransferError
from warmturn.wire.layouts import Blocks
from warmturn.wire.transfer import PackedTable

Integers: TypeAlias = NDArray[np.int64]


@dataclass(frozen=True, init=False, eq=False)
class BlockTable:
    """Pages from `first_entry` on. A negative id is a placeholder. A recurrent state is valid at `position` alone."""

    pages: Integers
    first_entry: int
    position: int | None

    def __init__(self, pages: ArrayLike, first_entry: int = 0, position: int | None = None) -> None:
        # A frozen dataclass refuses plain assignments.
        vars(self).update(pages=np.array(pages, np.int64), first_entry=first_entry, position=position)

    @classmethod
    def exported(cls, blocks: Blocks, pages: ArrayLike, tokens: int, speculative_entries: int = 0) -> "BlockTable":
        """The part of a request's table that holds its first `tokens`, without surplus, or blocks behind a window.

        A state's entries are the last before those that speculation has added.
        """
        whole = np.asarray(pages, np.int64)
        if blocks.state_slots:
            end = len(whole) - speculative_entries
            state_entries = -(-blocks.state_slots // blocks.slot_count)
            return cls(whole[max(0, end - state_entries) : end], position=tokens)
        entry_tokens = blocks.tokens * blocks.cp_size
        end = -(-tokens // entry_tokens)
        first = blocks.first_needed_token(tokens) // entry_tokens
        # Pass over the placeholders at the start.
        first += int(np.cumprod(whole[first:end] < 0).sum())
        return cls(whole[first:end], first)

    @classmethod
    def unpacked(cls, packed: PackedTable) -> "BlockTable":
        return cls(unpack_array(packed.pages, "<i4"), packed.first_entry, packed.position)

    def packed(self) -> PackedTable:
        return PackedTable(self.pages.astype("<i4").tobytes(), self.first_entry, self.position)


# By the name of their group.
Tables: TypeAlias = Mapping[str, BlockTable]


def unpack_array(content: bytes, dtype: str) -> NDArray[Any]:
    try:
        return np.frombuffer(content, dtype)
    except ValueError as error:
        raise TransferError(f"a malformed array: {error}") from error


def needed_slots(blocks: Blocks, first_token: int, end_token: int) -> range:
    first_token = max(first_token, blocks.first_needed_token(end_token))
    if first_token >= end_token:
        return range(0)
    if blocks.slot_tokens is None:
        return range(blocks.state_slots or 0)
    return range(first_token // blocks.slot_tokens, -(-end_token // blocks.slot_tokens))


def owns(blocks: Blocks, slots: Integers, end_token: int) -> NDArray[np.bool_]:
    block = np.full_like(slots, (end_token - 1) // blocks.tokens) if blocks.state_slots else slots // blocks.slot_count
    return np.equal(block % blocks.cp_size, blocks.cp_rank)


def pages_of(blocks: Blocks, tables: Tables, slots: Integers) -> Integers:
    table = tables.get(blocks.group)
    if table is None:
        raise TransferError(f"there is no block table for {blocks.group!r}")
    entries = slots // (blocks.slot_count * (1 if blocks.state_slots else blocks.cp_size)) - table.first_entry
    if entries.min() < 0 or entries.max() >= len(table.pages) or (pages := table.pages[entries]).min() < 0:
        raise TransferError(f"the block table for {blocks.group!r} does not cover the tokens")
    return pages
