"""A turn's way through the gateway:

limits → [forward to another router] → parse → identify → gate → reserve → ask the worker → send → finish

Until its first token, a turn that a worker fails is reserved and sent again.
"""

import asyncio
import logging
import secrets
import time

from aiohttp import web

from warmturn.common.errors import UsageError
from warmturn.gateway.accounts import Accounts
from warmturn.gateway.attempt import Attempt, FieldRefused, LegFailed
from warmturn.gateway.bodies import RequestBody
from warmturn.gateway.callers import current_team_name
from warmturn.gateway.dialects.base import Legs
from warmturn.gateway.discovery import fetcher
from warmturn.gateway.gating import Gating
from warmturn.gateway.http_client import HttpClient
from warmturn.gateway.limits import Limits
from warmturn.gateway.parsing import ParsedRequest, RequestParser
from warmturn.gateway.peers.forwarding import Forwarder
from warmturn.gateway.streaming import ClientAnswer
from warmturn.gateway.worker_registry import WorkerRegistry
from warmturn.routing.model import Outcome, Route, RouteKind
from warmturn.routing.router import Router
from warmturn.routing.seeding import backpressure_s
from warmturn.routing.turn import Turn
from warmturn.routing.workers import NoRoute
from warmturn.wire import headers
from warmturn.wire.apis import APIS, RESPONSES
from warmturn.wire.errors import CLIENT_STATUSES, RETRY_STATUSES, SHORTEST_RETRY_AFTER_S, ApiError
from warmturn.wire.kv import Admission

log = logging.getLogger(__name__)

_ADMISSION_TIMEOUT_S = 1.0


class Proxy:
    def __init__(
        self,
        registry: WorkerRegistry,
        limits: Limits,
        parser: RequestParser,
        gating: Gating,
        client: HttpClient,
        accounts: Accounts,
        forwarder: Forwarder | None,
        max_attempts: int,
    ) -> None:
        self._registry = registry
        self._limits = limits
        self._parser = parser
        self._gating = gating
        self._client = client
        self._accounts = accounts
        self._forwarder = forwarder
        self._max_attempts = max_attempts

    async def handle(self, http_request: web.Request) -> web.StreamResponse:
        arrived_s = time.monotonic()
        team = current_team_name()
        async with self._limits.place(team) as place:
            with RequestBody(self._limits, team) as body:
                await body.read(http_request)
                if self._forwarder:
                    relayed = await self._forwarder.forward(http_request, body, place)
                    if relayed is not None:
                        return relayed
                request = await self._parser.parse(http_request, APIS[http_request.path], body, arrived_s)
                now_s = time.monotonic()
                turn = request.pool.router.identify(
                    request.prompt, request.session, now_s, request.needs, request.conversation
                )
                try:
                    waited_s = await self._gating.enter(request, turn, now_s)
                    return await self._serve(request, turn, waited_s)
                finally:
                    self._finish(request, turn)

    def _finish(self, request: ParsedRequest, turn: Turn) -> None:
        if not turn.has_first_token:
            self._parser.forget(request)
        now_s = time.monotonic()
        try:
            self._gating.leave(request, turn, now_s)
        finally:
            request.pool.router.finish(turn, now_s)
        if self._forwarder and turn.has_first_token:
            self._forwarder.group.sharing.note_served(request.pool, turn, now_s)

    async def _serve(self, request: ParsedRequest, turn: Turn, waited_s: float) -> web.StreamResponse:
        """If every attempt fails, the client gets the first one's error."""
        errors: list[web.Response] = []
        while len(errors) < self._max_attempts:
            try:
                request.pool.router.reserve(turn, time.monotonic())
            except NoRoute as error:
                if errors:
                    break
                message = f"The request cannot be served: {error}"
                raise ApiError(message, status=503).with_headers(headers.waited(waited_s)) from error
            is_last = len(errors) + 1 == self._max_attempts
            try:
                return await self._attempt(request, turn, waited_s, is_last)
            except FieldRefused:
                # This does not count as an attempt.
                continue
            except LegFailed as failure:
                if failure.response.status in RETRY_STATUSES:
                    failure.response.headers.setdefault("Retry-After", str(SHORTEST_RETRY_AFTER_S))
                errors.append(failure.response)
                if request.body.is_released or _is_clients_fault(failure, request.pool.router):
                    return failure.response
        return errors[0]

    async def _attempt(self, request: ParsedRequest, turn: Turn, waited_s: float, is_last: bool) -> web.StreamResponse:
        """Raises `LegFailed` or `FieldRefused` while the client has been sent nothing."""
        router = request.pool.router
        pause_s = await self._ask_worker(turn, router) if router.config.asks_worker_first else 0.0
        if request.caller and request.api is RESPONSES:
            # The engines make it the response's id. An attempt that failed may have stored one under the last.
            request.body.set("request_id", request.caller.new_response_id())
        answer_headers = _route_headers(turn.route, pause_s) | headers.waited(waited_s)
        answer = ClientAnswer(request.http, request.api, answer_headers, request.hides_usage)
        attempt = Attempt(turn, self._legs(request, turn), answer, router, self._registry, self._client, is_last)
        try:
            return await attempt.run()
        except LegFailed as failure:
            if answer.stream is None:
                raise
            cause = str(failure)
        finally:
            self._accounts.note_attempt(request, turn, attempt, waited_s, pause_s)
            # A worker that only refused a field is not to blame.
            outcome = Outcome.ABANDONED if attempt.has_refused_field else attempt.outcome
            router.release(turn, outcome, time.monotonic(), answer.final_usage(), attempt.failed_worker)
        # This waits for the client, so the worker has been released first.
        return await answer.end_with(ApiError(cause, status=502))

    async def _ask_worker(self, turn: Turn, router: Router) -> float:
        """For worker admission and for backpressure. Returns the seconds for which the turn was held back."""
        config = router.config
        paused_s = 0.0
        while answer := await self._admission(turn):
            pause_s = backpressure_s(config, answer, paused_s)
            if not pause_s:
                break
            await asyncio.sleep(pause_s)
            paused_s += pause_s
        if answer and config.asks_for_admission:
            router.admit(turn, answer, time.monotonic())
        return paused_s

    async def _admission(self, turn: Turn) -> Admission | None:
        worker = self._registry.workers[turn.route.worker]
        fetch = fetcher(worker.url, self._registry.http, _ADMISSION_TIMEOUT_S)
        try:
            return await worker.dialect.admission(worker, turn.conversation.name, turn.prompt.tokens, fetch)
        except UsageError as error:
            log.debug("%s gave no admission answer: %s", worker.spec.name, type(error).__name__)
            return None

    def _legs(self, request: ParsedRequest, turn: Turn) -> Legs:
        route = turn.route
        workers = self._registry.workers
        return Legs(
            route=route,
            api=request.api,
            body=request.body,
            passed_headers=request.passed_headers,
            is_streamed=request.is_streamed,
            worker=workers[route.worker],
            prefill_worker=workers[route.prefill_worker] if route.prefill_worker else None,
            source=workers.get(route.source) if route.source else None,
            transfer_id="" if route.kind is RouteKind.DIRECT else secrets.token_hex(16),
        )


def _is_clients_fault(failure: LegFailed, router: Router) -> bool:
    return failure.response.status in CLIENT_STATUSES and not router.refuses_too_much(failure.worker)


def _route_headers(route: Route, pause_s: float) -> dict[str, str]:
    fields = {headers.ROUTE: route.kind.value, headers.REASON: route.reason.value, headers.WORKER: route.worker}
    if route.prefill_worker:
        fields[headers.PREFILL_WORKER] = route.prefill_worker
    if route.source:
        fields[headers.SOURCE_WORKER] = route.source
    if pause_s:
        fields[headers.PAUSE_MS] = f"{1000 * pause_s:.0f}"
    return fields
