"""Traces, simulation and policies as a library. docs/python.md describes it."""

from os import PathLike
from pathlib import Path

from warmturn.common.errors import UsageError
from warmturn.fleet.file import describe_fleet, settings_from
from warmturn.fleet.settings import EngineSettings, FleetSettings
from warmturn.measure.records import Record, Run, Summary
from warmturn.measure.settings import LoadSettings, TargetSettings
from warmturn.routing.policies.base import Candidate, Policy, Situation
from warmturn.routing.policies.catalogue import enlist
from warmturn.routing.settings import RoutingSettings
from warmturn.runs.modelling import settle_model
from warmturn.runs.settings import SimulateSettings
from warmturn.runs.simulate import SimulatedRun
from warmturn.trace import load
from warmturn.trace.model import Trace
from warmturn.worker.settings import SimulatedModelSettings

__all__ = [
    "Candidate",
    "Policy",
    "Record",
    "Run",
    "Situation",
    "Summary",
    "Trace",
    "UsageError",
    "load_trace",
    "simulate",
]


def load_trace(path: str | PathLike[str]) -> Trace:
    """A file in any format that `profile` reads, or a folder of Claude Code sessions."""
    return load.load_trace(Path(path))


def simulate(trace: Trace, *, policy: str | type[Policy] = "cost", **options: str | float | bool | None) -> Run:
    """As the `simulate` command. `options` are the flags of its option groups, such as `direct_workers=8`."""
    given = {name: value for name, value in options.items() if value is not None}
    model, engine, host, routing, load_settings, targets = settings_from(
        given | {"policy": policy if isinstance(policy, str) else enlist(policy)},
        *(SimulatedModelSettings, EngineSettings, FleetSettings, RoutingSettings, LoadSettings, TargetSettings),
    )
    fleet = settle_model(describe_fleet(None, model, engine, host, routing, is_simulated=True))
    return SimulatedRun(settings=SimulateSettings(), fleet=fleet, load=load_settings, targets=targets).of(trace)
