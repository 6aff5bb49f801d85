"""Keeping the registry in step with a source that says which servers there are."""

import asyncio
import logging
from collections.abc import AsyncIterator, Mapping
from typing import Protocol, TypeAlias

from warmturn.common.errors import UsageError
from warmturn.gateway.dialects.base import ServerAddress
from warmturn.gateway.worker_registry import WorkerRegistry
from warmturn.gateway.worker_server import WorkerServer

log = logging.getLogger(__name__)

# Whether each is ready. One that is not gets no new turn, and keeps its name, its sessions and its running turns.
Members: TypeAlias = Mapping[ServerAddress, bool]

_FIRST_ANSWER_S = 5.0
_RETRY_S = 0.5
_PAUSE_AFTER_FAILURE_S = 5.0


class MembershipSource(Protocol):
    # For the log, such as "DNS".
    name: str

    def watch(self) -> AsyncIterator[Members]:
        """The whole set, at first and whenever it may have changed. While it cannot tell, it yields nothing."""


class Membership:
    def __init__(self, source: MembershipSource, registry: WorkerRegistry) -> None:
        self._source = source
        self._registry = registry
        self._members: Members = {}
        # One that an operator has removed stays here, and so stays out, for as long as the source lists it.
        self._servers: dict[ServerAddress, WorkerServer] = {}
        self._is_first_set = True
        self._has_begun = asyncio.Event()
        self._retrying: asyncio.Task[None] | None = None

    async def start(self) -> None:
        """Waits briefly for the first members, so that a router that restarts is not ready with a part of them."""
        self._registry.in_background(self._follow())
        try:
            async with asyncio.timeout(_FIRST_ANSWER_S):
                await self._has_begun.wait()
        except TimeoutError:
            log.warning("starting without the workers that %s has yet to name, or that are silent", self._source.name)

    async def _follow(self) -> None:
        while True:
            try:
                async for members in self._source.watch():
                    self._members = dict(members)
                    self._reconcile()
            except Exception:
                # Workers would otherwise go stale with no sign of it.
                log.exception("following %s failed, and begins again", self._source.name)
            await asyncio.sleep(_PAUSE_AFTER_FAILURE_S)

    def _reconcile(self) -> None:
        for address in self._servers.keys() - self._members.keys():
            self._remove(self._servers.pop(address))
        to_identify = []
        for address, is_ready in self._members.items():
            is_new = address not in self._servers
            if is_new:
                self._register(address)
            server = self._servers.get(address)
            if server is None:
                continue
            if is_new or (is_ready and not server.is_ready):
                to_identify.append(server)
            server.set_ready(is_ready)
        if self._is_first_set:
            self._is_first_set = False
            task = self._registry.in_background(self._identify(to_identify))
            task.add_done_callback(lambda _: self._has_begun.set())
        else:
            # One by one, so that a silent server does not hold the others up.
            for server in to_identify:
                self._registry.in_background(self._identify([server]))
        if len(self._servers) < len(self._members) and not self._retrying:
            self._retrying = self._registry.in_background(self._retry())

    def _remove(self, server: WorkerServer) -> None:
        was_in_service = not server.is_draining
        self._registry.remove(server, f"{self._source.name} no longer lists it")
        server.may_stay = was_in_service

    def _register(self, address: ServerAddress) -> None:
        """This fails while the URL is still that of a server which is leaving, and is then tried again."""
        try:
            self._servers[address] = self._take_back(address) or self._registry.register(address)
        except UsageError as error:
            log.debug("not added yet: %s", error)

    def _take_back(self, address: ServerAddress) -> WorkerServer | None:
        """A server that is listed again while it drains would otherwise get no turn until it had left and rejoined."""
        for server in self._registry.servers.values():
            if server.may_stay and server.address == address:
                log.info("%s stays, since %s lists it again", server.name, self._source.name)
                self._registry.undrain(server)
                return server
        return None

    async def _identify(self, servers: list[WorkerServer]) -> None:
        """One that does not belong is only listed as down. A stray pod must not stop every router."""
        for server, refusal in (await self._registry.identify(servers)).items():
            server.set_trouble(str(refusal))

    async def _retry(self) -> None:
        await asyncio.sleep(_RETRY_S)
        self._retrying = None
        self._reconcile()
