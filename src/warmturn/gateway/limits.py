"""Limits on requests and on the bytes of their bodies. What is over a limit waits in order, for a bounded time."""

import asyncio
import ctypes
import time
from collections import Counter, OrderedDict
from collections.abc import Mapping
from contextlib import suppress
from typing import Self

from warmturn.gateway.budget import Budget
from warmturn.gateway.settings import ServingSettings
from warmturn.routing.waiting_line import MAX_RETRY_AFTER_S
from warmturn.wire import headers
from warmturn.wire.errors import SHORTEST_RETRY_AFTER_S, ApiError

# Bodies that are held at once. Large ones have a budget of their own, so that they cannot keep the usual ones waiting.
LARGE_BODY_BYTES = 2 * 2**20
_USUAL_BUDGET_BYTES = 256 * 2**20
_LARGE_BUDGET_BYTES = 512 * 2**20
_DRAIN_POLL_S = 0.05
_TRIM_DELAY_S = 5.0


class Limits:
    def __init__(self, settings: ServingSettings) -> None:
        self.requests = Budget(settings.max_concurrent_requests)
        self.usual_bodies = Budget(_USUAL_BUDGET_BYTES)
        self.large_bodies = Budget(_LARGE_BUDGET_BYTES)
        self.is_draining = False
        # Requests that another router is serving for this one.
        self.relayed_count = 0
        self.turned_away_by: Counter[str | None] = Counter()
        self._settings = settings
        self._queue = Budget(settings.max_queued_requests)
        # When each request in the queue joined it, the earliest first.
        self._queued_since_s: OrderedDict[object, float] = OrderedDict()
        self._trimming: asyncio.TimerHandle | None = None

    @property
    def queued_count(self) -> int:
        return len(self._queued_since_s)

    @property
    def turned_away_count(self) -> int:
        return self.turned_away_by.total()

    def set_shares(self, shares: Mapping[str, float]) -> None:
        for budget in (self.requests, self.usual_bodies, self.large_bodies, self._queue):
            budget.set_shares(shares)

    def place(self, team: str | None) -> "RequestPlace":
        return RequestPlace(self, team)

    async def take(self, budget: Budget, amount: int, team: str | None) -> None:
        """Waits in the queue if there is no room. Raises a 429 if the queue is full, or takes too long."""
        if budget.take_if_free(amount, team):
            return
        came_s = time.monotonic()
        if self._queue.take_if_free(1, team):
            ticket = object()
            self._queued_since_s[ticket] = came_s
            try:
                with suppress(TimeoutError):
                    async with asyncio.timeout(self._settings.queue_timeout_s):
                        await budget.wait_for(amount, team)
                    return
            finally:
                del self._queued_since_s[ticket]
                self._queue.give_back(1, team)
                self._trim_once_calm()
        self.turned_away_by[team] += 1
        raise self._full(came_s)

    async def drain(self) -> None:
        self.is_draining = True
        with suppress(TimeoutError):
            async with asyncio.timeout(self._settings.drain_timeout_s):
                while self.requests.taken or self.queued_count or self.relayed_count:  # noqa: ASYNC110
                    await asyncio.sleep(_DRAIN_POLL_S)

    def _full(self, came_s: float) -> ApiError:
        """Clients count their retries, and would use them up in seconds. So it says how long the queue is taking."""
        earliest_s = min(came_s, next(iter(self._queued_since_s.values()), came_s))
        longest_wait_s = int(time.monotonic() - earliest_s)
        retry_after_s = min(max(longest_wait_s, SHORTEST_RETRY_AFTER_S), MAX_RETRY_AFTER_S)
        message = f"The router is full; try again in {retry_after_s} s"
        return ApiError(message, status=429, code="rate_limit_exceeded", retry_after_s=retry_after_s)

    def _trim_once_calm(self) -> None:
        """Each request that waits fills its socket's buffer, about a megabyte, which stays in the heap when freed."""
        if self._trimming:
            self._trimming.cancel()
        self._trimming = asyncio.get_running_loop().call_later(_TRIM_DELAY_S, _trim_heap)


class RequestPlace:
    """A place among the requests, for `async with`. A generator would cost each of them more."""

    def __init__(self, limits: Limits, team: str | None) -> None:
        self._limits = limits
        self._team = team
        self._is_aside = False

    async def __aenter__(self) -> Self:
        if self._limits.is_draining:
            raise shutting_down()
        await self._limits.take(self._limits.requests, 1, self._team)
        return self

    async def __aexit__(self, *exception: object) -> None:
        if self._is_aside:
            self._limits.relayed_count -= 1
        else:
            self._limits.requests.give_back(1, self._team)

    def step_aside(self) -> None:
        """Another router has it. If it kept a place here too, two full routers would wait for each other."""
        self._limits.requests.give_back(1, self._team)
        self._limits.relayed_count += 1
        self._is_aside = True

    async def step_back(self) -> None:
        """No other router took the request after all."""
        await self._limits.take(self._limits.requests, 1, self._team)
        self._limits.relayed_count -= 1
        self._is_aside = False


def shutting_down() -> ApiError:
    return ApiError("The router is shutting down", status=503).with_headers({headers.DRAINING: "true"})


def _trim_heap() -> None:
    # Only glibc has it.
    if trim := getattr(ctypes.CDLL(None), "malloc_trim", None):
        trim(0)
