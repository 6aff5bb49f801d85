"""One try at a turn, along one route: its legs, up to the answer's end."""

import asyncio
import time
from collections.abc import Awaitable, Callable, Coroutine
from contextlib import suppress
from functools import partial
from typing import Any, TypeVar

from aiohttp import web

from warmturn.gateway.dialects.base import Legs, RemoteWorker, WorkerCall
from warmturn.gateway.http_client import BrokenReply, HttpClient, NoConnection, Reply
from warmturn.gateway.samples import AnyReply, Samples
from warmturn.gateway.streaming import ClientAnswer, read_leniently
from warmturn.gateway.worker_registry import WorkerRegistry
from warmturn.gateway.worker_server import OpenLeg, WorkerServer
from warmturn.routing.model import Outcome
from warmturn.routing.router import Router
from warmturn.routing.turn import Turn
from warmturn.routing.workers import NoRoute
from warmturn.wire import headers, sse
from warmturn.wire.bodies import Buffers
from warmturn.wire.errors import ApiError

Result = TypeVar("Result")

_RELEASE_TIMEOUT_S = 60.0
# For an answer that shows nothing while it is generated: the slowest decoding that is not taken for a stall.
_SLOWEST_TOKEN_S = 0.5
_USUAL_MAX_OUTPUT_TOKENS = 4096


class LegFailed(Exception):
    """A worker did not do its part. `response` is what the client gets, unless another worker does better."""

    def __init__(self, message: str, worker: str, response: web.Response) -> None:
        super().__init__(message)
        self.worker = worker
        self.response = response


class FieldRefused(Exception):
    """A worker refused a field. It has been removed from the body, so the turn can be sent again."""


class Attempt:
    def __init__(
        self,
        turn: Turn,
        legs: Legs,
        answer: ClientAnswer,
        router: Router,
        registry: WorkerRegistry,
        client: HttpClient,
        is_last: bool,
    ) -> None:
        self.legs = legs
        self.answer = answer
        self.sent_s = time.monotonic()
        self.first_token_s: float | None = None
        self.failed_worker: str | None = None
        self.has_refused_field = False
        self._turn = turn
        self._router = router
        self._registry = registry
        self._client = client
        self._is_last = is_last
        self._prefill_reply: bytes | None = None
        self._answering_leg: OpenLeg | None = None
        self._was_refused = False
        # A leg never reached its worker.
        self._has_missed_worker = False
        # The servers whose KV this turn has yet to read. None of them may be removed meanwhile.
        self._lenders: list[WorkerServer] = []

    @property
    def outcome(self) -> Outcome:
        if self.first_token_s is not None and self.answer.failure:
            return Outcome.FAILED
        # A client may hang up on seeing the last event, before the worker's side has closed.
        if self.first_token_s is not None and self.answer.is_complete:
            return Outcome.OK
        if self.failed_worker is None:
            return Outcome.ABANDONED
        return Outcome.REFUSED if self._was_refused else Outcome.FAILED

    async def run(self) -> web.StreamResponse:
        """Raises `LegFailed` or `FieldRefused`."""
        legs = self.legs
        for worker in (legs.prefill_worker, legs.worker):
            if worker and (server := self._registry.server_of.get(worker.spec.name)):
                server.refused_thinking.leave_out_of(legs.body)
        for lender in (legs.prefill_worker, legs.source):
            if lender and (server := self._registry.server_of.get(lender.spec.name)):
                server.awaited_reads += 1
                self._lenders.append(server)
        try:
            if legs.prefill_worker is None:
                return await self._answer([legs.worker.dialect.direct_body(legs)])
            if legs.prefill_worker.dialect.is_concurrent:
                return await self._both_legs_at_once(legs.prefill_worker)
            return await self._answer([await self._prefill(legs.prefill_worker, [legs])])
        except LegFailed as failure:
            self._was_refused = 400 <= failure.response.status < 500
            self.failed_worker = await self._worker_to_blame(failure.worker)
            server = self._registry.server_of.get(failure.worker)
            if server and server.refused_thinking.learn(legs.body, failure.response):
                self.has_refused_field = True
                raise FieldRefused from failure
            raise
        finally:
            self.answer.read_ending()
            self._note_reads_over()
            if legs.prefill_worker and self.first_token_s is None:
                self._release_hold(legs.prefill_worker)

    async def _worker_to_blame(self, failed: str) -> str:
        """A worker that failed while it read KV may be sound, and its lender not."""
        route = self.legs.route
        if failed == route.prefill_worker:
            reader = self.legs.prefill_worker
            lender = route.source
        else:
            reader = self.legs.worker
            lender = route.prefill_worker or route.source
        if lender is None or reader is None or not reader.dialect.fails_with_its_lender:
            return failed
        if self._was_refused or self._has_missed_worker or self.first_token_s is not None:
            return failed
        if not await self._registry.is_up_now(lender):
            return lender
        # A lease may have run out. Where no other worker is left, the turn's last chance is this one without a lender.
        is_last_chance = not self._router.can_retry(self._turn, failed) and self._router.can_retry(self._turn, lender)
        if is_last_chance and await self._registry.is_up_now(failed):
            return lender
        return failed

    async def _prefill(self, worker: RemoteWorker, handoffs: list[Legs]) -> Buffers:
        """Returns the answering leg's body."""
        dialect = worker.dialect
        bodies = list(map(dialect.prefill_body, handoffs))
        content = await self._send_leg(worker, self._open_leg(worker), bodies, lambda reply: reply.read())
        reply = read_leniently(self.legs.api.read_answer, content)
        try:
            if reply.failure:
                raise reply.failure
            body = [] if dialect.is_concurrent else dialect.handoff_body(self.legs, content)
        except ApiError as error:
            raise self._failure(worker.spec.name, str(error)) from error
        self._prefill_reply = content
        if self._answering_leg and self.first_token_s is None:
            self._answering_leg.is_waiting = True
        if dialect.counts_transfers_as_hits:
            self.answer.most_cached_tokens = (reply.usage and reply.usage.cached_tokens) or 0
        self._router.note_prefilled(self._turn, time.monotonic())
        return body

    async def _both_legs_at_once(self, prefill_worker: RemoteWorker) -> web.StreamResponse:
        """When one fails the other is cancelled, since it would wait minutes for its partner."""
        dialect = prefill_worker.dialect
        handoffs = dialect.handoffs(self.legs)
        bodies = [dialect.handoff_body(each, b"") for each in handoffs]
        prefill = asyncio.create_task(self._prefill(prefill_worker, handoffs))
        answer = asyncio.create_task(self._answer(bodies))
        try:
            await asyncio.wait([prefill, answer], return_when=asyncio.FIRST_COMPLETED)
            if prefill.done() and self.first_token_s is None:
                prefill.result()
            return await answer
        finally:
            prefill.cancel()
            answer.cancel()
            await asyncio.gather(prefill, answer, return_exceptions=True)

    async def _answer(self, bodies: list[Buffers]) -> web.StreamResponse:
        """Sends the answering leg. There are several bodies only where each sample has a hand-off of its own."""
        leg = self._open_leg(self.legs.worker)
        self._answering_leg = leg
        leg.answer = self.answer
        leg.is_waiting = self.legs.prefill_worker is None or self._prefill_reply is not None
        if not self.legs.is_streamed:
            self._allow_silence()
        if self.legs.body.is_large or not self.legs.is_streamed:
            self.legs.body.release_when_needed(bodies, lambda: leg.reply is not None and leg.reply.is_sent)
        try:
            return await self._send_leg(self.legs.worker, leg, bodies, self._pass_on)
        finally:
            self.legs.body.cancel_early_release()
            # It refers back to us, and a cycle would keep the request until a collection.
            self._answering_leg = None

    async def _pass_on(self, reply: AnyReply) -> web.StreamResponse:
        if reply.content_type == sse.CONTENT_TYPE:
            first = await self.answer.until_first_token(reply, on_generating=self._allow_silence)
            self._require_no_failure(reply)
            self._note_first_token(is_timed=True)
            return await self.answer.pass_on(first, reply)
        # A built-in worker sends a whole answer's headers at its first token.
        self._note_reads_over()
        self._router.note_decoding(self._turn, time.monotonic())
        response = self.answer.whole(reply, await reply.read())
        self._require_no_failure(reply)
        self._note_first_token(is_timed=False)
        return response

    def _require_no_failure(self, reply: AnyReply) -> None:
        """Engines send their headers early, so they report many failures under a 200. Tokens are never thrown away."""
        if (failure := self.answer.failure) and not self.answer.has_token:
            response = self.answer.error(failure, reply)
            raise self._failure(self.legs.route.worker, f"error {failure.status} in its answer", response)

    def _allow_silence(self) -> None:
        """The worker may be generating with nothing to show, which is no stall."""
        output_tokens = self._turn.prompt.max_output_tokens or _USUAL_MAX_OUTPUT_TOKENS
        assert self._answering_leg is not None
        self._answering_leg.may_be_silent_until_s = time.monotonic() + _SLOWEST_TOKEN_S * output_tokens

    def _note_first_token(self, is_timed: bool) -> None:
        self.first_token_s = time.monotonic()
        self._note_reads_over()
        assert self._answering_leg is not None
        self._answering_leg.is_waiting = False
        self._answering_leg.may_be_silent_until_s = 0.0
        self._router.note_first_token(self._turn, self.first_token_s, is_timed)
        # The turn can no longer be retried.
        self.legs.body.release()

    def _note_reads_over(self) -> None:
        while self._lenders:
            self._lenders.pop().awaited_reads -= 1

    def _open_leg(self, worker: RemoteWorker) -> OpenLeg:
        name = worker.spec.name

        def can_be_retried() -> bool:
            return not (self._is_last or self.legs.body.is_released) and self._router.can_retry(self._turn, name)

        return OpenLeg(worker=name, prompt_tokens=self._turn.prompt.tokens, can_be_retried=can_be_retried)

    async def _send_leg(
        self,
        worker: RemoteWorker,
        leg: OpenLeg,
        bodies: list[Buffers],
        read_reply: Callable[[AnyReply], Awaitable[Result]],
    ) -> Result:
        server = self._registry.server_of.get(leg.worker)
        if server is None or server.trouble:
            self._has_missed_worker = True
            raise self._failure(leg.worker, "it is down")
        server.begin_leg(leg)
        try:
            with await self._send_all(worker, leg, bodies) as reply:
                if reply.status != 200:
                    refusal = self.answer.whole(reply, await reply.read())
                    raise self._failure(leg.worker, f"HTTP {reply.status}", refusal)
                result = await read_reply(reply)
            server.answered_legs += 1
            return result
        except BrokenReply as error:
            if isinstance(error, NoConnection):
                self._has_missed_worker = True
                server.set_trouble(str(error))
            raise self._failure(leg.worker, str(error)) from error
        finally:
            server.end_leg(leg)

    def _failure(self, worker: str, cause: str, response: web.Response | None = None) -> LegFailed:
        """`response` is the worker's own account, if it gave one."""
        message = f"The worker {worker} failed: {cause}"
        if response is None:
            response = self.answer.error(ApiError(message, status=502))
        return LegFailed(message, worker, response)

    def _send_all(self, worker: RemoteWorker, leg: OpenLeg, bodies: list[Buffers]) -> Awaitable[AnyReply]:
        calls = [WorkerCall(worker, self.legs.api.path, body) for body in bodies]
        if len(calls) == 1:
            return self._send(calls[0], leg.attach)
        samples = Samples([partial(self._send, call) for call in calls])
        leg.attach(samples)
        return samples.until_headers()

    def _send(self, call: WorkerCall, on_sent: Callable[[Reply], None]) -> Coroutine[Any, Any, Reply]:
        conversation = self.legs.route.conversation
        request_headers = self.legs.passed_headers | {
            headers.SESSION_ID: conversation.session_id,
            headers.TURN: str(conversation.turn),
        }
        if call.worker.rank is not None:
            request_headers[headers.RANK] = str(call.worker.rank)
        return self._client.post(call.worker.url, call.path, request_headers, call.body, on_sent)

    def _release_hold(self, prefill_worker: RemoteWorker) -> None:
        """Frees the blocks that the prefill worker keeps for a reader that will not come."""
        unused_reply = self._prefill_reply if self._has_missed_worker else None
        other_reader = self._other_reader(prefill_worker) if unused_reply else None
        if call := prefill_worker.dialect.release(self.legs, unused_reply, other_reader):
            self._registry.in_background(self._release(call))

    def _other_reader(self, prefill_worker: RemoteWorker) -> RemoteWorker | None:
        try:
            eligible = self._router.workers.eligible(self._turn.needs, frozenset([self.legs.route.worker]))
        except NoRoute:
            return None
        readers = eligible.partners_of(prefill_worker.spec).answering
        return next((self._registry.workers[spec.name] for spec in readers if spec.takes_handoff), None)

    async def _release(self, call: WorkerCall) -> None:
        # If this fails too, the hold still ends with its lease.
        with suppress(BrokenReply, TimeoutError):
            async with asyncio.timeout(_RELEASE_TIMEOUT_S):
                with await self._send(call, lambda reply: None) as reply:
                    await reply.read()
