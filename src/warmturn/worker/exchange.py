"""All of a worker's copies of KV: it lends its pages to peers, pulls theirs, and moves its own between its tiers."""

import asyncio
import socket
from collections import Counter
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor
from functools import partial
from typing import TypeVar

from warmturn.common.network import ALL_ADDRESSES, listen, port_of, reachable_host
from warmturn.engine.intakes import Intake
from warmturn.engine.scheduler import Scheduler
from warmturn.engine.work import Fetch, TierMove
from warmturn.transfer.plan.tables import BlockTable, unpack_array
from warmturn.transfer.protocol.finding import find_session
from warmturn.transfer.protocol.greeting import Terms
from warmturn.transfer.protocol.lender import Loan
from warmturn.transfer.rank import Rank
from warmturn.transfer.reader import Pulled, Reader
from warmturn.transfer.source import Source
from warmturn.transfer.tiers import PageCopier, on_host, tables_in
from warmturn.wire.kv import Backend, Tier
from warmturn.wire.layouts import ATTENTION
from warmturn.wire.transfer import Address, Found
from warmturn.worker.block_keys import KEY_DTYPE
from warmturn.worker.generation import PullOrder
from warmturn.worker.page_layout import STATE
from warmturn.worker.runner import LoadedModel

Result = TypeVar("Result")


class KvExchange:
    """`reschedule` is called on the event loop whenever a peer has changed what is pinned."""

    def __init__(
        self,
        model: LoadedModel,
        scheduler: Scheduler,
        listening: socket.socket,
        secret: str,
        backend: Backend,
        reschedule: Callable[[], None],
    ) -> None:
        self.pulled_bytes: Counter[str] = Counter()
        self.failed_pulls = 0
        self._scheduler = scheduler
        self._reschedule = reschedule
        self._loop = asyncio.get_running_loop()
        host = listening.getsockname()[0]
        terms = Terms(model.fingerprint.hex(), secret=secret)
        self._terms = terms
        rank = Rank(model.memory, backend, host=socket.gethostname() if host in ALL_ADDRESSES else host)
        self._readers = {Tier.DEVICE: Reader(terms, rank)}
        self._host_sources = []
        if model.limits.host_page_count:
            self.copier = PageCopier(model.memory, on_host(model.layout.of_pool(model.limits.host_page_count)))
            host_rank = rank.with_memory(self.copier.host)
            lender = (reachable_host(host), port_of(listening))
            self._host_sources.append(Source(terms, listen(host, 0), rank=host_rank, lender=lender))
            self._readers[Tier.HOST] = Reader(terms, host_rank)
        cards = [source.card for source in self._host_sources]
        self._source = Source(terms, listening, lend=self._lend, rank=rank, cards=cards, find=self._find)
        self._pull_threads = ThreadPoolExecutor(model.limits.max_running_requests, "kv-pull")
        # The bus carries both ways at once. Within one way, the first to come is best served first.
        self._move_threads = {tier: ThreadPoolExecutor(1, "kv-move") for tier in Tier}

    @property
    def port(self) -> int:
        return self._source.address[1]

    def close(self) -> None:
        for source in (self._source, *self._host_sources):
            source.close()
        for reader in self._readers.values():
            reader.close()
        for threads in (self._pull_threads, *self._move_threads.values()):
            threads.shutdown(wait=False)

    async def move(self, move: TierMove) -> None:
        await self._loop.run_in_executor(self._move_threads[move.target], self.copier.carry_out, move)

    async def pull(self, order: PullOrder, fetch: Fetch) -> Pulled:
        tables = {ATTENTION: BlockTable(fetch.pages, fetch.first_block), STATE: BlockTable(fetch.state)}
        first_token = fetch.first_block * self._scheduler.limits.block_tokens
        call = partial(
            self._readers[Tier.DEVICE].pull,
            order.source,
            fetch.keys.tobytes(),
            tables,
            first_token,
            hold_id=order.hold_id,
            drop=order.drop,
        )
        return await self._counted(call)

    async def find(self, source: Address, session_id: str) -> Found:
        return await self._loop.run_in_executor(self._pull_threads, find_session, self._terms, source, session_id)

    async def read_in(self, source: Address, intake: Intake) -> int:
        """Returns the block up to which it has arrived, or 0 if the source has none of what is wanted."""
        tier = self._scheduler.tiers.intakes.tier
        block_tokens = self._scheduler.limits.block_tokens
        first_block = intake.base.end_block
        tables = tables_in(tier, {ATTENTION: BlockTable(intake.pages, first_block), STATE: BlockTable(intake.state)})
        call = partial(self._readers[tier].pull, source, intake.keys.tobytes(), tables, first_block * block_tokens)
        pulled = await self._counted(call)
        return pulled.end_token // block_tokens if pulled.byte_count else 0

    async def _counted(self, call: Callable[[], Pulled]) -> Pulled:
        try:
            pulled = await self._loop.run_in_executor(self._pull_threads, call)
        except Exception:
            self.failed_pulls += 1
            raise
        if pulled.transport:
            self.pulled_bytes[pulled.transport] += pulled.byte_count
        return pulled

    def _find(self, session_id: str) -> Found:
        keys, ends = self._call_on_loop(partial(self._scheduler.tiers.find, session_id))
        return Found(keys.tobytes(), ends)

    def _lend(self, keys: bytes, hold_id: str | None) -> Loan:
        def lend() -> Loan:
            lent = self._scheduler.tiers.lend(unpack_array(keys, KEY_DTYPE), hold_id)
            end_token = lent.tip.end_block * self._scheduler.limits.block_tokens
            tables = {ATTENTION: BlockTable(lent.tip.pages_from(0))}
            if lent.tip.checkpoint:
                tables[STATE] = BlockTable(lent.tip.state_pages, position=end_token)
            return Loan(
                end_token,
                tables_in(lent.cache.tier, tables),
                lambda drop: self._call_on_loop(partial(self._scheduler.tiers.give_back, lent, drop)),
            )

        return self._call_on_loop(lend)

    def _call_on_loop(self, call: Callable[[], Result]) -> Result:
        async def call_and_reschedule() -> Result:
            result = call()
            self._reschedule()
            return result

        return asyncio.run_coroutine_threadsafe(call_and_reschedule(), self._loop).result()
