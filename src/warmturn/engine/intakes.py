"""Prefixes that come from a peer with no request: a session that is taken between its turns."""

from dataclasses import dataclass

from warmturn.common.chains import KeyChain
from warmturn.engine.eviction import Retention
from warmturn.engine.pages import NO_PAGES, PageIds
from warmturn.engine.prefix_cache import PrefixCache
from warmturn.engine.radix_node import RadixNode
from warmturn.engine.sessions import SessionTips
from warmturn.wire.kv import SessionTurn


@dataclass(frozen=True, eq=False, slots=True)
class Intake:
    """The blocks of `keys` after `base` are wanted in `pages`, and the state after them in `state`."""

    session: SessionTurn
    keys: KeyChain
    base: RadixNode
    # Empty if all of it is here already.
    pages: PageIds
    state: PageIds

    @property
    def page_count(self) -> int:
        return len(self.pages) + len(self.state)


class Intakes:
    def __init__(self, cache: PrefixCache, sessions: SessionTips) -> None:
        self.tier = cache.tier
        self.arriving_pages = 0
        self._cache = cache
        self._sessions = sessions

    def begin(
        self, session: SessionTurn, keys: KeyChain, state_pages: int, last_blocks: int = 1, spare_pages: int = 0
    ) -> Intake | None:
        """Sets pages aside for the blocks that are missing. Returns None if that would not leave `spare_pages`."""
        cache = self._cache
        if cache.usable_blocks(keys) == len(keys):
            return Intake(session, keys, base=cache.pin_usable(keys), pages=NO_PAGES, state=NO_PAGES)
        # A state comes only with its `last_blocks`, so those are fetched even if they are here.
        base = cache.pin_match(keys[: len(keys) - last_blocks])
        block_count = len(keys) - base.end_block
        has_room = block_count + state_pages + spare_pages <= cache.available_pages
        pages = cache.allocate(block_count + state_pages) if has_room else None
        if pages is None:
            cache.unpin(base)
            return None
        self.arriving_pages += len(pages)
        return Intake(session, keys, base, pages=pages[:block_count], state=pages[block_count:])

    def finish(self, intake: Intake, end_block: int) -> None:
        """Caches the blocks up to `end_block`, which have arrived whole with the state after them. 0 is a failure."""
        cache = self._cache
        tip = intake.base
        arrived_blocks = max(0, end_block - tip.end_block)
        self.arriving_pages -= intake.page_count
        cache.pool.free(intake.pages[arrived_blocks:])
        if arrived_blocks:
            tip = cache.store(tip, intake.keys[:end_block], intake.pages[:arrived_blocks], intake.session.session_id)
        if arrived_blocks and cache.has_state:
            cache.add_checkpoint(tip, end_block, intake.state)
        else:
            cache.pool.free(intake.state)
        if end_block:
            self._sessions.adopt(intake.session, tip)
        cache.unpin(tip, Retention() if end_block else None)
