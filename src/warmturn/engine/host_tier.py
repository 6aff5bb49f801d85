"""A second prefix cache, in host memory.

Each turn's new pages are copied here in the background as it ends. So the device can evict at once, and a session
that comes back costs only the copy back. This tier holds what the device does too, and so has to be the larger.
A simulated disk tier is another of these.
"""

from collections.abc import Callable, Mapping
from dataclasses import dataclass

import numpy as np

from warmturn.common.chains import KeyChain
from warmturn.engine.eviction import Retention
from warmturn.engine.intakes import Intakes
from warmturn.engine.pages import PageIds
from warmturn.engine.prefix_cache import CacheListener, PrefixCache
from warmturn.engine.radix_node import RadixNode
from warmturn.engine.sessions import SessionTips
from warmturn.engine.work import TierMove
from warmturn.wire.kv import SessionTurn, Tier


@dataclass(frozen=True)
class DevicePrefix:
    """A finished turn as the device has it."""

    keys: KeyChain
    pages: PageIds
    # By block.
    checkpoints: Mapping[int, PageIds]
    session: SessionTurn | None
    retention: Retention


@dataclass
class _Save:
    """A copy to this tier that is under way."""

    prefix: DevicePrefix
    # The part that was here already, which stays pinned meanwhile.
    base: RadixNode
    checkpoint_blocks: list[int]
    unpin_device: Callable[[bool], None]
    is_dropped: bool = False


class HostTier:
    def __init__(
        self, page_count: int, listener: CacheListener | None = None, has_state: bool = False, tier: Tier = Tier.HOST
    ) -> None:
        self.cache = PrefixCache(page_count, listener, has_state, tier)
        self.sessions = SessionTips(self.cache)
        self.intakes = Intakes(self.cache, self.sessions)
        self._saves: dict[TierMove, _Save] = {}

    @property
    def arriving_pages(self) -> int:
        return self.intakes.arriving_pages + sum(len(move.host_pages) for move in self._saves)

    def save(self, prefix: DevicePrefix, unpin_device: Callable[[bool], None]) -> TierMove | None:
        """Returns the copy to make, or None if nothing is missing here or there is no room.

        `unpin_device` is called once the device's pages are no longer read, with whether the session was dropped.
        """
        cache = self.cache
        if cache.has_state:
            # A hit on the device is one here too, or this tier would keep the wrong checkpoints.
            cache.unpin(cache.pin_usable(prefix.keys))
        base = cache.pin_match(prefix.keys)
        # The missing blocks are copied first, and then the missing checkpoints.
        device_pages = prefix.pages[base.end_block :]
        checkpoint_blocks = []
        if prefix.checkpoints:
            saved_blocks = {node.end_block for node in base.path_to_root() if node.checkpoint}
            checkpoint_blocks = sorted(prefix.checkpoints.keys() - saved_blocks)
            states = [prefix.checkpoints[block] for block in checkpoint_blocks]
            device_pages = np.concatenate([device_pages, *states])
        host_pages = cache.allocate(len(device_pages)) if len(device_pages) else None
        if host_pages is None:
            self._end_turn_at(base, prefix)
            unpin_device(False)
            return None
        move = TierMove(target=cache.tier, device_pages=device_pages, host_pages=host_pages, lower_tier=cache.tier)
        self._saves[move] = _Save(prefix, base, checkpoint_blocks, unpin_device)
        return move

    def finish_save(self, move: TierMove, has_succeeded: bool) -> None:
        save = self._saves.pop(move)
        if has_succeeded and not save.is_dropped:
            tip = self._store(save, move.host_pages)
            self._end_turn_at(tip, save.prefix)
        else:
            self.cache.pool.free(move.host_pages)
            self.cache.unpin(save.base)
            if save.is_dropped:
                self.cache.drop(save.base)
        save.unpin_device(save.is_dropped)

    def drop(self, turn: SessionTurn) -> int:
        if self.sessions.may_drop(turn):
            # A copy cannot be stopped, so what it brings is freed when it ends.
            for save in self._saves_of(turn.session_id):
                save.is_dropped = True
        return self.sessions.drop(turn)

    def is_saving(self, session_id: str) -> bool:
        return bool(self._saves_of(session_id))

    def _saves_of(self, session_id: str) -> list[_Save]:
        saves = self._saves.values()
        return [save for save in saves if save.prefix.session and save.prefix.session.session_id == session_id]

    def _store(self, save: _Save, pages: PageIds) -> RadixNode:
        block_count = len(save.prefix.keys) - save.base.end_block
        tip = self.cache.store(save.base, save.prefix.keys, pages[:block_count], session_id=None)
        if save.checkpoint_blocks:
            states = pages[block_count:].reshape(len(save.checkpoint_blocks), -1)
            for block, state in zip(save.checkpoint_blocks, states, strict=True):
                self.cache.add_checkpoint(tip, block, state)
        return tip

    def _end_turn_at(self, tip: RadixNode, prefix: DevicePrefix) -> None:
        if prefix.session:
            self.sessions.note_end(prefix.session, tip)
        self.cache.unpin(tip, prefix.retention)
