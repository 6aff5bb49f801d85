"""Which worker has which prefix: one radix tree for the whole fleet.

It follows what was sent where, and forgets each worker's least recently used prefixes past its capacity.
"""

from collections import OrderedDict
from collections.abc import Hashable
from dataclasses import dataclass, field
from itertools import count

import numpy as np

from warmturn.common.chains import KeyChain, shared_length
from warmturn.routing.model import Prompt

# Bounds the tree even when prompts are tiny and caches huge.
_LEAST_TOKENS_PER_NODE = 16
_SPARE_TIPS = 4096


@dataclass(eq=False, slots=True)
class _Node:
    keys: KeyChain
    tokens: int
    parent: "_Node | None"
    holders: set[str] = field(default_factory=set)
    children: dict[Hashable, "_Node"] = field(default_factory=dict)
    # Pairs of a worker and a conversation whose last prompt there ends here.
    tip_of: set[tuple[str, str]] = field(default_factory=set)


@dataclass(slots=True)
class _Holdings:
    capacity_tokens: int
    tokens: int = 0
    # With the moment of their last use, oldest first. A node always comes after those below it.
    nodes: OrderedDict[_Node, int] = field(default_factory=OrderedDict)
    # When the last prefix that the worker turned out to lack had been used.
    missed_at: int | None = None
    # Where each conversation's last prompt here ends.
    tips: dict[str, _Node] = field(default_factory=dict)


class PrefixIndex:
    def __init__(self) -> None:
        self._root = _Node(np.empty(0), 0, None)
        self._holdings: dict[str, _Holdings] = {}
        self._moments = count()
        self.workers = self._holdings.keys()

    def track(self, worker: str, capacity_tokens: int) -> None:
        """Sets a worker's capacity. One that is tracked already keeps its prefixes."""
        holdings = self._holdings.setdefault(worker, _Holdings(capacity_tokens))
        holdings.capacity_tokens = capacity_tokens

    def forget(self, worker: str) -> None:
        if worker not in self._holdings:
            return
        for node in list(self._holdings[worker].nodes):
            self._remove(worker, node)
        del self._holdings[worker]

    def matches(self, prompt: Prompt) -> list[tuple[int, set[str]]]:
        """Counts of the prompt's leading keys, from the least, each with the workers that have so many."""
        return [(end, node.holders) for node, _, end in self._walk(prompt.keys)]

    def add(self, worker: str, prompt: Prompt, conversation: str | None = None, is_rewrite: bool = False) -> None:
        """After a rewrite, the worker lets go first of what the conversation's last prompt had and this one has not."""
        holdings = self._holdings[worker]
        path = self._path(prompt) if holdings.capacity_tokens else []
        old_tip = self._take_tip(worker, conversation) if conversation else None
        if path and conversation:
            self._set_tip(worker, conversation, path[-1])
        self._hold(worker, path)
        if is_rewrite and old_tip:
            self._prune(worker, old_tip)
        while holdings.tokens > holdings.capacity_tokens and len(holdings.nodes) > 1:
            self._remove(worker, next(iter(holdings.nodes)))

    def drop(self, worker: str, conversation: str) -> None:
        """Forgets a worker's copy of a conversation, from its tail up to what other prompts share."""
        if tip := self._take_tip(worker, conversation):
            self._prune(worker, tip)

    def last_prompt(self, worker: str, conversation: str) -> Prompt | None:
        """Puts a conversation's last prompt together again from the tree."""
        path = []
        node = self._holdings[worker].tips.get(conversation)
        while node and node.parent:
            path.append(node)
            node = node.parent
        if not path:
            return None
        return Prompt(np.concatenate([each.keys for each in reversed(path)]), sum(each.tokens for each in path))

    def last_use(self, worker: str, prompt: Prompt) -> int | None:
        """When the worker last used the whole of its match with this prompt."""
        nodes = self._holdings[worker].nodes
        return min((nodes[node] for node, _, _ in self._walk(prompt.keys) if node in nodes), default=None)

    def note_hit(self, worker: str, used_at: int, is_hit: bool) -> None:
        """Workers evict the oldest first, so one that lacks a prefix lacks all that are older. So too after a flush.

        It takes two misses with no hit as old between them, since a chat template can also cause one.
        """
        holdings = self._holdings[worker]
        missed_at = holdings.missed_at
        if is_hit:
            if missed_at is not None and used_at <= missed_at:
                holdings.missed_at = None
            return
        holdings.missed_at = max(used_at, missed_at or 0)
        if missed_at is not None:
            self._remove_older(worker, holdings.missed_at + 1)

    def forget_before(self, worker: str, conversations: list[str]) -> None:
        holdings = self._holdings[worker]
        moments = [holdings.nodes[holdings.tips[name]] for name in conversations if name in holdings.tips]
        self._remove_older(worker, min(moments, default=next(self._moments)))

    def _remove_older(self, worker: str, moment: int) -> None:
        for node, used_at in list(self._holdings[worker].nodes.items()):
            if used_at >= moment:
                return
            self._remove(worker, node)

    def _hold(self, worker: str, path: list[_Node]) -> None:
        """Marks a path as just used, from the leaf up, so that a node is never evicted before those below it."""
        holdings = self._holdings[worker]
        below: _Node | None = None
        for node in reversed(path):
            if worker not in node.holders:
                node.holders.add(worker)
                holdings.tokens += node.tokens
            self._touch(holdings, node)
            # Without merging, a conversation would leave a node for each of its turns.
            if below and len(node.children) == 1 and node.holders == below.holders and not node.tip_of:
                self._merge(node, below)
            else:
                below = node

    def _set_tip(self, worker: str, conversation: str, node: _Node) -> None:
        holdings = self._holdings[worker]
        holdings.tips[conversation] = node
        node.tip_of.add((worker, conversation))
        # Conversations that end on one node, as when a prompt is repeated, would never be evicted with it.
        if len(holdings.tips) > len(holdings.nodes) + _SPARE_TIPS:
            self._take_tip(worker, next(iter(holdings.tips)))

    def _take_tip(self, worker: str, conversation: str) -> _Node | None:
        if tip := self._holdings[worker].tips.pop(conversation, None):
            tip.tip_of.remove((worker, conversation))
        return tip

    def _prune(self, worker: str, node: _Node) -> None:
        while node.parent and node in self._holdings[worker].nodes:
            is_shared = any(worker in child.holders for child in node.children.values())
            is_a_tip = any(worker == holder for holder, _ in node.tip_of)
            if is_shared or is_a_tip:
                return
            self._remove(worker, node)
            node = node.parent

    def _touch(self, holdings: _Holdings, node: _Node) -> None:
        holdings.nodes[node] = next(self._moments)
        holdings.nodes.move_to_end(node)

    def _walk(self, keys: KeyChain) -> list[tuple[_Node, int, int]]:
        """The nodes along `keys`, with the range of keys that each matches. The last may match in part."""
        walked = []
        node = self._root
        end = 0
        key_count = len(keys)
        while end < key_count and (child := node.children.get(keys.item(end))):
            node = child
            start = end
            end += len(node.keys)
            if end > key_count or keys.item(end - 1) != node.keys.item(-1):
                walked.append((node, start, start + shared_length(node.keys, keys[start:])))
                break
            walked.append((node, start, end))
        return walked

    def _path(self, prompt: Prompt) -> list[_Node]:
        """Nodes that cover the prompt exactly, made where they are missing."""
        walked = self._walk(prompt.keys)
        path = [node for node, _, _ in walked]
        end = 0
        if walked:
            last, start, end = walked[-1]
            if end - start < len(last.keys):
                path[-1] = self._split(last, end - start)
                for holder in last.holders:
                    for node in reversed(path):
                        self._touch(self._holdings[holder], node)
        if end < len(prompt.keys):
            tokens = max(prompt.tokens - prompt.tokens_in(end), _LEAST_TOKENS_PER_NODE)
            leaf = _Node(prompt.keys[end:].copy(), tokens, path[-1] if path else self._root)
            _attach(leaf)
            path.append(leaf)
        return path

    def _split(self, lower: _Node, key_count: int) -> _Node:
        upper = _Node(
            lower.keys[:key_count].copy(),
            lower.tokens * key_count // len(lower.keys),
            lower.parent,
            set(lower.holders),
        )
        lower.keys = lower.keys[key_count:].copy()
        lower.tokens -= upper.tokens
        lower.parent = upper
        _attach(upper)
        _attach(lower)
        return upper

    def _merge(self, upper: _Node, lower: _Node) -> None:
        lower.keys = np.concatenate([upper.keys, lower.keys])
        lower.tokens += upper.tokens
        lower.parent = upper.parent
        _attach(lower)
        for holder in upper.holders:
            del self._holdings[holder].nodes[upper]

    def _remove(self, worker: str, node: _Node) -> None:
        holdings = self._holdings[worker]
        del holdings.nodes[node]
        holdings.tokens -= node.tokens
        for conversation in [conversation for holder, conversation in node.tip_of if holder == worker]:
            self._take_tip(worker, conversation)
        node.holders.remove(worker)
        if not node.holders and node.parent:
            del node.parent.children[node.keys.item(0)]


def _attach(node: _Node) -> None:
    assert node.parent is not None
    node.parent.children[node.keys.item(0)] = node
