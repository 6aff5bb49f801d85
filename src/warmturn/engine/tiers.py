"""The device's cache and the host's as one: the three verbs on both, and the moves between them.

A disk tier is as vLLM's: it saves every turn and restores, but knows no sessions, lends nothing and sends no events.
"""

from dataclasses import dataclass

import numpy as np

from warmturn.common.chains import KeyChain
from warmturn.engine.block_manager import BlockManager
from warmturn.engine.holds import HOLD_S, Holds
from warmturn.engine.host_tier import DevicePrefix, HostTier
from warmturn.engine.intakes import Intakes
from warmturn.engine.limits import EngineLimits
from warmturn.engine.prefix_cache import CacheListener, PrefixCache
from warmturn.engine.radix_node import RadixNode
from warmturn.engine.request import Request
from warmturn.engine.sessions import SessionTips
from warmturn.engine.work import Fetch, TierMove
from warmturn.wire.kv import PageCounts, SessionTurn, Tier

# A next turn goes on after the answer, after the prompt, or from a little before the prompt's end.
_CHECKPOINTS_TO_MOVE = 3


@dataclass(frozen=True)
class LentPrefix:
    """A pinned prefix, with its checkpoint if the model has a state."""

    tip: RadixNode
    cache: PrefixCache


class Tiers:
    def __init__(self, block_manager: BlockManager, limits: EngineLimits, listener: CacheListener | None) -> None:
        self.holds: Holds[RadixNode] = Holds(HOLD_S, block_manager.cache.unpin)
        self.loan_count = 0
        self._block_manager = block_manager
        self._device = block_manager.cache
        self._sessions = SessionTips(block_manager.cache, limits.evicts_left_branches_first)
        self._host = (
            HostTier(limits.host_page_count, listener, bool(limits.state_pages)) if limits.host_page_count else None
        )
        self._disk = (
            HostTier(limits.disk_page_count, None, bool(limits.state_pages), Tier.DISK)
            if limits.disk_page_count
            else None
        )
        # The quicker first.
        self._lower = {tier.cache.tier: tier for tier in (self._host, self._disk) if tier}
        # A session that is taken between its turns goes to the host, where it pushes out nothing that is running.
        self.intakes = self._host.intakes if self._host else Intakes(block_manager.cache, self._sessions)
        self._new_moves: list[TierMove] = []
        self._restores: dict[TierMove, tuple[Fetch, RadixNode]] = {}

    def lendable_blocks(self, keys: KeyChain) -> int:
        return self._lending_cache(keys).measure(keys)[1]

    def lend(self, keys: KeyChain, hold_id: str | None = None) -> LentPrefix:
        """Pin the longest match of a reader's keys until `give_back`. The reader's hold, if it has one, ends."""
        cache = self._lending_cache(keys)
        lent = LentPrefix(cache.pin_usable(keys), cache)
        self.loan_count += 1
        if hold_id:
            self.holds.release(hold_id)
        return lent

    def give_back(self, lent: LentPrefix, drop: SessionTurn | None = None) -> None:
        lent.cache.unpin(lent.tip)
        self.loan_count -= 1
        if drop:
            self.drop(drop)

    def drop(self, turn: SessionTurn) -> int:
        """Returns the blocks freed, in the tier that freed more."""
        return max(self._sessions.drop(turn), self._host.drop(turn) if self._host else 0)

    def resident_blocks(self, session_id: str) -> int:
        on_host = self._host.sessions.resident_blocks(session_id) if self._host else 0
        return max(self._sessions.resident_blocks(session_id), on_host)

    def session_ids(self) -> list[str]:
        return list(dict.fromkeys([*self._sessions, *(self._host.sessions if self._host else ())]))

    def find(self, session_id: str) -> tuple[KeyChain, list[int]]:
        """A session's keys in the tier that has more of it, and after how many of them a next turn may go on."""
        sessions = self._sessions
        if self._host and self._host.sessions.resident_blocks(session_id) > sessions.resident_blocks(session_id):
            sessions = self._host.sessions
        tip = sessions.tip_of(session_id)
        if self._device.has_state:
            ends = [run for run in tip.lineage() if run.checkpoint][:_CHECKPOINTS_TO_MOVE]
        else:
            ends = tip.lineage()[:1]
        return tip.chain(), [run.end_block for run in reversed(ends)]

    def host_page_counts(self) -> PageCounts | None:
        return page_counts(self._host.cache, self._host.arriving_pages) if self._host else None

    def clear(self) -> bool:
        """Refused while a peer or a copy is using any of it."""
        is_arriving = self.intakes.arriving_pages or any(tier.arriving_pages for tier in self._lower.values())
        if self.holds or self.loan_count or is_arriving:
            return False
        self._device.clear()
        for tier in self._lower.values():
            tier.cache.clear()
        return True

    def note_arrival(self, turn: SessionTurn) -> None:
        self._sessions.move_tip(turn, None)
        if self._host:
            self._host.sessions.move_tip(turn, None)

    def note_end(self, request: Request, now_s: float) -> None:
        """While the request still has its pin."""
        assert request.pinned is not None
        if request.hold_id and not request.abandoned:
            self.holds.grant(request.hold_id, self._pin_for_reader(request), now_s)
        if request.session:
            self._sessions.move_tip(request.session, request.pinned)
        if self._host and not request.retention.goes_first:
            self._save(self._host, request, request.pinned, request.session)
        if self._disk:
            self._save(self._disk, request, request.pinned, session=None)
        for retired in request.retires:
            self.drop(retired)

    def restore(self, request: Request, keys: KeyChain) -> Fetch | None:
        """Bring back what lies beyond the request's hit on the device, from the lower tier that has most of `keys`."""
        first = usable = request.shared_blocks
        richest = None
        for tier in self._lower.values():
            matched, own = tier.cache.measure(keys)
            request.matched_blocks = max(request.matched_blocks, matched)
            is_outdone = tier is self._disk and request.wants_pull and own <= request.offered_blocks
            if own > usable and not is_outdone:
                richest, usable = tier.cache, own
        if richest is None:
            return None
        tip, state = richest.pin_usable(keys), self._block_manager.promised_state()
        fetch = Fetch(request, keys[:usable], first, request.pages[first:usable], state, richest.tier)
        lower_pages = np.concatenate([tip.pages_from(first), tip.state_pages])
        self._new_moves.append(TierMove(Tier.DEVICE, np.concatenate([fetch.pages, state]), lower_pages, richest.tier))
        self._restores[self._new_moves[-1]] = fetch, tip
        return fetch

    def new_moves(self) -> list[TierMove]:
        moves, self._new_moves = self._new_moves, []
        return moves

    def finish_move(self, move: TierMove, has_succeeded: bool) -> Fetch | None:
        """Returns the fetch that it was for, if it was one to the device."""
        lower = self._lower[move.lower_tier]
        if move.target is not Tier.DEVICE:
            lower.finish_save(move, has_succeeded)
            return None
        fetch, tip = self._restores.pop(move)
        lower.cache.unpin(tip)
        return fetch

    def _lending_cache(self, keys: KeyChain) -> PrefixCache:
        if self._host and self._host.cache.measure(keys)[1] > self._device.measure(keys)[1]:
            return self._host.cache
        return self._device

    def _pin_for_reader(self, request: Request) -> RadixNode:
        # A reader computes the prompt's last token, so it needs a state from before that.
        tokens = request.prompt_tokens - 1 if self._device.has_state else request.computed_tokens
        return self._device.pin_usable(request.keys[: tokens // self._block_manager.block_tokens])

    def _save(self, lower: HostTier, request: Request, tip: RadixNode, session: SessionTurn | None) -> None:
        cache, pins = self._device, [tip]
        if cache.has_state:
            pins = [run for run in tip.lineage() if run.checkpoint and not run.checkpoint.is_spare]
        if not pins:
            return

        def unpin(is_dropped: bool) -> None:
            for run in pins:
                cache.unpin(run)
            if is_dropped:
                cache.drop(pins[0])

        for run in pins:
            cache.pin(run)
        end, checkpoints = pins[0].end_block, {run.end_block: run.state_pages for run in pins if run.checkpoint}
        prefix = DevicePrefix(request.keys[:end], request.pages[:end], checkpoints, session, request.retention)
        if move := lower.save(prefix, unpin):
            self._new_moves.append(move)


def page_counts(cache: PrefixCache, uncached_pages: int) -> PageCounts:
    """Each figure is counted on its own, so a leak shows as a sum short of the total."""
    pool = cache.pool
    return PageCounts(pool.page_count, pool.free_count, cache.evictable_pages, cache.pinned_pages + uncached_pages)
