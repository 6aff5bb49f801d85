"""Taking a session from a peer between its turns. Nothing is computed, and no prompt is needed."""

import asyncio
import logging
from collections.abc import Callable

from warmturn.common.chains import KeyChain
from warmturn.engine.scheduler import Scheduler
from warmturn.transfer.errors import TransferError
from warmturn.transfer.plan.tables import unpack_array
from warmturn.wire.kv import SessionTurn, Taken
from warmturn.wire.transfer import Address
from warmturn.worker.block_keys import KEY_DTYPE
from warmturn.worker.exchange import KvExchange

log = logging.getLogger(__name__)


class SessionTaker:
    def __init__(self, scheduler: Scheduler, exchange: KvExchange, reschedule: Callable[[], None]) -> None:
        self._scheduler = scheduler
        self._exchange = exchange
        self._reschedule = reschedule
        self._takes: set[asyncio.Task[Taken]] = set()

    async def take(self, session: SessionTurn, source: Address) -> Taken:
        """It goes on if the caller hangs up, since its pages are being written."""
        task = asyncio.create_task(self._take(session, source))
        self._takes.add(task)
        task.add_done_callback(self._takes.discard)
        return await asyncio.shield(task)

    async def _take(self, session: SessionTurn, source: Address) -> Taken:
        block_count = 0
        try:
            found = await self._exchange.find(source, session.session_id)
            keys = unpack_array(found.keys, KEY_DTYPE)
            for end_block in found.ends:
                if (arrived := await self._take_prefix(session, source, keys[:end_block])) is None:
                    return Taken(0, has_room=False)
                block_count = max(block_count, arrived)
        except TransferError as error:
            log.warning("a session could not be taken from a peer: %s", error)
            return Taken(0, error=str(error))
        return Taken(block_count * self._scheduler.limits.block_tokens)

    async def _take_prefix(self, session: SessionTurn, source: Address, keys: KeyChain) -> int | None:
        """Returns how many of its blocks are now here, or None if there is no room."""
        intake = self._scheduler.begin_intake(session, keys)
        if intake is None:
            return None
        end_block = 0
        try:
            end_block = await self._exchange.read_in(source, intake) if intake.page_count else len(keys)
        finally:
            self._scheduler.tiers.intakes.finish(intake, end_block)
            self._reschedule()
        return end_block
