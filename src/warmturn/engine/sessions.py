"""Where each session's latest turn ends in the cache, so that it can be dropped by name."""

from collections import OrderedDict
from collections.abc import Iterator
from dataclasses import dataclass

from warmturn.engine.prefix_cache import PrefixCache, Run
from warmturn.wire.kv import SessionTurn

# Past this the oldest session is forgotten. Its pages stay, and leave by eviction.
_MAX_SESSIONS = 65_536


@dataclass(slots=True)
class _Session:
    turn: int
    tip: Run


class SessionTips:
    def __init__(self, cache: PrefixCache) -> None:
        self._cache = cache
        self._sessions: OrderedDict[str, _Session] = OrderedDict()

    def __iter__(self) -> Iterator[str]:
        return iter(self._sessions)

    def move_tip(self, turn: SessionTurn, tip: Run | None) -> None:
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
            session.tip = tip
            tip.tips += 1
        if len(self._sessions) > _MAX_SESSIONS:
            self._sessions.popitem(last=False)[1].tip.tips -= 1

    def resident_blocks(self, session_id: str) -> int:
        session = self._sessions.get(session_id)
        return next((run.end_block for run in session.tip.lineage()), 0) if session else 0

    def drop(self, turn: SessionTurn) -> int:
        """Free a session that left at `turn`, unless a newer turn has come since. Returns the pages freed."""
        session = self._sessions.get(turn.session_id)
        if session is None or session.turn > turn.turn:
            return 0
        del self._sessions[turn.session_id]
        session.tip.tips -= 1
        return self._cache.drop(session.tip)
