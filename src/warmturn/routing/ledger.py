"""How much of each session a worker still has, from its KV events and with no tokenizer.

Events name blocks by opaque hashes, and say which session stored them. The ledger keeps one mark for each stretch
of blocks, linked to the mark before it. Engines evict a prefix from its tail, so a session has what lies up to the
last mark that is left on its chain.
"""

from array import array
from collections import OrderedDict
from collections.abc import Hashable, Sequence
from dataclasses import dataclass, field
from itertools import pairwise

_STRETCH_TOKENS = 128
# Against a worker that reports stores and no removals. Real caches have far fewer.
_MAX_MARKS = 500_000
_MAX_SESSIONS = 50_000

# Tokens gone from the end of each session's last turn. None where that can no longer be told.
Losses = dict[str, int | None]


@dataclass(eq=False, slots=True)
class _Mark:
    parent: "_Mark | None"
    end_token: int
    # The tiers and cache groups that hold its block.
    places: tuple[Hashable, ...]
    # The blocks of its stretch before its own, each by Python's hash.
    inner: "array[int]"
    # The sessions for which it is the last that is left.
    tip_of: tuple[str, ...] = ()


@dataclass(slots=True)
class _Chain:
    tip: _Mark
    stored_tokens: int


@dataclass(slots=True)
class Ledger:
    _marks: dict[Hashable, _Mark] = field(default_factory=dict)
    _chains: OrderedDict[str, _Chain] = field(default_factory=OrderedDict)

    def resident_tokens(self) -> dict[str, int]:
        return {session_id: chain.tip.end_token for session_id, chain in self._chains.items()}

    def store(
        self, session_id: str | None, parent: Hashable, hashes: Sequence[Hashable], block_tokens: int, place: Hashable
    ) -> Losses:
        for block in self._marks.keys() & hashes:
            mark = self._marks[block]
            mark.places = tuple({*mark.places, place})
        if session_id is None or not hashes:
            return {}
        losses = self.clear() if len(self._marks) > _MAX_MARKS else {}
        chain, above = self._chains.get(session_id), self._mark_at(parent, block_tokens)
        if above is None and parent is not None and chain and chain.tip.end_token < chain.stored_tokens:
            # It goes on from what is left of the stretch after its last mark.
            above = chain.tip
        first_token, stride = above.end_token if above else 0, max(1, _STRETCH_TOKENS // max(block_tokens, 1))
        # Stretches end at the same tokens each time, so blocks that come back from another tier find their marks.
        cuts = [0, *range(stride - first_token // max(block_tokens, 1) % stride, len(hashes), stride), len(hashes)]
        for start, end in pairwise(cuts):
            *inner, last = hashes[start:end]
            end_token = first_token + (start + len(inner) + 1) * block_tokens
            above = self._marks.setdefault(last, _Mark(above, end_token, (place,), array("q", map(hash, inner))))
        assert above is not None
        self._end_chain(session_id)
        self._chains[session_id] = _Chain(above, above.end_token)
        above.tip_of += (session_id,)
        if len(self._chains) > _MAX_SESSIONS:
            oldest = next(iter(self._chains))
            self._end_chain(oldest)
            losses[oldest] = None
        return losses | {session_id: 0}

    def remove(self, hashes: Sequence[Hashable], place: Hashable) -> Losses:
        gone = []
        for block in self._marks.keys() & hashes:
            mark = self._marks[block]
            mark.places = tuple(each for each in mark.places if each != place)
            if not mark.places:
                gone.append(self._marks.pop(block))
        losses: Losses = {}
        for mark in gone:
            left = mark.parent if mark.tip_of else None
            while left and not left.places:
                left = left.parent
            for session_id in mark.tip_of:
                chain = self._chains[session_id]
                losses[session_id] = chain.stored_tokens - (left.end_token if left else 0)
                if left:
                    chain.tip = left
                    left.tip_of += (session_id,)
                else:
                    del self._chains[session_id]
        return losses

    def clear(self) -> Losses:
        unknown: Losses = dict.fromkeys(self._chains)
        self._marks.clear()
        self._chains.clear()
        return unknown

    def _mark_at(self, block: Hashable, block_tokens: int) -> _Mark | None:
        """A block that prompts branch off becomes a mark, so it is searched for only once."""
        if block is None or block in self._marks:
            return self._marks.get(block)
        code = hash(block)
        below = next((mark for mark in reversed(self._marks.values()) if code in mark.inner), None)
        if below is None:
            return None
        index = below.inner.index(code)
        end_token = below.end_token - (len(below.inner) - index) * block_tokens
        below.parent = self._marks[block] = _Mark(below.parent, end_token, below.places, below.inner[:index])
        below.inner = below.inner[index + 1 :]
        return below.parent

    def _end_chain(self, session_id: str) -> None:
        if chain := self._chains.pop(session_id, None):
            chain.tip.tip_of = tuple(each for each in chain.tip.tip_of if each != session_id)
