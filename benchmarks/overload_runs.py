"""The simulated runs behind overload.py: what one is, how it is carried out, and how none is done twice."""

import time
from collections import Counter
from collections.abc import Callable, Iterable, Iterator
from contextlib import contextmanager
from dataclasses import dataclass, replace
from enum import StrEnum
from pathlib import Path
from sys import stderr

import msgspec
import xxhash
from policy_study import COLO, ENTRIES, GPUS, Setting, fleet_of, only_families
from published_gates.base import Budget, InsideKnowledge

from warmturn.common.files import write_json
from warmturn.common.processes import process_pool
from warmturn.jobs.simulated.simulate import FleetModelRun
from warmturn.measure.records import Record, Waits
from warmturn.measure.settings import LoadSettings, TargetSettings
from warmturn.measure.summary import is_good
from warmturn.measure.workload import Workload, prepare_workload
from warmturn.routing.turn import Turn
from warmturn.sim.capacity import LoadTest
from warmturn.sim.fleet import FleetModel
from warmturn.sim.warm_up import settled_after_s
from warmturn.trace.model import Trace
from warmturn.trace.steady import name_in_trace

STEADY_S = 2400
# In the measured time.
EVENT_STARTS_S = 600
LOST_WORKERS = 2
BURST_S = 600
BURST_TIMES = 5
BURST_PREFIX = "burst-"

_TARGETS = TargetSettings()
# The sessions of a burst must not be those of any seed's own load.
_BURST_SEED_OFFSET = 1000


@dataclass(frozen=True)
class Conditions:
    host_tiers: int = 4
    max_think_s: float | None = 300.0
    workers: int = GPUS
    # Its load is a number of agents, and not sessions an hour.
    is_closed_loop: bool = False


class Product(StrEnum):
    UNGATED = "No gate"
    GATED = "Our gate"


@dataclass(frozen=True)
class Baseline:
    rules: Budget
    # With our pull and drop. As published, a session that lands on another worker is computed afresh.
    pulls: bool = False


class Event(StrEnum):
    LOSS = "loss"
    BURST = "burst"


@dataclass(frozen=True)
class Experiment:
    conditions: Conditions
    load: float
    gate: Product | Baseline = Product.UNGATED
    event: Event | None = None


@dataclass(frozen=True)
class OverloadJob:
    experiment: Experiment
    seed: int

    @property
    def effort(self) -> float:
        """Only to order runs by. Recorded pauses need a long warm-up, and no host tier allows few turns."""
        conditions = self.experiment.conditions
        return self.experiment.load * (3 if conditions.max_think_s is None else 1) * min(conditions.host_tiers + 1, 4)


class Figures(msgspec.Struct, frozen=True):
    """Of one run. All but the last are its summary's."""

    goodput_rps: float
    attainment: float
    good_prompt_tokens: float | None
    waits: Waits
    # Good turns a second, by the minute in which they were first sent.
    goodput_by_minute: list[float]


def run_job(trace: Trace, job: OverloadJob) -> Figures:
    experiment = job.experiment
    fleet = fleet_for(trace, experiment)
    load = load_for(trace, job, fleet)
    workload = prepare_workload(trace, load, fleet.context_tokens)
    if experiment.event is Event.BURST:
        workload = with_burst(workload, trace, load, fleet.context_tokens)
    if isinstance(experiment.gate, Baseline):
        knowledge = InsideKnowledge(
            is_last_turn=last_turns_of(workload),
            end_s=workload.pacing.end_s,
            step_times=fleet.workers[0].profile.step_times,
            waiting_requests=lambda name: run.simulation.gateway.workers[name].scheduler.load().waiting_requests,
        )
        fleet = replace(fleet, new_gate=lambda router: experiment.gate.rules.new_gate(router, knowledge))

    run = FleetModelRun(trace, fleet, load, _TARGETS, label="overload", workload=workload)
    if experiment.event is Event.LOSS:
        lost_s = workload.pacing.recorded_from_s + EVENT_STARTS_S
        for worker in fleet.workers[-LOST_WORKERS:]:
            run.simulation.events.at(lost_s, run.simulation.gateway.lose, worker.spec.name)
    result = run.run()
    summary = result.summary
    return Figures(
        goodput_rps=summary.goodput_rps,
        attainment=summary.attainment,
        good_prompt_tokens=summary.good_prompt_tokens,
        waits=summary.waits,
        goodput_by_minute=_goodput_by_minute(result.records),
    )


def fleet_for(trace: Trace, experiment: Experiment) -> FleetModel:
    gate = experiment.gate
    entry = ENTRIES["cost"]
    if isinstance(gate, Baseline) and not gate.pulls:
        entry = replace(entry, mechanism=COLO)
    setting = Setting(guess=0, entries={}, host_tiers=experiment.conditions.host_tiers)
    fleet = fleet_of(entry, setting, LoadTest(trace, LoadSettings(), _TARGETS))
    routing = replace(fleet.routing, gate=gate is not Product.UNGATED)
    return replace(fleet, workers=fleet.workers[: experiment.conditions.workers], routing=routing)


def load_for(trace: Trace, job: OverloadJob, fleet: FleetModel) -> LoadSettings:
    conditions = job.experiment.conditions
    load = LoadSettings(
        session_rate=None if conditions.is_closed_loop else job.experiment.load,
        agents=round(job.experiment.load) if conditions.is_closed_loop else None,
        steady_s=STEADY_S,
        max_think_s=conditions.max_think_s,
        leave_out_too_long=True,
        seed=job.seed,
    )
    return replace(load, warm_up_s=settled_after_s(trace, load, fleet))


def with_burst(workload: Workload, trace: Trace, load: LoadSettings, context_tokens: int) -> Workload:
    """More sessions arrive for a while, and then go on like any others."""
    starts_s = workload.pacing.recorded_from_s + EVENT_STARTS_S
    extra_load = replace(
        load,
        session_rate=(BURST_TIMES - 1) * load.session_rate,
        warm_up_s=0.0,
        steady_s=workload.pacing.end_s - starts_s,
        seed=load.seed + _BURST_SEED_OFFSET,
    )
    return with_newcomers(workload, prepare_workload(trace, extra_load, context_tokens).trace, starts_s, BURST_S)


def with_newcomers(workload: Workload, extra: Trace, starts_s: float, lasts_s: float) -> Workload:
    """Those sessions of `extra` that begin within `lasts_s`, with `BURST_PREFIX` before their names."""
    new_families = [family for family in extra.families() if family[0].request_id not in extra.under_way]
    burst = only_families(extra, [family for family in new_families if family[0].arrival_s < lasts_s])
    requests = [
        msgspec.structs.replace(
            request,
            request_id=f"{BURST_PREFIX}{request.request_id}",
            session_id=f"{BURST_PREFIX}{request.session_id}",
            after=request.after and f"{BURST_PREFIX}{request.after}",
            shares_with=request.shares_with and f"{BURST_PREFIX}{request.shares_with}",
            arrival_s=starts_s + request.arrival_s,
        )
        for request in burst.requests
    ]
    return replace(workload, trace=replace(workload.trace, requests=workload.trace.requests + requests))


def last_turns_of(workload: Workload) -> Callable[[Turn], bool]:
    """A gate is not told which request a turn is, so a session's last is known by its lengths."""
    lengths = {each.session_id: (each.input_length, each.output_length) for each in workload.trace.requests}

    def is_last_turn(turn: Turn) -> bool:
        name = turn.conversation.session.name
        session = name_in_trace(name) if workload.loop else name
        return lengths[session] == (turn.prompt.tokens, turn.prompt.max_output_tokens)

    return is_last_turn


def _goodput_by_minute(records: list[Record]) -> list[float]:
    good_turns = Counter(record.sent_s // 60 for record in records if is_good(record, _TARGETS))
    return [good_turns[minute] / 60 for minute in range(STEADY_S // 60)]


class Results:
    """Each experiment's figures, by seed."""

    def __init__(self, map_jobs, seed_count: int, cache: Path | None) -> None:
        self.seed_count = seed_count
        self._map_jobs = map_jobs
        self._cache = cache
        self._figures: dict[OverloadJob, Figures] = {}

    def __getitem__(self, experiment: Experiment) -> list[Figures]:
        return [self._figures[OverloadJob(experiment, seed)] for seed in range(self.seed_count)]

    def on_first_seed(self, experiment: Experiment) -> Figures:
        return self._figures[OverloadJob(experiment, 0)]

    def obtain(self, experiments: Iterable[Experiment], first_seed_only: bool = False) -> None:
        seeds = range(1 if first_seed_only else self.seed_count)
        jobs = dict.fromkeys(OverloadJob(experiment, seed) for experiment in experiments for seed in seeds)
        for job in jobs:
            path = self._path(job)
            if job not in self._figures and path and path.exists():
                self._figures[job] = msgspec.json.decode(path.read_bytes(), type=Figures)
        missing = sorted((job for job in jobs if job not in self._figures), key=lambda job: -job.effort)
        for number, (job, (figures, cpu_s)) in enumerate(zip(missing, self._map_jobs(missing), strict=True), 1):
            self._figures[job] = figures
            if path := self._path(job):
                write_json(path, figures)
            print(f"{number} of {len(missing)}, in {cpu_s:.0f} s: {_in_words(job, figures)}", file=stderr, flush=True)

    def _path(self, job: OverloadJob) -> Path | None:
        """Our gate's runs are never kept, since it is what changes."""
        if self._cache is None or job.experiment.gate is Product.GATED:
            return None
        return self._cache / f"{xxhash.xxh3_64_hexdigest(repr(job).encode())}.json"


@contextmanager
def results_for(trace: Trace, seed_count: int, process_count: int | None, cache: Path | None) -> Iterator[Results]:
    if cache:
        cache /= xxhash.xxh3_64_hexdigest(msgspec.msgpack.encode([trace.requests, STEADY_S]))
        cache.mkdir(parents=True, exist_ok=True)
    with process_pool(_run_timed, trace, process_count) as map_jobs:
        yield Results(map_jobs, seed_count, cache)


def _run_timed(trace: Trace, job: OverloadJob) -> tuple[Figures, float]:
    started_s = time.process_time()
    figures = run_job(trace, job)
    return figures, time.process_time() - started_s


def _in_words(job: OverloadJob, figures: Figures) -> str:
    experiment = job.experiment
    event = f" with a {experiment.event}" if experiment.event else ""
    return (
        f"{figures.goodput_rps:.2f} good turns/s, {figures.attainment:.1%} on target. "
        f"{experiment.gate} at {experiment.load:g}{event}, seed {job.seed}, {experiment.conditions}"
    )
