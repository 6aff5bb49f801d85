"""Ranking layouts: prune by an estimate, screen on short runs, and confirm the leaders on several seeds."""

import statistics
from collections import Counter
from collections.abc import Callable, Iterable, Mapping, Sequence
from dataclasses import dataclass

from msgspec.structs import asdict

from warmturn.measure.comparison import TIE_RATIO
from warmturn.sim.bounds import Estimator
from warmturn.sim.capacity import LoadTest, Search, Trial
from warmturn.sim.fleet import FleetModel
from warmturn.sim.ranking import Layout, Ranked

_SCREEN_PRECISION, _CONFIRM_PRECISION = 1.15, 1.06
# Fleets sustain about this share of the estimate.
_USUAL_SHARE = 0.75
_LEAST_SHARE_OF_BEST = 1 / 20
_MOST_LEADERS, _LEADERS_WITHIN = 4, 1.25
# Of layouts that differ only in their workers, so many are screened, if their estimates are this close to the best.
_MOST_SPLITS, _SPLITS_WITHIN = 3, 1.4
_CURVE_SHARES = (0.6, 0.8)


@dataclass(frozen=True)
class Job:
    fleet: FleetModel
    turns: int
    seed: int
    attainment: float
    guess: float
    precision: float
    least: float
    # Lighter loads are tried too, for the chart.
    draws_curve: bool = False


@dataclass(frozen=True)
class Finding:
    sessions_per_hour: float
    binds: str | None
    trials: list[Trial]


def carry_out(test: LoadTest, job: Job) -> Finding:
    search = Search(test, job.fleet, job.turns, job.seed)
    capacity = search.capacity(job.attainment, job.guess, job.precision, job.least)
    failed = search.bracket(job.attainment)[1]
    lighter = [
        test.trial(job.fleet, share * capacity, job.turns, job.seed)
        for share in _CURVE_SHARES
        if job.draws_curve and capacity
    ]
    trials = sorted([*search.trials, *lighter], key=lambda each: each.sessions_per_hour)
    return Finding(capacity, Counter(failed.causes).most_common(1)[0][0] if failed and failed.causes else None, trials)


@dataclass(frozen=True, kw_only=True)
class Planner:
    test: LoadTest
    fleets: Mapping[Layout, FleetModel]
    attainment: float
    screen_turns: int
    confirm_turns: int
    seeds: Sequence[int]
    # Given the name of a stage and its jobs.
    carry_out_all: Callable[[str, list[Job]], Iterable[Finding]]

    def rank(self) -> list[Ranked]:
        estimator = Estimator(self.test)
        estimates = {layout: estimator.sessions_per_hour(fleet) for layout, fleet in self.fleets.items()}
        screened = self._screen(_pruned(estimates))
        by_rate = sorted(screened, key=lambda layout: -screened[layout].sessions_per_hour)
        best = screened[by_rate[0]].sessions_per_hour
        leaders = [
            each for each in by_rate[:_MOST_LEADERS] if 0 < best <= _LEADERS_WITHIN * screened[each].sessions_per_hour
        ]
        confirmed = self._confirm({layout: screened[layout].sessions_per_hour for layout in leaders})
        rates = {layout: [each.sessions_per_hour for each in confirmed[layout]] for layout in leaders}
        leaders.sort(key=lambda layout: -sum(rates[layout]))
        # A short run meets few sessions, and all the layouts met the same ones.
        scale = (
            statistics.mean(statistics.mean(rates[each]) / screened[each].sessions_per_hour for each in leaders)
            if leaders
            else 1
        )
        ranked: list[Ranked] = []
        for layout in (*leaders, *(each for each in by_rate if each not in rates)):
            first, by_seed = confirmed.get(layout, [screened[layout]])[0], rates.get(layout, [])
            rate = statistics.mean(by_seed) if by_seed else scale * first.sessions_per_hour
            rate = min(rate, ranked[-1].sessions_per_hour) if ranked else rate
            is_tie = bool(ranked) and _is_tie(ranked[0], rate, by_seed)
            ranked.append(
                Ranked(
                    **asdict(layout),
                    sessions_per_hour=rate,
                    by_seed=by_seed,
                    ties_with_winner=is_tie,
                    binds=first.binds,
                    trials=first.trials,
                )
            )
        return ranked

    def _screen(self, estimates: dict[Layout, float]) -> dict[Layout, Finding]:
        """The likeliest two go first, since they show how far off the estimates are."""

        def screen(stage: str, layouts: list[Layout], share: float, least: float) -> dict[Layout, Finding]:
            jobs = [
                Job(
                    self.fleets[each],
                    self.screen_turns,
                    self.seeds[0],
                    self.attainment,
                    share * estimates[each],
                    _SCREEN_PRECISION,
                    least,
                )
                for each in layouts
            ]
            return dict(zip(layouts, self.carry_out_all(stage, jobs), strict=True))

        layouts = sorted(
            estimates, key=lambda each: (each.policy not in ("cost", "sticky"), -estimates[each], each.policy)
        )
        least = _LEAST_SHARE_OF_BEST**2 * max(estimates.values())
        found = screen("scouting", layouts[:2], _USUAL_SHARE, least)
        share = (
            statistics.mean(each.sessions_per_hour / estimates[layout] for layout, each in found.items())
            or _USUAL_SHARE
        )
        least = max(least, _LEAST_SHARE_OF_BEST * max(each.sessions_per_hour for each in found.values()))
        return found | screen("screening", layouts[2:], share * _USUAL_SHARE**0.5, least)

    def _confirm(self, guesses: dict[Layout, float]) -> dict[Layout, list[Finding]]:
        jobs = [
            Job(
                self.fleets[layout],
                self.confirm_turns,
                seed,
                self.attainment,
                guess,
                _CONFIRM_PRECISION,
                _LEAST_SHARE_OF_BEST * guess,
                seed == self.seeds[0],
            )
            for layout, guess in guesses.items()
            for seed in self.seeds
        ]
        findings, count = list(self.carry_out_all("confirming", jobs)), len(self.seeds)
        return {layout: findings[index * count : (index + 1) * count] for index, layout in enumerate(guesses)}


def _pruned(estimates: dict[Layout, float]) -> dict[Layout, float]:
    """Each mechanism keeps its best split with each policy. So do those that come close."""
    groups: dict[tuple[str, str, bool, bool], list[Layout]] = {}
    for layout in sorted(estimates, key=lambda each: -estimates[each]):
        groups.setdefault(
            (
                layout.mechanism,
                layout.policy,
                layout.prefill_workers > 0,
                not layout.kvcache_direct_max_uncached_tokens,
            ),
            [],
        ).append(layout)
    return {
        layout: estimates[layout]
        for layouts in groups.values()
        for layout in layouts[:_MOST_SPLITS]
        if 0 < estimates[layouts[0]] <= _SPLITS_WITHIN * estimates[layout]
    }


def _is_tie(winner: Ranked, rate: float, by_seed: list[float]) -> bool:
    """Both met the same sessions on each seed, so it is their difference whose noise counts."""
    gaps = [best - own for best, own in zip(winner.by_seed, by_seed, strict=False)]
    is_within_noise = len(gaps) > 1 and statistics.mean(gaps) < 2 * statistics.stdev(gaps) / len(gaps) ** 0.5
    return rate > 0 and (is_within_noise or winner.sessions_per_hour <= TIE_RATIO * rate)
