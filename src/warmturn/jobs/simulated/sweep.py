"""`simulate` for every combination of some flags' values, on all cores."""

import math
import pickle
import secrets
import sys
from collections.abc import Iterable, Iterator, Mapping
from concurrent.futures.process import BrokenProcessPool
from contextlib import contextmanager
from dataclasses import dataclass, replace
from itertools import product
from pathlib import Path
from typing import Any

import msgspec

from warmturn.common.errors import RunError, UsageError, flag_name, require
from warmturn.common.masking import with_keys_masked
from warmturn.common.processes import process_pool
from warmturn.jobs.lifetime import new_run_folder
from warmturn.jobs.simulated.scenario import Scenario, option_name, scenario_of
from warmturn.jobs.simulated.simulate import (
    SimulatedRun,
    note_simultaneous_starts,
    require_disk_for_its_speed,
    trace_to_simulate,
)
from warmturn.measure.records import Run
from warmturn.measure.stored import save_run
from warmturn.measure.sweeps import SEED, SWEEP_ID, VARIED, Value, describe
from warmturn.modelling.fleet_model import model_fleet
from warmturn.report.page import write_page
from warmturn.report.progress import note, progress
from warmturn.report.section import NOT_MEASURED, format_share
from warmturn.report.spreadsheet import write_csv
from warmturn.routing.policies.catalogue import ENLISTED, OwnPolicy
from warmturn.trace.load import require_runs_outside_trace
from warmturn.trace.model import Trace
from warmturn.worker.settings import BLOCK_TOKENS

MAX_RUNS = 10_000
PAGE_NAME = "report.html"
TABLE_NAME = "report.csv"

_DEFAULT_SEEDS = 3


@dataclass(frozen=True)
class _SweepJob:
    scenario: Scenario
    varied: dict[str, Value]


@dataclass(frozen=True)
class _SharedInputs:
    # By path. A trace that a program passed is under None. Where there is none, each seed generates its own.
    traces: dict[Path | None, Trace]
    policies: dict[str, OwnPolicy]
    sweep_id: str


class SweepRuns:
    """Making one checks every combination's flags and fleet, so that a mistake does not wait for its turn."""

    def __init__(
        self,
        options: Mapping[str, Any],
        vary: Mapping[str, Iterable[Any]],
        seed_count: int | None,
        trace: Trace | None = None,
    ) -> None:
        fixed = {option_name(name): value for name, value in options.items() if value is not None}
        values = _values_to_vary(fixed, vary, seed_count)
        self.jobs = _jobs_of(fixed, values)
        require_disk_for_its_speed([job.scenario.fleet for job in self.jobs])
        paths = dict.fromkeys(job.scenario.settings.trace for job in self.jobs)
        traces: dict[Path | None, Trace] = {path: trace_to_simulate(path, 0) for path in paths if path}
        names = {job.scenario.fleet.routing.policy_name for job in self.jobs}
        policies = {name: ENLISTED[name] for name in names & ENLISTED.keys()}
        if trace is not None:
            traces[None] = trace
        self.shared = _SharedInputs(traces, policies, secrets.token_hex(8))

    @contextmanager
    def run(self, process_count: int | None) -> Iterator[Iterator[Run]]:
        """Gives the runs in order, each as it ends."""
        if not _can_be_sent_to_processes(self.shared.policies):
            process_count = 1
        try:
            with process_pool(_simulate, self.shared, process_count) as run_all:
                yield run_all(self.jobs)
        except BrokenProcessPool as error:
            raise RunError(
                "a simulating process died: if memory ran out, lower --jobs. "
                'A program must call sweep under `if __name__ == "__main__"`'
            ) from error


def sweep_to_files(sweep: SweepRuns, process_count: int | None, output_root: Path) -> tuple[list[Run], Path]:
    """Each run is stored as it ends, so that `report` can read an interrupted sweep."""
    for path in filter(None, sweep.shared.traces):
        require_runs_outside_trace(output_root, path)
    first = sweep.jobs[0].scenario
    note_simultaneous_starts(_trace_of(sweep.shared, first), first.load)
    folder = new_run_folder(output_root)
    count = len(sweep.jobs)
    runs: list[Run] = []
    try:
        with progress("sweep", count, "runs") as step, sweep.run(process_count) as results:
            for number, run in enumerate(results, 1):
                save_run(run, folder / f"run-{number:0{len(str(count))}}" / "metrics.jsonl")
                runs.append(run)
                step(False)
                share = NOT_MEASURED if run.summary.attainment is None else format_share(run.summary.attainment)
                note(f"{number}/{count} {run.summary.label}: {share} of turns on target")
    except BaseException:
        if runs:
            note(f"The {len(runs)} finished runs are in {folder}, which `report` reads.")
        elif not any(folder.iterdir()):
            folder.rmdir()
        raise
    write_page(runs, [], folder / PAGE_NAME)
    write_csv(runs, [], folder / TABLE_NAME)
    return runs, folder


def _values_to_vary(
    fixed: dict[str, Any], vary: Mapping[str, Iterable[Any]], seed_count: int | None
) -> dict[str, list[Any]]:
    """The seed comes last, so that a point's runs follow each other."""
    values: dict[str, list[Any]] = {}
    for flag, listed in vary.items():
        name = option_name(flag)
        is_list = isinstance(listed, Iterable) and not isinstance(listed, str | Mapping)
        require(is_list, f"{flag_name(name)} is varied over a list of values")
        require(name not in fixed, f"{flag_name(name)} is both given and varied: leave one of them out")
        values.setdefault(name, []).extend(listed)
        require(bool(values[name]), f"{flag_name(name)} is varied over no values: give at least one")
    require("label" not in fixed and "label" not in values, "a sweep names its runs by what varied: leave out --label")
    require(None not in values.get("mechanism", ()), "name every --mechanism to vary")
    require(SEED not in values or seed_count is None, "--seeds excludes varying --seed: leave one of them out")
    seed_count = seed_count or _DEFAULT_SEEDS
    run_count = math.prod(map(len, values.values()))
    if SEED not in values:
        run_count *= seed_count
    require(
        run_count <= MAX_RUNS, f"--vary and --seeds make {run_count:,} runs, and the most is {MAX_RUNS:,}: give fewer"
    )
    if SEED in values:
        seeds = values.pop(SEED)
    else:
        first_seed = scenario_of({SEED: fixed.get(SEED)}).load.seed
        seeds = list(range(first_seed, first_seed + seed_count))
    return values | {SEED: seeds}


def _jobs_of(fixed: dict[str, Any], values: dict[str, list[Any]]) -> list[_SweepJob]:
    jobs: dict[str, _SweepJob] = {}
    checked_fleets: set[str] = set()
    for combination in product(*values.values()):
        chosen = dict(zip(values, combination, strict=True))
        with _naming_run(describe(with_keys_masked(chosen.items()))):
            scenario = scenario_of(fixed | chosen, values.get("mechanism", ()))
            fleet = scenario.fleet
            if repr(fleet) not in checked_fleets:
                model_fleet(fleet, fleet.routing.only_mechanism(), BLOCK_TOKENS)
                checked_fleets.add(repr(fleet))
        varied = with_keys_masked((name, scenario.options.get(name)) for name in values)
        label = describe(varied)
        require(label not in jobs, f"--vary: a value is listed twice, so two runs would be {label}: give it once")
        jobs[label] = _SweepJob(replace(scenario, settings=replace(scenario.settings, label=label)), varied)
    return list(jobs.values())


@contextmanager
def _naming_run(label: str) -> Iterator[None]:
    try:
        yield
    except UsageError as error:
        raise UsageError(f"{error} (with {label})") from error


def _can_be_sent_to_processes(policies: dict[str, OwnPolicy]) -> bool:
    """Another process cannot import a class that was defined in a function or a notebook."""
    is_interactive = not Path(getattr(sys.modules["__main__"], "__file__", "")).is_file()
    if is_interactive and any(each.__module__ == "__main__" for each in policies.values()):
        return False
    try:
        pickle.dumps(policies)
    except (pickle.PicklingError, AttributeError, TypeError):
        return False
    return True


def _trace_of(shared: _SharedInputs, scenario: Scenario) -> Trace:
    trace = shared.traces.get(scenario.settings.trace)
    return trace_to_simulate(None, scenario.load.seed) if trace is None else trace


def _simulate(shared: _SharedInputs, job: _SweepJob) -> Run:
    ENLISTED.update(shared.policies)
    scenario = job.scenario
    with _naming_run(describe(job.varied)):
        trace = _trace_of(shared, scenario)
        run = SimulatedRun(trace, scenario.settings, scenario.fleet, scenario.load, scenario.targets).run()
    settings = run.summary.settings | {VARIED: job.varied, SWEEP_ID: shared.sweep_id}
    return Run(msgspec.structs.replace(run.summary, settings=settings), run.records)
