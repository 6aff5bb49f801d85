"""Trials of a fleet under a steady load, each judged against the targets. `search` finds a capacity from them."""

import math
from collections import Counter
from dataclasses import dataclass, replace
from statistics import fmean

from warmturn.common.heap import collector_paused
from warmturn.measure.records import Unsent
from warmturn.measure.settings import LoadSettings, TargetSettings
from warmturn.measure.workload import Workload, pacing_of, session_mix, steady_trace
from warmturn.sim.causes import GATE, causes_of_misses
from warmturn.sim.fleet import FleetModel
from warmturn.sim.trial_monitor import MOST_WAITED_SHARE, TrialMonitor
from warmturn.sim.warm_up import settled_after_s
from warmturn.trace.model import Trace
from warmturn.trace.reshape import scale_lengths
from warmturn.trace.steady import SessionMix

WORKING_DAY_S = 8 * 3600

# A warm-up need not outlast a few sessions.
_WARM_UP_LENGTHS = 3
# A fleet has collapsed once it gives under half the attainment for this long, and for at least so many turns.
_COLLAPSE_S = 1800
_LEAST_COLLAPSE_TURNS = 500


@dataclass(frozen=True)
class Trial:
    """One simulated run at one load."""

    sessions_per_hour: float
    # A trial that was lost early counts its turns up to there, and one that collapsed only those of the collapse.
    attainment: float
    mean_latency_s: float
    # Missed turns, by what held them up most.
    causes: dict[str, int]
    # When in the measured time it collapsed.
    collapsed_at_s: float | None = None
    # The share of its sessions that waited at the gate, were given up or were left out.
    waited_share: float = 0.0
    # What the gate named as full.
    gate_bound: str | None = None

    def strain(self, attainment: float, max_mean_latency_s: float) -> float:
        """Returns the worst of its figures, each over its limit. Above 1, a target is missed."""
        misses = (1 - self.attainment) / max(1 - attainment, 1e-9)
        # Mean latency counts, or starving the large prompts would pass.
        latency = self.mean_latency_s / max_mean_latency_s
        waits = self.waited_share / MOST_WAITED_SHARE
        # The search takes its logarithm, so it is never 0.
        return max(misses, latency, waits, 1e-3)

    @property
    def binds(self) -> str | None:
        """What held up most of the missed turns."""
        if self.causes:
            return max(self.causes, key=self.causes.__getitem__)
        return GATE if self.waited_share else None

    @property
    def is_bound_by_gate(self) -> bool:
        return self.binds == GATE or self.waited_share > MOST_WAITED_SHARE


@dataclass(frozen=True)
class TrialLength:
    turns: int
    # If this is given, a trial goes on for a working day, or until it has had so many turns.
    most_turns: int | None = None

    def steady_s(self, turns_per_s: float) -> int:
        steady_s = self.turns / turns_per_s
        if self.most_turns:
            steady_s = max(steady_s, min(WORKING_DAY_S, self.most_turns / turns_per_s))
        return math.ceil(steady_s)


class LoadTest:
    """Runs trials of one trace. One seed meets the same sessions at any rate, so fleets compare closely."""

    def __init__(self, trace: Trace, load: LoadSettings, targets: TargetSettings) -> None:
        self.trace = scale_lengths(trace, load.length_scale or 1.0)
        self.mix = session_mix(self.trace, load)
        self.targets = targets
        self.load = load

    def mix_with_pauses_cut(self, longest_s: float) -> SessionMix:
        """Returns the sessions with shorter pauses, even of a log that is replayed at its recorded times."""
        pacing = pacing_of(self.trace, self.load)
        pacing = replace(pacing, uses_think_time=True, max_think_s=min(pacing.max_think_s, longest_s))
        return SessionMix(self.trace, pacing.due_s)

    def load_at(self, fleet: FleetModel, sessions_per_hour: float, length: TrialLength, seed: int) -> LoadSettings:
        steady_s = length.steady_s(self._turns_per_s(sessions_per_hour))
        load = replace(self.load, session_rate=sessions_per_hour, steady_s=steady_s, seed=seed)
        if load.warm_up_s is not None:
            return load
        warm_up_s = min(settled_after_s(self.trace, load, fleet), _WARM_UP_LENGTHS * self.mix.mean_length_s, steady_s)
        return replace(load, warm_up_s=math.ceil(warm_up_s))

    @collector_paused()
    def trial(
        self, fleet: FleetModel, sessions_per_hour: float, length: TrialLength, seed: int, attainment: float
    ) -> Trial:
        """Simulates a steady load. The run ends as soon as it can no longer reach `attainment`."""
        load = self.load_at(fleet, sessions_per_hour, length, seed)
        trace = steady_trace(self.mix, load)
        workload = Workload(trace, pacing_of(self.trace, load), length_scale=1.0, max_retries=load.max_retries)
        collapse_turns = max(_LEAST_COLLAPSE_TURNS, round(_COLLAPSE_S * self._turns_per_s(sessions_per_hour)))
        monitor = TrialMonitor(fleet, workload, self.targets, attainment, collapse_turns)
        monitor.run()
        unsent = Unsent() if monitor.is_lost else monitor.simulation.unsent(self.targets)
        skipped = monitor.simulation.skipped
        causes = Counter(causes_of_misses(monitor.records, monitor.missed, self.targets))
        causes += Counter({"context": skipped, GATE: unsent.abandoned})
        trial = Trial(
            sessions_per_hour=sessions_per_hour,
            attainment=0.0,
            mean_latency_s=0.0,
            causes=dict(causes),
            waited_share=monitor.waited_share,
            gate_bound=monitor.gate_bound,
        )
        if not monitor.records:
            return trial
        owed_turns = len(monitor.records) + skipped + unsent.pushed_out + unsent.abandoned
        trial = replace(
            trial,
            attainment=1 - (causes.total() + unsent.pushed_out) / owed_turns,
            mean_latency_s=fmean(record.latency_from_schedule_s or 0 for record in monitor.records),
        )
        if monitor.has_collapsed:
            return replace(trial, attainment=monitor.recent_attainment, collapsed_at_s=monitor.records[-1].sent_s)
        return trial

    def _turns_per_s(self, sessions_per_hour: float) -> float:
        return sessions_per_hour * self.mix.turns_per_session / 3600


def rounded_rate(sessions_per_hour: float) -> float:
    return float(f"{sessions_per_hour:.3g}")
