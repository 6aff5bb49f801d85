"""Traces, simulation, sweeps, plans and policies as a library. docs/python.md describes it."""

from collections.abc import Iterable, Mapping, Sequence
from dataclasses import replace
from os import PathLike, fspath
from pathlib import Path
from typing import TypeAlias

from warmturn.common.errors import RunError, UsageError, require
from warmturn.fleet.options import settings_from
from warmturn.fleet.settings import EngineSettings
from warmturn.jobs.reporting import report_runs
from warmturn.jobs.simulated.scenario import flag_values, scenario_of
from warmturn.jobs.simulated.settings import SweepSettings
from warmturn.jobs.simulated.simulate import SimulatedRun, require_disk_for_its_speed
from warmturn.jobs.simulated.sweep import SweepRuns
from warmturn.measure.records import Record, Run, Summary
from warmturn.measure.settings import LoadSettings, TargetSettings
from warmturn.measure.stored import save_run
from warmturn.plan_formats.purchase import Offer, Purchase
from warmturn.planner.candidates import fleets_to_plan
from warmturn.planner.purchase import PurchaseSearch
from warmturn.planner.settings import PlanFleetSettings, PlanModelSettings, PlanSettings, PurchaseSettings
from warmturn.routing.policies.base import Candidate, Policy, Situation, TurnEnd
from warmturn.routing.settings import RoutingSettings
from warmturn.trace import load
from warmturn.trace.model import Trace

__all__ = [
    "Candidate",
    "Offer",
    "Policy",
    "Purchase",
    "Record",
    "Run",
    "RunError",
    "Situation",
    "Summary",
    "Trace",
    "TurnEnd",
    "UsageError",
    "load_trace",
    "plan",
    "report",
    "save",
    "simulate",
    "sweep",
]

_Option: TypeAlias = str | PathLike[str] | float | bool | Mapping[str, float] | Policy | type[Policy] | None
_PLAN_GROUPS = (
    PlanSettings,
    PurchaseSettings,
    PlanModelSettings,
    EngineSettings,
    PlanFleetSettings,
    RoutingSettings,
    LoadSettings,
    TargetSettings,
)


def load_trace(path: str | PathLike[str]) -> Trace:
    """A file in any format that `profile` reads, or a folder of agents' sessions."""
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
    require_disk_for_its_speed([scenario.fleet])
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


def plan(
    trace: Trace,
    *,
    users: int | None = None,
    hardware: str | PathLike[str] | Sequence[str | PathLike[str]] = (),
    gpu_hour_price: float | Sequence[float] = (),
    write_fleet: str | PathLike[str] | None = None,
    jobs: int = 1,
    **options: str | PathLike[str] | float | bool | None,
) -> Purchase:
    """As the `plan` command, for so many users or else for the trace's busiest hour. It prints nothing."""
    output = _path(options.pop("output", None))
    fleet_file = _path(options.pop("fleet", None))
    cards = [hardware] if isinstance(hardware, str | PathLike) else hardware
    prices = gpu_hour_price if isinstance(gpu_hour_price, Sequence) else [gpu_hour_price]
    given = flag_values(options | {"users": users, "busiest_hour": users is None, "jobs": jobs})
    given |= {"hardware": [fspath(card) for card in cards], "gpu_hour_price": prices}
    settings, purchase, model, engine, host, routing, load_settings, targets = settings_from(given, *_PLAN_GROUPS)
    settings = replace(settings, output=output, write_fleet=_path(write_fleet))
    fleets = fleets_to_plan(fleet_file, settings, model, engine, host.searched(purchase), routing)
    search = PurchaseSearch(
        settings=settings, purchase=purchase, fleets=fleets, load=load_settings, targets=targets, tell=lambda _: None
    )
    return search.run(trace)


def _path(given: object) -> Path | None:
    if given is None:
        return None
    return Path(fspath(given) if isinstance(given, PathLike) else str(given))
