"""Ranking layouts: prune by an estimate, screen on short runs, compare the leaders, and hold the best for a day."""

import statistics
from collections.abc import Callable, Iterable, Mapping, Sequence
from dataclasses import dataclass
from functools import partial

from msgspec.structs import asdict, replace

from warmturn.measure.comparison import TIE_RATIO
from warmturn.sim.capacity import LoadTest, TrialLength
from warmturn.sim.estimator import Estimator
from warmturn.sim.fleet import FleetModel
from warmturn.sim.ranking import FleetLayout, Ranked
from warmturn.sim.search import Finding, SearchJob, hold_for_a_day, sustained, working_day

_SCREEN_PRECISION = 1.15
_CONFIRM_PRECISION = 1.06
# Fleets sustain about this share of the estimate.
_USUAL_SHARE = 0.75
# And for a day, about this share of what they do in a short run.
_USUAL_DAY_SHARE = 0.95
_LEAST_SHARE_OF_BEST = 1 / 20
_MOST_LEADERS = 4
_LEADERS_WITHIN = 1.25
# Of layouts that differ only in their workers, so many are screened, if their estimates are this close to the best.
_MOST_SPLITS = 3
_SPLITS_WITHIN = 1.4


@dataclass(frozen=True, kw_only=True)
class Planner:
    test: LoadTest
    fleets: Mapping[FleetLayout, FleetModel]
    attainment: float
    screen_turns: int
    confirm_turns: int
    seeds: Sequence[int]
    # Given the name of a stage and its jobs.
    carry_out_all: Callable[[str, list[SearchJob]], Iterable[Finding]]

    def rank(self) -> list[Ranked]:
        estimator = Estimator(self.test)
        estimates = {layout: estimator.sessions_per_hour(fleet) for layout, fleet in self.fleets.items()}
        screened = self._screen(_pruned(estimates))
        screened_rates = {layout: finding.sessions_per_hour for layout, finding in screened.items()}
        confirmed = self._confirm(_leaders(screened_rates))
        by_seed = {layout: [each.sessions_per_hour for each in findings] for layout, findings in confirmed.items()}
        confirmed_rates = {layout: statistics.mean(rates) for layout, rates in by_seed.items()}
        held = self._hold(confirmed_rates)
        held_rates = {layout: finding.sessions_per_hour for layout, finding in held.items()}
        rates = _corrected(screened_rates, _corrected(confirmed_rates, held_rates))

        # No layout wins by a figure that was only scaled.
        winner = max(held_rates or rates, key=rates.__getitem__)
        rates = {layout: min(rate, rates[winner]) for layout, rate in rates.items()}
        ranked = []
        for layout in sorted(rates, key=lambda each: (each != winner, -rates[each], each not in confirmed)):
            short = confirmed[layout][0] if layout in confirmed else screened[layout]
            longest = held.get(layout, short)
            is_tie = _is_tie(rates[winner], by_seed.get(winner, []), rates[layout], by_seed.get(layout, []))
            ranked.append(
                Ranked(
                    **asdict(layout),
                    sessions_per_hour=rates[layout],
                    by_seed=by_seed.get(layout, []),
                    ties_with_winner=is_tie and layout != winner,
                    binds=longest.binds,
                    gate_bound=longest.gate_bound,
                    trials=short.trials,
                    day_trials=longest.trials if layout in held else [],
                )
            )
        return ranked

    def held_for_a_day(self, stage: str, fleet: FleetModel, guess: float) -> Finding:
        day = working_day(self.test, self.confirm_turns)
        return sustained(
            hold_for_a_day(fleet, day, self.seeds, self.attainment, guess, partial(self.carry_out_all, stage))
        )

    def _screen(self, estimates: dict[FleetLayout, float]) -> dict[FleetLayout, Finding]:
        """The likeliest two go first, since they show how far off the estimates are."""

        def screen(stage: str, layouts: list[FleetLayout], share: float, least: float) -> dict[FleetLayout, Finding]:
            jobs = [
                SearchJob(
                    fleet=self.fleets[layout],
                    length=TrialLength(self.screen_turns),
                    seed=self.seeds[0],
                    attainment=self.attainment,
                    guess=share * estimates[layout],
                    precision=_SCREEN_PRECISION,
                    least=least,
                )
                for layout in layouts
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

    def _confirm(self, guesses: dict[FleetLayout, float]) -> dict[FleetLayout, list[Finding]]:
        jobs = [
            SearchJob(
                fleet=self.fleets[layout],
                length=TrialLength(self.confirm_turns),
                seed=seed,
                attainment=self.attainment,
                guess=guess,
                precision=_CONFIRM_PRECISION,
                least=_LEAST_SHARE_OF_BEST * guess,
                draws_curve=seed == self.seeds[0],
            )
            for layout, guess in guesses.items()
            for seed in self.seeds
        ]
        findings = list(self.carry_out_all("confirming", jobs))
        count = len(self.seeds)
        return {layout: findings[index * count : (index + 1) * count] for index, layout in enumerate(guesses)}

    def _hold(self, confirmed_rates: dict[FleetLayout, float]) -> dict[FleetLayout, Finding]:
        """The best leader runs for a working day. So does each that might then beat it by more than a tie."""
        held: dict[FleetLayout, Finding] = {}
        best_rate = 0.0
        for layout in sorted(confirmed_rates, key=lambda each: -confirmed_rates[each]):
            guess = _USUAL_DAY_SHARE * confirmed_rates[layout]
            if guess <= TIE_RATIO * best_rate:
                break
            held[layout] = self.held_for_a_day("holding for a day", self.fleets[layout], guess)
            best_rate = max(best_rate, held[layout].passed_rate)
        return held


def _leaders(rates: dict[FleetLayout, float]) -> dict[FleetLayout, float]:
    first = sorted(rates, key=lambda layout: -rates[layout])[:_MOST_LEADERS]
    return {layout: rates[layout] for layout in first if 0 < rates[first[0]] <= _LEADERS_WITHIN * rates[layout]}


def _corrected(rough: dict[FleetLayout, float], better: dict[FleetLayout, float]) -> dict[FleetLayout, float]:
    """The better rate where there is one. All met the same sessions, so the others are about as far off as those."""
    scale = statistics.mean([rate / rough[layout] for layout, rate in better.items()] or [1.0])
    return {layout: better.get(layout, scale * rate) for layout, rate in rough.items()}


def _pruned(estimates: dict[FleetLayout, float]) -> dict[FleetLayout, float]:
    """Each mechanism keeps its best split with each policy. So do those that come close."""
    groups: dict[tuple[str, str, bool, bool], list[FleetLayout]] = {}
    # Of two that differ only in expert parallelism, the better stands for both.
    distinct: dict[FleetLayout, FleetLayout] = {}
    for layout in sorted(estimates, key=lambda each: (-estimates[each], each.has_expert_parallel)):
        distinct.setdefault(replace(layout, has_expert_parallel=False), layout)
    for layout in distinct.values():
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


def _is_tie(best_rate: float, best_by_seed: list[float], rate: float, by_seed: list[float]) -> bool:
    """Both met the same sessions on each seed, so it is their difference whose noise counts."""
    if not rate:
        return False
    gaps = [best - own for best, own in zip(best_by_seed, by_seed, strict=False)]
    is_within_noise = len(gaps) > 1 and best_rate - rate < 2 * statistics.stdev(gaps) / len(gaps) ** 0.5
    return is_within_noise or best_rate <= TIE_RATIO * rate
