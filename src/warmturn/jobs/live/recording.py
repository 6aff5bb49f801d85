"""One replay, written down as it goes. An interrupted one keeps its records, and a summary marked partial."""

import asyncio
import time
from collections.abc import Awaitable, Callable
from dataclasses import asdict, dataclass
from pathlib import Path
from typing import Any, NoReturn

from warmturn.common.errors import require
from warmturn.common.heap import heap_frozen
from warmturn.fleet.keys import made_up_key
from warmturn.gateway.settings import Keys
from warmturn.jobs.live.run_files import RunFiles, open_run_files
from warmturn.measure.client import Client
from warmturn.measure.context import too_long
from warmturn.measure.habits import SessionKeys, SideCalls
from warmturn.measure.hints import Hinter, TargetWorkerHints, no_hint
from warmturn.measure.pools import PoolPoller
from warmturn.measure.prompts import IdPrompts, PromptFormat
from warmturn.measure.records import Heartbeat, Record, Run, Summary, UnloadedSpeed, Unsent
from warmturn.measure.replay import Replay, Sender
from warmturn.measure.schedule import Schedule
from warmturn.measure.servers import Server, client_for_workers, describe_server
from warmturn.measure.settings import ClientSettings, LoadSettings, TargetSettings
from warmturn.measure.summary import MAX_LATENESS_S, summarise
from warmturn.measure.text_prompts import measure_text_costs
from warmturn.measure.workload import Workload, run_settings
from warmturn.modelling.ideal_prefill import IdealPrefill
from warmturn.report.progress import note, progress
from warmturn.routing.settings import RoutingSettings


@dataclass(frozen=True, kw_only=True)
class Recording:
    label: str
    output: Path
    workload: Workload
    load: LoadSettings
    sending: ClientSettings
    targets: TargetSettings
    ideal_prefill: IdealPrefill
    request_timeout_s: float
    salt: int
    # For the parts that the replayer can play: the oracle, and the policy under `--header-mode target-worker`.
    routing: RoutingSettings
    # A router of ours says itself how many workers it has.
    worker_count: int | None = None
    unloaded: UnloadedSpeed | None = None
    # Whatever else made the run, for the summary.
    settings: dict[str, Any]

    async def play(self, url: str, keys: Keys, model_name: str | None = None) -> Run:
        """The client key goes to `url`, the admin key to its /workers, and the worker key to the workers listed."""
        idle_timeout_s = self.sending.stream_idle_timeout_s if self.sending.stream else None
        async with (
            Client(self.request_timeout_s, idle_timeout_s, keys.api_key, unsent_key=keys.worker_api_key) as client,
            client_for_workers(keys) as worker_client,
        ):
            server = await describe_server(client, url, model_name, keys)
            self._warn_of_long_turns(server)
            sender = await self._sender(client, server)
            poller = await self._poller(sender, worker_client)
            records: list[Record] = []
            side_calls = SideCalls(self.workload, self.sending.habit, self.salt)
            schedule = Schedule(self.workload, self.ideal_prefill.step_times)
            with open_run_files(self.output, self.sending) as files:
                is_partial = True
                # A first summary, so that the records can be reported even if the process is killed.
                files.write_summary(self._summary(records, schedule, side_calls, server, files, is_partial))
                try:
                    await self._record(sender, schedule, side_calls, poller, records, files)
                    is_partial = False
                finally:
                    summary = self._summary(records, schedule, side_calls, server, files, is_partial)
                    files.write_summary(summary)
        return Run(summary, records)

    async def _record(
        self,
        sender: Sender,
        schedule: Schedule,
        side_calls: SideCalls,
        poller: PoolPoller | None,
        records: list[Record],
        files: RunFiles,
    ) -> None:
        def keep(record: Record) -> None:
            files.records.write(record)
            records.append(record)
            show(record.error is not None)

        async def write_beat() -> None:
            if files.write_beat:
                files.write_beat(heartbeats.take(replay))

        async def write_samples() -> None:
            assert poller and files.write_sample
            for sample in await poller.poll(replay.elapsed_s):
                files.write_sample(sample)

        request_count = self.workload.turn_count
        replay = Replay(self.workload, schedule, sender, side_calls, keep)
        heartbeats = _HeartbeatSource(records, request_count)
        chores = [(self.sending.progress_interval_s, write_beat), (self.sending.pool_poll_interval_s, write_samples)]
        with progress(self.label, request_count, "turns") as show, heap_frozen():
            try:
                async with asyncio.TaskGroup() as tasks:
                    watchers = [tasks.create_task(_every(period_s, work)) for period_s, work in chores if period_s]
                    await replay.run()
                    for watcher in watchers:
                        watcher.cancel()
            finally:
                await write_beat()

    async def _sender(self, client: Client, server: Server) -> Sender:
        trace = self.workload.trace
        are_shared = "shared-ids" in self.sending.habit
        mode = self.sending.header_mode
        if mode == "auto":
            mode = "routing-key" if trace.origin.sessions != "unknown" or are_shared else "none"
        hinter = self._target_worker_hints(server) if mode == "target-worker" else no_hint
        return Sender(
            client=client,
            server=server,
            prompt_format=await self._prompt_format(client, server),
            keys=SessionKeys(trace, self.salt, are_shared, mode),
            hinter=hinter,
            marks_only_turns=bool(self.routing.kvcache_seed_only_multiturn_sessions),
            stream=self.sending.stream,
            salt=self.salt,
        )

    async def _prompt_format(self, client: Client, server: Server) -> PromptFormat:
        if self.sending.prompt_format == "ids":
            return IdPrompts(server.vocab_size)
        return await measure_text_costs(client, server, self.sending, self.salt)

    def _target_worker_hints(self, server: Server) -> Hinter:
        ours = [worker.profile for worker in server.workers if worker.target_index is not None]
        require(
            bool(ours or self.worker_count),
            f"--header-mode target-worker: give the number of workers behind {server.url} with --direct-workers",
        )
        # Only our own workers say how much they cache.
        profiles = ours or [None] * (self.worker_count or 0)
        capacities = [profile.capacity_tokens if profile else None for profile in profiles]
        return TargetWorkerHints(capacities, self.routing)

    async def _poller(self, sender: Sender, worker_client: Client) -> PoolPoller | None:
        if not self.sending.pool_poll_interval_s:
            return None
        poller = PoolPoller(
            worker_client if sender.server.lists_workers else sender.client,
            sender.server,
            None if self.sending.pool_poll_no_sessions else sender.keys.sessions_by_name,
        )
        await poller.require_answers()
        return poller

    def _warn_of_long_turns(self, server: Server) -> None:
        context = server.context_tokens
        if context and (count := len(too_long(self.workload.trace, context))):
            note(
                f"{count} turns are longer than the server's {context} tokens, and will count as missed. "
                "A lower --length-scale would fit them, and --leave-out-too-long takes them out."
            )

    def _summary(
        self,
        records: list[Record],
        schedule: Schedule,
        side_calls: SideCalls,
        server: Server,
        files: RunFiles,
        is_partial: bool,
    ) -> Summary:
        stated = self.settings | asdict(self.sending) | files.names(is_partial)
        stated |= {"model": server.model.id, "salt": self.salt, "ideal_prefill_of": self.ideal_prefill.basis}
        if is_partial:
            unfinished = max(0, self.workload.turns_to_record - len(records))
            unsent = Unsent(sessions_left_out=schedule.sessions_left_out)
        else:
            unfinished = 0
            unsent = schedule.unsent(self.targets)
        return summarise(
            records,
            label=self.label,
            partial=is_partial,
            targets=self.targets,
            workers=server.workers,
            settings=run_settings(self.workload, self.load, self.targets, stated),
            unfinished=unfinished,
            unsent=unsent,
            measured_s=self.load.measured_s,
            left_out=self.workload.left_out,
            pauses_cut=self.workload.pauses_cut,
            side_calls=side_calls.sent_count,
            side_calls_failed=side_calls.failed_count,
            versions=server.versions,
            unloaded=self.unloaded,
        )


def keys_of_own_router(given: Keys) -> Keys:
    """For a router that lives as long as one run. Left open, it would lend keyed workers to anyone."""
    if given == Keys():
        return given
    return Keys(
        api_key=given.api_key or made_up_key(),
        admin_key=given.admin_key or made_up_key(),
        worker_api_key=given.worker_api_key,
    )


class _HeartbeatSource:
    """The heartbeat's view of a run, which also warns as soon as the client is behind."""

    def __init__(self, records: list[Record], request_count: int | None) -> None:
        self._records = records
        self._request_count = request_count
        self._seen = 0
        self._failed = 0

    def take(self, replay: Replay) -> Heartbeat:
        recent = self._records[self._seen :]
        self._seen = len(self._records)
        self._failed += sum(record.error is not None for record in recent)
        lateness_s = max((record.lateness_s for record in recent), default=None)
        if lateness_s and lateness_s > 10 * MAX_LATENESS_S:
            note(f"Requests are going out up to {lateness_s:.1f} s late.")
        return Heartbeat(
            elapsed_s=replay.elapsed_s,
            t_unix=time.time(),
            requests=self._request_count or replay.sent_count,
            sent=replay.sent_count,
            finished=self._seen,
            failed=self._failed,
            recent_lateness_s=lateness_s,
        )


async def _every(interval_s: float, work: Callable[[], Awaitable[None]]) -> NoReturn:
    while True:
        await asyncio.gather(work(), asyncio.sleep(interval_s))
