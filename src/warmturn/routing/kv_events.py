"""How much of each conversation a worker still has, from its KV events and with no tokenizer.

Events name blocks by opaque hashes, and say which conversation stored them. This index keeps one mark for each stretch
of blocks, linked to the mark before it. Engines evict a prefix from its tail, so a conversation has what lies up to the
last mark that is left on its chain.
"""

from array import array
from collections import OrderedDict
from collections.abc import Hashable, Sequence
from dataclasses import dataclass, field
from itertools import pairwise

from warmturn.routing.conversations import MAX_CONVERSATIONS

_STRETCH_TOKENS = 128
# Against a worker that reports stores and no removals. Real caches have far fewer.
_MAX_MARKS = 500_000

# Tokens gone from the end of each conversation's last turn. None where that can no longer be told.
Losses = dict[str, int | None]


@dataclass(eq=False, slots=True)
class _BlockMark:
    parent: "_BlockMark | None"
    end_token: int
    # The tiers and cache groups that hold its block.
    places: tuple[Hashable, ...]
    # The blocks of its stretch before its own, each by Python's hash.
    inner: "array[int]"
    # The conversations for which it is the last that is left.
    tip_of: tuple[str, ...] = ()


@dataclass(slots=True)
class _Chain:
    tip: _BlockMark
    stored_tokens: int


@dataclass(slots=True)
class KvEventIndex:
    _marks: dict[Hashable, _BlockMark] = field(default_factory=dict)
    _chains: OrderedDict[str, _Chain] = field(default_factory=OrderedDict)

    def resident_tokens(self) -> dict[str, int]:
        return {conversation: chain.tip.end_token for conversation, chain in self._chains.items()}

    def copy(self, hashes: Sequence[Hashable], place: Hashable) -> None:
        """Notes that known blocks are in another tier too, whose events may not say where in a prompt they stand."""
        for block in self._marks.keys() & hashes:
            mark = self._marks[block]
            mark.places = tuple({*mark.places, place})

    def store(
        self, conversation: str | None, parent: Hashable, hashes: Sequence[Hashable], block_tokens: int, place: Hashable
    ) -> Losses:
        """Marks new blocks. Those of no conversation are marked too, since one may go on from them."""
        self.copy(hashes, place)
        if not hashes:
            return {}
        losses = self.clear() if len(self._marks) > _MAX_MARKS else {}
        chain = None if conversation is None else self._chains.get(conversation)
        above = self._mark_at(parent, block_tokens)
        if above is None and parent is not None and chain and chain.tip.end_token < chain.stored_tokens:
            # It goes on from what is left of the stretch after its last mark.
            above = chain.tip
        first_token = above.end_token if above else 0
        stride = max(1, _STRETCH_TOKENS // max(block_tokens, 1))
        first_block = first_token // max(block_tokens, 1)
        # Stretches end at the same tokens each time, so blocks that come back from another tier find their marks.
        cuts = [0, *range(stride - first_block % stride, len(hashes), stride), len(hashes)]
        for start, end in pairwise(cuts):
            *inner, last = hashes[start:end]
            end_token = first_token + end * block_tokens
            above = self._marks.setdefault(last, _BlockMark(above, end_token, (place,), array("q", map(hash, inner))))
        if conversation is None:
            return losses
        assert above is not None
        self._end_chain(conversation)
        self._chains[conversation] = _Chain(above, above.end_token)
        above.tip_of += (conversation,)
        if len(self._chains) > MAX_CONVERSATIONS:
            oldest = next(iter(self._chains))
            self._end_chain(oldest)
            losses[oldest] = None
        return losses | {conversation: 0}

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
            for conversation in mark.tip_of:
                chain = self._chains[conversation]
                losses[conversation] = chain.stored_tokens - (left.end_token if left else 0)
                if left:
                    chain.tip = left
                    left.tip_of += (conversation,)
                else:
                    del self._chains[conversation]
        return losses

    def clear(self) -> Losses:
        unknown: Losses = dict.fromkeys(self._chains)
        self._marks.clear()
        self._chains.clear()
        return unknown

    def _mark_at(self, block: Hashable, block_tokens: int) -> _BlockMark | None:
        """A block that prompts branch off becomes a mark, so it is searched for only once."""
        if block is None or block in self._marks:
            return self._marks.get(block)
        code = hash(block)
        below = next((mark for mark in reversed(self._marks.values()) if code in mark.inner), None)
        if below is None:
            return None
        index = below.inner.index(code)
        end_token = below.end_token - (len(below.inner) - index) * block_tokens
        mark = _BlockMark(below.parent, end_token, below.places, below.inner[:index])
        self._marks[block] = mark
        below.parent = mark
        below.inner = below.inner[index + 1 :]
        return mark

    def _end_chain(self, conversation: str) -> None:
        if chain := self._chains.pop(conversation, None):
            chain.tip.tip_of = tuple(each for each in chain.tip.tip_of if each != conversation)
