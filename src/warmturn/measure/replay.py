"""Sending a workload to a server. A turn waits for its predecessor, and carries what the server really said."""

import asyncio
import time
from collections import defaultdict
from collections.abc import Callable
from contextlib import AbstractAsyncContextManager, nullcontext
from urllib.parse import quote

import aiohttp
import msgspec

from warmturn.cost.steps import prefill_seconds
from warmturn.measure.client import Exchange, complete
from warmturn.measure.prompts import PromptMaker
from warmturn.measure.records import Record
from warmturn.measure.servers import Server
from warmturn.measure.settings import LoadSettings
from warmturn.measure.workload import Workload
from warmturn.trace.model import Request
from warmturn.wire import headers


class Replay:
    def __init__(
        self,
        workload: Workload,
        server: Server,
        load: LoadSettings,
        timeout_s: float,
        salt: int,
        on_record: Callable[[Record], None],
    ) -> None:
        self._workload = workload
        self._server = server
        self._load = load
        self._salt = salt
        self._on_record = on_record
        self._profile = server.model.warmturn
        self._prompts = PromptMaker(workload.trace, salt, self._profile.vocab_size if self._profile else None)
        self._reusable_tokens = workload.trace.reusable_tokens()
        self._timeout = aiohttp.ClientTimeout(
            total=timeout_s, sock_read=load.stream_idle_timeout_s if load.stream else None
        )
        limit = load.most_in_flight
        self._slots: AbstractAsyncContextManager[None] = asyncio.Semaphore(limit) if limit else nullcontext()
        self._successors: defaultdict[str | None, list[Request]] = defaultdict(list)
        for request in workload.trace.requests:
            self._successors[request.after].append(request)
        self._started_s = 0.0

    async def run(self, http: aiohttp.ClientSession) -> None:
        self._started_s = time.monotonic()
        async with asyncio.TaskGroup() as tasks:
            for request in sorted(self._successors[None], key=lambda request: request.arrival_s):
                due_s = self._workload.pacing.due_s(request, 0.0)
                await self._sleep_until(due_s)
                tasks.create_task(self._play(request, due_s, http, tasks))

    async def _play(
        self, request: Request, due_s: float, http: aiohttp.ClientSession, tasks: asyncio.TaskGroup
    ) -> None:
        await self._sleep_until(due_s)
        async with self._slots:
            # Unpaced, there is no schedule to fall behind: the limit is the load.
            due_s = due_s if self._load.pace else time.monotonic() - self._started_s
            session = {headers.ROUTING_KEY: quote(f"{self._salt:x}/{request.session_id}")}
            exchange = await complete(http, self._server.url, self._body(request), session, self._timeout)
        answered_s = time.monotonic() - self._started_s
        self._prompts.note_answer(request.request_id, exchange.token_ids)
        self._on_record(self._record(request, exchange, due_s))
        for successor in self._successors[request.request_id]:
            tasks.create_task(self._play(successor, self._workload.pacing.due_s(successor, answered_s), http, tasks))

    async def _sleep_until(self, run_time_s: float) -> None:
        await asyncio.sleep(self._started_s + run_time_s - time.monotonic())

    def _body(self, request: Request) -> bytes:
        streaming = {"stream": True, "stream_options": {"include_usage": True}} if self._load.stream else {}
        return msgspec.json.encode(
            {
                "model": self._server.model.id,
                "prompt": self._prompts.prompt(request).tolist(),
                "max_tokens": request.output_length,
                "temperature": 0,
                "ignore_eos": True,
                "return_token_ids": True,
                **streaming,
            }
        )

    def _record(self, request: Request, exchange: Exchange, due_s: float) -> Record:
        reusable, usage, output_tokens = (
            self._reusable_tokens[request.request_id],
            exchange.usage,
            exchange.output_tokens,
        )
        ideal_prefill_s = ttft_s = tpot_s = None
        if self._profile:
            ideal_prefill_s = prefill_seconds(
                self._profile.estimated_step_times, reusable, request.input_length - reusable
            )
        if self._load.stream and exchange.first_token_s and exchange.last_token_s:
            ttft_s = exchange.first_token_s - exchange.sent_s
            # Tokens that all came in one piece say nothing about their pace.
            if output_tokens and output_tokens > 1 and exchange.last_token_s > exchange.first_token_s:
                tpot_s = (exchange.last_token_s - exchange.first_token_s) / (output_tokens - 1)
        sent_s = exchange.sent_s - self._started_s
        return Record(
            request_id=request.request_id,
            session_id=request.session_id,
            turn=request.turn,
            route=exchange.headers.get(headers.ROUTE),
            reason=exchange.headers.get(headers.REASON),
            worker=exchange.headers.get(headers.WORKER),
            prefill_worker=exchange.headers.get(headers.PREFILL_WORKER),
            input_length=request.input_length,
            output_length=request.output_length,
            prompt_tokens=usage.prompt_tokens,
            output_tokens=output_tokens,
            cached_tokens=usage.prompt_tokens_details.cached_tokens if usage.prompt_tokens_details else None,
            ideal_cached_tokens=reusable,
            ideal_prefill_s=ideal_prefill_s,
            sent_s=sent_s,
            lateness_s=max(0.0, sent_s - due_s),
            ttft_s=ttft_s,
            tpot_s=tpot_s,
            latency_s=exchange.ended_s - exchange.sent_s if exchange.ended_s else None,
            legs=exchange.report.legs if exchange.report else None,
            error=exchange.error,
        )
