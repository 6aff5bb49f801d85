"""The servers behind a router: who joins, who leaves, and what the routing core is told of it."""

import asyncio
import logging
import time
from collections.abc import Coroutine
from contextlib import suppress
from functools import partial
from itertools import count
from typing import Any

import aiohttp

from warmturn.common.errors import UsageError, require
from warmturn.gateway.dialects.base import Asleep, RemoteWorker, ServerAddress, Unreachable
from warmturn.gateway.discovery import discover, fetcher, require_compatible, resolve
from warmturn.gateway.health import HealthChecker
from warmturn.gateway.kv_events import EventFollower
from warmturn.gateway.settings import GatewaySettings, ServingSettings
from warmturn.gateway.stalls import watch_for_stalls
from warmturn.gateway.worker_server import WorkerServer
from warmturn.routing.router import Router
from warmturn.routing.settings import RoutingSettings

log = logging.getLogger(__name__)

MAX_SERVERS = 4096

_DRAIN_POLL_S = 0.05
_QUICK_CHECK_S = 1.0
_RECALL_POLL_S = 0.002
_RECALL_TIMEOUT_S = 10.0
# SGLang takes over a second for any health check.
_LEAST_STALL_S = 3.0


class WorkerRegistry:
    def __init__(
        self,
        router: Router,
        routing: RoutingSettings,
        settings: GatewaySettings,
        serving: ServingSettings,
        http: aiohttp.ClientSession,
    ) -> None:
        self.http = http
        self.servers: dict[str, WorkerServer] = {}
        # By the routing core's name for each worker.
        self.workers: dict[str, RemoteWorker] = {}
        self.server_of: dict[str, WorkerServer] = {}
        # Of all workers, up or not.
        self.adapters: frozenset[str] = frozenset()
        self.shows_billing_line = False
        self._router = router
        self._routing = routing
        self._settings = settings
        self._serving = serving
        self._watches: dict[WorkerServer, asyncio.Task[None]] = {}
        self._chores: set[asyncio.Task[None]] = set()
        self._followers: dict[str, asyncio.Task[None]] = {}
        # Workers whose conversations have yet to be learnt.
        self._recalling: set[str] = set()

    async def start(self, addresses: list[ServerAddress]) -> None:
        """Servers that are down join later, so that a router can restart while one is."""
        if self._settings.follow_dns:
            found = await asyncio.gather(*map(resolve, addresses))
            for named, members in zip(addresses, found, strict=True):
                self.in_background(self._follow_dns(named, set(members)))
            addresses = [address for members in found for address in members]
        servers = [self._enrol(address) for address in addresses]
        answers = await asyncio.gather(*map(self._discover, servers), return_exceptions=True)
        is_any_up = any(isinstance(answer, list) for answer in answers)
        for server, answer in zip(servers, answers, strict=True):
            if isinstance(answer, list):
                self._accept(server, answer)
            elif isinstance(answer, Unreachable) and is_any_up:
                server.set_trouble(str(answer))
            else:
                raise answer
        require(bool(self.workers), "no worker's name resolves to an address")
        with suppress(TimeoutError):
            async with asyncio.timeout(_RECALL_TIMEOUT_S):
                while self._recalling:  # noqa: ASYNC110
                    await asyncio.sleep(_RECALL_POLL_S)

    async def close(self) -> None:
        tasks = [*self._watches.values(), *self._chores]
        for task in tasks:
            task.cancel()
        await asyncio.gather(*tasks, return_exceptions=True)

    def in_background(self, chore: Coroutine[Any, Any, None]) -> asyncio.Task[None]:
        task = asyncio.create_task(chore)
        self._chores.add(task)
        task.add_done_callback(self._chores.discard)
        return task

    def live_servers(self) -> list[WorkerServer]:
        return [server for server in self.servers.values() if not server.trouble]

    async def is_up_now(self, worker: str) -> bool:
        """Without waiting for its next health check."""
        server = self.server_of.get(worker)
        if server is None or server.trouble:
            return False
        fetch = fetcher(server.address.url, self.http, _QUICK_CHECK_S)
        try:
            return await fetch(f"{server.address.url}/health") is not None
        except UsageError:
            return False

    async def add(self, address: ServerAddress) -> WorkerServer:
        server = self._enrol(address)
        try:
            await self._describe(server)
        except BaseException:
            self._dismiss(server)
            raise
        return server

    def remove(self, server: WorkerServer, at_once: bool = False) -> None:
        """It takes no new turn, and leaves when those that it has are over."""

        async def leave() -> None:
            while server.requests_in_flight:
                if at_once:
                    server.give_up_legs()
                await asyncio.sleep(_DRAIN_POLL_S)
            self._dismiss(server)

        server.drain()
        self.in_background(leave())

    def _enrol(self, address: ServerAddress) -> WorkerServer:
        require(len(self.servers) < MAX_SERVERS, f"a router has at most {MAX_SERVERS} servers")
        is_new = all(each.address.url != address.url for each in self.servers.values())
        require(is_new, f"{address.url} is a worker already")
        name = next(name for name in map(address.role.worker_name, count()) if name not in self.servers)
        least_stall_s = max(2 * self._serving.health_interval_s, _LEAST_STALL_S)
        server = self.servers[name] = WorkerServer(name, address, self._router, least_stall_s)

        def has_live_peer() -> bool:
            return any(each is not server and each.address.role is address.role for each in self.live_servers())

        checker = HealthChecker(server, self.http, self._serving, partial(self._describe, server), has_live_peer)

        async def watch() -> None:
            async with asyncio.TaskGroup() as tasks:
                tasks.create_task(checker.run())
                tasks.create_task(watch_for_stalls(server, self._router))

        self._watches[server] = asyncio.create_task(watch())
        return server

    def _dismiss(self, server: WorkerServer) -> None:
        if (watch := self._watches.pop(server, None)) is None:
            return
        watch.cancel()
        del self.servers[server.name]
        for name in server.worker_names:
            self._stop_following(name)
            self._router.remove_worker(name)
            del self.workers[name]
            del self.server_of[name]
        server.workers = []
        server.worker_names = set()
        self._sum_up_workers()

    async def _describe(self, server: WorkerServer) -> None:
        try:
            self._accept(server, await self._discover(server))
        except Asleep:
            # Going to sleep empties its cache.
            for name in server.worker_names:
                self._router.note_emptied(name)
            raise

    async def _discover(self, server: WorkerServer) -> list[RemoteWorker]:
        fetch = fetcher(server.address.url, self.http, self._serving.health_timeout_s)
        return await discover(server.name, server.address, self._settings.engine, fetch)

    def _accept(self, server: WorkerServer, found: list[RemoteWorker]) -> None:
        if server not in self._watches:
            return
        if not server.trouble and _is_partial(found[0], server.workers[0]):
            return
        if server.trouble or _has_restarted(found[0], server.workers[0]):
            # One that is down may come back as something else, as when a whole fleet changes its model.
            others = [worker for each in self.live_servers() if each is not server for worker in each.workers]
            require_compatible(others + found, self._routing)
        for worker in found:
            self._accept_worker(server, worker)
        server.workers = found
        server.set_trouble(None)

    def _accept_worker(self, server: WorkerServer, worker: RemoteWorker) -> None:
        name = worker.spec.name
        known = self.workers.get(name)
        self.workers[name] = worker
        self.server_of[name] = server
        server.worker_names.add(name)
        # Its cache outlives a freeze or a broken link, but not a restart.
        may_have_restarted = worker.engine_id is None and server.trouble is not None
        if known is None or may_have_restarted or _has_restarted(worker, known):
            self._router.add_worker(worker.spec)
            server.refused_thinking.forget()
            self._stop_following(name)
            self._recalling.add(name)
            self._followers[name] = self.in_background(self._follow_cache(worker))
        elif (flush := worker.card.warmturn_last_flush) and flush.number != known.flush_count:
            self._router.note_emptied(name, time.monotonic() - flush.age_s)
        if known is None or known.spec != worker.spec:
            self._router.describe_anew(worker.spec)
            self._sum_up_workers()

    def _sum_up_workers(self) -> None:
        self.adapters = frozenset(name for worker in self.workers.values() for name in worker.spec.adapters)
        self.shows_billing_line = any(worker.dialect.shows_billing_line for worker in self.workers.values())

    async def _follow_cache(self, worker: RemoteWorker) -> None:
        """Learn which conversations it has, and from then on what it evicts, as far as its engine can tell."""
        name = worker.spec.name
        try:
            with suppress(UsageError):
                fetch = fetcher(worker.url, self.http, _RECALL_TIMEOUT_S)
                self._router.recall(name, await worker.dialect.resident_sessions(worker, fetch), time.monotonic())
            if worker.events:
                await EventFollower(name, worker.events, self._router).follow(partial(self._recalling.discard, name))
        finally:
            self._recalling.discard(name)

    def _stop_following(self, name: str) -> None:
        if follower := self._followers.pop(name, None):
            follower.cancel()

    async def _follow_dns(self, named: ServerAddress, members: set[ServerAddress]) -> None:
        while True:
            await asyncio.sleep(self._serving.health_interval_s)
            # A name that does not resolve says more about the resolver than about the workers.
            found = set(await resolve(named)) or members
            for server in list(self.servers.values()):
                if server.address in members - found:
                    self.remove(server)
            members &= found
            for address in found - members:
                try:
                    self._enrol(address)
                    members.add(address)
                except UsageError as error:
                    log.debug("not added yet: %s", error)


def _has_restarted(found: RemoteWorker, known: RemoteWorker) -> bool:
    return (found.engine_id, found.events, found.card.id) != (known.engine_id, known.events, known.card.id)


def _is_partial(found: RemoteWorker, known: RemoteWorker) -> bool:
    """A page that a busy server has failed to give is no sign of a restart."""
    if known.engine_id and not found.engine_id:
        return True
    return found.engine_id == known.engine_id and known.events is not None and found.events is None
