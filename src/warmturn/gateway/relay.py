"""Carrying a turn to its end: another route if one fails before the first byte, and one account of it after."""

import asyncio
import time

import msgspec
from aiohttp import web

from warmturn import httpd
from warmturn.gateway.admission import ask_for_admission
from warmturn.gateway.apis import APIS, Api, Usage
from warmturn.gateway.attempt import Attempt, LegFailed, route_headers
from warmturn.gateway.connections import Connections
from warmturn.gateway.dialects.base import ROUTER_FIELDS, Legs
from warmturn.gateway.metrics import Metrics
from warmturn.gateway.pool import Pool
from warmturn.gateway.prompts import TokenScale, is_one_sequence, prompt_of
from warmturn.gateway.recorder import Recorder
from warmturn.gateway.turn_log import log_turn
from warmturn.routing.model import NoRoute, Route
from warmturn.routing.router import Router
from warmturn.routing.settings import RoutingSettings
from warmturn.wire import headers
from warmturn.wire.bodies import MAX_BODY_BYTES, Fields, body_too_large, split_fields
from warmturn.wire.errors import ApiError

_UPLOAD_TIMEOUT_S = 120.0
_PASSED_HEADERS = ("anthropic-version", "anthropic-beta", "openai-beta", "traceparent", "tracestate", "x-request-id")


class Relay:
    def __init__(
        self,
        router: Router,
        routing: RoutingSettings,
        pool: Pool,
        connections: Connections,
        metrics: Metrics,
        recorder: Recorder | None,
        max_attempts: int,
    ) -> None:
        self._router = router
        self._routing = routing
        self._pool = pool
        self._connections = connections
        self._metrics = metrics
        self._recorder = recorder
        self._max_attempts = max_attempts
        self._scale = TokenScale()

    async def handle(self, request: web.Request) -> web.StreamResponse:
        content, fields = _without_router_fields(await _body_of(request))
        prompt = prompt_of(fields, self._scale.value, request.headers.get(headers.ONLY_TURN, "").lower() == "true")
        target, unfit = self._target_worker(request), self._unable_to_prefill(fields)
        session_id = headers.header_safe(named) if (named := headers.named_session(request.headers)) else None
        failed: dict[str, web.StreamResponse] = {}
        while len(failed) < self._max_attempts:
            avoid = {*failed, *unfit}
            try:
                route = self._router.route(prompt, session_id, time.monotonic(), target, avoid)
            except NoRoute as error:
                if failed:
                    break
                raise ApiError(f"The request cannot be served: {error}", status=503) from error
            session_id = route.session_id
            legs = self._legs(route, APIS[request.path], content, fields)
            if self._routing.asks_for_admission or self._routing.enable_backpressure:
                legs = await self._admitted(legs, avoid)
            response, failed_worker = await self._try(request, legs)
            if failed_worker is None:
                return response
            failed[failed_worker] = response
        return next(iter(failed.values()))

    def _unable_to_prefill(self, fields: Fields) -> list[str]:
        if is_one_sequence(fields):
            return []
        workers, only_prefills = self._pool.workers.values(), self._router.roster.only_prefills
        return [each.spec.name for each in workers if only_prefills(each.spec) and each.dialect.hands_off_one_sequence]

    async def _admitted(self, legs: Legs, avoid: set[str]) -> Legs:
        route = legs.route
        try:
            answer, pause_s = await ask_for_admission(
                legs.worker, route, self._pool.http, self._routing.longest_pause_s
            )
        except BaseException:
            self._router.finished(route, time.monotonic(), None)
            raise
        if (
            answer
            and self._routing.asks_for_admission
            and (taken := self._router.admit(route, answer, time.monotonic(), avoid)) != route
        ):
            legs = self._legs(taken, legs.api, legs.content, legs.fields)
        return msgspec.structs.replace(legs, pause_s=pause_s)

    async def _try(self, request: web.Request, legs: Legs) -> tuple[web.StreamResponse, str | None]:
        """The response, and the worker to avoid if another route could still do better."""
        passed = {
            name: value for name in _PASSED_HEADERS if (value := request.headers.get(name, "")).isascii() and value
        }
        attempt, outcome = Attempt(request, legs, passed, self._router, self._pool, self._connections), "abandoned"
        known_keys = self._router.known_keys(legs.route.prompt) if self._recorder else 0
        routed_s = time.monotonic() - legs.pause_s
        try:
            return await attempt.carry(), None
        except LegFailed as error:
            failure, outcome = error, "refused" if error.is_clients_fault else "failed"
        finally:
            if attempt.answer.is_whole or attempt.answer.has_said_last_words:
                outcome = "failed" if attempt.answer.has_reported_error else "ok"
            self._account_for(attempt, outcome, routed_s, known_keys)
        bad_gateway = ApiError(str(failure), status=502)
        if attempt.answer.stream is not None:
            return await attempt.answer.end_with(bad_gateway), None
        response = failure.response
        if response is None:
            response = httpd.json_response(legs.api.error_body(bad_gateway), bad_gateway.status)
            response.headers.update(route_headers(legs))
        return response, None if failure.is_clients_fault else failure.worker

    def _account_for(self, attempt: Attempt, outcome: str, routed_s: float, known_keys: int) -> None:
        route, answer = attempt.legs.route, attempt.answer
        usage = answer.usage if attempt.first_byte_at_s else Usage()
        # Without usage, a chunk is the best guess at a token.
        output_tokens = answer.chunk_count if usage.output_tokens is None else usage.output_tokens
        self._router.finished(route, time.monotonic(), output_tokens if outcome == "ok" else None, usage.cached_tokens)
        if usage.prompt_tokens:
            self._scale.learn(route.prompt, usage.prompt_tokens)
        first_byte_s = attempt.first_byte_at_s and attempt.first_byte_at_s - routed_s
        duration_s = time.monotonic() - routed_s
        self._metrics.count(route, outcome, first_byte_s, usage)
        if self._recorder and attempt.first_byte_at_s:
            self._recorder.write(route, known_keys, duration_s, usage, output_tokens)
        log_turn(attempt.legs, outcome, first_byte_s, duration_s, usage)

    def _legs(self, route: Route, api: Api, content: bytes, fields: Fields) -> Legs:
        workers = self._pool.workers
        return Legs(
            route=route,
            api=api,
            content=content,
            fields=fields,
            worker=workers[route.worker],
            prefiller=workers[route.prefill_worker] if route.prefill_worker else None,
            source=workers[route.source] if route.source else None,
        )

    def _target_worker(self, request: web.Request) -> str | None:
        index = request.headers.get(headers.TARGET_WORKER)
        if index is None:
            return None
        by_index = {str(index): name for index, name in enumerate(self._router.roster.answering_names())}
        if index not in by_index:
            raise ApiError(f"{headers.TARGET_WORKER} must be from 0 to {len(by_index) - 1}")
        return by_index[index]


async def _body_of(request: web.Request) -> bytes:
    if request.content.is_eof() and request.content.total_bytes <= MAX_BODY_BYTES:
        return request.content.read_nowait()
    try:
        async with asyncio.timeout(_UPLOAD_TIMEOUT_S):
            # `read` would copy it twice more.
            parts, size = [], 0
            async for part in request.content.iter_any():
                parts.append(part)
                if (size := size + len(part)) > MAX_BODY_BYTES:
                    raise body_too_large()
            return b"".join(parts)
    except TimeoutError:
        raise ApiError(f"The body did not arrive within {_UPLOAD_TIMEOUT_S:g} s", status=408) from None


def _without_router_fields(content: bytes) -> tuple[bytes, Fields]:
    fields = split_fields(content)
    if ROUTER_FIELDS.isdisjoint(fields):
        return content, fields
    kept = {name: raw for name, raw in fields.items() if name not in ROUTER_FIELDS}
    return msgspec.json.encode(kept), kept
