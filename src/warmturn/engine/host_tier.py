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
    prefix: DevicePrefix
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
        """`unpin_device` is called once its pages are no longer read, with whether their session has been dropped."""
        cache = self.cache
        if cache.has_state:
            # A hit on the device is one here too, or this tier would keep the wrong checkpoints.
            cache.unpin(cache.pin_usable(prefix.keys))
        base = cache.pin_match(prefix.keys)
        missing, blocks = prefix.pages[base.end_block :], []
        if prefix.checkpoints:
            blocks = sorted(prefix.checkpoints.keys() - {run.end_block for run in base.lineage() if run.checkpoint})
            missing = np.concatenate([missing, *(prefix.checkpoints[block] for block in blocks)])
        if len(missing) and (host_pages := cache.allocate(len(missing))) is not None:
            move = TierMove(cache.tier, missing, host_pages, cache.tier)
            self._saves[move] = _Save(prefix, base, blocks, unpin_device)
            return move
        self._settle(base, prefix)
        unpin_device(False)
        return None

    def finish_save(self, move: TierMove, has_succeeded: bool) -> None:
        save = self._saves.pop(move)
        if has_succeeded and not save.is_dropped:
            self._settle(self._store(save, move.host_pages), save.prefix)
        else:
            self.cache.pool.free(move.host_pages)
            self.cache.unpin(save.base)
            if save.is_dropped:
                self.cache.drop(save.base)
        save.unpin_device(save.is_dropped)

    def drop(self, turn: SessionTurn) -> int:
        for save in self._saves_of(turn.session_id) if self.sessions.may_drop(turn) else ():
            save.is_dropped = True
        return self.sessions.drop(turn)

    def is_saving(self, session_id: str) -> bool:
        return bool(self._saves_of(session_id))

    def _saves_of(self, session_id: str) -> list[_Save]:
        return [
            each
            for each in self._saves.values()
            if each.prefix.session and each.prefix.session.session_id == session_id
        ]

    def _store(self, save: _Save, pages: PageIds) -> RadixNode:
        cache, keys, first = self.cache, save.prefix.keys, save.base.end_block
        tip = cache.store(save.base, keys, pages[: len(keys) - first], None)
        if blocks := save.checkpoint_blocks:
            for block, state in zip(blocks, pages[len(keys) - first :].reshape(len(blocks), -1), strict=True):
                cache.add_checkpoint(tip, block, state)
        return tip

    def _settle(self, tip: RadixNode, prefix: DevicePrefix) -> None:
        if prefix.session:
            self.sessions.move_tip(prefix.session, tip)
        self.cache.unpin(tip, prefix.retention)
