"""One tier's computed blocks and state checkpoints, found by content, in a tree of runs.

The rules:

- A pin covers a run, its checkpoint and the blocks of every run above it. What is pinned is never evicted or dropped.
- Blocks leave from the tails of leaves, and a checkpoint may leave alone. Either frees pages of the one pool.
- The latest request on a run decides how long that is kept.
- For a model with a state, a hit ends at a checkpoint. So blocks that lead to none go before all else.
"""

from collections.abc import Callable, Hashable
from dataclasses import dataclass
from itertools import count

from warmturn.common.chains import KeyChain, shared_length
from warmturn.engine.eviction import EvictionQueue, Retention
from warmturn.engine.pages import PageIds, PagePool
from warmturn.engine.radix_node import Checkpoint, RadixNode
from warmturn.wire.kv import Tier

_USELESS = Retention(priority=-(2**64))
_RECENT_CHECKPOINTS, _THINNED_BLOCKS = 6, 256


@dataclass(frozen=True, slots=True)
class Stored:
    keys: KeyChain
    tier: Tier
    parent_key: Hashable | None
    session_id: str | None


@dataclass(frozen=True, slots=True)
class Removed:
    keys: KeyChain
    tier: Tier


CacheListener = Callable[[Stored | Removed], None]


class PrefixCache:
    def __init__(
        self, page_count: int, listener: CacheListener | None = None, has_state: bool = False, tier: Tier = Tier.DEVICE
    ) -> None:
        self.pool = PagePool(page_count)
        self.root = RadixNode.root()
        self.tier = tier
        self.has_state = has_state
        self.pinned_pages = 0
        self.evictable_pages = 0
        self._listener = listener
        # Runs, each for its checkpoint if it has one, and otherwise for its blocks.
        self._victims: EvictionQueue[RadixNode] = EvictionQueue()
        self._moments = count()

    @property
    def available_pages(self) -> int:
        return self.pool.free_count + self.evictable_pages

    def allocate(self, page_count: int) -> PageIds | None:
        """Evict until the free pages cover the demand, whichever kind freed them. A hopeless demand evicts nothing."""
        if page_count > self.available_pages:
            return None
        while (missing := page_count - self.pool.free_count) > 0:
            self._evict_from(self._victims.first(), missing)
        return self.pool.allocate(page_count)

    def clear(self) -> None:
        while self.evictable_pages:
            self._evict_from(self._victims.first(), self.evictable_pages)

    def measure(self, keys: KeyChain) -> tuple[int, int]:
        """How many leading blocks of `keys` are here, and how many of those a request could go on from."""
        run, matched = self._find(keys)
        return matched, self._last_checkpoint(run, matched).end_block if self.has_state else matched

    def pin_match(self, keys: KeyChain) -> RadixNode:
        """Pin the longest cached prefix of `keys`; the root stands for none."""
        run, matched = self._find(keys)
        run = run.ending_at(matched)
        self.pin(run)
        return run

    def pin_usable(self, keys: KeyChain) -> RadixNode:
        """The same, as far as a request could go on from it."""
        if not self.has_state:
            return self.pin_match(keys)
        tip = self._last_checkpoint(*self._find(keys))
        self.pin(tip)
        if tip.checkpoint:
            tip.checkpoint.used_at, tip.checkpoint.is_spare = next(self._moments), False
            self._thin_out_above(tip)
        return tip

    def extend(self, pinned: RadixNode, keys: KeyChain, pages: PageIds, session_id: str | None) -> RadixNode:
        """Take over pages whose blocks follow `pinned` and are not cached yet. The pin moves to them."""
        run = RadixNode(keys.copy(), pages.copy(), pinned, pinned.end_block + len(pages), pins=1, tip_pins=1)
        assert run.first_key not in pinned.children, "the caller matches first"
        pinned.children[run.first_key] = run
        self.pinned_pages += len(pages)
        self._count_tip_pin(pinned, -1)
        if self._listener:
            self._listener(Stored(run.keys, self.tier, pinned.keys.item(-1) if pinned.end_block else None, session_id))
        return run

    def store(self, pinned: RadixNode, keys: KeyChain, pages: PageIds, session_id: str | None) -> RadixNode:
        """Take over the pages of the blocks of `keys` that follow `pinned`. The pin moves to their end."""
        first = pinned.end_block
        tip = pinned
        if first < len(keys) and keys.item(first) in pinned.children:
            tip = self.pin_match(keys)
            self.unpin(pinned)
        # Another turn may have brought some of the same blocks meanwhile.
        doubled_count = tip.end_block - first
        self.pool.free(pages[:doubled_count])
        if doubled_count == len(pages):
            return tip
        return self.extend(tip, keys[tip.end_block :], pages[doubled_count:], session_id)

    def add_checkpoint(self, pinned: RadixNode, block: int, pages: PageIds, is_spare: bool = False) -> None:
        """Take over the pages of the state after so many blocks of a pinned prefix."""
        holder = next((run for run in pinned.lineage() if run.first_block < block <= run.end_block), None)
        if holder is None or (run := holder.ending_at(block)).checkpoint:
            self.pool.free(pages)
            return
        run.checkpoint = Checkpoint(pages, next(self._moments), is_spare)
        if run.tip_pins:
            self.pinned_pages += len(pages)
        else:
            self.evictable_pages += len(pages)
        self._offer(run)

    def pin(self, tip: RadixNode) -> None:
        self._count_tip_pin(tip, 1)
        for run in tip.lineage():
            run.pins += 1
            if run.pins == 1:
                self._count_as_pinned(len(run.pages))
                if not run.checkpoint:
                    self._victims.discard(run)

    def unpin(self, tip: RadixNode, retention: Retention | None = None) -> None:
        below: RadixNode | None = None
        now = next(self._moments)
        self._count_tip_pin(tip, -1)
        for run in tip.lineage():
            is_reranked = run.checkpoint and retention is not None and retention != run.retention
            run.pins -= 1
            run.retention, run.used_at = retention or run.retention, now
            if run.pins == 0:
                self._count_as_pinned(-len(run.pages))
            if is_reranked if run.checkpoint else not run.children:
                self._offer(run)
            if below and len(run.children) == 1 and run.pins == below.pins and not (run.tips or run.checkpoint):
                below.absorb_parent()
            else:
                below = run

    def drop(self, tip: RadixNode) -> int:
        """Free a prefix from its tail up to the nearest shared or pinned run. Returns the blocks freed."""
        freed = 0
        for run in tip.lineage():
            if run.pins or run.children or run.tips:
                break
            freed += len(run.pages)
            if run.checkpoint:
                self._remove_checkpoint(run)
            self._trim(run, len(run.pages))
        return freed

    def evict_first(self, run: RadixNode) -> None:
        """Within its priority, and until a request uses it again."""
        run.retention = Retention(run.retention.priority, goes_first=True)
        self._offer(run)

    def _thin_out_above(self, tip: RadixNode) -> None:
        """Those that only this prefix has passed are spare. Few of the older ones stay, or turns would get slower."""
        kept_at = tip.end_block
        for age, run in enumerate([run for run in tip.lineage() if run.checkpoint][1:]):
            is_passed = len(run.children) == 1 and not run.tips
            if (
                is_passed
                and age >= _RECENT_CHECKPOINTS
                and kept_at - run.end_block < _THINNED_BLOCKS
                and not run.tip_pins
            ):
                self._remove_checkpoint(run)
                continue
            kept_at = run.end_block
            if is_passed and run.checkpoint and not run.checkpoint.is_spare:
                run.checkpoint.is_spare = True
                self._offer(run)

    def _find(self, keys: KeyChain) -> tuple[RadixNode, int]:
        """The run in which the match ends, and its length."""
        run, key_count = self.root, len(keys)
        while run.end_block < key_count and (child := run.children.get(keys.item(run.end_block))):
            if child.end_block > key_count or keys.item(child.end_block - 1) != child.keys.item(-1):
                return child, run.end_block + shared_length(child.keys, keys[run.end_block :])
            run = child
        return run, run.end_block

    def _last_checkpoint(self, run: RadixNode, matched: int) -> RadixNode:
        return next((each for each in run.lineage() if each.checkpoint and each.end_block <= matched), self.root)

    def _count_tip_pin(self, tip: RadixNode, change: int) -> None:
        tip.tip_pins += change
        if tip.checkpoint and tip.tip_pins == max(change, 0):
            self._count_as_pinned(change * len(tip.checkpoint.pages))
            self._offer(tip)

    def _count_as_pinned(self, page_count: int) -> None:
        self.pinned_pages += page_count
        self.evictable_pages -= page_count

    def _offer(self, run: RadixNode) -> None:
        if run.checkpoint and not run.tip_pins:
            retention = Retention(run.retention.priority, run.retention.goes_first or run.checkpoint.is_spare)
            self._victims.add(run, retention, run.checkpoint.used_at)
        elif len(run.pages) and not (run.checkpoint or run.pins or run.children):
            self._victims.add(run, _USELESS if self.has_state else run.retention, run.used_at)
        else:
            self._victims.discard(run)

    def _evict_from(self, victim: RadixNode, most_blocks: int) -> None:
        if victim.checkpoint:
            self._remove_checkpoint(victim)
        else:
            self._trim(victim, min(most_blocks, len(victim.pages)))

    def _remove_checkpoint(self, run: RadixNode) -> None:
        self.pool.free(run.state_pages)
        self.evictable_pages -= len(run.state_pages)
        run.checkpoint = None
        self._offer(run)

    def _trim(self, leaf: RadixNode, page_count: int) -> None:
        assert leaf.parent is not None and not leaf.children
        kept = len(leaf.pages) - page_count
        self.pool.free(leaf.pages[kept:])
        self.evictable_pages -= page_count
        if self._listener:
            self._listener(Removed(leaf.keys[kept:], self.tier))
        leaf.end_block -= page_count
        if kept:
            leaf.keys, leaf.pages = leaf.keys[:kept], leaf.pages[:kept]
        else:
            del leaf.parent.children[leaf.first_key]
            leaf.empty()
            self._victims.discard(leaf)
            self._offer(leaf.parent)
