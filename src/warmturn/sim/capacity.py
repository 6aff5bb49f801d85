"""The highest steady load at which a fleet meets its targets."""

import math
from collections import Counter
from collections.abc import Iterator
from dataclasses import dataclass, field, replace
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

_MAX_TRIALS = 12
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
    # Given, a trial goes on for a working day, or until it has had so many turns.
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


@dataclass
class Search:
    """Trials of one fleet and seed, for the rate at which `attainment` of the turns meet the targets."""

    test: LoadTest
    fleet: FleetModel
    length: TrialLength
    seed: int
    attainment: float
    trials: list[Trial] = field(default_factory=list)

    def capacity(self, guess: float, precision: float, least: float, most: float = math.inf) -> float:
        """Returns sessions an hour, found to within the factor `precision`. Below `least` it counts as 0."""
        for stride in _strides(precision):
            passed, failed = self.bracket()
            if passed and failed:
                # Rates are rounded to three figures.
                if failed.sessions_per_hour <= precision * passed.sessions_per_hour * 1.01:
                    break
                rate = self._crossing(passed, failed, margin=0.35)
            elif passed:
                if passed.sessions_per_hour >= most:
                    break
                rate = passed.sessions_per_hour * stride
            elif failed:
                if failed.sessions_per_hour <= rounded_rate(least):
                    break
                rate = max(least, failed.sessions_per_hour / stride)
            else:
                rate = max(least, guess)
            self.try_rate(rate)
        passed, failed = self.bracket()
        if passed and failed:
            return self._crossing(passed, failed, margin=0.0)
        return passed.sessions_per_hour if passed else 0.0

    def try_rate(self, sessions_per_hour: float) -> None:
        rate = rounded_rate(sessions_per_hour)
        self.trials.append(self.test.trial(self.fleet, rate, self.length, self.seed, self.attainment))
        self.trials.sort(key=lambda trial: trial.sessions_per_hour)

    def bracket(self) -> tuple[Trial | None, Trial | None]:
        """Returns the trial with the highest load that passed, and the next above it."""
        passed = None
        failed = None
        for trial in self.trials:
            if self._strain(trial) <= 1:
                passed = trial
                failed = None
            elif failed is None:
                failed = trial
        return passed, failed

    def _strain(self, trial: Trial) -> float:
        return trial.strain(self.attainment, self.test.targets.max_mean_latency_s)

    def _crossing(self, passed: Trial, failed: Trial, margin: float) -> float:
        """Interpolates the rate at which the strain is 1, keeping `margin` of the way from either end."""
        below = math.log(self._strain(passed))
        above = math.log(self._strain(failed))
        share = min(max(-below / (above - below), margin), 1 - margin)
        return float(passed.sessions_per_hour * (failed.sessions_per_hour / passed.sessions_per_hour) ** share)


def rounded_rate(sessions_per_hour: float) -> float:
    return float(f"{sessions_per_hour:.3g}")


def _strides(precision: float) -> Iterator[float]:
    """Yields the factors by which a search steps. They grow: a guess is usually near, but may be far."""
    yield min(2.0, precision)
    for number in range(_MAX_TRIALS - 1):
        yield min(2.0, precision ** (2**number))
