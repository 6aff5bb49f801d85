"""The device's cache and those below it as one: lending, holding and dropping in any, and the moves between them.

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
        has_state = self._device.has_state
        self._host: HostTier | None = None
        if limits.host_page_count:
            self._host = HostTier(limits.host_page_count, listener, has_state)
        self._disk: HostTier | None = None
        if limits.disk_page_count:
            self._disk = HostTier(limits.disk_page_count, has_state=has_state, tier=Tier.DISK)
        # The quicker comes first.
        self._lower = {tier.cache.tier: tier for tier in (self._host, self._disk) if tier}
        # A session that is taken between its turns goes to the host, where it pushes out nothing that is running.
        self.intakes = self._host.intakes if self._host else Intakes(block_manager.cache, self._sessions)
        self._new_moves: list[TierMove] = []
        self._restores: dict[TierMove, tuple[Fetch, RadixNode]] = {}

    def lendable_blocks(self, keys: KeyChain) -> int:
        return self._lending_cache(keys).usable_blocks(keys)

    def lend(self, keys: KeyChain, hold_id: str | None = None) -> LentPrefix:
        """Pins the longest match of a reader's keys until `give_back`. The reader's hold, if it has one, ends."""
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
        """Frees a session in each tier. Returns the blocks freed, in the tier that freed more."""
        on_device = self._sessions.drop(turn)
        on_host = self._host.drop(turn) if self._host else 0
        return max(on_device, on_host)

    def resident_blocks(self, session_id: str) -> int:
        on_host = self._host.sessions.resident_blocks(session_id) if self._host else 0
        return max(self._sessions.resident_blocks(session_id), on_host)

    def session_ids(self) -> list[str]:
        on_host = self._host.sessions if self._host else ()
        return list(dict.fromkeys([*self._sessions, *on_host]))

    def find(self, session_id: str) -> tuple[KeyChain, list[int]]:
        """Returns a session's keys from the tier that has more of it, and after how many a next turn may go on."""
        sessions = self._sessions
        if self._host and self._host.sessions.resident_blocks(session_id) > sessions.resident_blocks(session_id):
            sessions = self._host.sessions
        tip = sessions.tip_of(session_id)
        if self._device.has_state:
            ends = [node for node in tip.path_to_root() if node.checkpoint][:_CHECKPOINTS_TO_MOVE]
        else:
            ends = tip.path_to_root()[:1]
        return tip.chain(), [node.end_block for node in reversed(ends)]

    def host_page_counts(self) -> PageCounts | None:
        return self._host.cache.page_counts(self._host.arriving_pages) if self._host else None

    def clear(self) -> bool:
        """Forgets every block. Returns False, and forgets nothing, while a peer or a copy is using any."""
        is_arriving = self.intakes.arriving_pages or any(tier.arriving_pages for tier in self._lower.values())
        if self.holds or self.loan_count or is_arriving:
            return False
        self._device.clear()
        for tier in self._lower.values():
            tier.cache.clear()
        return True

    def note_arrival(self, turn: SessionTurn) -> None:
        self._sessions.note_arrival(turn)
        if self._host:
            self._host.sessions.note_arrival(turn)

    def note_end(self, request: Request, now_s: float) -> None:
        """Call it while the request still has its pin, which keeps its blocks from being evicted meanwhile."""
        assert request.last_node is not None
        if request.hold_id and not request.is_aborted:
            self.holds.grant(request.hold_id, self._pin_for_reader(request), now_s)
        if request.session:
            self._sessions.note_end(request.session, request.last_node)
        if self._host and not request.retention.goes_first:
            self._save(self._host, request, request.last_node, request.session)
        if self._disk:
            self._save(self._disk, request, request.last_node, session=None)
        for retired in request.retires:
            self.drop(retired)

    def restore(self, request: Request, keys: KeyChain) -> Fetch | None:
        """Starts to bring back what follows the request's hit on the device, from the tier that has most of it."""
        first_block = request.shared_blocks
        end_block = first_block
        source = None
        for tier in self._lower.values():
            matched_blocks, usable_blocks = tier.cache.match_lengths(keys)
            request.matched_blocks = max(request.matched_blocks, matched_blocks)
            # A peer wins a tie with the disk.
            is_left_to_peer = tier is self._disk and request.wants_pull and usable_blocks <= request.offered_blocks
            if usable_blocks > end_block and not is_left_to_peer:
                source = tier.cache
                end_block = usable_blocks
        if source is None:
            return None
        tip = source.pin_usable(keys)
        fetch = Fetch(
            request=request,
            keys=keys[:end_block],
            first_block=first_block,
            pages=request.pages[first_block:end_block],
            state=self._block_manager.promised_state(),
            tier=source.tier,
        )
        move = TierMove(
            target=Tier.DEVICE,
            device_pages=np.concatenate([fetch.pages, fetch.state]),
            host_pages=np.concatenate([tip.pages_from(first_block), tip.state_pages]),
            lower_tier=source.tier,
        )
        self._new_moves.append(move)
        self._restores[move] = fetch, tip
        return fetch

    def new_moves(self) -> list[TierMove]:
        """Returns the moves that the driver has yet to start."""
        moves = self._new_moves
        self._new_moves = []
        return moves

    def finish_move(self, move: TierMove, has_succeeded: bool) -> Fetch | None:
        """If the move was to the device, returns the fetch that it was for."""
        lower = self._lower[move.lower_tier]
        if move.target is not Tier.DEVICE:
            lower.finish_save(move, has_succeeded)
            return None
        fetch, tip = self._restores.pop(move)
        lower.cache.unpin(tip)
        return fetch

    def _lending_cache(self, keys: KeyChain) -> PrefixCache:
        if self._host and self._host.cache.usable_blocks(keys) > self._device.usable_blocks(keys):
            return self._host.cache
        return self._device

    def _pin_for_reader(self, request: Request) -> RadixNode:
        # A reader computes the prompt's last token, so it needs a state from before that.
        tokens = request.prompt_tokens - 1 if self._device.has_state else request.computed_tokens
        return self._device.pin_usable(request.keys[: tokens // self._block_manager.block_tokens])

    def _save(self, lower: HostTier, request: Request, tip: RadixNode, session: SessionTurn | None) -> None:
        """Starts to copy a finished turn to a lower tier. The device keeps it pinned until the copy ends."""
        cache = self._device
        # The lowest comes first. Each checkpoint needs a pin of its own.
        pinned = [tip]
        if cache.has_state:
            pinned = [node for node in tip.path_to_root() if node.checkpoint and not node.checkpoint.is_spare]
        if not pinned:
            return
        for node in pinned:
            cache.pin(node)

        def unpin(is_dropped: bool) -> None:
            for node in pinned:
                cache.unpin(node)
            # The drop found these blocks pinned, and left them.
            if is_dropped:
                cache.drop(pinned[0])

        end_block = pinned[0].end_block
        prefix = DevicePrefix(
            keys=request.keys[:end_block],
            pages=request.pages[:end_block],
            checkpoints={node.end_block: node.state_pages for node in pinned if node.checkpoint},
            session=session,
            retention=request.retention,
        )
        if move := lower.save(prefix, unpin):
            self._new_moves.append(move)
