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
_MAX_SIDE_TIPS = 1024
_MAX_STUBS = 2
# A branch is a stub if it is at most this share of its prefix.
_STUB_SHARE = 0.25


@dataclass(slots=True)
class _CachedSession:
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
        # The least recently seen comes first.
        self._sessions: OrderedDict[str, _CachedSession] = OrderedDict()

    def __iter__(self) -> Iterator[str]:
        return iter(self._sessions)

    def note_arrival(self, turn: SessionTurn) -> None:
        # The latest to arrive counts as the newest, since a restarted router numbers turns afresh.
        self._touch(turn).turn = turn.turn

    def note_end(self, turn: SessionTurn, tip: RadixNode) -> None:
        session = self._touch(turn)
        if tip is self._cache.root:
            return
        old_tip = session.tip
        old_tip.sessions -= 1
        session.tip = tip
        tip.sessions += 1
        # Most turns go on from the last, which needs no search to see.
        if old_tip is not tip and old_tip is not tip.parent:
            self._leave_branch(session, old_tip)

    def adopt(self, turn: SessionTurn, tip: RadixNode) -> None:
        """Notes a session that was taken from a peer, unless a newer turn of it has come here meanwhile."""
        session = self._sessions.get(turn.session_id)
        if session is None or session.turn <= turn.turn:
            self.note_arrival(turn)
            self.note_end(turn, tip)

    def tip_of(self, session_id: str) -> RadixNode:
        """Returns the root for a session that is not here."""
        session = self._sessions.get(session_id)
        return session.tip if session else self._cache.root

    def resident_blocks(self, session_id: str) -> int:
        """Returns after how many cached blocks the session's next turn could go on."""
        for node in self.tip_of(session_id).path_to_root():
            if node.checkpoint or not self._cache.has_state:
                return node.end_block
        return 0

    def may_drop(self, turn: SessionTurn) -> bool:
        session = self._sessions.get(turn.session_id)
        return session is not None and session.turn <= turn.turn

    def drop(self, turn: SessionTurn) -> int:
        """Frees a session that left at `turn`, unless a newer turn has come since. Returns the blocks freed."""
        if not self.may_drop(turn):
            return 0
        session = self._sessions.pop(turn.session_id)
        session.tip.sessions -= 1
        # The branches go first, since a drop stops at a node that still has children.
        return sum(map(self._cache.drop, [*session.side_tips, *session.stubs, session.tip]))

    def _touch(self, turn: SessionTurn) -> _CachedSession:
        """Returns the turn's session, which is now the most recently seen."""
        if session := self._sessions.get(turn.session_id):
            self._sessions.move_to_end(turn.session_id)
            return session
        session = _CachedSession(turn.turn, self._cache.root)
        session.tip.sessions += 1
        self._sessions[turn.session_id] = session
        if len(self._sessions) > _MAX_SESSIONS:
            _, oldest = self._sessions.popitem(last=False)
            oldest.tip.sessions -= 1
        return session

    def _leave_branch(self, session: _CachedSession, old_tip: RadixNode) -> None:
        """Deals with the nodes that lead to the session's old tip, and not to its new one."""
        new_path = set(session.tip.path_to_root())
        branch = list(takewhile(lambda node: node not in new_path, old_tip.path_to_root()))
        if not branch:
            return
        old_blocks = branch[0].end_block
        # A much shorter prompt may be a side call, after which the session comes back to the branch.
        is_rewrite = session.tip.end_block >= REWRITE_SHARE * old_blocks
        if is_rewrite and self._evicts_left_branches_first:
            self._evict_unshared_first(branch)

        is_stub = old_blocks - branch[-1].first_block <= _STUB_SHARE * old_blocks
        if is_stub and self._evicts_left_branches_first:
            session.stubs.append(old_tip)
            if len(session.stubs) > _MAX_STUBS:
                self._cache.drop(session.stubs.pop(0))
        else:
            session.side_tips = [tip for tip in session.side_tips[-_MAX_SIDE_TIPS:] if len(tip.pages)]
            session.side_tips.append(old_tip)

    def _evict_unshared_first(self, branch: list[RadixNode]) -> None:
        """Marks a branch from its tip up, as far as no other session ends in it and nothing else hangs from it."""
        for node in branch:
            own_children = 0 if node is branch[0] else 1
            if node.sessions or len(node.children) > own_children:
                break
            self._cache.evict_first(node)
