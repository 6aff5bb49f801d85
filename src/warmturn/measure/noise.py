"""Whether one run is ahead of another by more than chance and the machine's drift would explain.

A session's turns are alike, so the samples are sessions, each paired with itself in the other run.
docs/results.md has the formulas.
"""

import math
from collections import defaultdict
from collections.abc import Callable
from dataclasses import dataclass
from statistics import fmean
from typing import TypeAlias

import numpy as np

from warmturn.measure.comparison import TIE_RATIO
from warmturn.measure.records import Record, Run

# What is measured of a turn. None leaves the turn out.
TurnValue: TypeAlias = Callable[[Record], float | None]

# No machine runs at one speed for minutes, and a queue magnifies the difference.
LIVE_DRIFT = 0.1

# Student's t for 95%, on both sides, from each number of sessions on.
_T_BY_SESSIONS = {2: 12.71, 3: 4.3, 4: 3.18, 5: 2.78, 6: 2.57, 8: 2.36, 10: 2.26, 15: 2.14, 30: 2.05, 60: 2.0}


@dataclass(frozen=True)
class Gap:
    """In the units of what was compared."""

    size: float
    noise: float

    @property
    def is_clear(self) -> bool:
        return self.size > self.noise


def latency_gap(lower: Run, higher: Run) -> Gap:
    """From the schedule, or a client that held requests back would flatter its server."""
    return mean_gap(lower, higher, lambda record: record.latency_from_schedule_s)


def mean_gap(lower: Run, higher: Run, value_of: TurnValue) -> Gap:
    """Returns how far the first run's mean is below the second's."""
    low_mean, low_parts = _mean_and_deviations(lower, value_of)
    high_mean, high_parts = _mean_and_deviations(higher, value_of)
    drift = _drift(lower, higher) * high_mean
    return Gap(high_mean - low_mean, max(_margin(low_parts, high_parts), drift))


def rate_gap(lower: Run, higher: Run, count_of: TurnValue) -> Gap:
    """Returns how far the first run's count a second is below the second's."""
    low_parts = _rates(lower, count_of)
    high_parts = _rates(higher, count_of)
    high_rate = sum(high_parts.values())
    drift = _drift(lower, higher) * high_rate
    return Gap(high_rate - sum(low_parts.values()), max(_margin(low_parts, high_parts), drift))


def is_percentile_lower(lower: Run, higher: Run, value_of: TurnValue, low: float, high: float) -> bool:
    """Takes a percentile of each run. It is clearly lower if clearly fewer turns pass the point between the two."""
    if high - low <= _drift(lower, higher) * high:
        return False
    midpoint = (low + high) / 2

    def is_past_midpoint(record: Record) -> float | None:
        value = value_of(record)
        return None if value is None else value > midpoint

    low_share, low_parts = _mean_and_deviations(lower, is_past_midpoint)
    high_share, high_parts = _mean_and_deviations(higher, is_past_midpoint)
    return high_share - low_share > _margin(low_parts, high_parts)


def host_share(run: Run) -> float:
    """Returns the share of the turns' time on timed workers that their model does not account for. For others, 0."""
    # Under such a limit a turn goes out late by design.
    counts_lateness = not run.summary.settings.get("concurrency_limit")
    host_s = 0.0
    total_s = 0.0
    for record in run.records:
        if record.error is None:
            host_s += _host_s(record, counts_lateness)
            total_s += record.latency_from_schedule_s or 0.0
    return min(1.0, host_s / total_s) if total_s else 0.0


def _host_s(record: Record, counts_lateness: bool) -> float:
    """The workers' overrun, and the time in the client and the router but for a wait at the gate."""
    legs = record.legs or []
    overruns_s = [leg.overrun_s for leg in legs if leg.overrun_s is not None]
    if not overruns_s:
        return 0.0
    in_workers_s = sum(leg.duration_s for leg in legs)
    on_the_way_s = (record.latency_s or 0.0) - (record.waited_s or 0.0) - in_workers_s
    lateness_s = record.lateness_s if counts_lateness else 0.0
    # Legs that are sent at once overlap, and so add up to more than the turn.
    return sum(overruns_s) + max(0.0, on_the_way_s) + lateness_s


def _drift(one: Run, other: Run) -> float:
    """Returns the share of the larger figure that no gap can be told from."""
    if one.summary.simulated:
        # Not their difference: a host that slows both runs alike still changes which layout suits the load.
        return 1 - 1 / TIE_RATIO + max(host_share(one), host_share(other))
    if not (one.summary.unloaded and other.summary.unloaded):
        return LIVE_DRIFT
    quicker_s, slower_s = sorted([one.summary.unloaded.probe_s, other.summary.unloaded.probe_s])
    return LIVE_DRIFT + 1 - quicker_s / slower_s


def _values(run: Run, value_of: TurnValue) -> list[tuple[str, float]]:
    """Each with its session. Sub-agents count towards the session that started them."""
    answered = (record for record in run.records if record.error is None)
    return [(record.root_session_id, value) for record in answered if (value := value_of(record)) is not None]


def _mean_and_deviations(run: Run, value_of: TurnValue) -> tuple[float, dict[str, float]]:
    """A session's deviation is how far its turns pull the mean."""
    values = _values(run, value_of)
    if not values:
        return 0.0, {}
    mean = fmean(value for _, value in values)
    deviations = defaultdict[str, float](float)
    for session, value in values:
        deviations[session] += (value - mean) / len(values)
    return mean, deviations


def _rates(run: Run, count_of: TurnValue) -> dict[str, float]:
    seconds = run.summary.measured_s or run.summary.duration_s
    rates = defaultdict[str, float](float)
    for session, count in _values(run, count_of):
        rates[session] += count / seconds
    return rates


def _margin(one: dict[str, float], other: dict[str, float]) -> float:
    """Of the difference between two sums over sessions, at 95%."""
    if min(len(one), len(other)) < 2:
        return math.inf
    differences = [one.get(session, 0.0) - other.get(session, 0.0) for session in one | other]
    session_count = len(differences)
    t = min(t for least_count, t in _T_BY_SESSIONS.items() if session_count >= least_count)
    return t * math.sqrt(session_count) * float(np.std(differences, ddof=1))
