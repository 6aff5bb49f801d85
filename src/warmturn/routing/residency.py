"""The router's belief about which worker has which prefix: one tree of runs for the whole fleet.

It follows what was sent where, and forgets each worker's least recently used prefixes past its capacity.
Being wrong costs time only, since workers find KV by content.
"""

from collections import OrderedDict
from collections.abc import Hashable
from dataclasses import dataclass, field
from itertools import count

import numpy as np

from warmturn.common.chains import KeyChain, shared_length
from warmturn.routing.model import Prompt, WorkerSpec

# Bounds the tree even when prompts are tiny and caches huge.
_LEAST_TOKENS_PER_SPAN = 16


@dataclass(eq=False, slots=True)
class _Span:
    keys: KeyChain
    tokens: int
    parent: "_Span | None"
    holders: set[str] = field(default_factory=set)
    children: dict[Hashable, "_Span"] = field(default_factory=dict)
    # Pairs of a worker and a session whose last prompt there ends here.
    tip_of: set[tuple[str, str]] = field(default_factory=set)


@dataclass(slots=True)
class _Holdings:
    capacity_tokens: int
    tokens: int = 0
    # With the moment of their last use, oldest first. A span always comes after those below it.
    spans: OrderedDict[_Span, int] = field(default_factory=OrderedDict)
    # When the last prefix that the worker turned out to lack had been used.
    missed_at: int | None = None
    # Where each session's last prompt here ends.
    tips: dict[str, _Span] = field(default_factory=dict)


class Residency:
    def __init__(self) -> None:
        self._root = _Span(np.empty(0), 0, None)
        self._holdings: dict[str, _Holdings] = {}
        self._moments = count()

    def track(self, worker: str, capacity_tokens: int) -> None:
        """From now on, with an empty cache."""
        self.forget(worker)
        self._holdings[worker] = _Holdings(capacity_tokens)

    def forget(self, worker: str) -> None:
        for span in list(self._holdings[worker].spans) if worker in self._holdings else ():
            self._remove(worker, span)
        self._holdings.pop(worker, None)

    def matches(self, prompt: Prompt) -> list[tuple[int, set[str]]]:
        """Counts of the prompt's leading keys, from the least, each with the workers that have so many."""
        return [(end, span.holders) for span, _, end in self._walk(prompt.keys)]

    def add(self, worker: str, prompt: Prompt, session_id: str | None = None, is_rewrite: bool = False) -> None:
        """After a rewrite, the worker lets go first of what the session's last prompt had and this one has not."""
        holdings = self._holdings[worker]
        path = self._path(prompt) if holdings.capacity_tokens else []
        left = self._take_tip(worker, session_id) if session_id else None
        if path and session_id:
            holdings.tips[session_id] = path[-1]
            path[-1].tip_of.add((worker, session_id))
        below: _Span | None = None
        for span in reversed(path):
            if worker not in span.holders:
                span.holders.add(worker)
                holdings.tokens += span.tokens
            self._touch(holdings, span)
            if below and len(span.children) == 1 and span.holders == below.holders and not span.tip_of:
                self._merge(span, below)
            else:
                below = span
        if is_rewrite and left:
            self._prune(worker, left)
        while holdings.tokens > holdings.capacity_tokens and len(holdings.spans) > 1:
            self._remove(worker, next(iter(holdings.spans)))

    def drop(self, worker: str, session_id: str) -> None:
        """Forget a worker's copy of a session, from its tail up to what other prompts share."""
        if tip := self._take_tip(worker, session_id):
            self._prune(worker, tip)

    def last_use(self, worker: str, prompt: Prompt) -> int | None:
        """When the worker last used the whole of its match with this prompt."""
        spans = self._holdings[worker].spans
        return min((spans[span] for span, _, _ in self._walk(prompt.keys) if span in spans), default=None)

    def note_hit(self, worker: str, used_at: int, is_hit: bool) -> None:
        """Workers evict the oldest first, so one that lacks a prefix lacks all that are older.

        It takes two misses with no hit as old between them, since a chat template can also cause one.
        """
        holdings = self._holdings[worker]
        missed_at = holdings.missed_at
        if is_hit:
            holdings.missed_at = None if missed_at is None or used_at <= missed_at else missed_at
            return
        holdings.missed_at = max(used_at, missed_at or 0)
        for span, moment in list(holdings.spans.items()) if missed_at is not None else ():
            if moment > min(used_at, missed_at or 0):
                return
            self._remove(worker, span)

    def _take_tip(self, worker: str, session_id: str) -> _Span | None:
        if tip := self._holdings[worker].tips.pop(session_id, None):
            tip.tip_of.remove((worker, session_id))
        return tip

    def _prune(self, worker: str, span: _Span) -> None:
        while span.parent and span in self._holdings[worker].spans:
            if any(worker in child.holders for child in span.children.values()) or any(
                worker == each for each, _ in span.tip_of
            ):
                return
            self._remove(worker, span)
            span = span.parent

    def _touch(self, holdings: _Holdings, span: _Span) -> None:
        holdings.spans[span] = next(self._moments)
        holdings.spans.move_to_end(span)

    def _walk(self, keys: KeyChain) -> list[tuple[_Span, int, int]]:
        """The spans along `keys`, with the range of keys that each matches. The last may match in part."""
        span, end, walked, key_count = self._root, 0, [], len(keys)
        while end < key_count and (child := span.children.get(keys.item(end))):
            span, start, end = child, end, end + len(child.keys)
            if end > key_count or keys.item(end - 1) != span.keys.item(-1):
                walked.append((span, start, start + shared_length(span.keys, keys[start:])))
                break
            walked.append((span, start, end))
        return walked

    def _path(self, prompt: Prompt) -> list[_Span]:
        """Spans that cover the prompt exactly, made where they are missing."""
        walked = self._walk(prompt.keys)
        path, end = [span for span, _, _ in walked], 0
        if walked:
            last, start, end = walked[-1]
            if end - start < len(last.keys):
                path[-1] = self._split(last, end - start)
                for holder in last.holders:
                    for span in reversed(path):
                        self._touch(self._holdings[holder], span)
        if end < len(prompt.keys):
            tokens = max(prompt.tokens - prompt.tokens_in(end), _LEAST_TOKENS_PER_SPAN)
            leaf = _Span(prompt.keys[end:].copy(), tokens, path[-1] if path else self._root)
            _attach(leaf)
            path.append(leaf)
        return path

    def _split(self, lower: _Span, key_count: int) -> _Span:
        upper = _Span(
            lower.keys[:key_count].copy(),
            lower.tokens * key_count // len(lower.keys),
            lower.parent,
            set(lower.holders),
        )
        lower.keys, lower.tokens, lower.parent = lower.keys[key_count:].copy(), lower.tokens - upper.tokens, upper
        _attach(upper)
        _attach(lower)
        return upper

    def _merge(self, upper: _Span, lower: _Span) -> None:
        lower.keys = np.concatenate([upper.keys, lower.keys])
        lower.tokens += upper.tokens
        lower.parent = upper.parent
        _attach(lower)
        for holder in upper.holders:
            del self._holdings[holder].spans[upper]

    def _remove(self, worker: str, span: _Span) -> None:
        holdings = self._holdings[worker]
        del holdings.spans[span]
        holdings.tokens -= span.tokens
        for session_id in [session_id for holder, session_id in span.tip_of if holder == worker]:
            self._take_tip(worker, session_id)
        span.holders.remove(worker)
        if not span.holders and span.parent:
            del span.parent.children[span.keys.item(0)]


class TieredResidency(Residency):
    """What workers have in any tier. For those with a host tier, a second tree tells what is on the device."""

    def __init__(self) -> None:
        super().__init__()
        self._on_device = Residency()

    def track_tiers(self, spec: WorkerSpec) -> None:
        self.track(spec.name, spec.total_capacity_tokens)
        if spec.host_capacity_tokens > spec.capacity_tokens:
            self._on_device.track(spec.name, spec.capacity_tokens)

    def forget(self, worker: str) -> None:
        super().forget(worker)
        self._on_device.forget(worker)

    def add(self, worker: str, prompt: Prompt, session_id: str | None = None, is_rewrite: bool = False) -> None:
        super().add(worker, prompt, session_id, is_rewrite)
        if worker in self._on_device._holdings:
            self._on_device.add(worker, prompt, session_id, is_rewrite)

    def drop(self, worker: str, session_id: str) -> None:
        super().drop(worker, session_id)
        if worker in self._on_device._holdings:
            self._on_device.drop(worker, session_id)

    def host_only_tokens(self, prompt: Prompt, matches: list[tuple[int, set[str]]]) -> dict[str, int]:
        """Of each worker's match, what it would have to bring back first."""
        if not (tiered := self._on_device._holdings):
            return {}
        anywhere = {worker: count for count, holders in matches for worker in holders if worker in tiered}
        on_device = {worker: count for count, holders in self._on_device.matches(prompt) for worker in holders}
        return {
            worker: prompt.tokens_in(max(0, count - on_device.get(worker, 0))) for worker, count in anywhere.items()
        }


def _attach(span: _Span) -> None:
    assert span.parent is not None
    span.parent.children[span.keys.item(0)] = span
