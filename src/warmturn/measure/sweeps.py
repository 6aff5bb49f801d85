"""What varied among runs, and their figures as curves over seeds."""

import statistics
from collections import defaultdict
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any, TypeAlias

from warmturn.measure.records import Summary

Value: TypeAlias = str | int | float | bool | None

# In a summary's settings: what a sweep set for this run, and which sweep that was.
VARIED = "varied"
SWEEP_ID = "sweep_id"
SEED = "seed"
# The first of these that varied is the load.
LOADS = ("session_rate", "agents", "concurrency_limit", "time_scale")

_NAMED_FIRST = ("mechanism", "policy", *LOADS, SEED)
# They name a run's own files, or follow from other settings.
_NO_CHOICES = {VARIED, SWEEP_ID, "label", "output", "workload_id", "heartbeat_file", "pool_file", "ideal_prefill_of"}
# Left to its default, it follows the load and the seed.
WARM_UP = "warm_up_s"


@dataclass(frozen=True)
class SeedMean:
    mean: float
    # The standard deviation over seeds. None for one seed.
    deviation: float | None


@dataclass(frozen=True)
class SweepPoint:
    place: Value
    # One for each seed.
    summaries: list[Summary]

    def spread(self, figure_of: Callable[[Summary], float | None]) -> SeedMean | None:
        figures = [figure for each in self.summaries if (figure := figure_of(each)) is not None]
        if not figures:
            return None
        return SeedMean(statistics.fmean(figures), statistics.stdev(figures) if len(figures) > 1 else None)


@dataclass(frozen=True)
class Sweep:
    summaries: list[Summary]
    varied: list[str]
    # The setting along which points lie. None where only the seed varied.
    axis: str | None
    curves: dict[str, list[SweepPoint]]


def varied_settings(summaries: Sequence[Summary]) -> list[dict[str, Value]]:
    """For each run, what a sweep set and every setting in which the runs differ."""
    stated = [{name: each.settings[name] for name in each.settings if name not in _NO_CHOICES} for each in summaries]
    every = [_as_values(settings | _set_by_sweep(each)) for settings, each in zip(stated, summaries, strict=True)]
    swept = dict.fromkeys(name for each in summaries for name in _set_by_sweep(each))
    names = dict.fromkeys([*swept, *_NAMED_FIRST, *(name for each in every for name in each)])
    varied = [name for name in names if name in swept or len({each.get(name) for each in every}) > 1]
    return [{name: each.get(name) for name in varied} for each in every]


def sweep_of(summaries: Sequence[Summary]) -> Sweep | None:
    """Runs that `sweep` made, or that were made one by one at several loads or seeds. None for any others."""
    # A run against a bare URL does not say what served it, so it cannot be told which curve it is on.
    whole = [each for each in summaries if not each.partial and each.settings.get("mechanism")]
    settings = varied_settings(whole)
    swept = dict.fromkeys(name for each in whole for name in _set_by_sweep(each))
    if len(whole) < 2 or len({each.simulated for each in whole}) > 1:
        return None
    differing = [name for name in settings[0] if len({each[name] for each in settings}) > 1]
    if not swept and not {*LOADS, SEED}.intersection(differing):
        return None
    axis = _axis([name for name in differing if name != SEED and (name in swept or name in LOADS)], settings)
    others = [name for name in differing if name not in (axis, SEED) and (name != WARM_UP or name in swept)]
    # In one sweep all else follows from what it varied, as a card's name does from --hardware.
    is_one_sweep = bool(swept) and len({str(each.settings.get(SWEEP_ID)) for each in whole}) == 1
    parting = [name for name in others if name in swept] if is_one_sweep else _telling_apart(others, settings)
    curves = _curves(whole, settings, axis, parting)
    seeds = [[each.settings.get(SEED) for each in point.summaries] for curve in curves.values() for point in curve]
    if any(len(set(map(str, each))) < len(each) for each in seeds):
        return None
    varied = list(dict.fromkeys([*filter(None, [axis]), *parting, *[SEED] * (SEED in differing)]))
    return Sweep(whole, varied, axis, curves)


def describe(settings: dict[str, Value]) -> str:
    """Mechanisms and policies speak for themselves."""
    return ", ".join(
        str(value) if name in ("mechanism", "policy") and value else f"{name.replace('_', '-')} {spell(value)}"
        for name, value in settings.items()
    )


def spell(value: Value) -> str:
    if isinstance(value, bool):
        return "on" if value else "off"
    return "unset" if value is None else f"{value:.12g}" if isinstance(value, float) else str(value)


def is_number(value: Value) -> bool:
    return type(value) in (int, float)


def _set_by_sweep(summary: Summary) -> dict[str, Any]:
    varied = summary.settings.get(VARIED)
    return varied if isinstance(varied, dict) else {}


def _as_values(settings: dict[str, Any]) -> dict[str, Value]:
    return {name: _as_value(value) for name, value in settings.items()}


def _as_value(value: Any) -> Value:
    if isinstance(value, list | tuple):
        return " ".join(map(str, value)) or None
    return value if value is None or type(value) in (int, float, bool) else str(value)


def _axis(names: list[str], settings: list[dict[str, Value]]) -> str | None:
    numeric = [name for name in names if all(is_number(each[name]) for each in settings)]
    return next(iter([*(name for name in LOADS if name in names), *numeric, *names]), None)


def _telling_apart(candidates: list[str], settings: list[dict[str, Value]]) -> list[str]:
    """Each candidate that tells runs apart which those before it do not."""
    chosen: list[str] = []

    def kind_count(names: list[str]) -> int:
        return len({tuple(each[name] for name in names) for each in settings})

    for name in candidates:
        if kind_count([*chosen, name]) > kind_count(chosen):
            chosen = [*chosen, name]
    return chosen


def _curves(
    summaries: list[Summary], settings: list[dict[str, Value]], axis: str | None, parting: list[str]
) -> dict[str, list[SweepPoint]]:
    places: defaultdict[str, defaultdict[Value, list[Summary]]] = defaultdict(lambda: defaultdict(list))
    for summary, own in zip(summaries, settings, strict=True):
        curve = describe({name: own[name] for name in parting}) or "all runs"
        places[curve][own[axis] if axis else None].append(summary)
    curves = {curve: [SweepPoint(*each) for each in points.items()] for curve, points in places.items()}
    if axis and all(is_number(each[axis]) for each in settings):
        for points in curves.values():
            points.sort(key=lambda point: float(point.place or 0))
    return curves
