"""One replay, written down as it goes. An interrupted one keeps its records, and a summary marked partial."""

import asyncio
import time
from collections import Counter
from collections.abc import Awaitable, Callable
from contextlib import ExitStack
from dataclasses import asdict, dataclass
from pathlib import Path
from typing import Any, NoReturn

from warmturn.common.errors import require
from warmturn.common.files import line_writer, write_json
from warmturn.common.heap import heap_frozen
from warmturn.measure.chat_prompts import measure_chat_costs
from warmturn.measure.client import Client
from warmturn.measure.hints import Hinter, TargetWorkerHints, marking_only_turns, no_hint, routing_key, session_hint
from warmturn.measure.pools import PoolPoller
from warmturn.measure.prompts import IdPrompts
from warmturn.measure.records import Heartbeat, Record, Run, Summary, summary_path
from warmturn.measure.replay import Replay, Sender
from warmturn.measure.servers import Server, describe_server
from warmturn.measure.settings import ClientSettings, LoadSettings, TargetSettings
from warmturn.measure.summary import MAX_LATENESS_S, summarise
from warmturn.measure.workload import Workload, run_settings
from warmturn.report.progress import note, progress
from warmturn.routing.settings import RoutingSettings

_HEARTBEAT_FILE = "replay-progress.jsonl"
_POOL_FILE = "d-pool-timeseries.jsonl"


@dataclass(frozen=True, kw_only=True)
class Recording:
    label: str
    output: Path
    workload: Workload
    load: LoadSettings
    sending: ClientSettings
    targets: TargetSettings
    request_timeout_s: float
    salt: int
    # For the parts that the replayer can play: the oracle, and the policy under `--header-mode target-worker`.
    routing: RoutingSettings
    # A router of ours says itself how many workers it has.
    worker_count: int | None = None
    # Whatever else made the run, for the summary.
    settings: dict[str, Any]

    async def play(self, url: str, model_name: str | None = None, api_key: str | None = None) -> Run:
        require(self.output.name not in (_HEARTBEAT_FILE, _POOL_FILE), f"replay itself writes {self.output.name}")
        idle_timeout_s = self.sending.stream_idle_timeout_s if self.sending.stream else None
        async with Client(self.request_timeout_s, idle_timeout_s, api_key) as client:
            server = await describe_server(client, url, model_name)
            require(
                bool(server.model.warmturn)
                or self.targets.slo_ttft_prefill_factor in (0, TargetSettings.slo_ttft_prefill_factor),
                "--slo-ttft-prefill-factor needs the ideal prefill time, which is known only for built-in workers",
            )
            self._warn_of_long_turns(server)
            sender, poller = await self._sender(client, server), await self._poller(client, server)
            records: list[Record] = []
            with line_writer(self.output) as write_line:
                is_partial = True
                # This one stays if the process is killed.
                write_json(summary_path(self.output), self._summary(records, server, is_partial))
                try:
                    await self._record(sender, poller, records, write_line)
                    is_partial = False
                finally:
                    summary = self._summary(records, server, is_partial)
                    write_json(summary_path(self.output), summary)
        return Run(summary, records)

    async def _record(
        self, sender: Sender, poller: PoolPoller | None, records: list[Record], write_line: Callable[[object], None]
    ) -> None:
        def keep(record: Record) -> None:
            write_line(record)
            records.append(record)
            show(record.error is not None)

        async def beat() -> None:
            write_beat(pulse.take(replay))

        async def poll() -> None:
            for sample in await poller.poll(replay.elapsed_s) if poller else ():
                write_sample(sample)

        request_count = len(self.workload.trace.requests)
        replay, pulse = Replay(self.workload, sender, keep), _Pulse(records, request_count)
        with ExitStack() as stack:
            show = stack.enter_context(progress(self.label, request_count, "turns"))
            stack.enter_context(heap_frozen())
            periodic: dict[Callable[[], Awaitable[None]], float] = {}
            if self.sending.progress_interval_s:
                write_beat = stack.enter_context(line_writer(self.output.with_name(_HEARTBEAT_FILE)))
                stack.callback(lambda: write_beat(pulse.take(replay)))
                periodic[beat] = self.sending.progress_interval_s
            if poller:
                write_sample = stack.enter_context(line_writer(self.output.with_name(_POOL_FILE)))
                periodic[poll] = self.sending.pool_poll_interval_s
            async with asyncio.TaskGroup() as tasks:
                watchers = [tasks.create_task(_every(interval_s, work)) for work, interval_s in periodic.items()]
                await replay.run()
                for watcher in watchers:
                    watcher.cancel()

    async def _sender(self, client: Client, server: Server) -> Sender:
        hinter, as_chat = self._hinter(server), self.sending.prompt_format == "chat"
        if self.routing.kvcache_seed_only_multiturn_sessions:
            turns = Counter(routing_key(each.session_id, self.salt) for each in self.workload.trace.requests)
            hinter = marking_only_turns(hinter, {key for key, count in turns.items() if count == 1})
        prompts = await measure_chat_costs(client, server, self.salt) if as_chat else IdPrompts(server.vocab_size)
        stream = self.sending.stream
        return Sender(client=client, server=server, prompt_format=prompts, hinter=hinter, stream=stream, salt=self.salt)

    def _hinter(self, server: Server) -> Hinter:
        mode, has_sessions = self.sending.header_mode, self.workload.trace.origin.sessions != "unknown"
        if mode != "target-worker":
            return session_hint if mode == "routing-key" or (mode == "auto" and has_sessions) else no_hint
        ours = [worker.profile for worker in server.workers if worker.target_index is not None]
        require(
            bool(ours or self.worker_count),
            f"--header-mode target-worker: give the number of workers behind {server.url} with --direct-workers",
        )
        capacities = [each.capacity_tokens if each else None for each in ours or [None] * (self.worker_count or 0)]
        return TargetWorkerHints(capacities, self.routing)

    async def _poller(self, client: Client, server: Server) -> PoolPoller | None:
        if not self.sending.pool_poll_interval_s:
            return None
        names = {routing_key(each.session_id, self.salt): each.session_id for each in self.workload.trace.requests}
        poller = PoolPoller(client, server, None if self.sending.pool_poll_no_sessions else names)
        await poller.require_answers()
        return poller

    def _warn_of_long_turns(self, server: Server) -> None:
        context = server.model.max_model_len
        lengths = [request.input_length + request.output_length for request in self.workload.trace.requests]
        if context and max(lengths) > context:
            too_long = sum(length > context for length in lengths)
            note(f"{too_long} turns are longer than the server's {context} tokens. A lower --length-scale would fit.")

    def _summary(self, records: list[Record], server: Server, is_partial: bool) -> Summary:
        stated = self.settings | asdict(self.sending) | {"model": server.model.id, "salt": self.salt}
        return summarise(
            records,
            label=self.label,
            partial=is_partial,
            targets=self.targets,
            workers=server.workers,
            settings=run_settings(self.workload, self.load, self.targets, stated),
            versions=server.versions,
        )


class _Pulse:
    """The heartbeat's view of a run, which also warns as soon as the client is behind."""

    def __init__(self, records: list[Record], request_count: int) -> None:
        self._records = records
        self._request_count = request_count
        self._seen = self._failed = 0

    def take(self, replay: Replay) -> Heartbeat:
        recent, self._seen = self._records[self._seen :], len(self._records)
        self._failed += sum(record.error is not None for record in recent)
        lateness_s = max((record.lateness_s for record in recent), default=None)
        if lateness_s and lateness_s > 10 * MAX_LATENESS_S:
            note(f"Requests are going out up to {lateness_s:.1f} s late.")
        return Heartbeat(
            elapsed_s=replay.elapsed_s,
            t_unix=time.time(),
            requests=self._request_count,
            sent=replay.sent_count,
            finished=self._seen,
            failed=self._failed,
            recent_lateness_s=lateness_s,
        )


async def _every(interval_s: float, work: Callable[[], Awaitable[None]]) -> NoReturn:
    while True:
        await asyncio.gather(work(), asyncio.sleep(interval_s))
