"""Asking a server how it is, for as long as it is a member. How its turns end is judged by `routing.health`."""

import asyncio
import time
from collections.abc import Awaitable, Callable

import aiohttp

from warmturn.common.errors import UsageError
from warmturn.gateway.dialects.base import Unavailable, Unreachable
from warmturn.gateway.settings import ServingSettings
from warmturn.gateway.worker_server import WorkerServer


class HealthChecker:
    def __init__(
        self,
        server: WorkerServer,
        http: aiohttp.ClientSession,
        settings: ServingSettings,
        describe: Callable[[], Awaitable[None]],
        has_live_peer: Callable[[], bool],
    ) -> None:
        self._server = server
        self._http = http
        self._settings = settings
        self._describe = describe
        self._has_live_peer = has_live_peer
        # When it last passed its health check, and when it last said what it is.
        self._healthy_s = time.monotonic()
        self._described_s = self._healthy_s

    async def run(self) -> None:
        while True:
            await asyncio.sleep(self._settings.health_interval_s)
            async with asyncio.TaskGroup() as tasks:
                watch = tasks.create_task(self._notice_silence())
                await self._check()
                watch.cancel()

    async def _check(self) -> None:
        server = self._server
        timeout_s = self._settings.health_timeout_s
        try:
            await self._ask_for_health()
            self._healthy_s = time.monotonic()
            # Even one that never seemed down may have restarted, gone to sleep, been flushed or loaded an adapter.
            await self._describe()
            self._described_s = time.monotonic()
        except Unavailable as error:
            server.set_trouble(str(error))
        except Unreachable as error:
            if server.trouble or time.monotonic() - self._described_s >= timeout_s:
                server.set_trouble(str(error))
        except UsageError as error:
            server.set_trouble(str(error))
        except (aiohttp.ClientError, TimeoutError) as error:
            # A busy server may fail a check or two. One that refuses connections may still finish its answers.
            if self._is_overdue() or isinstance(error, aiohttp.ClientConnectorError):
                server.set_trouble(f"its health check failed ({type(error).__name__}) at {server.address.url}")
        except Exception as error:
            # Whatever a server has said, the checks go on.
            server.set_trouble(f"its description cannot be read ({type(error).__name__})")
        if server.trouble and self._is_overdue():
            server.give_up_legs()

    async def _ask_for_health(self) -> None:
        url = f"{self._server.address.url}/health"
        async with (
            asyncio.timeout(self._settings.health_timeout_s),
            self._http.get(url, allow_redirects=False) as reply,
        ):
            if reply.status == 503:
                raise Unavailable("its /health says that it cannot serve")
            reply.raise_for_status()

    async def _notice_silence(self) -> None:
        """Runs beside a check. A frozen process takes connections, and would get turns until the check timed out."""
        server = self._server
        while True:
            progress = server.progress
            await asyncio.sleep(server.longest_silence_s())
            if server.progress == progress and self._has_live_peer():
                server.set_trouble("it answers nothing, and its peers do")
                server.give_up_waiting_legs()

    def _is_overdue(self) -> bool:
        return time.monotonic() - self._healthy_s >= self._settings.health_timeout_s
