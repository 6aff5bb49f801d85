"""Ranking layouts: prune by an estimate, screen on short runs, compare the leaders, and hold the best for a day."""

import statistics
from collections.abc import Callable, Iterable, Mapping, Sequence
from dataclasses import dataclass
from functools import partial

from msgspec.structs import asdict, replace

from warmturn.measure.comparison import TIE_RATIO
from warmturn.plan_formats.layout import FleetLayout
from warmturn.plan_formats.ranking import Ranked
from warmturn.planner.estimator import USUAL_SHARE, Estimator
from warmturn.sim.capacity import LoadTest, TrialLength
from warmturn.sim.fleet import FleetModel
from warmturn.sim.search import Finding, SearchJob, hold_for_a_day, sustained, working_day

_SCREEN_PRECISION = 1.15
_CONFIRM_PRECISION = 1.06
_LIKELY_POLICIES = ("cost", "sticky")
# For a day, fleets sustain about this share of what they do in a short run.
_USUAL_DAY_SHARE = 0.95
_LEAST_SHARE_OF_BEST = 1 / 20
_MOST_LEADERS = 4
_LEADERS_WITHIN = 1.25
# Of layouts that differ only in their workers, so many are screened, if their estimates are this close to the best.
_MOST_SPLITS = 3
_SPLITS_WITHIN = 1.4


@dataclass(frozen=True, kw_only=True)
class Ranker:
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
        by_seed = {}
        for layout, findings in confirmed.items():
            by_seed[layout] = [finding.sessions_per_hour for finding in findings]
        confirmed_rates = {layout: statistics.mean(rates) for layout, rates in by_seed.items()}

        held = self._hold(confirmed_rates)
        held_rates = {layout: finding.sessions_per_hour for layout, finding in held.items()}
        rates = _corrected(screened_rates, _corrected(confirmed_rates, held_rates))

        # No layout wins by a figure that was only scaled.
        winner = max(held_rates or rates, key=rates.__getitem__)
        rates = {layout: min(rate, rates[winner]) for layout, rate in rates.items()}
        ranked = []
        for layout in sorted(rates, key=lambda layout: (layout != winner, -rates[layout], layout not in confirmed)):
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
        run_jobs = partial(self.carry_out_all, stage)
        findings = hold_for_a_day(fleet, day, self.seeds, self.attainment, guess=guess, carry_out_all=run_jobs)
        return sustained(findings)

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

        def likeliest_first(layout: FleetLayout) -> tuple[bool, float, str]:
            return layout.policy not in _LIKELY_POLICIES, -estimates[layout], layout.policy

        layouts = sorted(estimates, key=likeliest_first)
        least = _LEAST_SHARE_OF_BEST**2 * max(estimates.values())
        scouted = screen("scouting", layouts[:2], USUAL_SHARE, least)
        shares = [finding.sessions_per_hour / estimates[layout] for layout, finding in scouted.items()]
        share = statistics.mean(shares) or USUAL_SHARE
        best_rate = max(finding.sessions_per_hour for finding in scouted.values())
        least = max(least, _LEAST_SHARE_OF_BEST * best_rate)
        # The others are likely to do worse than those two, so their searches start lower.
        return scouted | screen("screening", layouts[2:], share * USUAL_SHARE**0.5, least)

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
        for layout in sorted(confirmed_rates, key=lambda layout: -confirmed_rates[layout]):
            guess = _USUAL_DAY_SHARE * confirmed_rates[layout]
            if guess <= TIE_RATIO * best_rate:
                break
            held[layout] = self.held_for_a_day("holding for a day", self.fleets[layout], guess)
            best_rate = max(best_rate, held[layout].passed_rate)
        return held


def _leaders(rates: dict[FleetLayout, float]) -> dict[FleetLayout, float]:
    best_rate = max(rates.values(), default=0.0)
    if not best_rate:
        return {}
    first = sorted(rates, key=lambda layout: -rates[layout])[:_MOST_LEADERS]
    return {layout: rates[layout] for layout in first if best_rate <= _LEADERS_WITHIN * rates[layout]}


def _corrected(rough: dict[FleetLayout, float], better: dict[FleetLayout, float]) -> dict[FleetLayout, float]:
    """Takes the better rate where there is one. All met the same sessions, so the others are about as far off."""
    scale = statistics.mean([rate / rough[layout] for layout, rate in better.items()] or [1.0])
    return {layout: better.get(layout, scale * rate) for layout, rate in rough.items()}


def _pruned(estimates: dict[FleetLayout, float]) -> dict[FleetLayout, float]:
    """Each mechanism keeps its best split with each policy. So do those that come close."""
    # Of two that differ only in expert parallelism, the better stands for both.
    distinct: dict[FleetLayout, FleetLayout] = {}
    for layout in sorted(estimates, key=lambda layout: (-estimates[layout], layout.has_expert_parallel)):
        distinct.setdefault(replace(layout, has_expert_parallel=False), layout)

    # Each group's layouts differ only in their workers, and the best comes first.
    groups: dict[tuple[str, str, bool, bool], list[FleetLayout]] = {}
    for layout in distinct.values():
        has_prefill_workers = layout.prefill_workers > 0
        has_threshold = bool(layout.kvcache_direct_max_uncached_tokens)
        groups.setdefault((layout.mechanism, layout.policy, has_prefill_workers, has_threshold), []).append(layout)

    kept = {}
    for layouts in groups.values():
        best_estimate = estimates[layouts[0]]
        for layout in layouts[:_MOST_SPLITS]:
            if 0 < best_estimate <= _SPLITS_WITHIN * estimates[layout]:
                kept[layout] = estimates[layout]
    return kept


def _is_tie(best_rate: float, best_by_seed: list[float], rate: float, by_seed: list[float]) -> bool:
    """Both met the same sessions on each seed, so it is their difference whose noise counts."""
    if not rate:
        return False
    gaps = [best - own for best, own in zip(best_by_seed, by_seed, strict=False)]
    if len(gaps) > 1:
        standard_error = statistics.stdev(gaps) / len(gaps) ** 0.5
        if best_rate - rate < 2 * standard_error:
            return True
    return best_rate <= TIE_RATIO * rate
