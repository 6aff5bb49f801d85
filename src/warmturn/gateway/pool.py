"""The servers behind a router: who joins, who leaves, and what the routing core is told of it."""

import asyncio
import logging
import socket
import time
from collections.abc import Coroutine
from contextlib import suppress
from dataclasses import replace
from functools import partial
from itertools import count
from typing import Any

import aiohttp
from yarl import URL

from warmturn.common.errors import UsageError, require
from warmturn.gateway.dialects.base import ServerAddress, Unreachable, Upstream
from warmturn.gateway.events import EventFollower
from warmturn.gateway.introduction import fetcher, introduce, require_compatible
from warmturn.gateway.member import Server
from warmturn.gateway.settings import GatewaySettings, ServingSettings
from warmturn.routing.model import State
from warmturn.routing.router import Router
from warmturn.routing.settings import RoutingSettings

log = logging.getLogger(__name__)

MAX_SERVERS = 4096

_DRAIN_POLL_S = 0.05
_RECALL_POLL_S = 0.002
_RECALL_TIMEOUT_S = 10.0


class Pool:
    def __init__(
        self,
        router: Router,
        routing: RoutingSettings,
        settings: GatewaySettings,
        serving: ServingSettings,
        http: aiohttp.ClientSession,
    ) -> None:
        self.servers: dict[str, Server] = {}
        # By the routing core's name for each worker.
        self.workers: dict[str, Upstream] = {}
        self.server_of: dict[str, Server] = {}
        self._router = router
        self._routing = routing
        self._settings = settings
        self._serving = serving
        self.http = http
        self._watches: dict[Server, asyncio.Task[None]] = {}
        self._chores: set[asyncio.Task[None]] = set()
        self._listenings: dict[str, asyncio.Task[None]] = {}
        # Workers whose sessions have yet to be learnt.
        self._recalling: set[str] = set()

    async def start(self, addresses: list[ServerAddress]) -> None:
        """Servers that are down join later, so that a router can restart while one is."""
        if self._settings.follow_dns:
            found = await asyncio.gather(*map(_resolve, addresses))
            for named, members in zip(addresses, found, strict=True):
                self.in_background(self._follow(named, set(members)))
            addresses = [address for members in found for address in members]
        servers = [self._enrol(address) for address in addresses]
        answers = await asyncio.gather(*map(self._introduce, servers), return_exceptions=True)
        for server, answer in zip(servers, answers, strict=True):
            if isinstance(answer, list):
                self._accept(server, answer)
            elif isinstance(answer, Unreachable) and any(isinstance(each, list) for each in answers):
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

    async def add(self, address: ServerAddress) -> Server:
        server = self._enrol(address)
        try:
            await self._meet(server)
        except BaseException:
            self._dismiss(server)
            raise
        return server

    def remove(self, server: Server, at_once: bool = False) -> None:
        """It takes no new turn, and leaves when those that it has are over."""

        async def leave() -> None:
            while self.requests_in_flight(server):
                if at_once:
                    server.give_up_legs()
                await asyncio.sleep(_DRAIN_POLL_S)
            self._dismiss(server)

        server.drain()
        self.in_background(leave())

    def requests_in_flight(self, server: Server) -> int:
        legs = sum(self._router.loads[name].requests for name in self._worker_names(server))
        return max(legs, server.awaited_reads)

    def _worker_names(self, server: Server) -> list[str]:
        """With any rank that it had before a restart."""
        return [name for name, owner in self.server_of.items() if owner is server]

    def _enrol(self, address: ServerAddress) -> Server:
        require(len(self.servers) < MAX_SERVERS, f"a router has at most {MAX_SERVERS} servers")
        require(
            all(each.address.url != address.url for each in self.servers.values()), f"{address.url} is a worker already"
        )
        name = next(name for name in map(address.role.worker_name, count()) if name not in self.servers)
        server = self.servers[name] = Server(name, address, self._tell_router)
        timing = self._serving.health_interval_s, self._serving.health_timeout_s
        self._watches[server] = asyncio.create_task(server.watch(self.http, *timing, partial(self._meet, server)))
        return server

    def _dismiss(self, server: Server) -> None:
        if watch := self._watches.pop(server, None):
            watch.cancel()
            del self.servers[server.name]
            for name in self._worker_names(server):
                self._stop_listening(name)
                self._router.remove_worker(name)
                del self.workers[name], self.server_of[name]
            server.workers = []

    async def _meet(self, server: Server) -> None:
        self._accept(server, await self._introduce(server))

    async def _introduce(self, server: Server) -> list[Upstream]:
        fetch = fetcher(server.address.url, self.http, self._serving.health_timeout_s)
        return await introduce(server.name, server.address, self._settings.engine, fetch)

    def _accept(self, server: Server, met: list[Upstream]) -> None:
        if server in self._watches and not server.trouble and _is_partial(met[0], server.workers[0]):
            return
        others = [worker for name, worker in self.workers.items() if self._is_other_live(name, server)]
        require_compatible(others + met, self._routing)
        if server not in self._watches:
            return
        for worker in met:
            known = self.workers.get(worker.spec.name)
            # Its cache outlives a freeze or a broken link, but not a restart.
            is_new = known is None or known.engine_id != worker.engine_id or known.events != worker.events
            if is_new or (worker.engine_id is None and server.trouble):
                self._router.add_worker(worker.spec)
                self._stop_listening(worker.spec.name)
                self._recalling.add(worker.spec.name)
                self._listenings[worker.spec.name] = self.in_background(self._listen_to(worker))
            self.workers[worker.spec.name], self.server_of[worker.spec.name] = worker, server
        server.workers = met
        server.set_trouble(None)
        self._tell_router(server)

    async def _listen_to(self, worker: Upstream) -> None:
        """Learn which sessions it has, and from then on what it evicts, as far as its engine can tell."""
        name = worker.spec.name
        try:
            with suppress(UsageError):
                fetch = fetcher(worker.url, self.http, _RECALL_TIMEOUT_S)
                self._router.recall(name, await worker.dialect.resident_sessions(worker, fetch), time.monotonic())
            if worker.events:
                await EventFollower(name, worker.events, self._router).follow(partial(self._recalling.discard, name))
        finally:
            self._recalling.discard(name)

    def _stop_listening(self, name: str) -> None:
        if listening := self._listenings.pop(name, None):
            listening.cancel()

    def _is_other_live(self, name: str, server: Server) -> bool:
        """One that is down may come back as something else, as when a whole fleet changes its model."""
        return self.server_of[name] is not server and self.server_of[name].trouble is None

    def _tell_router(self, server: Server) -> None:
        """A rank that a restart has done away with stays down."""
        present = {worker.spec.name for worker in server.workers}
        for name in self._worker_names(server):
            self._router.roster.set_state(name, server.state if name in present else State.DOWN)

    async def _follow(self, named: ServerAddress, members: set[ServerAddress]) -> None:
        while True:
            await asyncio.sleep(self._serving.health_interval_s)
            # A name that does not resolve says more about the resolver than about the workers.
            found = set(await _resolve(named)) or members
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


def _is_partial(met: Upstream, known: Upstream) -> bool:
    """A page that a busy server has failed to give is no sign of a restart."""
    if known.engine_id and not met.engine_id:
        return True
    return met.engine_id == known.engine_id and known.events is not None and met.events is None


async def _resolve(named: ServerAddress) -> list[ServerAddress]:
    url = URL(named.url)
    try:
        found = await asyncio.to_thread(socket.getaddrinfo, url.host, url.port, type=socket.SOCK_STREAM)
    except (OSError, UnicodeError) as error:
        log.warning("%s does not resolve: %s", url.host, error)
        return []
    # A host with addresses of both families is still one worker.
    hosts = sorted({str(address[0]) for family, *_, address in found if family == found[0][0]})
    return [replace(named, url=str(url.with_host(host))) for host in hosts]
