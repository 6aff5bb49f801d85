"""Carries out the routing cores' idle moves: it asks each target to take a conversation from its source."""

import asyncio
import logging
import time
from contextlib import suppress

import aiohttp

from warmturn.gateway.dialects.base import RemoteWorker
from warmturn.gateway.model_pool import ModelPool
from warmturn.gateway.model_pools import ModelPools
from warmturn.routing.idle_moves import IdleMove
from warmturn.wire import headers
from warmturn.wire.kv import SessionTurn, Taken

log = logging.getLogger(__name__)

# How soon the end of a turn is noticed, while a worker is leaving.
_POLL_S = 0.05
# A long conversation has tens of gigabytes, and they may go over TCP.
_TAKE_TIMEOUT_S = 120.0


class Mover:
    def __init__(self, pools: ModelPools, http: aiohttp.ClientSession) -> None:
        self._pools = pools
        self._http = http
        self._may_have_work = asyncio.Event()
        # Targets whose last take failed. Only the first failure of a row is logged.
        self._failing: set[str] = set()

    def wake(self) -> None:
        self._may_have_work.set()

    def forget(self, worker: str) -> None:
        self._failing.discard(worker)

    async def run(self) -> None:
        async with asyncio.TaskGroup() as tasks:
            while True:
                self._may_have_work.clear()
                now_s = time.monotonic()
                busy_pools = [pool for pool in self._pools if pool.idle_moves.may_have_work(now_s)]
                for pool in busy_pools:
                    for move in pool.idle_moves.begin(now_s):
                        target = pool.workers[move.target]
                        source = pool.workers[move.source]
                        tasks.create_task(self._carry_out(pool, move, target, source))
                with suppress(TimeoutError):
                    async with asyncio.timeout(_POLL_S if busy_pools else None):
                        await self._may_have_work.wait()

    async def _carry_out(self, pool: ModelPool, move: IdleMove, target: RemoteWorker, source: RemoteWorker) -> None:
        taken = await self._take(target, source, move.turn)
        pool.idle_moves.finish(move, taken, time.monotonic())
        if not taken.error:
            self._failing.discard(move.target)
        elif move.target in pool.workers and move.target not in self._failing:
            self._failing.add(move.target)
            log.warning("%s could not take a session from %s: %.300r", move.target, move.source, taken.error)
        self.wake()

    async def _take(self, target: RemoteWorker, source: RemoteWorker, turn: SessionTurn) -> Taken:
        call = target.dialect.take(target, source, turn)
        request_headers = {"Content-Type": "application/json"}
        if target.rank is not None:
            request_headers[headers.RANK] = str(target.rank)
        url = target.url + call.path
        try:
            async with (
                asyncio.timeout(_TAKE_TIMEOUT_S),
                self._http.post(url, data=b"".join(call.body), headers=request_headers, allow_redirects=False) as reply,
            ):
                content = await reply.read()
        except (aiohttp.ClientError, TimeoutError) as error:
            return Taken(0, error=f"it does not answer ({type(error).__name__})")
        if reply.status != 200:
            return Taken(0, error=f"it answers {reply.status}")
        return target.dialect.taken_in(content) or Taken(0, error="its release of warmturn takes no sessions")
