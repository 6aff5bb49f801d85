"""The prefix cache of one tier: a radix tree of computed blocks and state checkpoints, found by content.

A prefix is named by its tip, the node in which it ends. The rules:

- A pin covers a tip, its checkpoint and the blocks of every node above it. What is pinned is never evicted or dropped.
- Blocks leave from the tails of leaves, and a checkpoint may leave alone. Either frees pages of the one pool.
- The latest request on a node decides how long that is kept.
- For a model with a state, a hit ends at a checkpoint. So blocks that lead to none go before all else.
"""

from collections.abc import Callable, Hashable
from dataclasses import dataclass
from itertools import count

from warmturn.common.chains import KeyChain, shared_length
from warmturn.engine.eviction import EvictionQueue, Retention
from warmturn.engine.pages import PageIds, PagePool
from warmturn.engine.radix_node import Checkpoint, RadixNode
from warmturn.wire.kv import PageCounts, Tier

# Below any priority that a request can ask for.
_USELESS = Retention(priority=-(2**64))
# Of the checkpoints that a prefix has passed, the last few stay, and before them one in so many blocks.
_RECENT_CHECKPOINTS = 6
_THINNED_BLOCKS = 256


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
        # A node stands in it for its checkpoint if it has one, and otherwise for its blocks.
        self._eviction_queue: EvictionQueue[RadixNode] = EvictionQueue()
        # Eviction needs only the order of uses, and not their times.
        self._clock = count()

    @property
    def available_pages(self) -> int:
        return self.pool.free_count + self.evictable_pages

    def page_counts(self, uncached_pages: int) -> PageCounts:
        """`uncached_pages` are in use outside the tree. Each figure is counted on its own, so a leak would show."""
        return PageCounts(
            total=self.pool.page_count,
            free=self.pool.free_count,
            cached=self.evictable_pages,
            pinned=self.pinned_pages + uncached_pages,
        )

    def allocate(self, page_count: int) -> PageIds | None:
        """Evicts until the free pages cover the demand, whichever kind freed them. A hopeless demand evicts nothing."""
        if page_count > self.available_pages:
            return None
        while (missing_pages := page_count - self.pool.free_count) > 0:
            self._evict_from(self._eviction_queue.first(), missing_pages)
        return self.pool.allocate(page_count)

    def clear(self) -> None:
        while self.evictable_pages:
            self._evict_from(self._eviction_queue.first(), self.evictable_pages)

    def matched_blocks(self, keys: KeyChain) -> int:
        """Returns how many leading blocks of `keys` are here."""
        _, matched_blocks = self._match(keys)
        return matched_blocks

    def usable_blocks(self, keys: KeyChain) -> int:
        """Returns after how many leading blocks of `keys` a request could go on."""
        _, usable_blocks = self.match_lengths(keys)
        return usable_blocks

    def match_lengths(self, keys: KeyChain) -> tuple[int, int]:
        """Returns the matched and the usable blocks, from one search. They differ only for a model with a state."""
        node, matched_blocks = self._match(keys)
        if not self.has_state:
            return matched_blocks, matched_blocks
        return matched_blocks, self._last_checkpoint(node, matched_blocks).end_block

    def pin_match(self, keys: KeyChain) -> RadixNode:
        """Pins the longest cached prefix of `keys`, and returns its tip. With no match that is the root."""
        node, matched_blocks = self._match(keys)
        tip = node.split_at(matched_blocks)
        self.pin(tip)
        return tip

    def pin_usable(self, keys: KeyChain) -> RadixNode:
        """Pins the longest prefix of `keys` that a request could go on from, and returns its tip."""
        if not self.has_state:
            return self.pin_match(keys)
        node, matched_blocks = self._match(keys)
        tip = self._last_checkpoint(node, matched_blocks)
        self.pin(tip)
        if tip.checkpoint:
            tip.checkpoint.used_at = next(self._clock)
            tip.checkpoint.is_spare = False
            self._thin_out_checkpoints_above(tip)
        return tip

    def pin(self, tip: RadixNode) -> None:
        self._count_tip_pin(tip, 1)
        for node in tip.path_to_root():
            node.pins += 1
            if node.pins == 1:
                self._count_as_pinned(len(node.pages))
                if not node.checkpoint:
                    self._eviction_queue.discard(node)

    def unpin(self, tip: RadixNode, retention: Retention | None = None) -> None:
        """Ends a pin, which counts as a use of the prefix. Without a `retention`, each node keeps its own."""
        now = next(self._clock)
        self._count_tip_pin(tip, -1)
        child: RadixNode | None = None
        for node in tip.path_to_root():
            if node.checkpoint:
                # A checkpoint has its own time of use, so only another retention moves it in the queue.
                moves_in_queue = retention is not None and retention != node.retention
            else:
                moves_in_queue = not node.children
            node.retention = retention or node.retention
            node.used_at = now
            node.pins -= 1
            if node.pins == 0:
                self._count_as_pinned(-len(node.pages))
            if moves_in_queue:
                self._requeue(node)
            # If nothing branches or ends at this node any more, it need not be one.
            has_no_branch = len(node.children) == 1 and not (node.sessions or node.checkpoint)
            if child and has_no_branch and node.pins == child.pins:
                child.merge_with_parent()
            else:
                child = node

    def extend(self, tip: RadixNode, keys: KeyChain, pages: PageIds, session_id: str | None) -> RadixNode:
        """Takes over pages whose blocks follow a pinned tip and are not cached yet. The pin moves to the new tip."""
        end_block = tip.end_block + len(pages)
        leaf = RadixNode(keys.copy(), pages.copy(), parent=tip, end_block=end_block, pins=1, tip_pins=1)
        assert leaf.first_key not in tip.children, "the caller matches first"
        tip.children[leaf.first_key] = leaf
        self.pinned_pages += len(pages)
        self._count_tip_pin(tip, -1)
        if self._listener:
            parent_key = tip.keys.item(-1) if tip.end_block else None
            self._listener(Stored(leaf.keys, self.tier, parent_key, session_id))
        return leaf

    def store(self, base: RadixNode, keys: KeyChain, pages: PageIds, session_id: str | None) -> RadixNode:
        """Takes over the pages of the blocks of `keys` that follow a pinned `base`. The pin moves to the new tip."""
        first_block = base.end_block
        tip = base
        # Another turn may have brought some of the same blocks meanwhile.
        if first_block < len(keys) and keys.item(first_block) in base.children:
            tip = self.pin_match(keys)
            self.unpin(base)
        doubled_count = tip.end_block - first_block
        self.pool.free(pages[:doubled_count])
        if doubled_count == len(pages):
            return tip
        return self.extend(tip, keys[tip.end_block :], pages[doubled_count:], session_id)

    def add_checkpoint(self, tip: RadixNode, block: int, pages: PageIds, is_spare: bool = False) -> None:
        """Takes over the pages of the state after so many blocks of a pinned prefix."""
        holder = next((node for node in tip.path_to_root() if node.first_block < block <= node.end_block), None)
        node = holder.split_at(block) if holder else None
        if node is None or node.checkpoint:
            self.pool.free(pages)
            return
        node.checkpoint = Checkpoint(pages, next(self._clock), is_spare)
        if node.tip_pins:
            self.pinned_pages += len(pages)
        else:
            self.evictable_pages += len(pages)
        self._requeue(node)

    def drop(self, tip: RadixNode) -> int:
        """Frees a prefix from its tail up to the nearest shared or pinned node, and returns the blocks freed."""
        freed_blocks = 0
        for node in tip.path_to_root():
            if node.pins or node.children or node.sessions:
                break
            freed_blocks += len(node.pages)
            if node.checkpoint:
                self._remove_checkpoint(node)
            self._trim(node, len(node.pages))
        return freed_blocks

    def evict_first(self, node: RadixNode) -> None:
        """Makes a node go before the others of its priority, until a request uses it again."""
        node.retention = Retention(node.retention.priority, goes_first=True)
        self._requeue(node)

    def _match(self, keys: KeyChain) -> tuple[RadixNode, int]:
        """Returns the node in which the match of `keys` ends, and the match's length in blocks."""
        node = self.root
        key_count = len(keys)
        while node.end_block < key_count:
            child = node.children.get(keys.item(node.end_block))
            if child is None:
                break
            # A key stands for all the blocks before it, so a node matches whole if its last key does.
            if child.end_block > key_count or keys.item(child.end_block - 1) != child.keys.item(-1):
                return child, node.end_block + shared_length(child.keys, keys[node.end_block :])
            node = child
        return node, node.end_block

    def _last_checkpoint(self, tip: RadixNode, most_blocks: int) -> RadixNode:
        for node in tip.path_to_root():
            if node.checkpoint and node.end_block <= most_blocks:
                return node
        return self.root

    def _thin_out_checkpoints_above(self, tip: RadixNode) -> None:
        """Checkpoints that only this prefix has passed become spare. Few old ones stay, or turns would get slower."""
        earlier = [node for node in tip.path_to_root() if node.checkpoint and node is not tip]
        last_kept_block = tip.end_block
        for age, node in enumerate(earlier):
            is_passed = len(node.children) == 1 and not node.sessions
            is_surplus = age >= _RECENT_CHECKPOINTS and last_kept_block - node.end_block < _THINNED_BLOCKS
            if is_passed and is_surplus and not node.tip_pins:
                self._remove_checkpoint(node)
                continue
            last_kept_block = node.end_block
            if is_passed and node.checkpoint and not node.checkpoint.is_spare:
                node.checkpoint.is_spare = True
                self._requeue(node)

    def _count_tip_pin(self, tip: RadixNode, change: int) -> None:
        """A checkpoint is pinned by the first pin that ends at it, and unpinned by the last."""
        was_pinned = tip.tip_pins > 0
        tip.tip_pins += change
        if tip.checkpoint and was_pinned != (tip.tip_pins > 0):
            self._count_as_pinned(change * len(tip.checkpoint.pages))
            self._requeue(tip)

    def _count_as_pinned(self, page_count: int) -> None:
        self.pinned_pages += page_count
        self.evictable_pages -= page_count

    def _requeue(self, node: RadixNode) -> None:
        """Puts a node where it now belongs in the eviction queue, or out of it if nothing of it may go."""
        checkpoint = node.checkpoint
        if checkpoint and not node.tip_pins:
            retention = Retention(node.retention.priority, node.retention.goes_first or checkpoint.is_spare)
            self._eviction_queue.add(node, retention, checkpoint.used_at)
        elif len(node.pages) and not (checkpoint or node.pins or node.children):
            retention = _USELESS if self.has_state else node.retention
            self._eviction_queue.add(node, retention, node.used_at)
        else:
            self._eviction_queue.discard(node)

    def _evict_from(self, node: RadixNode, most_blocks: int) -> None:
        if node.checkpoint:
            self._remove_checkpoint(node)
        else:
            self._trim(node, min(most_blocks, len(node.pages)))

    def _remove_checkpoint(self, node: RadixNode) -> None:
        self.pool.free(node.state_pages)
        self.evictable_pages -= len(node.state_pages)
        node.checkpoint = None
        self._requeue(node)

    def _trim(self, leaf: RadixNode, block_count: int) -> None:
        """Frees a leaf's last blocks. A leaf that has none left leaves the tree, and its parent may become one."""
        assert leaf.parent is not None and not leaf.children
        kept_count = len(leaf.pages) - block_count
        self.pool.free(leaf.pages[kept_count:])
        self.evictable_pages -= block_count
        if self._listener:
            self._listener(Removed(leaf.keys[kept_count:], self.tier))
        leaf.end_block -= block_count
        if kept_count:
            leaf.keys = leaf.keys[:kept_count]
            leaf.pages = leaf.pages[:kept_count]
            return
        del leaf.parent.children[leaf.first_key]
        leaf.clear()
        self._eviction_queue.discard(leaf)
        self._requeue(leaf.parent)
