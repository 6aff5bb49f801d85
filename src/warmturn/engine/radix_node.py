"""The nodes of a prefix cache's radix tree.

A split or a merge keeps the lower node's identity. So whoever holds a node still holds the end of the same prefix.
"""

from collections.abc import Hashable
from dataclasses import dataclass, field

import numpy as np

from warmturn.common.chains import KeyChain
from warmturn.engine.eviction import Retention
from warmturn.engine.pages import NO_PAGES, PageIds

_NO_KEYS: KeyChain = np.empty(0)


@dataclass(eq=False, slots=True)
class Checkpoint:
    """A hybrid model's recurrent state after the last token of a node."""

    pages: PageIds
    used_at: int
    # It was taken only because there was room, or its session has passed it since. It is evicted before the others.
    is_spare: bool


@dataclass(eq=False, slots=True)
class RadixNode:
    """Consecutive blocks with no branch and no checkpoint between them. Each block has a key and a page."""

    keys: KeyChain
    pages: PageIds
    parent: "RadixNode | None"
    # The length of the prefix that ends here.
    end_block: int
    # By their first keys.
    children: dict[Hashable, "RadixNode"] = field(default_factory=dict)
    checkpoint: Checkpoint | None = None
    # How many pins cover it, and how many of those end here.
    pins: int = 0
    tip_pins: int = 0
    # How many sessions' latest turns end here. They keep it from being dropped, but not from being evicted.
    sessions: int = 0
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

    def path_to_root(self) -> list["RadixNode"]:
        """Returns this node and those above it, without the root and without any that have left the cache."""
        path = []
        node = self
        while node.parent is not None:
            if node.pages is not NO_PAGES:
                path.append(node)
            node = node.parent
        return path

    def pages_from(self, first_block: int) -> PageIds:
        """Returns the block table of the prefix that ends here, from that block on."""
        parts = [node.pages for node in self.path_to_root()]
        return np.concatenate([NO_PAGES, *reversed(parts)])[first_block:]

    def chain(self) -> KeyChain:
        """Returns the keys of the prefix that ends here, as far as they are still cached."""
        parts = [node.keys for node in self.path_to_root()]
        return np.concatenate(parts[::-1]) if parts else _NO_KEYS

    def split_at(self, block: int) -> "RadixNode":
        """Returns the node that ends at that block: this one, or a new parent that takes its blocks up to there."""
        if block == self.end_block:
            return self
        assert self.parent is not None
        cut = block - self.first_block
        # Both halves are copied, or a view of one would keep the whole arrays alive.
        upper = RadixNode(
            keys=self.keys[:cut].copy(),
            pages=self.pages[:cut].copy(),
            parent=self.parent,
            end_block=block,
            pins=self.pins,
            retention=self.retention,
            used_at=self.used_at,
        )
        self.parent.children[upper.first_key] = upper
        self.keys = self.keys[cut:].copy()
        self.pages = self.pages[cut:].copy()
        self.parent = upper
        upper.children[self.first_key] = self
        return upper

    def merge_with_parent(self) -> None:
        """Takes over its parent's blocks, so that a session's depth in the tree does not grow with its turns."""
        upper = self.parent
        assert upper is not None and upper.parent is not None
        upper.parent.children[upper.first_key] = self
        self.keys = np.concatenate([upper.keys, self.keys])
        self.pages = np.concatenate([upper.pages, self.pages])
        self.parent = upper.parent
        upper.clear()

    def clear(self) -> None:
        # The parent link stays: a session's tip may still lead through here to what is left above.
        self.keys = _NO_KEYS
        self.pages = NO_PAGES
        self.children = {}
