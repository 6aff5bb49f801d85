"""Finding, pinning and evicting in vLLM's own prefix cache. Only the scheduler's thread calls it."""

from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass
from itertools import chain, takewhile
from typing import Any

from warmturn.common.chains import KeyChain
from warmturn.transfer.plan.tables import BlockTable, Tables, needed_slots
from warmturn.transfer.vllm.groups import KEY_BYTES, CacheGroups


@dataclass(frozen=True)
class Prefix:
    """All that a request needs to go on from the end of `keys`."""

    keys: KeyChain
    tables: Tables
    blocks: list[Any]


class DeviceBlocks:
    def __init__(self, pool: Any, groups: CacheGroups) -> None:
        self.block_count: int = pool.num_gpu_blocks
        self.hash_bytes = KEY_BYTES
        self._pool = pool
        self._groups = groups

    def note_hashes(self, block_hashes: Sequence[bytes]) -> None:
        self.hash_bytes = len(block_hashes[0]) if block_hashes else self.hash_bytes

    def match(self, keys: KeyChain) -> Prefix:
        """The longest. A request's own tables would not do, since its windows and states have moved on."""
        groups, end_token = self._groups, self._groups.tokens_of(keys)
        full_blocks = {}
        for group_id, group in groups.full.items():
            cached = self._cached(group_id, groups.last_keys(keys, group.tokens).tolist())
            full_blocks[group_id] = list(takewhile(bool, cached))
            end_token = min(end_token, len(full_blocks[group_id]) * group.tokens)
        ends = range(end_token - end_token % groups.unit_tokens, 0, -groups.unit_tokens)
        end_token = next((end for end in ends if self._has_checkpoint(keys, end)), 0)
        tables, all_blocks = {}, []
        for group_id, group in (groups.full | groups.checkpointed).items():
            entries = needed_slots(group, 0, end_token)
            if group_id in full_blocks:
                blocks = full_blocks[group_id][: entries.stop]
            else:
                blocks = list(self._last_blocks(group_id, keys, end_token))[::-1]
            tables[group.group] = BlockTable([block.block_id for block in blocks], entries.start)
            all_blocks += blocks
        return Prefix(groups.keys_within(keys, end_token), tables, all_blocks)

    def pin(self, prefix: Prefix) -> None:
        self._pool.touch(prefix.blocks)

    def unpin(self, prefix: Prefix) -> None:
        # The tail first, as vLLM frees them, so that it is evicted first.
        self._pool.free_blocks(reversed(prefix.blocks))

    def evict(self, keys_from_tail: Sequence[bytes]) -> int:
        """Up to the first block that is in use. Returns how many."""
        by_key = zip(*(self._cached(group_id, keys_from_tail) for group_id in self._groups.by_id), strict=True)
        cached = filter(None, chain.from_iterable(by_key))
        # A block can have several names.
        unused = {block.block_id: block for block in takewhile(lambda block: block.ref_cnt == 0, cached)}
        blocks = list(unused.values())
        # Evicting alone would leave them their places in the free queue, behind live sessions.
        self._pool.touch(blocks)
        self._pool.evict_blocks(set(unused))
        self._pool.free_blocks(blocks)
        return len(blocks)

    def _has_checkpoint(self, keys: KeyChain, end_token: int) -> bool:
        return all(all(self._last_blocks(group_id, keys, end_token)) for group_id in self._groups.checkpointed)

    def _last_blocks(self, group_id: int, keys: KeyChain, end_token: int) -> Iterator[Any]:
        """From the tail up, since a miss is most likely there."""
        group = self._groups.by_id[group_id]
        block_keys = self._groups.last_keys(keys, group.tokens)
        return self._cached(group_id, map(block_keys.item, reversed(needed_slots(group, 0, end_token))))

    def _cached(self, group_id: int, keys: Iterable[bytes]) -> Iterator[Any]:
        """None for each that is not."""
        find, group_ids, hash_bytes = self._pool.get_cached_block, [group_id], self.hash_bytes
        for key in keys:
            found = find(key[:hash_bytes], group_ids)
            yield found[0] if found else None
