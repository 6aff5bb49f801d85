"""Computed blocks, found by content, in a tree of runs.

The rules:

- A pin covers a run and every run above it. Pinned pages are never evicted or dropped.
- Only leaves are evicted, each from its tail. The latest request on a run decides how long that is kept.
- A split or a merge keeps the lower run's identity, so a held `Run` always ends at the same block.
"""

from collections.abc import Callable, Hashable, Iterator
from dataclasses import dataclass, field
from itertools import count

import numpy as np

from warmturn.common.chains import KeyChain, shared_length
from warmturn.engine.eviction import EvictionQueue, Retention
from warmturn.engine.pages import NO_PAGES, PageIds, PagePool


@dataclass(eq=False, slots=True)
class Run:
    """Consecutive blocks with no branch between them."""

    keys: KeyChain
    pages: PageIds
    parent: "Run | None"
    end_block: int
    children: dict[Hashable, "Run"] = field(default_factory=dict)
    pins: int = 0
    # Sessions whose latest turn ends here. They make the run shared, without pinning it.
    tips: int = 0
    retention: Retention = field(default_factory=Retention)
    used_at: int = 0

    @property
    def first_block(self) -> int:
        return self.end_block - len(self.pages)

    @property
    def first_key(self) -> Hashable:
        key: Hashable = self.keys[0].item()
        return key

    def lineage(self) -> Iterator["Run"]:
        """This run and those above it, without the root and without runs that have left the cache."""
        run = self
        while run.parent is not None:
            if len(run.pages):
                yield run
            run = run.parent

    def pages_from(self, first_block: int) -> PageIds:
        parts = [run.pages for run in self.lineage()]
        return np.concatenate([NO_PAGES, *reversed(parts)])[first_block:]


@dataclass(frozen=True, slots=True)
class Stored:
    keys: KeyChain
    parent_key: Hashable | None
    session_id: str | None


@dataclass(frozen=True, slots=True)
class Removed:
    keys: KeyChain


CacheListener = Callable[[Stored | Removed], None]


class PrefixCache:
    def __init__(self, pool: PagePool, listener: CacheListener | None = None) -> None:
        self.root = Run(np.empty(0), NO_PAGES, parent=None, end_block=0)
        self.pinned_pages = 0
        self.evictable_pages = 0
        self._pool = pool
        self._listener = listener
        self._unpinned_leaves: EvictionQueue[Run] = EvictionQueue()
        self._moments = count()

    def pin_match(self, keys: KeyChain) -> Run:
        """Pin the longest cached prefix of `keys`; the root stands for none."""
        run = self.root
        while run.end_block < len(keys) and (child := run.children.get(keys[run.end_block].item())):
            matched = shared_length(child.keys, keys[run.end_block :])
            if matched < len(child.keys):
                run = self._split(run, child, matched)
                break
            run = child
        self.pin(run)
        return run

    def extend(self, pinned: Run, keys: KeyChain, pages: PageIds, session_id: str | None) -> Run:
        """Take over pages whose blocks follow `pinned` and are not cached yet. The pin moves to them."""
        run = Run(keys.copy(), pages.copy(), pinned, pinned.end_block + len(pages), pins=1)
        assert run.first_key not in pinned.children, "the caller matches first"
        pinned.children[run.first_key] = run
        self.pinned_pages += len(pages)
        if self._listener:
            self._listener(Stored(run.keys, pinned.keys[-1].item() if pinned.end_block else None, session_id))
        return run

    def pin(self, tip: Run) -> None:
        for run in tip.lineage():
            if run.pins == 0:
                self._unpinned_leaves.discard(run)
                self.evictable_pages -= len(run.pages)
                self.pinned_pages += len(run.pages)
            run.pins += 1

    def unpin(self, tip: Run, retention: Retention | None = None) -> None:
        below: Run | None = None
        now = next(self._moments)
        for run in list(tip.lineage()):
            run.pins -= 1
            run.retention, run.used_at = retention or run.retention, now
            if run.pins == 0:
                self._offer_for_eviction(run)
                self.evictable_pages += len(run.pages)
                self.pinned_pages -= len(run.pages)
            if below and len(run.children) == 1 and run.pins == below.pins and run.tips == 0:
                self._merge(run, below)
            else:
                below = run

    def evict(self, page_count: int) -> None:
        while page_count > 0:
            run = self._unpinned_leaves.first()
            taken = min(page_count, len(run.pages))
            self._trim(run, taken)
            page_count -= taken

    def drop(self, tip: Run) -> int:
        """Free a prefix from its tail up to the nearest shared or pinned run. Returns the pages freed."""
        freed = 0
        for run in list(tip.lineage()):
            if run.pins or run.children or run.tips:
                break
            freed += len(run.pages)
            self._trim(run, len(run.pages))
        return freed

    def _offer_for_eviction(self, run: Run) -> None:
        if not (run.pins or run.children) and len(run.pages):
            self._unpinned_leaves.add(run, run.retention, run.used_at)

    def _trim(self, leaf: Run, page_count: int) -> None:
        assert leaf.parent is not None and not leaf.children
        kept = len(leaf.pages) - page_count
        if kept == 0:
            del leaf.parent.children[leaf.first_key]
            self._unpinned_leaves.discard(leaf)
            self._offer_for_eviction(leaf.parent)
        self._pool.free(leaf.pages[kept:])
        self.evictable_pages -= page_count
        if self._listener:
            self._listener(Removed(leaf.keys[kept:]))
        leaf.end_block -= page_count
        if kept:
            leaf.keys, leaf.pages = leaf.keys[:kept], leaf.pages[:kept]
        else:
            self._forget(leaf)

    def _split(self, parent: Run, lower: Run, cut: int) -> Run:
        upper = Run(lower.keys[:cut].copy(), lower.pages[:cut].copy(), parent, parent.end_block + cut)
        upper.pins, upper.retention = lower.pins, lower.retention
        lower.keys, lower.pages, lower.parent = lower.keys[cut:].copy(), lower.pages[cut:].copy(), upper
        parent.children[upper.first_key] = upper
        upper.children[lower.first_key] = lower
        return upper

    def _merge(self, upper: Run, lower: Run) -> None:
        """Join two runs, so that a session's depth in the tree does not grow with its turns."""
        assert upper.parent is not None
        upper.parent.children[upper.first_key] = lower
        lower.keys = np.concatenate([upper.keys, lower.keys])
        lower.pages = np.concatenate([upper.pages, lower.pages])
        lower.parent = upper.parent
        self._forget(upper)

    def _forget(self, run: Run) -> None:
        # The parent link stays: a session's tip may still lead through here to what is left above.
        run.keys, run.pages, run.children = self.root.keys, NO_PAGES, {}
