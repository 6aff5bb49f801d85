"""Searches for a fleet's capacity, as jobs for any process, and the rule for calling a rate sustained."""

import math
from collections.abc import Callable, Iterable, Iterator, Sequence
from dataclasses import dataclass, field, replace

from warmturn.sim.capacity import LoadTest, Trial, TrialLength, rounded_rate
from warmturn.sim.fleet import FleetModel

DAY_PRECISION = 1.04
_MAX_TRIALS = 12
_LEAST_SHARE_OF_GUESS = 1 / 20
# A working day has at most so many times the turns of a short run.
_DAY_RUNS = 30
# A collapse is sessions evicting each other between their turns. Single requests need only enough turns to count.
_SINGLE_REQUEST_RUNS = 3
_CURVE_SHARES = (0.6, 0.8)


@dataclass(frozen=True, kw_only=True)
class SearchJob:
    fleet: FleetModel
    length: TrialLength
    seed: int
    attainment: float
    # The first rate to try, in sessions an hour.
    guess: float
    # The search ends when a rate that passed and one that failed are within this factor.
    precision: float
    # No lower rate is tried.
    least: float
    # Once this rate has passed, no higher one is tried.
    most: float = math.inf
    # Lighter loads are tried too, for the chart.
    draws_curve: bool = False


@dataclass(frozen=True)
class Finding:
    sessions_per_hour: float
    # The highest load that passed, and the next above it.
    passed: Trial | None
    failed: Trial | None
    trials: list[Trial]

    @property
    def binds(self) -> str | None:
        return self.failed.binds if self.failed else None

    @property
    def gate_bound(self) -> str | None:
        return self.failed.gate_bound if self.failed and self.failed.is_bound_by_gate else None

    @property
    def passed_rate(self) -> float:
        return self.passed.sessions_per_hour if self.passed else 0.0


JobRunner = Callable[[list[SearchJob]], Iterable[Finding]]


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


def _strides(precision: float) -> Iterator[float]:
    """Yields the factors by which a search steps. They grow: a guess is usually near, but may be far."""
    yield min(2.0, precision)
    for number in range(_MAX_TRIALS - 1):
        yield min(2.0, precision ** (2**number))


def carry_out(test: LoadTest, job: SearchJob) -> Finding:
    search = Search(test, job.fleet, job.length, job.seed, job.attainment)
    capacity = search.capacity(job.guess, job.precision, job.least, job.most)
    passed, failed = search.bracket()
    if job.draws_curve and capacity:
        for share in _CURVE_SHARES:
            search.try_rate(share * capacity)
    return Finding(capacity, passed, failed, search.trials)


def working_day(test: LoadTest, short_run_turns: int) -> TrialLength:
    runs = _DAY_RUNS if test.trace.follow_ups() else _SINGLE_REQUEST_RUNS
    return TrialLength(short_run_turns, most_turns=runs * short_run_turns)


def hold_for_a_day(
    fleet: FleetModel,
    day: TrialLength,
    seeds: Sequence[int],
    attainment: float,
    guess: float,
    carry_out_all: JobRunner,
) -> list[Finding]:
    """Returns what each seed finds in a working day."""
    job = SearchJob(
        fleet=fleet,
        length=day,
        seed=seeds[0],
        attainment=attainment,
        guess=guess,
        precision=DAY_PRECISION,
        least=_LEAST_SHARE_OF_GUESS * guess,
    )
    return on_every_seed(job, seeds, carry_out_all, carry_out_all)


def on_every_seed(job: SearchJob, seeds: Sequence[int], run_first: JobRunner, run_others: JobRunner) -> list[Finding]:
    """The job, which has the first seed, finds a rate. The other seeds can only lower it."""
    findings = list(run_first([job]))
    rate = findings[0].passed_rate
    if rate and len(seeds) > 1:
        findings += run_others([replace(job, seed=seed, guess=rate, most=rate) for seed in seeds[1:]])
    return findings


def sustained(findings: Iterable[Finding]) -> Finding:
    """Returns the worst seed's finding, less a step: at the highest rate that passed, another day might collapse."""
    worst = min(findings, key=lambda finding: finding.passed_rate)
    return replace(worst, sessions_per_hour=rounded_rate(worst.passed_rate / DAY_PRECISION))
