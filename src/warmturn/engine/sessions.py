"""Where each session's latest turn ends in the cache, so that it can be dropped by name."""

from collections import OrderedDict
from collections.abc import Iterator
from dataclasses import dataclass, field
from itertools import takewhile

from warmturn.engine.prefix_cache import PrefixCache
from warmturn.engine.radix_node import RadixNode
from warmturn.wire.kv import REWRITE_SHARE, SessionTurn

# Past this the oldest session is forgotten. Its pages stay, and leave by eviction.
_MAX_SESSIONS = 65_536
_MAX_SIDE_TIPS, _MAX_STUBS = 1024, 2
_STUB_SHARE = 0.25


@dataclass(slots=True)
class _Session:
    turn: int
    tip: RadixNode
    # Where earlier turns ended that no later one went on from. They would make the session's history look shared.
    side_tips: list[RadixNode] = field(default_factory=list)
    # The same for short branches, such as answers that the client rewrote. Only the last few are kept.
    stubs: list[RadixNode] = field(default_factory=list)


class SessionTips:
    def __init__(self, cache: PrefixCache, evicts_left_branches_first: bool = True) -> None:
        self._cache = cache
        self._evicts_left_branches_first = evicts_left_branches_first
        self._sessions: OrderedDict[str, _Session] = OrderedDict()

    def __iter__(self) -> Iterator[str]:
        return iter(self._sessions)

    def move_tip(self, turn: SessionTurn, tip: RadixNode | None) -> None:
        """Note that a turn has arrived (no tip yet) or has ended at `tip`."""
        session = self._sessions.get(turn.session_id)
        if session is None:
            session = self._sessions[turn.session_id] = _Session(turn.turn, self._cache.root)
            session.tip.tips += 1
        self._sessions.move_to_end(turn.session_id)
        if tip is None:
            # The latest to arrive counts as the newest, since a restarted router numbers turns afresh.
            session.turn = turn.turn
        elif tip is not self._cache.root:
            session.tip.tips -= 1
            left, session.tip = session.tip, tip
            tip.tips += 1
            if left is not tip and left is not tip.parent:
                self._leave(session, left)
        if len(self._sessions) > _MAX_SESSIONS:
            self._sessions.popitem(last=False)[1].tip.tips -= 1

    def adopt(self, turn: SessionTurn, tip: RadixNode) -> None:
        """For a session that was taken from a peer, unless a newer turn of it has come here meanwhile."""
        session = self._sessions.get(turn.session_id)
        if session is None or session.turn <= turn.turn:
            self.move_tip(turn, None)
            self.move_tip(turn, tip)

    def tip_of(self, session_id: str) -> RadixNode:
        """The root stands for none."""
        session = self._sessions.get(session_id)
        return session.tip if session else self._cache.root

    def _leave(self, session: _Session, left: RadixNode) -> None:
        path = set(session.tip.lineage())
        branch = list(takewhile(lambda run: run not in path, left.lineage()))
        if not branch:
            return
        if self._evicts_left_branches_first and session.tip.end_block >= REWRITE_SHARE * branch[0].end_block:
            for run in takewhile(lambda run: not run.tips and len(run.children) <= (run is not branch[0]), branch):
                self._cache.evict_first(run)
        is_stub = branch[0].end_block - branch[-1].first_block <= _STUB_SHARE * branch[0].end_block
        if not (is_stub and self._evicts_left_branches_first):
            session.side_tips = [*(run for run in session.side_tips[-_MAX_SIDE_TIPS:] if len(run.pages)), left]
            return
        session.stubs.append(left)
        if len(session.stubs) > _MAX_STUBS:
            self._cache.drop(session.stubs.pop(0))

    def resident_blocks(self, session_id: str) -> int:
        session = self._sessions.get(session_id)
        usable = (
            (run for run in session.tip.lineage() if run.checkpoint or not self._cache.has_state) if session else ()
        )
        return next((run.end_block for run in usable), 0)

    def may_drop(self, turn: SessionTurn) -> bool:
        return turn.session_id in self._sessions and self._sessions[turn.session_id].turn <= turn.turn

    def drop(self, turn: SessionTurn) -> int:
        """Free a session that left at `turn`, unless a newer turn has come since. Returns the blocks freed."""
        if not self.may_drop(turn):
            return 0
        session = self._sessions.pop(turn.session_id)
        session.tip.tips -= 1
        return sum(map(self._cache.drop, [*session.side_tips, *session.stubs, session.tip]))
