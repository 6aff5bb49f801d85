"""The flags of `simulate` as named values, which is how a program and a sweep give them."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, replace
from decimal import Decimal
from difflib import get_close_matches
from numbers import Integral, Real
from os import PathLike, fspath
from pathlib import Path
from typing import Any, get_args

from warmturn.common.errors import UsageError, flag_name, require
from warmturn.fleet.model import Fleet
from warmturn.fleet.options import field_types, settings_from
from warmturn.fleet.settings import EngineSettings, FleetSettings
from warmturn.jobs.simulated.settings import SimulateSettings
from warmturn.measure.settings import LoadSettings, TargetSettings
from warmturn.measure.sweeps import Value
from warmturn.modelling.fleet_model import fleet_to_simulate
from warmturn.routing.policies.base import Policy
from warmturn.routing.policies.catalogue import enlist
from warmturn.routing.settings import RoutingSettings, parse_mechanism
from warmturn.worker.settings import SimulatedModelSettings


@dataclass(frozen=True)
class _OwnOptions:
    """Those of `simulate` that are in no shared group."""

    trace: str | None = None
    fleet: str | None = None
    label: str | None = None
    cold_start: bool = False


_GROUPS = (
    _OwnOptions,
    SimulatedModelSettings,
    EngineSettings,
    FleetSettings,
    RoutingSettings,
    LoadSettings,
    TargetSettings,
)
_TYPES = field_types(*_GROUPS)


@dataclass(frozen=True)
class Scenario:
    """All that a simulation needs but the trace's content."""

    settings: SimulateSettings
    fleet: Fleet
    load: LoadSettings
    targets: TargetSettings
    # The options that were given, each as its flag's type.
    options: dict[str, Value]


def scenario_of(options: Mapping[str, Any], compared_mechanisms: Sequence[str] = ()) -> Scenario:
    """A flag that this run's mechanism has no use for is allowed if one of `compared_mechanisms` has."""
    given = flag_values(options)
    checked = given | {"mechanism": list(compared_mechanisms)} if compared_mechanisms else given
    groups = settings_from(checked, *_GROUPS)
    own, model, engine, host, routing, load, targets = groups
    fleet = fleet_to_simulate(own.fleet and Path(own.fleet), model, engine, host, routing)
    typed = {name: value for group in groups for name, value in vars(group).items() if name in given}
    if compared_mechanisms:
        mechanism = parse_mechanism(str(given["mechanism"]).strip().lower())
        fleet = replace(fleet, routing=fleet.routing.for_mechanisms([mechanism]))
        typed["mechanism"] = mechanism.value
    settings = SimulateSettings(trace=own.trace and Path(own.trace), label=own.label, cold_start=own.cold_start)
    return Scenario(settings, fleet, load, targets, typed)


def flag_values(options: Mapping[str, Any]) -> dict[str, Any]:
    """A program's values as a flag would give them. None is a flag that is left out."""
    return {name: _as_flag_value(name, value) for name, value in options.items() if value is not None}


def option_name(flag: str) -> str:
    name = flag.strip().lstrip("-").lower().replace("-", "_")
    if name in _TYPES:
        return name
    if name == "output":
        advice = "give --output-root for its files"
    elif closest := get_close_matches(name[:100], _TYPES, n=1, cutoff=0.8):
        advice = f"did you mean {flag_name(closest[0])}?"
    else:
        advice = "`warmturn simulate --help` lists those that it takes"
    raise UsageError(f"a sweep has no flag {flag_name(name[:100])!r}: {advice}")


def options_in(words: Sequence[str]) -> dict[str, str | bool]:
    """From a command line. Its groups cannot be parsed as they stand, since what a sweep varies is missing."""
    options: dict[str, str | bool] = {}
    remaining = iter(words)
    for word in remaining:
        require(word.startswith("--"), f"{word[:100]!r} follows no flag. Several values go in --vary NAME=A,B")
        flag, equals, attached = word.partition("=")
        is_negated = flag.startswith("--no-") and not equals
        name = option_name(flag.removeprefix("--no-") if is_negated else flag)
        require(name not in options, f"{flag} is given twice. Several values go in --vary {flag[2:]}=A,B")
        is_switch = bool in (_TYPES[name], *get_args(_TYPES[name]))
        require(is_switch or not is_negated, f"{flag_name(name)} takes a value, so there is no {flag}")
        if equals:
            options[name] = attached
        elif is_switch:
            options[name] = not is_negated
        elif (value := next(remaining, None)) is not None:
            options[name] = value
        else:
            raise UsageError(f"{flag} needs a value")
    return options


def _as_flag_value(name: str, value: Any) -> Any:
    if isinstance(value, PathLike):
        return fspath(value)
    if name == "policy" and (isinstance(value, Policy) or (isinstance(value, type) and issubclass(value, Policy))):
        return enlist(value)
    if name == "policy_weights" and isinstance(value, Mapping):
        return ",".join(f"{weight}={_without_exponent(number)}" for weight, number in value.items())
    # NumPy's numbers, as from `linspace`.
    if isinstance(value, Real) and not isinstance(value, bool):
        return int(value) if isinstance(value, Integral) else float(value)
    return value


def _without_exponent(number: object) -> str:
    return format(Decimal(repr(float(number))), "f") if isinstance(number, Real) else str(number)
