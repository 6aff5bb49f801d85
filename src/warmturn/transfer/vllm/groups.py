"""vLLM's KV cache groups, and which of each group's blocks a prefix consists of.

Full attention needs every block. A sliding window or a chunk needs the last few, and a recurrent state is a window of
one block. Together, those last ones are the prefix's checkpoint.
"""

import math
from collections.abc import Mapping, Sequence

import numpy as np

from warmturn.common.chains import KeyChain
from warmturn.transfer.plan.tables import BlockTable, Tables, needed_slots
from warmturn.wire.layouts import Blocks

# vLLM's hashes are SHA-256 or shorter, and a key is one padded to this.
KEY_BYTES = 32
KEY_DTYPE = f"V{KEY_BYTES}"


def keys_of(block_hashes: Sequence[bytes]) -> KeyChain:
    return np.array(block_hashes, f"S{KEY_BYTES}").view(KEY_DTYPE)


def group_of(group_id: int, block_tokens: int, *, window_tokens: int = 0, chunk_tokens: int = 0) -> Blocks:
    """Its window is in whole blocks, since vLLM caches no part of one."""
    return Blocks(
        tokens=block_tokens,
        slots=1,
        group=f"group {group_id}",
        window_tokens=math.ceil(window_tokens / block_tokens) * block_tokens or None,
        chunk_tokens=chunk_tokens or None,
    )


class CacheGroups:
    """`by_id` has those that vLLM's prefix cache keeps. It rebuilds any other after a hit, and so after a pull."""

    def __init__(self, by_id: Mapping[int, Blocks], key_tokens: int, unit_tokens: int) -> None:
        self.by_id = by_id
        # There is a key for so many tokens, and a hit ends on a multiple of the unit.
        self.key_tokens = key_tokens
        self.unit_tokens = unit_tokens
        self.full = {group_id: group for group_id, group in by_id.items() if group.are_all_needed}
        self.checkpointed = {group_id: group for group_id, group in by_id.items() if not group.are_all_needed}

    def __str__(self) -> str:
        return ",".join(
            f"{group.tokens}/{group.window_tokens or group.chunk_tokens or 'all'}" for group in self.by_id.values()
        )

    def tokens_of(self, keys: KeyChain) -> int:
        return len(keys) * self.key_tokens

    def keys_within(self, keys: KeyChain, tokens: int) -> KeyChain:
        """As far as a hit could end."""
        units = min(tokens, self.tokens_of(keys)) // self.unit_tokens
        return keys[: units * self.unit_tokens // self.key_tokens]

    def last_keys(self, keys: KeyChain, block_tokens: int) -> KeyChain:
        """A block is named by the last key in it."""
        step = block_tokens // self.key_tokens
        return keys[step - 1 :: step]

    def tables(self, block_ids: Sequence[Sequence[int]], tokens: range) -> Tables:
        """The entries of a request's block tables that it needs of these tokens."""
        tables = {}
        for group_id, group in self.by_id.items():
            if entries := needed_slots(group, tokens.start, tokens.stop):
                tables[group.group] = BlockTable(block_ids[group_id][entries.start : entries.stop], entries.start)
        return tables
