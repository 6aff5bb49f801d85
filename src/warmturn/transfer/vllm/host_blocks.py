"""The plug-in's host tier, as vLLM's scheduler sees it. It is the built-in worker's, with vLLM's blocks as pages.

That tier has one page for each key. So a unit of tokens that has several blocks of full attention repeats its key.
"""

from collections import Counter
from collections.abc import Callable
from functools import partial
from itertools import count

import numpy as np

from warmturn.common.chains import KeyChain
from warmturn.common.errors import require
from warmturn.engine.eviction import Retention
from warmturn.engine.host_tier import DevicePrefix, HostTier
from warmturn.engine.pages import PageIds
from warmturn.engine.prefix_cache import Removed, Stored
from warmturn.engine.work import TierMove
from warmturn.transfer.plan.tables import BlockTable, Tables, needed_slots
from warmturn.transfer.vllm.device_blocks import Prefix
from warmturn.transfer.vllm.groups import CacheGroups
from warmturn.transfer.vllm.steps import Landing, Moves, Orders, Progress
from warmturn.wire.kv import SessionTurn, Tier


class HostBlocks:
    """Only the scheduler's thread calls it. With no pages, it never has anything and never saves."""

    def __init__(self, groups: CacheGroups, page_count: int, rank_count: int) -> None:
        require(
            bool(groups.full) or not page_count,
            "our plug-in has no host tier for a model without a layer of full attention: leave out --host-cache-bytes",
        )
        self.changes: list[Stored | Removed] = []
        self.tier = HostTier(page_count, self.changes.append, has_state=bool(groups.checkpointed))
        self.restored_blocks = 0
        # A copy within one machine that has failed would fail again, and its request would try for ever.
        self.may_restore = True
        self._groups = groups
        self._unit_pages = sum(groups.unit_tokens // group.tokens for group in groups.full.values()) or 1
        self.capacity_tokens = page_count // self._unit_pages * groups.unit_tokens
        self._rank_count = rank_count
        self._orders = Orders()
        self._restores: dict[str, tuple[Callable[[], None], int]] = {}
        self._saves: dict[int, TierMove] = {}
        self._save_numbers = count()
        self._progress = Progress()

    @property
    def has_work(self) -> bool:
        return bool(self._saves)

    def match(self, keys: KeyChain) -> KeyChain:
        """As far as a request could go on from this tier."""
        page_count = self.tier.cache.usable_blocks(self._page_keys(keys))
        return self._groups.keys_within(keys, page_count // self._unit_pages * self._groups.unit_tokens)

    def pin(self, keys: KeyChain) -> tuple[Tables, Callable[[], None]]:
        """The tables of a match, and what unpins it."""
        page_keys = self._page_keys(keys)
        tip = self.tier.cache.pin_usable(page_keys)
        assert tip.end_block == len(page_keys), "nothing is evicted between a match and its pin"
        return self._tables_from(0, tip.pages_from(0), tip.state_pages), partial(self.tier.cache.unpin, tip)

    def save(self, prefix: Prefix, session: SessionTurn | None, unpin: Callable[[bool], None]) -> None:
        groups = self._groups
        page_keys = self._page_keys(prefix.keys)
        unit_count = len(page_keys) // self._unit_pages
        pages = np.hstack([prefix.tables[group.group].pages.reshape(unit_count, -1) for group in groups.full.values()])
        last_pages = [prefix.tables[group.group].pages for group in groups.checkpointed.values()]
        checkpoints = {len(page_keys): np.concatenate(last_pages, dtype=np.int32)} if last_pages else {}
        on_device = DevicePrefix(page_keys, pages.ravel().astype(np.int32), checkpoints, session, Retention())
        if move := self.tier.save(on_device, unpin):
            number = next(self._save_numbers)
            self._saves[number] = move
            self._orders.saves[number] = _split(move, prefix.tables)

    def restore(self, request_id: str, keys: KeyChain, wanted: Tables) -> None:
        held, unpin = self.pin(keys)
        moves = {group: _move_to(table, held[group]) for group, table in wanted.items()}
        self._orders.restores[request_id] = moves
        self._restores[request_id] = unpin, sum(len(move.host_pages) for move in moves.values())

    def set_aside(self, session: SessionTurn, keys: KeyChain) -> Landing | None:
        """For a session that is being taken. None if there is no room."""
        groups = self._groups
        page_keys = self._page_keys(keys)
        end_token = groups.tokens_of(keys)
        # A checkpoint is kept whole, so its windows are read from their starts, and at least one unit with them.
        window_starts = [group.first_needed_token(end_token) for group in groups.checkpointed.values()]
        first_unit = min([end_token - 1, *window_starts]) // groups.unit_tokens
        # Eviction may have left a part of a unit, which is then read again.
        first_unit = min(first_unit, self.tier.cache.matched_blocks(page_keys) // self._unit_pages)
        last_pages = len(page_keys) - first_unit * self._unit_pages
        state_pages = sum(len(needed_slots(group, 0, end_token)) for group in groups.checkpointed.values())
        intake = self.tier.intakes.begin(session, page_keys, state_pages, last_pages)
        if intake is None:
            return None
        first_unit = intake.base.end_block // self._unit_pages
        tables = self._tables_from(first_unit, intake.pages, intake.state) if intake.page_count else {}
        # A chunk that has just ended needs no block.
        tables = {group: table for group, table in tables.items() if len(table.pages)}

        def end(has_arrived: bool) -> None:
            self.tier.intakes.finish(intake, len(page_keys) if has_arrived else 0)

        return Landing(Tier.HOST, tables, first_unit * groups.unit_tokens, end)

    def clear(self) -> bool:
        self.tier.cache.clear()
        return not (self.tier.arriving_pages or self.tier.cache.pinned_pages)

    def new_orders(self) -> Orders:
        orders = self._orders
        self._orders = Orders()
        return orders

    def note_step(self, progress: Progress, loaded_requests: set[str]) -> None:
        if progress.failed_requests & self._restores.keys():
            self.may_restore = False
        for request_id in loaded_requests & self._restores.keys():
            unpin, block_count = self._restores.pop(request_id)
            if self.may_restore:
                self.restored_blocks += block_count
            unpin()
        so_far = self._progress.aggregate(Progress(saved=Counter(progress.saved), failed_saves=progress.failed_saves))
        for number in [number for number, ranks in so_far.saved.items() if ranks == self._rank_count]:
            self.tier.finish_save(self._saves.pop(number), has_succeeded=number not in so_far.failed_saves)
            del so_far.saved[number]
            so_far.failed_saves.discard(number)

    def _page_keys(self, keys: KeyChain) -> KeyChain:
        return self._groups.last_keys(keys, self._groups.unit_tokens).repeat(self._unit_pages)

    def _tables_from(self, first_unit: int, pages: PageIds, last_pages: PageIds) -> Tables:
        """It undoes the order that `save` has put the pages in."""
        groups = self._groups
        tables = {}
        units = pages.reshape(-1, self._unit_pages)
        end_token = (first_unit + len(units)) * groups.unit_tokens
        for group in groups.full.values():
            unit_blocks = groups.unit_tokens // group.tokens
            own, units = np.hsplit(units, [unit_blocks])
            tables[group.group] = BlockTable(own.ravel(), first_unit * unit_blocks)
        for group in groups.checkpointed.values():
            entries = needed_slots(group, 0, end_token)
            own, last_pages = np.split(last_pages, [len(entries)])
            tables[group.group] = BlockTable(own, entries.start)
        return tables


def _move_to(device: BlockTable, host: BlockTable) -> TierMove:
    host_pages = host.pages[device.first_entry - host.first_entry :]
    return TierMove(Tier.DEVICE, device.pages.astype(np.int32), host_pages.astype(np.int32))


def _split(move: TierMove, device_tables: Tables) -> Moves:
    owned = {group: np.isin(move.device_pages, table.pages) for group, table in device_tables.items()}
    return {
        group: TierMove(move.target, move.device_pages[is_own], move.host_pages[is_own])
        for group, is_own in owned.items()
        if is_own.any()
    }
