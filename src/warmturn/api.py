"""Traces, simulation, sweeps and policies as a library. docs/python.md describes it."""

from collections.abc import Iterable, Mapping, Sequence
from os import PathLike
from pathlib import Path
from typing import TypeAlias

from warmturn.common.errors import UsageError, require
from warmturn.measure.records import Record, Run, Summary
from warmturn.measure.stored import save_run
from warmturn.routing.policies.base import Candidate, Policy, Situation, TurnEnd
from warmturn.runs.reporting import report_runs
from warmturn.runs.simulate import SimulatedRun
from warmturn.runs.simulate_options import scenario_of
from warmturn.runs.sweep import SweepRuns
from warmturn.runs.sweep_settings import SweepSettings
from warmturn.trace import load
from warmturn.trace.model import Trace

__all__ = [
    "Candidate",
    "Policy",
    "Record",
    "Run",
    "Situation",
    "Summary",
    "Trace",
    "TurnEnd",
    "UsageError",
    "load_trace",
    "report",
    "save",
    "simulate",
    "sweep",
]

_Option: TypeAlias = str | PathLike[str] | float | bool | Mapping[str, float] | Policy | type[Policy] | None


def load_trace(path: str | PathLike[str]) -> Trace:
    """A file in any format that `profile` reads, or a folder of Claude Code sessions."""
    return load.load_trace(Path(path))


def simulate(
    trace: Trace,
    *,
    policy: str | Policy | type[Policy] | None = None,
    fleet: str | PathLike[str] | None = None,
    **options: _Option,
) -> Run:
    """As the `simulate` command. `options` are the flags of its option groups, such as `direct_workers=8`."""
    scenario = scenario_of(options | {"policy": policy, "fleet": fleet})
    return SimulatedRun(trace, scenario.settings, scenario.fleet, scenario.load, scenario.targets).run()


def sweep(
    trace: Trace,
    vary: Mapping[str, Iterable[_Option]],
    *,
    seeds: int | None = None,
    jobs: int | None = None,
    **options: _Option,
) -> list[Run]:
    """`simulate` for every combination of `vary` and every seed. `summary.settings["varied"]` has each run's own."""
    settings = SweepSettings(seeds=seeds, jobs=jobs)
    with SweepRuns(options, vary, settings.seeds, trace).run(settings.jobs) as runs:
        return list(runs)


def save(run: Run, path: str | PathLike[str]) -> None:
    """As `simulate --output`, for the `report` and `profile` commands."""
    save_run(run, Path(path))


def report(runs: Sequence[Run], page: str | PathLike[str]) -> None:
    """As the `report` command: the page, and a CSV file beside it."""
    require(bool(runs), "a report needs at least one run")
    report_runs(runs, Path(page))
