"""Carrying one turn through its route: the prefill leg if there is one, then the answer, byte for byte."""

import asyncio
import logging
import re
import time
from contextlib import AbstractAsyncContextManager, suppress

import aiohttp
from aiohttp import web

from warmturn import httpd
from warmturn.gateway.dialects.builtin import PARAMS_FIELD, RELEASE_PATH, Legs
from warmturn.gateway.metrics import Metrics
from warmturn.gateway.prompts import prompt_of
from warmturn.gateway.workers import Upstream
from warmturn.routing.model import Route
from warmturn.routing.router import Router
from warmturn.wire import headers, sse
from warmturn.wire.bodies import split_fields
from warmturn.wire.errors import ApiError

log = logging.getLogger(__name__)

# A generated text cannot imitate this, since its quotes are escaped.
_OUTPUT_TOKENS = re.compile(rb'"completion_tokens":\s*(\d+)')
_TAIL_BYTES = 4096
_RELEASE_TIMEOUT = aiohttp.ClientTimeout(total=5)


class _Turn:
    def __init__(self, request: web.Request, legs: Legs) -> None:
        self.request = request
        self.legs = legs
        self.route: Route = legs.route
        self.routed_s = time.monotonic()
        self.current_worker = legs.route.worker
        self.is_started = False
        self.stream: web.StreamResponse | None = None
        self.tail = b""
        self.outcome = "abandoned"

    def route_headers(self) -> dict[str, str]:
        route = self.route
        named = {
            headers.ROUTE: route.kind.value,
            headers.REASON: route.reason,
            headers.WORKER: route.worker,
            headers.PREFILL_WORKER: route.prefill_worker,
            headers.SOURCE_WORKER: route.source,
        }
        return {name: value for name, value in named.items() if value}


class Relay:
    def __init__(
        self, router: Router, workers: dict[str, Upstream], http: aiohttp.ClientSession, metrics: Metrics
    ) -> None:
        self._router = router
        self._workers = workers
        self._http = http
        self._metrics = metrics
        self._releases: set[asyncio.Task[None]] = set()

    async def handle(self, request: web.Request) -> web.StreamResponse:
        fields = split_fields(await request.read())
        # It names hosts for workers to contact, so only the router may write it.
        fields.pop(PARAMS_FIELD, None)
        named = headers.named_session(request.headers)
        session_id = headers.header_safe(named) if named else None
        route = self._router.route(prompt_of(fields), session_id, time.monotonic(), self._target_worker(request))
        turn = _Turn(
            request,
            Legs(route, request.path, fields, self._workers[route.source].url if route.source else None),
        )
        try:
            return await self._carry(turn)
        except (aiohttp.ClientError, TimeoutError) as error:
            return await self._report_failure(turn, error)
        finally:
            self._settle(turn)

    def _target_worker(self, request: web.Request) -> str | None:
        by_index = {str(index): name for index, name in enumerate(self._router.answerers)}
        index = request.headers.get(headers.TARGET_WORKER)
        if index is not None and index not in by_index:
            raise ApiError(f"{headers.TARGET_WORKER} must be from 0 to {len(by_index) - 1}")
        return None if index is None else by_index[index]

    async def _carry(self, turn: _Turn) -> web.StreamResponse:
        route, prefill_reply = turn.route, None
        if route.prefill_worker:
            async with self._post(turn, route.prefill_worker, turn.legs.prefill_body()) as reply:
                if reply.status != 200:
                    return await _pass_on_refusal(turn, reply)
                prefill_reply = await reply.read()
            self._router.prefilled(route)
        async with self._post(turn, route.worker, turn.legs.answer_body(prefill_reply)) as reply:
            if reply.status != 200:
                return await _pass_on_refusal(turn, reply)
            turn.is_started = True
            self._router.started(route)
            self._metrics.first_byte.labels(route.kind).observe(time.monotonic() - turn.routed_s)
            if reply.content_type == sse.CONTENT_TYPE:
                return await _pass_on_stream(turn, reply)
            body = await reply.read()
            turn.tail, turn.outcome = body[-_TAIL_BYTES:], "ok"
            return web.Response(body=body, content_type=reply.content_type, headers=turn.route_headers())

    def _post(self, turn: _Turn, worker: str, body: bytes) -> AbstractAsyncContextManager[aiohttp.ClientResponse]:
        turn.current_worker = worker
        return self._http.post(self._workers[worker].url + turn.legs.path, data=body, headers=turn.legs.headers())

    async def _report_failure(self, turn: _Turn, error: Exception) -> web.StreamResponse:
        if turn.request.transport is None or turn.request.transport.is_closing():
            raise ConnectionResetError from error
        turn.outcome = "failed"
        log.warning("%s failed: %s", turn.current_worker, type(error).__name__)
        failure = ApiError(f"The worker {turn.current_worker} failed: {type(error).__name__}", status=502)
        if turn.stream is None:
            response = httpd.json_response(failure.body(), failure.status)
            response.headers.update(turn.route_headers())
            return response
        # The blank line ends whatever event was cut short.
        await turn.stream.write_eof(b"\n\n" + sse.encode_event(failure.body()))
        return turn.stream

    def _settle(self, turn: _Turn) -> None:
        route, counts = turn.route, _OUTPUT_TOKENS.findall(turn.tail)
        # A client may hang up on seeing the last event, before the worker's side has closed.
        outcome = "ok" if turn.tail.endswith(sse.DONE_EVENT) else turn.outcome
        self._router.finished(route, int(counts[-1]) if counts and outcome == "ok" else None)
        self._metrics.requests.labels(route.kind, route.worker, outcome).inc()
        log.debug("turn %d went %s (%s) to %s: %s", route.turn, route.kind, route.reason, route.worker, outcome)
        if route.prefill_worker and not turn.is_started:
            release = asyncio.create_task(self._release_hold(route.prefill_worker, turn.legs))
            self._releases.add(release)
            release.add_done_callback(self._releases.discard)

    async def _release_hold(self, worker: str, legs: Legs) -> None:
        # If this fails too, the hold still ends with its lease.
        with suppress(aiohttp.ClientError, TimeoutError):
            url = self._workers[worker].url + RELEASE_PATH
            async with self._http.post(url, data=legs.release_body(), timeout=_RELEASE_TIMEOUT):
                pass


async def _pass_on_refusal(turn: _Turn, reply: aiohttp.ClientResponse) -> web.Response:
    turn.outcome = "refused" if reply.status < 500 else "failed"
    return web.Response(
        body=await reply.read(),
        status=reply.status,
        content_type=reply.content_type,
        headers=turn.route_headers(),
    )


async def _pass_on_stream(turn: _Turn, reply: aiohttp.ClientResponse) -> web.StreamResponse:
    turn.stream = httpd.event_stream()
    turn.stream.headers.update(turn.route_headers())
    await turn.stream.prepare(turn.request)
    async for received in reply.content.iter_any():
        turn.tail = (turn.tail + received)[-_TAIL_BYTES:]
        await turn.stream.write(received)
    turn.outcome = "ok" if turn.tail.endswith(sse.DONE_EVENT) else "failed"
    return turn.stream
