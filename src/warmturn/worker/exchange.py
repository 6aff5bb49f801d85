"""A worker's two ends of the connector: it lends its pages to peers, and pulls theirs."""

import asyncio
import socket
from collections import Counter
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor
from functools import partial
from typing import TypeVar

from warmturn.common.network import ALL_ADDRESSES
from warmturn.engine.core import Engine
from warmturn.engine.prefix_cache import Run
from warmturn.engine.request import Pull
from warmturn.transfer.plan.tables import BlockTable, unpack_array
from warmturn.transfer.protocol.greeting import Terms
from warmturn.transfer.protocol.lender import Loan
from warmturn.transfer.rank import Backend, Rank
from warmturn.transfer.reader import Pulled, Reader
from warmturn.transfer.source import Source
from warmturn.worker.block_keys import KEY_DTYPE
from warmturn.worker.generation import PullOrder
from warmturn.worker.page_layout import ATTENTION
from warmturn.worker.runner import LoadedModel

Result = TypeVar("Result")


class Exchange:
    """`poke` is called on the event loop whenever a peer has changed what is pinned."""

    def __init__(
        self, model: LoadedModel, engine: Engine, listening: socket.socket, backend: Backend, poke: Callable[[], None]
    ) -> None:
        self.pulled_bytes: Counter[str] = Counter()
        self.failed_pulls = 0
        self._engine = engine
        self._poke = poke
        self._loop = asyncio.get_running_loop()
        host, terms = listening.getsockname()[0], Terms(model.fingerprint.hex())
        rank = Rank(model.memory, backend, host=socket.gethostname() if host in ALL_ADDRESSES else host)
        self._reader = Reader(terms, rank)
        self._source = Source(terms, listening, lend=self._lend, rank=rank)
        self._pull_threads = ThreadPoolExecutor(model.limits.max_running_requests, "kv-pull")

    @property
    def port(self) -> int:
        return self._source.address[1]

    def close(self) -> None:
        self._source.close()
        self._reader.close()
        self._pull_threads.shutdown(wait=False)

    async def pull(self, order: PullOrder, pull: Pull) -> Pulled:
        tables = {ATTENTION: BlockTable(pull.pages, pull.first_block)}
        first_token = pull.first_block * self._engine.limits.block_tokens
        call = partial(
            self._reader.pull,
            order.source,
            pull.keys.tobytes(),
            tables,
            first_token,
            hold_id=order.hold_id,
            drop=order.drop,
        )
        try:
            pulled = await self._loop.run_in_executor(self._pull_threads, call)
        except Exception:
            self.failed_pulls += 1
            raise
        if pulled.transport:
            self.pulled_bytes[pulled.transport] += pulled.byte_count
        return pulled

    def _lend(self, keys: bytes, hold_id: str | None) -> Loan:
        def lend() -> Loan:
            lent: Run = self._engine.lend(unpack_array(keys, KEY_DTYPE), hold_id)
            return Loan(
                lent.end_block * self._engine.limits.block_tokens,
                {ATTENTION: BlockTable(lent.pages_from(0))},
                lambda drop: self._call_on_loop(partial(self._engine.give_back, lent, drop)),
            )

        return self._call_on_loop(lend)

    def _call_on_loop(self, call: Callable[[], Result]) -> Result:
        async def call_and_poke() -> Result:
            result = call()
            self._poke()
            return result

        return asyncio.run_coroutine_threadsafe(call_and_poke(), self._loop).result()
