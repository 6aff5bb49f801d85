"""Finding, pinning, adding and evicting in vLLM's own prefix cache. Only the scheduler's thread calls it."""

from collections.abc import Callable, Iterable, Iterator, Sequence
from dataclasses import dataclass
from itertools import chain, takewhile
from typing import Any, TypeAlias

from warmturn.common.chains import KeyChain
from warmturn.engine.prefix_cache import Stored
from warmturn.transfer.plan.tables import BlockTable, Tables, needed_slots
from warmturn.transfer.vllm.groups import KEY_BYTES, CacheGroups
from warmturn.transfer.vllm.steps import Landing
from warmturn.wire.kv import SessionTurn, Tier

# Enters a block in the prefix cache: under this hash and group, as the one that ends at this token.
CacheBlock: TypeAlias = Callable[[Any, bytes, int, int], None]

# Of the pool, what a take leaves for the running requests to grow into.
_SPARE_SHARE = 1 / 16
_SHORTEST_HASH_BYTES = 16


@dataclass(frozen=True)
class Prefix:
    """All that a request needs to go on from the end of `keys`."""

    keys: KeyChain
    tables: Tables
    blocks: list[Any]


class DeviceBlocks:
    def __init__(self, pool: Any, groups: CacheGroups, cache_block: CacheBlock) -> None:
        self.block_count: int = pool.num_gpu_blocks
        self.hash_bytes = KEY_BYTES
        # Prefixes that were taken from peers. vLLM reports only those that it has computed or loaded for a request.
        self.changes: list[Stored] = []
        self._pool = pool
        self._cache_block = cache_block
        self._groups = groups

    def note_hashes(self, block_hashes: Sequence[bytes]) -> None:
        if block_hashes:
            self.hash_bytes = len(block_hashes[0])

    def match(self, keys: KeyChain) -> Prefix:
        """The longest cached prefix. A request's own tables would not do: its windows and states have moved on."""
        groups = self._groups
        end_token = self._groups.tokens_of(keys)
        full_blocks = {}
        for group_id, group in groups.full.items():
            cached = self._cached(group_id, groups.last_keys(keys, group.tokens).tolist())
            full_blocks[group_id] = list(takewhile(bool, cached))
            end_token = min(end_token, len(full_blocks[group_id]) * group.tokens)
        ends = range(end_token - end_token % groups.unit_tokens, 0, -groups.unit_tokens)
        end_token = next((end for end in ends if self._has_checkpoint(keys, end)), 0)
        tables = {}
        all_blocks = []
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

    def set_aside(self, session: SessionTurn, keys: KeyChain) -> Landing | None:
        """Free or evictable blocks, for a session that is being taken. None if there are too few."""
        self._note_hash_length(keys)
        groups = self._groups
        prefix = self.match(keys)
        self.pin(prefix)
        first_token = groups.tokens_of(prefix.keys)
        end_token = groups.tokens_of(keys)
        entries = {group_id: needed_slots(group, first_token, end_token) for group_id, group in groups.by_id.items()}
        block_count = sum(map(len, entries.values()))
        if block_count and block_count + int(_SPARE_SHARE * self.block_count) > self._pool.get_num_free_blocks():
            self.unpin(prefix)
            return None
        blocks = {group_id: self._pool.get_new_blocks(len(each)) for group_id, each in entries.items()}
        tables = {
            groups.by_id[group_id].group: BlockTable([block.block_id for block in each], entries[group_id].start)
            for group_id, each in blocks.items()
            if each
        }

        def end(has_arrived: bool) -> None:
            if has_arrived and block_count:
                for group_id, each in blocks.items():
                    self._enter(group_id, keys, zip(entries[group_id], each, strict=True))
                self._note_stored(session, keys, len(prefix.keys))
            self._pool.free_blocks(reversed(list(chain(*blocks.values()))))
            self.unpin(prefix)

        return Landing(Tier.DEVICE, tables, first_token, end)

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

    def _note_hash_length(self, keys: KeyChain) -> None:
        """A worker that has had no request yet knows it only from a key's padding."""
        if len(keys):
            is_short = not any(keys.item(0)[_SHORTEST_HASH_BYTES:])
            self.hash_bytes = _SHORTEST_HASH_BYTES if is_short else KEY_BYTES

    def _enter(self, group_id: int, keys: KeyChain, blocks_by_entry: Iterable[tuple[int, Any]]) -> None:
        block_tokens = self._groups.by_id[group_id].tokens
        block_keys = self._groups.last_keys(keys, block_tokens)
        for entry, block in blocks_by_entry:
            self._cache_block(block, block_keys.item(entry)[: self.hash_bytes], group_id, (entry + 1) * block_tokens)

    def _note_stored(self, session: SessionTurn, keys: KeyChain, first_key: int) -> None:
        unit_keys = self._groups.last_keys(keys[first_key:], self._groups.unit_tokens)
        parent_key = keys.item(first_key - 1) if first_key else None
        self.changes.append(Stored(unit_keys, Tier.DEVICE, parent_key, session.session_id))

    def _has_checkpoint(self, keys: KeyChain, end_token: int) -> bool:
        return all(all(self._last_blocks(group_id, keys, end_token)) for group_id in self._groups.checkpointed)

    def _last_blocks(self, group_id: int, keys: KeyChain, end_token: int) -> Iterator[Any]:
        """From the tail up, since a miss is most likely there."""
        group = self._groups.by_id[group_id]
        block_keys = self._groups.last_keys(keys, group.tokens)
        return self._cached(group_id, map(block_keys.item, reversed(needed_slots(group, 0, end_token))))

    def _cached(self, group_id: int, keys: Iterable[bytes]) -> Iterator[Any]:
        """Each key's block, or None where it is not cached."""
        find = self._pool.get_cached_block
        group_ids = [group_id]
        hash_bytes = self.hash_bytes
        for key in keys:
            found = find(key[:hash_bytes], group_ids)
            yield found[0] if found else None
