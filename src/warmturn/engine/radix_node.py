"""The nodes of a prefix cache. A split or a merge keeps the lower run's identity, so a held `Run` keeps its end."""

from collections.abc import Hashable
from dataclasses import dataclass, field

import numpy as np

from warmturn.common.chains import KeyChain
from warmturn.engine.eviction import Retention
from warmturn.engine.pages import NO_PAGES, PageIds

_NO_KEYS: KeyChain = np.empty(0)


@dataclass(eq=False, slots=True)
class Checkpoint:
    """A hybrid model's recurrent state after the last token of a run."""

    pages: PageIds
    used_at: int
    # Taken only because there was room, or passed by since. It goes before the others.
    is_spare: bool


@dataclass(eq=False, slots=True)
class RadixNode:
    """Consecutive blocks with no branch and no checkpoint between them."""

    keys: KeyChain
    pages: PageIds
    parent: "RadixNode | None"
    end_block: int
    children: dict[Hashable, "RadixNode"] = field(default_factory=dict)
    checkpoint: Checkpoint | None = None
    # Pins that cover it, and those of them that end here.
    pins: int = 0
    tip_pins: int = 0
    # Sessions whose latest turn ends here. They make the run shared, without pinning it.
    tips: int = 0
    retention: Retention = field(default_factory=Retention)
    used_at: int = 0

    @classmethod
    def root(cls) -> "RadixNode":
        return cls(_NO_KEYS, NO_PAGES, parent=None, end_block=0)

    @property
    def first_block(self) -> int:
        return self.end_block - len(self.pages)

    @property
    def first_key(self) -> Hashable:
        key: Hashable = self.keys.item(0)
        return key

    @property
    def state_pages(self) -> PageIds:
        return self.checkpoint.pages if self.checkpoint else NO_PAGES

    def lineage(self) -> list["RadixNode"]:
        """This run and those above it, without the root and without runs that have left the cache."""
        run, runs = self, []
        while run.parent is not None:
            if run.pages is not NO_PAGES:
                runs.append(run)
            run = run.parent
        return runs

    def pages_from(self, first_block: int) -> PageIds:
        parts = [run.pages for run in self.lineage()]
        return np.concatenate([NO_PAGES, *reversed(parts)])[first_block:]

    def chain(self) -> KeyChain:
        """The keys from the root, as far as they are still cached."""
        parts = [run.keys for run in self.lineage()]
        return np.concatenate(parts[::-1]) if parts else _NO_KEYS

    def ending_at(self, block: int) -> "RadixNode":
        """The part of this run up to that block, which is split off if there is more."""
        if block == self.end_block:
            return self
        assert self.parent is not None
        cut = block - self.first_block
        upper = RadixNode(self.keys[:cut].copy(), self.pages[:cut].copy(), self.parent, block)
        upper.pins, upper.retention, upper.used_at = self.pins, self.retention, self.used_at
        self.parent.children[upper.first_key] = upper
        self.keys, self.pages, self.parent = self.keys[cut:].copy(), self.pages[cut:].copy(), upper
        upper.children[self.first_key] = self
        return upper

    def absorb_parent(self) -> None:
        """So that a session's depth in the tree does not grow with its turns."""
        upper = self.parent
        assert upper is not None and upper.parent is not None
        upper.parent.children[upper.first_key] = self
        self.keys = np.concatenate([upper.keys, self.keys])
        self.pages = np.concatenate([upper.pages, self.pages])
        self.parent = upper.parent
        upper.empty()

    def empty(self) -> None:
        # The parent link stays: a session's tip may still lead through here to what is left above.
        self.keys, self.pages, self.children = _NO_KEYS, NO_PAGES, {}
