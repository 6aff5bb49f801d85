"""The plug-in's host tier, as vLLM's scheduler sees it. It is the built-in worker's, with vLLM's blocks as pages."""

from collections import Counter
from collections.abc import Callable, Sequence
from itertools import count

import numpy as np

from warmturn.common.chains import KeyChain
from warmturn.engine.eviction import Retention
from warmturn.engine.host_tier import DevicePrefix, HostTier
from warmturn.engine.prefix_cache import Removed, Stored
from warmturn.engine.runs import Run
from warmturn.engine.work import Move
from warmturn.transfer.vllm.steps import Orders, Progress
from warmturn.wire.kv import SessionTurn, Tier


class HostBlocks:
    """Only the scheduler's thread calls it. With no blocks, it never has anything and never saves."""

    def __init__(self, block_count: int, rank_count: int) -> None:
        self.changes: list[Stored | Removed] = []
        self.tier = HostTier(block_count, self.changes.append)
        self.restored_blocks = 0
        # A copy within one machine that has failed would fail again, and its request would try for ever.
        self.may_restore = True
        self._rank_count = rank_count
        self._orders = Orders()
        self._restores: dict[str, tuple[Run, int]] = {}
        self._saves: dict[int, Move] = {}
        self._save_numbers = count()
        self._progress = Progress()

    @property
    def has_work(self) -> bool:
        return bool(self._saves)

    def save(
        self, keys: KeyChain, block_ids: Sequence[int], session: SessionTurn | None, unpin: Callable[[bool], None]
    ) -> None:
        prefix = DevicePrefix(keys, np.array(block_ids[: len(keys)], np.int32), {}, session, Retention())
        if move := self.tier.save(prefix, unpin):
            number = next(self._save_numbers)
            self._saves[number] = self._orders.saves[number] = move

    def restore(self, request_id: str, keys: KeyChain, first_block: int, block_ids: Sequence[int]) -> None:
        tip = self.tier.cache.pin_match(keys)
        assert tip.end_block == len(keys), "nothing is evicted between an offer and its blocks"
        self._restores[request_id] = tip, first_block
        device_pages = np.array(block_ids[first_block : len(keys)], np.int32)
        self._orders.restores[request_id] = Move(Tier.DEVICE, device_pages, tip.pages_from(first_block))

    def clear(self) -> bool:
        self.tier.cache.clear()
        return not (self._saves or self.tier.cache.pinned_pages)

    def new_orders(self) -> Orders:
        orders, self._orders = self._orders, Orders()
        return orders

    def note_step(self, progress: Progress, loaded_requests: set[str]) -> None:
        self.may_restore &= not progress.failed_requests & self._restores.keys()
        for request_id in loaded_requests & self._restores.keys():
            tip, first_block = self._restores.pop(request_id)
            self.restored_blocks += tip.end_block - first_block if self.may_restore else 0
            self.tier.cache.unpin(tip)
        so_far = self._progress.aggregate(Progress(saved=Counter(progress.saved), failed_saves=progress.failed_saves))
        for number in [number for number, ranks in so_far.saved.items() if ranks == self._rank_count]:
            self.tier.finish_save(self._saves.pop(number), has_succeeded=number not in so_far.failed_saves)
            del so_far.saved[number]
            so_far.failed_saves.discard(number)
