"""The highest steady load at which a fleet meets its targets."""

import math
from collections import Counter
from collections.abc import Iterator
from dataclasses import dataclass, field, replace

from warmturn.common.errors import given_or
from warmturn.common.heap import collector_paused
from warmturn.measure.records import Record
from warmturn.measure.settings import USUAL_WARM_UP_S, LoadSettings, TargetSettings
from warmturn.measure.summary import is_good
from warmturn.measure.workload import Workload, pacing_of, session_mix, steady_trace
from warmturn.sim.causes import cause_of_miss
from warmturn.sim.fleet import FleetModel
from warmturn.sim.simulation import Simulation
from warmturn.trace.model import Trace
from warmturn.trace.reshape import scale_lengths

_MAX_TRIALS = 12
# A warm-up lasts a few sessions' lengths, if that is shorter than usual, and has at most so many times a trial's turns.
_WARM_UP_LENGTHS, _MOST_WARM_UP_SHARE = 3, 1.0


@dataclass(frozen=True)
class Trial:
    sessions_per_hour: float
    attainment: float
    mean_latency_s: float
    # Missed turns, by what held them up most.
    causes: dict[str, int]


class LoadTest:
    """Trials of about `turns` each. One seed meets the same sessions at any rate, so fleets compare closely."""

    def __init__(self, trace: Trace, load: LoadSettings, targets: TargetSettings) -> None:
        self.trace = scale_lengths(trace, load.length_scale or 1.0)
        self.mix = session_mix(self.trace, load)
        self.targets = targets
        self._load = load

    def load_at(self, sessions_per_hour: float, turns: int, seed: int) -> LoadSettings:
        steady_s = math.ceil(3600 * turns / (sessions_per_hour * self.mix.turns_per_session))
        usual_s = min(USUAL_WARM_UP_S, _WARM_UP_LENGTHS * self.mix.mean_length_s, _MOST_WARM_UP_SHARE * steady_s)
        warm_up_s = given_or(self._load.warm_up_s, math.ceil(usual_s))
        return replace(self._load, session_rate=sessions_per_hour, steady_s=steady_s, warm_up_s=warm_up_s, seed=seed)

    @collector_paused()
    def trial(self, fleet: FleetModel, sessions_per_hour: float, turns: int, seed: int) -> Trial:
        load, records = self.load_at(sessions_per_hour, turns, seed), list[Record]()
        workload = Workload(steady_trace(self.mix, load), pacing_of(self.trace, load), 1.0)
        Simulation(fleet, workload, records.append).run()
        causes = Counter(
            cause_of_miss(records, [each for each in records if not is_good(each, self.targets)], self.targets)
        )
        mean_latency_s = sum(each.latency_from_schedule_s or 0 for each in records) / max(len(records), 1)
        return Trial(
            sessions_per_hour, 1 - causes.total() / len(records) if records else 0.0, mean_latency_s, dict(causes)
        )


@dataclass
class Search:
    """Trials of one fleet and seed. Each attainment that is asked for starts from all that are there."""

    test: LoadTest
    fleet: FleetModel
    turns: int
    seed: int
    trials: list[Trial] = field(default_factory=list)

    def capacity(self, attainment: float, guess: float, precision: float, least: float) -> float:
        """In sessions an hour, found to within the factor `precision`. Below `least` it counts as 0."""
        for stride in _strides(precision):
            passed, failed = self.bracket(attainment)
            if passed and failed:
                if failed.sessions_per_hour <= precision * passed.sessions_per_hour * 1.001:
                    break
                rate = self._crossing(passed, failed, attainment, margin=0.35)
            elif passed:
                rate = max(guess, passed.sessions_per_hour * stride)
            elif failed and failed.sessions_per_hour <= least:
                break
            else:
                rate = max(least, min(guess, failed.sessions_per_hour / stride) if failed else guess)
            self.trials.append(self.test.trial(self.fleet, float(f"{rate:.3g}"), self.turns, self.seed))
        passed, failed = self.bracket(attainment)
        if passed and failed:
            return self._crossing(passed, failed, attainment, margin=0.0)
        return passed.sessions_per_hour if passed else 0.0

    def bracket(self, attainment: float) -> tuple[Trial | None, Trial | None]:
        """The highest load that passed, and the next above it."""
        ordered = sorted(self.trials, key=lambda each: each.sessions_per_hour)
        last = max((index for index, each in enumerate(ordered) if self._strain(each, attainment) <= 1), default=-1)
        return ordered[last] if last >= 0 else None, next(iter(ordered[last + 1 :]), None)

    def _strain(self, trial: Trial, attainment: float) -> float:
        """Above 1, a target is missed. Mean latency counts, or starving the large prompts would pass."""
        missed = (1 - trial.attainment) / max(1 - attainment, 1e-9)
        return max(missed, trial.mean_latency_s / self.test.targets.max_mean_latency_s, 1e-3)

    def _crossing(self, passed: Trial, failed: Trial, attainment: float, margin: float) -> float:
        below, above = (math.log(self._strain(each, attainment)) for each in (passed, failed))
        share = min(max(-below / (above - below), margin), 1 - margin)
        return float(passed.sessions_per_hour * (failed.sessions_per_hour / passed.sessions_per_hour) ** share)


def _strides(precision: float) -> Iterator[float]:
    """A guess is usually near, and when it is not it may be far."""
    return (min(2.0, precision ** (2 ** max(0, number - 1))) for number in range(_MAX_TRIALS))
