"""Which of vLLM's blocks belong to one session alone. Its own cache is a flat table, so our tree keeps that record."""

from warmturn.common.chains import KeyChain
from warmturn.engine.prefix_cache import PrefixCache, Removed, Stored
from warmturn.engine.radix_node import RadixNode
from warmturn.engine.sessions import SessionTips
from warmturn.wire.kv import SessionTurn


class SessionPrefixes:
    def __init__(self, key_count: int) -> None:
        # Pages that hold nothing. They bound the tree, and it forgets later than either tier evicts.
        self._tree = PrefixCache(2 * key_count, self._note_change)
        self._tips = SessionTips(self._tree)
        self._removed: list[KeyChain] = []

    def note_arrival(self, session: SessionTurn) -> None:
        self._tips.note_arrival(session)

    def note_end(self, session: SessionTurn | None, keys: KeyChain) -> None:
        """Requests with no session count too, since they make a prefix shared."""
        tip = self._pin(keys)
        if session:
            self._tips.note_end(session, tip)
        self._unpin(tip)

    def adopt(self, session: SessionTurn, keys: KeyChain) -> None:
        """For a session that was taken from a peer."""
        tip = self._pin(keys)
        self._tips.adopt(session, tip)
        self._unpin(tip)

    def keys_of(self, session_id: str) -> KeyChain:
        return self._tips.tip_of(session_id).chain()

    def drop(self, session: SessionTurn) -> list[bytes]:
        """The keys that were this session's alone, from its tail up."""
        self._tips.drop(session)
        removed = self._removed
        self._removed = []
        return [key for keys in removed for key in keys[::-1].tolist()]

    def _pin(self, keys: KeyChain) -> RadixNode:
        tip = self._tree.pin_match(keys)
        if len(keys) > tip.end_block and (pages := self._tree.allocate(len(keys) - tip.end_block)) is not None:
            return self._tree.extend(tip, keys[tip.end_block :], pages, None)
        return tip

    def _unpin(self, tip: RadixNode) -> None:
        self._tree.unpin(tip)
        self._removed.clear()

    def _note_change(self, change: Stored | Removed) -> None:
        if isinstance(change, Removed):
            self._removed.append(change.keys)
