"""One try at a turn, along one route."""

import asyncio
import time
from collections.abc import Awaitable, Callable, Coroutine, Mapping
from contextlib import suppress
from typing import TypeVar

from aiohttp import web

from warmturn.gateway.answer import Answer
from warmturn.gateway.apis import Usage
from warmturn.gateway.connections import BrokenReply, Connections, NoConnection, Reply
from warmturn.gateway.dialects.base import Call, Legs, Upstream
from warmturn.gateway.member import Server
from warmturn.gateway.pool import Pool
from warmturn.routing.router import Router
from warmturn.wire import headers, sse
from warmturn.wire.errors import ApiError

Taken = TypeVar("Taken")

_RELEASE_TIMEOUT_S = 60.0


class LegFailed(Exception):
    """A worker did not do its part. `response` is its own account of that, if it gave one."""

    def __init__(self, worker: str, cause: str, response: web.Response | None = None) -> None:
        super().__init__(f"The worker {worker} failed: {cause}")
        self.worker = worker
        self.response = response

    @property
    def is_clients_fault(self) -> bool:
        return self.response is not None and self.response.status < 500


class Attempt:
    def __init__(
        self,
        request: web.Request,
        legs: Legs,
        passed_headers: Mapping[str, str],
        router: Router,
        pool: Pool,
        connections: Connections,
    ) -> None:
        route = legs.route
        self.legs = legs
        self.answer = Answer(request, legs.api, route_headers(legs))
        self.first_byte_at_s: float | None = None
        self._request = request
        self._headers = {**passed_headers, headers.SESSION_ID: route.session_id, headers.TURN: str(route.turn)}
        self._router = router
        self._pool = pool
        self._connections = connections
        self._prefill_reply: bytes | None = None
        self._is_prefilled = False
        # A leg never reached its worker.
        self._has_missed_worker = False
        # Those whose KV this turn has yet to read.
        self._lenders: list[Server] = []

    async def carry(self) -> web.StreamResponse:
        legs = self.legs
        lenders = (self._pool.server_of.get(each.spec.name) for each in (legs.prefiller, legs.source) if each)
        self._lenders = list(filter(None, lenders))
        for server in self._lenders:
            server.awaited_reads += 1
        try:
            if legs.prefiller is None:
                return await self._answer(legs.worker.dialect.direct_body(legs))
            if legs.prefiller.dialect.is_concurrent:
                return await self._both_legs_at_once(legs.prefiller)
            return await self._answer(await self._prefill(legs.prefiller))
        finally:
            self._note_reads_over()
            if legs.prefiller and self.first_byte_at_s is None:
                self._release_hold(legs.prefiller)

    async def _prefill(self, prefiller: Upstream) -> bytes:
        """Returns the answering leg's body."""
        dialect = prefiller.dialect
        content = await self._leg(prefiller, dialect.prefill_body(self.legs), Reply.read)
        try:
            body = b"" if dialect.is_concurrent else dialect.handoff_body(self.legs, content)
        except ApiError as error:
            raise LegFailed(prefiller.spec.name, str(error)) from error
        self._prefill_reply = content
        if dialect.counts_transfers_as_hits:
            self.answer.most_cached_tokens = Usage.read(content).cached_tokens or 0
        self._note_prefilled()
        return body

    async def _both_legs_at_once(self, prefiller: Upstream) -> web.StreamResponse:
        """When one fails the other is cancelled, since it would wait minutes for its partner."""
        prefill = asyncio.create_task(self._prefill(prefiller))
        answer = asyncio.create_task(self._answer(prefiller.dialect.handoff_body(self.legs, b"")))
        try:
            await asyncio.wait([prefill, answer], return_when=asyncio.FIRST_COMPLETED)
            if prefill.done() and self.first_byte_at_s is None:
                prefill.result()
            return await answer
        finally:
            prefill.cancel()
            answer.cancel()
            await asyncio.gather(prefill, answer, return_exceptions=True)

    def _answer(self, body: bytes) -> Coroutine[None, None, web.StreamResponse]:
        return self._leg(self.legs.worker, body, self._pass_on)

    async def _pass_on(self, reply: Reply) -> web.StreamResponse:
        if reply.content_type != sse.CONTENT_TYPE:
            self._note_started(is_timely=False)
            return self.answer.whole(reply, await reply.read())
        # Engines send their headers before the prefill, and until its first bytes a turn can go elsewhere.
        first = await reply.read_some()
        if not first:
            raise BrokenReply("the stream was empty")
        if refusal := self.answer.refusal_in(first, reply):
            raise LegFailed(self.legs.route.worker, f"error {refusal.status} in its stream", refusal)
        self._note_started()
        return await self.answer.pass_on(first, reply)

    def _note_prefilled(self) -> None:
        if self.legs.prefiller and not self._is_prefilled:
            self._is_prefilled = True
            self._router.prefilled(self.legs.route, time.monotonic())

    def _note_reads_over(self) -> None:
        while self._lenders:
            self._lenders.pop().awaited_reads -= 1

    def _release_hold(self, prefiller: Upstream) -> None:
        readers = [spec for spec in self._router.roster.usable([self.legs.route.worker])[1] if spec.takes_handoff]
        unused_reply = self._prefill_reply if self._has_missed_worker else None
        other_reader = self._pool.workers[readers[0].name] if readers else None
        if call := prefiller.dialect.release(self.legs, unused_reply, other_reader):
            self._pool.in_background(self._release(call))

    def _note_started(self, is_timely: bool = True) -> None:
        self._note_reads_over()
        self.first_byte_at_s = time.monotonic()
        self._note_prefilled()
        self._router.started(self.legs.route, self.first_byte_at_s, is_timely)

    async def _leg(self, worker: Upstream, body: bytes, take: Callable[[Reply], Awaitable[Taken]]) -> Taken:
        name, server = worker.spec.name, self._pool.server_of.get(worker.spec.name)
        if server is None or server.trouble:
            self._has_missed_worker = True
            raise LegFailed(name, "it is down")
        try:
            with await self._send(Call(worker, self.legs.api.path, body), server.legs) as reply:
                if reply.status == 200:
                    return await take(reply)
                refusal = self.answer.whole(reply, await reply.read())
                raise LegFailed(name, f"HTTP {reply.status}", refusal)
        except BrokenReply as error:
            if isinstance(error, NoConnection):
                self._has_missed_worker = True
                server.set_trouble(str(error))
            raise LegFailed(name, str(error)) from error

    def _send(self, call: Call, under_way: set[Reply]) -> Awaitable[Reply]:
        named = self._headers if call.worker.rank is None else self._headers | {headers.RANK: str(call.worker.rank)}
        return self._connections.post(call.worker.url, call.path, named, call.body, under_way)

    async def _release(self, call: Call) -> None:
        # If this fails too, the hold still ends with its lease.
        with suppress(BrokenReply, TimeoutError):
            async with asyncio.timeout(_RELEASE_TIMEOUT_S):
                with await self._send(call, set()) as reply:
                    await reply.read()


def route_headers(legs: Legs) -> dict[str, str]:
    route = legs.route
    named = {
        headers.ROUTE: route.kind.value,
        headers.REASON: route.reason,
        headers.WORKER: route.worker,
        headers.PREFILL_WORKER: route.prefill_worker,
        headers.SOURCE_WORKER: route.source,
        headers.PAUSE_MS: f"{1000 * legs.pause_s:.0f}" if legs.pause_s else None,
    }
    return {name: value for name, value in named.items() if value}
