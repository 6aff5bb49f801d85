"""One server behind the router, watched for as long as it is a member."""

import asyncio
import logging
import time
from collections.abc import Awaitable, Callable

import aiohttp

from warmturn.common.errors import UsageError
from warmturn.gateway.connections import Reply
from warmturn.gateway.dialects.base import ServerAddress, Unreachable, Upstream
from warmturn.routing.model import State

log = logging.getLogger(__name__)


class Server:
    def __init__(self, name: str, address: ServerAddress, on_change: Callable[["Server"], None]) -> None:
        self.name = name
        self.address = address
        self.workers: list[Upstream] = []
        self.is_draining = False
        # Why it is down.
        self.trouble: str | None = "it has not answered yet"
        # Turns that have yet to read KV from it.
        self.awaited_reads = 0
        self.legs: set[Reply] = set()
        self._on_change = on_change

    @property
    def state(self) -> State:
        return State.DOWN if self.trouble else State.DRAINING if self.is_draining else State.UP

    def give_up_legs(self) -> None:
        for leg in list(self.legs):
            leg.give_up()

    def set_trouble(self, trouble: str | None) -> None:
        if trouble != self.trouble:
            log.log(
                logging.WARNING if trouble else logging.INFO,
                "%s is %s",
                self.name,
                f"down: {trouble}" if trouble else "up",
            )
            self.trouble = trouble
            self._on_change(self)

    def drain(self) -> None:
        self.is_draining = True
        self._on_change(self)

    async def watch(
        self, http: aiohttp.ClientSession, interval_s: float, timeout_s: float, meet: Callable[[], Awaitable[None]]
    ) -> None:
        """Only health decides when a server is given up, so no request, however bad, can take one out."""
        healthy_s = described_s = time.monotonic()
        while True:
            await asyncio.sleep(interval_s)
            try:
                async with (
                    asyncio.timeout(timeout_s),
                    http.get(f"{self.address.url}/health", allow_redirects=False) as reply,
                ):
                    reply.raise_for_status()
                healthy_s = time.monotonic()
                # Also when it never seemed down, if a restart would change its hand-offs or its events' ports.
                if self.trouble or any(each.dialect.changes_at_restart or each.events for each in self.workers):
                    await meet()
                described_s = time.monotonic()
            except Unreachable as error:
                if self.trouble or time.monotonic() - described_s >= timeout_s:
                    self.set_trouble(str(error))
            except UsageError as error:
                self.set_trouble(str(error))
            except (aiohttp.ClientError, TimeoutError) as error:
                is_overdue = time.monotonic() - healthy_s >= timeout_s
                # A busy server may fail a check or two. One that refuses connections may still finish its answers.
                if is_overdue or isinstance(error, aiohttp.ClientConnectorError):
                    self.set_trouble(f"its health check failed ({type(error).__name__})")
                if is_overdue:
                    self.give_up_legs()
            except Exception as error:
                # Whatever a server has said, the checks go on.
                self.set_trouble(f"its description cannot be read ({type(error).__name__})")
