"""How long a steady load must run before its caches hold what they would after days."""

from dataclasses import replace

from warmturn.measure.settings import USUAL_WARM_UP_S, LoadSettings
from warmturn.measure.workload import pacing_of, sessions_per_hour
from warmturn.sim.fleet import FleetModel
from warmturn.trace.model import Trace

# Pauses longer than this share of all are too few to move a figure.
_PAUSE_QUANTILE = 0.995
_LONGEST_WARM_UP_S = 8 * 3600


def settled_after_s(trace: Trace, load: LoadSettings, fleet: FleetModel) -> float:
    """A session that paused before the run comes back cold, which is right only if the fleet would have evicted it.

    So the warm-up covers the long pauses, or else the time for which the caches keep anything. `trace` is scaled.
    """
    remembered_s = min(_long_pause_s(trace, load), _retention_s(trace, load, fleet))
    # Sessions under way join during its first half. Whole periods give similar fleets the same warm-up.
    periods = max(1, round(2 * remembered_s / USUAL_WARM_UP_S))
    return min(periods * USUAL_WARM_UP_S, _LONGEST_WARM_UP_S)


def _long_pause_s(trace: Trace, load: LoadSettings) -> float:
    """Returns a pause that nearly all are shorter than, as this load keeps them."""
    pacing = replace(pacing_of(trace, load), time_scale=1.0)
    pauses_s = sorted(pacing.due_s(turn, before.arrival_s) - before.arrival_s for before, turn in trace.follow_ups())
    return pauses_s[int(_PAUSE_QUANTILE * len(pauses_s))] if pauses_s else 0.0


def _retention_s(trace: Trace, load: LoadSettings, fleet: FleetModel) -> float:
    """The time in which new tokens alone fill every cache."""
    all_tokens = sum(request.input_length + request.output_length for request in trace.requests)
    new_tokens = max(1, all_tokens - sum(trace.reusable_tokens().values()))
    tokens_per_s = new_tokens / len(trace.families()) * sessions_per_hour(trace, load) / 3600
    return sum(worker.spec.any_tier_capacity_tokens for worker in fleet.workers) / tokens_per_s
