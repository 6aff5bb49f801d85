"""Sending a workload to a server. A turn waits for its predecessor, and carries what the server really said."""

import asyncio
import time
from collections.abc import Callable
from contextlib import AbstractAsyncContextManager, nullcontext
from dataclasses import dataclass
from functools import cache

import msgspec
from msgspec.structs import replace

from warmturn.measure.client import Client
from warmturn.measure.exchange import Exchange
from warmturn.measure.families import DueTurn
from warmturn.measure.habits import SessionKeys, SideCall, SideCalls
from warmturn.measure.hints import Hinter
from warmturn.measure.prompts import PromptFormat, PromptPart, PromptTree
from warmturn.measure.records import Record
from warmturn.measure.retries import Attempts
from warmturn.measure.schedule import Schedule
from warmturn.measure.servers import Server
from warmturn.measure.workload import Workload
from warmturn.wire import headers


@dataclass(frozen=True, kw_only=True)
class Sender:
    """To whom requests go, and in what form."""

    client: Client
    server: Server
    prompt_format: PromptFormat
    keys: SessionKeys
    hinter: Hinter
    # The oracle: it tells the router which sessions have no other turn.
    marks_only_turns: bool
    stream: bool
    # Decides the filler. Runs with different salts share no prefix.
    salt: int

    async def send(self, turn: DueTurn, pieces: list[tuple[PromptPart, int]], output_tokens: int) -> Exchange:
        """Sends the turn's own request, or a side call that goes with it."""
        prompt_fields = self.prompt_format.fields(pieces)
        output_fields = self.prompt_format.output_fields(output_tokens, self.stream)
        body = msgspec.json.encode({"model": self.server.model.id, **prompt_fields, **output_fields})
        hint = self.hinter(self.keys.key_of(turn), body)
        sent_headers = self.keys.headers_of(turn) | hint.headers
        if self.marks_only_turns and self.keys.is_only_turn(turn):
            sent_headers[headers.ONLY_TURN] = "true"
        if not turn.may_wait:
            sent_headers[headers.NO_WAIT] = "true"
        self.keys.note_sent(turn, sent_headers)

        def on_first_token() -> None:
            turn.family.is_admitted = True
            if hint.on_first_token:
                hint.on_first_token()

        url = self.server.url_of(self.prompt_format.api.path)
        exchange = await self.client.generate(url, body, sent_headers, on_first_token)
        if hint.on_end:
            written_tokens = exchange.output_tokens or output_tokens
            hint.on_end(None if exchange.error else written_tokens)
        return exchange


class Replay:
    def __init__(
        self,
        workload: Workload,
        schedule: Schedule,
        sender: Sender,
        side_calls: SideCalls,
        on_record: Callable[[Record], None],
    ) -> None:
        self.sent_count = 0
        self._pacing = workload.pacing
        self._max_retries = workload.max_retries
        self._schedule = schedule
        self._sender = sender
        self._side_calls = side_calls
        self._on_record = on_record
        prompts = PromptTree(workload.trace, sender.salt)
        self._prompts_of = cache(lambda round_number: prompts.of_round(round_number) if round_number else prompts)
        limit = self._pacing.most_in_flight
        self._slots: AbstractAsyncContextManager[None] = asyncio.Semaphore(limit) if limit else nullcontext()
        self._started_s = time.monotonic()

    @property
    def elapsed_s(self) -> float:
        return time.monotonic() - self._started_s

    async def run(self) -> None:
        openings = self._schedule.start()
        self._started_s = time.monotonic()
        async with asyncio.TaskGroup() as tasks:
            for turn in openings:
                await self._sleep_until(turn.due_s)
                tasks.create_task(self._play(turn, tasks))

    async def _play(self, turn: DueTurn, tasks: asyncio.TaskGroup) -> None:
        await self._sleep_until(turn.due_s)
        prompts = self._prompts_of(turn.family.round_number)
        async with self._slots:
            if not self._schedule.is_wanted(turn):
                self._schedule.end(turn, self.elapsed_s)
                return
            if self._pacing.time_scale is None:
                # Unpaced, there is no schedule to fall behind: the limit is the load.
                turn.due_s = self.elapsed_s
            if title_call := self._side_calls.before(turn):
                tasks.create_task(self._send_on_the_side(title_call, turn))
                # It goes out first.
                await asyncio.sleep(0)
            self.sent_count += 1
            exchange = await self._send_until_let_in(turn, prompts.pieces(turn.request))
        successors = self._schedule.end(turn, exchange.ended_s - self._started_s)
        if self._schedule.is_wanted(turn) and (side_call := self._side_calls.after(turn)):
            tasks.create_task(self._send_on_the_side(side_call, turn))
        if self._schedule.is_continued(turn.request):
            prompts.note_answer(turn.request.request_id, self._sender.prompt_format.answer_in(exchange))
        if self._schedule.is_recorded(turn):
            self._on_record(self._record(turn, exchange, prompts))
        for successor in successors:
            tasks.create_task(self._play(successor, tasks))

    async def _send_until_let_in(self, turn: DueTurn, pieces: list[tuple[PromptPart, int]]) -> Exchange:
        """Returns the last exchange, with times that count from the first."""
        schedule = self._schedule
        while True:
            schedule.note_sent(turn)
            exchange = await self._sender.send(turn, pieces, turn.request.output_length)
            turn.attempts.note_sent(exchange.sent_s - self._started_s)
            retry_after_s = exchange.retry_after_s
            if retry_after_s is None:
                schedule.note_answered(turn, exchange.held_s or 0.0, has_failed=exchange.error is not None)
                break
            if not schedule.note_refused(turn, retry_after_s, exchange.ended_s - self._started_s):
                break
            await asyncio.sleep(retry_after_s)
            if not schedule.is_wanted(turn):
                turn.attempts.give_up(exchange.ended_s - self._started_s)
                break
        exchange.sent_s = self._started_s + turn.attempts.first_sent_s
        return exchange

    async def _sleep_until(self, due_s: float) -> None:
        # Even a sleep of nothing would let answers be read between the requests of one burst.
        if due_s > self.elapsed_s:
            await asyncio.sleep(due_s - self.elapsed_s)

    async def _send_on_the_side(self, call: SideCall, turn: DueTurn) -> None:
        """No turn waits for a side call or for its slot, so it only adds load. It counts if its turn does."""
        is_counted = turn.due_s >= self._pacing.recorded_from_s
        if is_counted:
            self._side_calls.sent_count += 1
        attempts = Attempts(self._max_retries)
        while True:
            exchange = await self._sender.send(turn, call.pieces, call.output_length)
            attempts.note_sent(exchange.sent_s)
            retry_after_s = exchange.retry_after_s
            if retry_after_s is None or not attempts.note_refused(retry_after_s, exchange.ended_s):
                break
            await asyncio.sleep(retry_after_s)
            if not self._schedule.is_wanted(turn):
                break
        is_cut_short = exchange.output_tokens is not None and exchange.output_tokens < call.output_length
        if is_counted and (exchange.error or is_cut_short):
            self._side_calls.failed_count += 1

    def _record(self, turn: DueTurn, exchange: Exchange, prompts: PromptTree) -> Record:
        record = self._schedule.record_of(turn)
        is_wait_known = exchange.held_s is not None or record.has_waited
        return replace(
            record,
            route=exchange.headers.get(headers.ROUTE),
            reason=exchange.headers.get(headers.REASON),
            worker=exchange.headers.get(headers.WORKER),
            prefill_worker=exchange.headers.get(headers.PREFILL_WORKER),
            source_worker=exchange.headers.get(headers.SOURCE_WORKER),
            carried_tokens=None if turn.is_cut_off else prompts.carried_tokens(turn.request),
            prompt_tokens=exchange.prompt_tokens,
            output_tokens=exchange.output_tokens,
            cached_tokens=exchange.cached_tokens,
            waited_s=record.waited_s if is_wait_known else None,
            ttft_s=exchange.ttft_s,
            time_to_content_s=exchange.time_to_content_s,
            tpot_s=exchange.tpot_s,
            longest_chunk_gap_s=exchange.longest_chunk_gap_s,
            latency_s=exchange.latency_s,
            latency_from_schedule_s=record.lateness_s + exchange.latency_s,
            legs=exchange.report.legs if exchange.report else None,
            error=exchange.error,
        )
