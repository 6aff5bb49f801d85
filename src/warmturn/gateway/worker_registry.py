"""The servers behind a router: who joins, who leaves, and what each model's routing core is told of it."""

import asyncio
import logging
import time
from collections.abc import Callable, Coroutine, Sequence
from contextlib import suppress
from functools import partial
from itertools import count
from typing import Any

import aiohttp

from warmturn.common.errors import UsageError, require
from warmturn.gateway.dialects.base import Asleep, RemoteWorker, ServerAddress, Unavailable, Unreachable
from warmturn.gateway.discovery import discover, fetcher, require_able, require_salting
from warmturn.gateway.health import HealthChecker
from warmturn.gateway.kv_events import EventFollower
from warmturn.gateway.model_pool import ModelPool
from warmturn.gateway.model_pools import ModelPools
from warmturn.gateway.mover import Mover
from warmturn.gateway.settings import GatewaySettings, ServingSettings
from warmturn.gateway.stalls import watch_for_stalls
from warmturn.gateway.team_directory import TeamDirectory
from warmturn.gateway.worker_server import GRACE_S, WorkerServer
from warmturn.routing.model import Role
from warmturn.routing.router import Router
from warmturn.routing.settings import RoutingSettings

log = logging.getLogger(__name__)

MAX_SERVERS = 4096

_DRAIN_POLL_S = 0.05
_IDENTIFY_TIMEOUT_S = 10.0
_QUICK_CHECK_S = 1.0
_RECALL_POLL_S = 0.002
_RECALL_TIMEOUT_S = 10.0
# SGLang takes over a second for any health check.
_LEAST_STALL_S = 3.0


class WorkerRegistry:
    def __init__(
        self,
        pools: ModelPools,
        routing: RoutingSettings,
        settings: GatewaySettings,
        serving: ServingSettings,
        teams: TeamDirectory | None,
        http: aiohttp.ClientSession,
    ) -> None:
        self.http = http
        self.servers: dict[str, WorkerServer] = {}
        self.pools = pools
        # By the routing cores' name for each worker, which no other has, whatever its model.
        self.workers: dict[str, RemoteWorker] = {}
        self.server_of: dict[str, WorkerServer] = {}
        # Told of each worker that has joined its pool.
        self.join_listeners: list[Callable[[RemoteWorker], None]] = []
        self._routing = routing
        self._settings = settings
        self._serving = serving
        self._teams = teams
        # No name is given twice, so that logs and metrics never join two servers' histories.
        self._numbers = {role: count() for role in Role}
        self._watches: dict[WorkerServer, asyncio.Task[None]] = {}
        self._tasks: set[asyncio.Task[None]] = set()
        self._followers: dict[str, asyncio.Task[None]] = {}
        # Workers whose conversations have yet to be learnt.
        self._recalling: set[str] = set()
        # Of the servers that were named at the start, those that have never answered.
        self._unmet: set[WorkerServer] = set()
        self._mover = Mover(pools, http)
        self.in_background(self._mover.run())

    async def start(self, addresses: Sequence[ServerAddress]) -> None:
        """Servers that are down join later. One that can never belong is the user's mistake, and is raised."""
        servers = [self.register(address) for address in addresses]
        self._unmet = set(servers)
        for refusal in (await self.identify(servers)).values():
            raise refusal
        if not any(server.trouble for server in servers):
            for pool in self.pools:
                pool.require_some_handoff()

    async def until_recalled(self) -> None:
        """Until the workers' conversations are known, or for a few seconds."""
        with suppress(TimeoutError):
            async with asyncio.timeout(_RECALL_TIMEOUT_S):
                while self._recalling:  # noqa: ASYNC110
                    await asyncio.sleep(_RECALL_POLL_S)

    async def close(self) -> None:
        tasks = [*self._watches.values(), *self._tasks]
        for task in tasks:
            task.cancel()
        await asyncio.gather(*tasks, return_exceptions=True)

    def in_background(self, work: Coroutine[Any, Any, None]) -> asyncio.Task[None]:
        """The task is cancelled when the registry closes."""
        task = asyncio.create_task(work)
        self._tasks.add(task)
        task.add_done_callback(self._tasks.discard)
        return task

    def live_servers(self) -> list[WorkerServer]:
        return [server for server in self.servers.values() if not server.trouble]

    async def is_up_now(self, worker: str) -> bool:
        """Asks the worker's `/health`, without waiting for its next health check."""
        server = self.server_of.get(worker)
        if server is None or server.trouble:
            return False
        fetch = fetcher(server.address.url, self.http, _QUICK_CHECK_S)
        try:
            return await fetch(f"{server.address.url}/health") is not None
        except UsageError:
            return False

    async def add(self, address: ServerAddress) -> WorkerServer:
        server = self.register(address)
        try:
            await self._describe(server)
        except BaseException:
            self._unregister(server)
            raise
        return server

    def drain(self, server: WorkerServer, grace_s: float = GRACE_S) -> None:
        server.drain(grace_s)
        self._mover.wake()

    def undrain(self, server: WorkerServer) -> None:
        server.undrain()
        self._mover.wake()

    def remove(self, server: WorkerServer, cause: str, at_once: bool = False, grace_s: float = GRACE_S) -> None:
        """The server takes no new turn, and leaves when those that it has are over and its sessions have moved."""
        server.is_leaving = True
        self.drain(server, 0.0 if at_once else grace_s)
        self.in_background(self._unregister_once_drained(server, cause, at_once))

    async def identify(self, servers: Sequence[WorkerServer]) -> dict[WorkerServer, UsageError]:
        """Asks each server what it is, without waiting for its health check. Returns why any was refused."""
        timeout_s = min(self._serving.health_timeout_s, _IDENTIFY_TIMEOUT_S)
        answers = await asyncio.gather(*(self._discover(each, timeout_s) for each in servers), return_exceptions=True)
        refusals = {}
        # In the order given and not that of the answers, since a worker's `target_index` follows from it.
        for server, answer in zip(servers, answers, strict=True):
            try:
                if isinstance(answer, BaseException):
                    raise answer
                self._accept(server, answer)
            except Unreachable as error:
                # Unless its health check has found it up meanwhile.
                if server.trouble:
                    server.set_trouble(str(error))
            except UsageError as error:
                refusals[server] = error
        for pool in self.pools:
            pool.explain_limits()
        return refusals

    def register(self, address: ServerAddress) -> WorkerServer:
        """It is listed and checked from now on, and gets turns once it has said what it is."""
        require(len(self.servers) < MAX_SERVERS, f"a router has at most {MAX_SERVERS} servers")
        is_new = all(each.address.url != address.url for each in self.servers.values())
        require(is_new, f"{address.url} is a worker already")
        name = address.role.worker_name(next(self._numbers[address.role]))
        least_stall_s = max(2 * self._serving.health_interval_s, _LEAST_STALL_S)
        server = WorkerServer(name, address, least_stall_s)
        self.servers[name] = server
        if address.model is None:
            self.pools.expected.silent_servers.add(name)
        self._watches[server] = asyncio.create_task(self._watch(server))
        return server

    async def _watch(self, server: WorkerServer) -> None:
        describe = partial(self._describe, server)
        checker = HealthChecker(server, self.http, self._serving, describe, partial(self._has_live_peer, server))
        async with asyncio.TaskGroup() as tasks:
            tasks.create_task(checker.run())
            tasks.create_task(watch_for_stalls(server))

    def _has_live_peer(self, server: WorkerServer) -> bool:
        """Whether another server of the same model and role is up."""
        peers = (each for each in self.live_servers() if each is not server and each.pool is server.pool)
        return any(each.address.role is server.address.role for each in peers)

    async def _unregister_once_drained(self, server: WorkerServer, cause: str, at_once: bool) -> None:
        while server.is_leaving and not server.has_drained:
            if at_once:
                server.give_up_legs()
            await asyncio.sleep(_DRAIN_POLL_S)
        # It may have been taken back, or have been removed twice.
        if server.is_leaving and server in self._watches:
            moved = sum(map(server.moved_from, server.worker_names))
            log.info("%s, at %s, is removed: %s; %d sessions moved", server.name, server.address.url, cause, moved)
            self._unregister(server)

    def _unregister(self, server: WorkerServer) -> None:
        if (watch := self._watches.pop(server, None)) is None:
            return
        watch.cancel()
        del self.servers[server.name]
        self.pools.expected.silent_servers.discard(server.name)
        self._leave_pool(server)

    def _leave_pool(self, server: WorkerServer) -> None:
        if (pool := server.pool) is None:
            return
        for name in server.worker_names:
            self._stop_following(name)
            self._mover.forget(name)
            pool.idle_moves.forget(name)
            pool.router.remove_worker(name)
            del pool.workers[name]
            del self.workers[name]
            del self.server_of[name]
        server.pool = None
        server.workers = []
        server.worker_names = set()
        self.pools.note_change(pool)

    async def _describe(self, server: WorkerServer) -> None:
        had_trouble = server.trouble is not None
        try:
            self._accept(server, await self._discover(server, self._serving.health_timeout_s))
        except Asleep:
            # Going to sleep empties its cache.
            for name in server.worker_names:
                server.router.note_emptied(name)
            raise
        if had_trouble and server.pool:
            server.pool.explain_limits()

    async def _discover(self, server: WorkerServer, timeout_s: float) -> list[RemoteWorker]:
        fetch = fetcher(server.address.url, self.http, timeout_s)
        found = await discover(server.name, server.address, self._settings.engine, fetch)
        # Even if it is refused, no other model may answer for its own.
        self.pools.expected.note_seen([found[0].card.id])
        self.pools.expected.silent_servers.discard(server.name)
        if self._teams and self._teams.keeps_caches_apart:
            await require_salting(found[0], fetch)
        return found

    def _accept(self, server: WorkerServer, found: list[RemoteWorker]) -> None:
        """Takes in what a server has just said of itself, and marks it as up."""
        if server not in self._watches:
            # It was removed while it was being asked.
            return
        model = found[0].card.id
        if server.pool and server.pool.name != model:
            self._leave_old_model(server, model)
        if not server.trouble and _has_missing_pages(found[0], server.workers[0]):
            return
        if server.trouble or _has_restarted(found[0], server.workers[0]):
            # It may have come back with other flags, or as another engine.
            require_able(found[0], self._routing)
        server.pool = self.pools.pool_of(model)
        for worker in found:
            self._accept_worker(server, server.pool, worker)
        server.workers = found
        server.set_trouble(None)
        if self._unmet == {server}:
            for pool in self.pools:
                pool.pair_as_named()
        self._unmet.discard(server)

    def _leave_old_model(self, server: WorkerServer, model: str) -> None:
        """Its old core can forget it only once the turns that were sent there have ended."""
        trouble = f"it has restarted with the model {model}"
        server.set_trouble(trouble)
        if server.requests_in_flight:
            server.give_up_legs()
            raise Unavailable(trouble)
        self._leave_pool(server)

    def _accept_worker(self, server: WorkerServer, pool: ModelPool, worker: RemoteWorker) -> None:
        name = worker.spec.name
        known = self.workers.get(name)
        self.workers[name] = worker
        pool.workers[name] = worker
        self.server_of[name] = server
        server.worker_names.add(name)
        # Its cache outlives a freeze or a broken link, but not a restart.
        may_have_restarted = worker.engine_id is None and server.trouble is not None
        if known is None or may_have_restarted or _has_restarted(worker, known):
            self._start_afresh(server, pool, worker)
        elif (flush := worker.card.warmturn_last_flush) and flush.number != known.flush_count:
            pool.router.note_emptied(name, time.monotonic() - flush.age_s)
        if known is None or known.spec != worker.spec or known.names != worker.names:
            pool.router.update_worker(pool.routed_spec(worker))
            self.pools.note_change(pool)
        if known is None:
            for listener in self.join_listeners:
                listener(worker)

    def _start_afresh(self, server: WorkerServer, pool: ModelPool, worker: RemoteWorker) -> None:
        """For a worker that is new or has restarted. Nothing that was known of its cache still holds."""
        name = worker.spec.name
        pool.router.add_worker(pool.routed_spec(worker))
        server.welcome(name)
        self._mover.wake()
        server.refused_thinking.forget()
        self._stop_following(name)
        self._recalling.add(name)
        self._followers[name] = self.in_background(self._follow_cache(worker, pool.router))

    async def _follow_cache(self, worker: RemoteWorker, router: Router) -> None:
        """Learn which conversations it has, and from then on what it evicts, as far as its engine can tell."""
        name = worker.spec.name
        try:
            with suppress(UsageError):
                fetch = fetcher(worker.url, self.http, _RECALL_TIMEOUT_S)
                router.recall(name, await worker.dialect.resident_sessions(worker, fetch), time.monotonic())
            if worker.events:
                await EventFollower(name, worker.events, router).follow(partial(self._recalling.discard, name))
        finally:
            self._recalling.discard(name)

    def _stop_following(self, name: str) -> None:
        if follower := self._followers.pop(name, None):
            follower.cancel()


def _has_restarted(found: RemoteWorker, known: RemoteWorker) -> bool:
    return (found.engine_id, found.events) != (known.engine_id, known.events)


def _has_missing_pages(found: RemoteWorker, known: RemoteWorker) -> bool:
    """A page that a busy server has failed to give is no sign of a restart."""
    if known.engine_id and not found.engine_id:
        return True
    return found.engine_id == known.engine_id and known.events is not None and found.events is None
