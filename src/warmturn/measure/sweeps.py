"""What varied among runs, and their figures as curves over seeds."""

import statistics
from collections import defaultdict
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from itertools import chain
from typing import Any, TypeAlias

from warmturn.measure.records import Summary

Value: TypeAlias = str | int | float | bool | None

# In a summary's settings: what a sweep set for this run, and which sweep that was.
VARIED = "varied"
SWEEP_ID = "sweep_id"
SEED = "seed"
# Left to its default, it follows the load and the seed.
WARM_UP = "warm_up_s"
# The first of these that varied is the load.
LOADS = ("session_rate", "agents", "concurrency_limit", "time_scale")

_NAMED_FIRST = ("mechanism", "policy", *LOADS, SEED)
# Settings that name a run or its files, or follow from other settings.
_NOT_CHOSEN = {
    *(VARIED, SWEEP_ID, "label", "output", "heartbeat_file", "pool_file"),
    *("workload_id", "ideal_prefill_of", "targets_rule"),
}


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

    def mean_of(self, figure_of: Callable[[Summary], float | None]) -> SeedMean | None:
        figures = [figure for figure in map(figure_of, self.summaries) if figure is not None]
        if not figures:
            return None
        deviation = statistics.stdev(figures) if len(figures) > 1 else None
        return SeedMean(statistics.fmean(figures), deviation)


@dataclass(frozen=True)
class Sweep:
    summaries: list[Summary]
    varied: list[str]
    # The setting along which points lie. None where only the seed varied.
    axis: str | None
    curves: dict[str, list[SweepPoint]]


def varied_settings(summaries: Sequence[Summary]) -> list[dict[str, Value]]:
    """Returns for each run what a sweep set, and every setting in which the runs differ."""
    settings = list(map(_choices_of, summaries))
    swept = _swept_names(summaries)
    names = dict.fromkeys([*swept, *_NAMED_FIRST, *chain.from_iterable(settings)])
    varied = [name for name in names if name in swept or _differs(name, settings)]
    return [{name: own.get(name) for name in varied} for own in settings]


def sweep_of(summaries: Sequence[Summary]) -> Sweep | None:
    """Returns runs as curves if `sweep` made them, or if they were made one by one at several loads or seeds."""
    # A run against a bare URL does not say what served it, so it cannot be told which curve it is on.
    whole = [summary for summary in summaries if not summary.partial and summary.settings.get("mechanism")]
    # The demo's clock follows the machine, and is no load that anybody chose.
    whole = [summary for summary in whole if summary.unloaded is None]
    if len(whole) < 2 or len({summary.simulated for summary in whole}) > 1:
        return None
    settings = varied_settings(whole)
    swept = _swept_names(whole)
    differing = [name for name in settings[0] if _differs(name, settings)]
    if not swept and not {*LOADS, SEED}.intersection(differing):
        return None

    axis = _axis([name for name in differing if name != SEED and (name in swept or name in LOADS)], settings)
    others = [name for name in differing if name not in (axis, SEED)]
    sweep_ids = {str(summary.settings.get(SWEEP_ID)) for summary in whole}
    if swept and len(sweep_ids) == 1:
        # In one sweep all else follows from what it varied, as a card's name does from --hardware.
        curve_settings = [name for name in others if name in swept]
    else:
        curve_settings = _telling_apart([name for name in others if name != WARM_UP or name in swept], settings)
    curves = _curves(whole, settings, axis, curve_settings)
    if any(map(_repeats_a_seed, chain.from_iterable(curves.values()))):
        return None

    varied = [axis, *curve_settings] if axis else list(curve_settings)
    if SEED in differing:
        varied.append(SEED)
    return Sweep(whole, varied, axis, curves)


def describe(settings: dict[str, Value]) -> str:
    parts = []
    for name, value in settings.items():
        # Mechanisms and policies speak for themselves.
        if name in ("mechanism", "policy") and value:
            parts.append(str(value))
        else:
            parts.append(f"{name.replace('_', '-')} {format_value(value)}")
    return ", ".join(parts)


def format_value(value: Value) -> str:
    if isinstance(value, bool):
        return "on" if value else "off"
    if isinstance(value, float):
        return f"{value:.12g}"
    return "unset" if value is None else str(value)


def is_number(value: Value) -> bool:
    return type(value) in (int, float)


def _set_by_sweep(summary: Summary) -> dict[str, Any]:
    varied = summary.settings.get(VARIED)
    return varied if isinstance(varied, dict) else {}


def _swept_names(summaries: Sequence[Summary]) -> list[str]:
    return list(dict.fromkeys(name for summary in summaries for name in _set_by_sweep(summary)))


def _choices_of(summary: Summary) -> dict[str, Value]:
    stated = {name: value for name, value in summary.settings.items() if name not in _NOT_CHOSEN}
    return {name: _as_value(value) for name, value in (stated | _set_by_sweep(summary)).items()}


def _differs(name: str, settings: list[dict[str, Value]]) -> bool:
    return len({own.get(name) for own in settings}) > 1


def _repeats_a_seed(point: SweepPoint) -> bool:
    """Such runs differ in something that their settings do not say, so their mean would mean nothing."""
    seeds = {str(summary.settings.get(SEED)) for summary in point.summaries}
    return len(seeds) < len(point.summaries)


def _as_value(value: Any) -> Value:
    if isinstance(value, list | tuple):
        return " ".join(map(str, value)) or None
    return value if value is None or type(value) in (int, float, bool) else str(value)


def _axis(names: list[str], settings: list[dict[str, Value]]) -> str | None:
    """Prefers a load, then any setting that is a number."""
    loads = [name for name in LOADS if name in names]
    numeric = [name for name in names if all(is_number(own[name]) for own in settings)]
    return next(chain(loads, numeric, names), None)


def _telling_apart(candidates: list[str], settings: list[dict[str, Value]]) -> list[str]:
    """Returns each candidate that tells runs apart which those before it do not."""
    chosen: list[str] = []

    def kind_count(names: list[str]) -> int:
        return len({tuple(own[name] for name in names) for own in settings})

    for name in candidates:
        if kind_count([*chosen, name]) > kind_count(chosen):
            chosen.append(name)
    return chosen


def _curves(
    summaries: list[Summary], settings: list[dict[str, Value]], axis: str | None, curve_settings: list[str]
) -> dict[str, list[SweepPoint]]:
    places: defaultdict[str, defaultdict[Value, list[Summary]]] = defaultdict(lambda: defaultdict(list))
    for summary, own in zip(summaries, settings, strict=True):
        curve = describe({name: own[name] for name in curve_settings}) or "all runs"
        places[curve][own[axis] if axis else None].append(summary)
    curves = {}
    for curve, by_place in places.items():
        curves[curve] = [SweepPoint(place, seeds) for place, seeds in by_place.items()]
    if axis and all(is_number(own[axis]) for own in settings):
        for points in curves.values():
            points.sort(key=lambda point: float(point.place or 0))
    return curves
