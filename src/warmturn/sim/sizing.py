"""The fewest GPUs for a load: estimate every layout, screen a few on short runs, and confirm one on several seeds."""

import math
from collections.abc import Callable, Iterable, Mapping, Sequence
from dataclasses import dataclass, replace

from warmturn.sim.bounds import Estimator
from warmturn.sim.capacity import TrialLength, rounded_rate
from warmturn.sim.demand import Demand
from warmturn.sim.fleet import FleetModel
from warmturn.sim.ranking import Layout
from warmturn.sim.search import Finding, SearchJob

PRECISION = 1.1
# A larger fleet is scaled from one of about so many workers.
_USUAL_MOST_WORKERS = 24
_MOST_ANSWERERS = 128
# Fleets sustain about this share of the estimate.
_USUAL_SHARE = 0.75
# What misses the targets with so many times its estimated workers is too slow at any load.
_MOST_GROWTH = 16
_MOST_CONFIRMATIONS = 5


@dataclass(frozen=True, kw_only=True)
class Sized:
    # Without spare workers.
    needed: Layout
    # The same, or a smaller one that it was scaled from.
    simulated: Layout
    # Of `simulated`, for each seed.
    findings: list[Finding]

    @property
    def worst(self) -> Finding:
        return min(self.findings, key=lambda finding: finding.passed_rate)

    @property
    def sessions_per_hour(self) -> float:
        """The most that `needed` serves on every seed."""
        return self.worst.passed_rate * self.needed.answerers / self.simulated.answerers


@dataclass(frozen=True, kw_only=True)
class Sizer:
    demand: Demand
    estimator: Estimator
    attainment: float
    # Those that are measured.
    screen_turns: int
    confirm_turns: int
    seeds: Sequence[int]
    model_of: Callable[[Layout], FleetModel]
    # With any spare workers.
    gpus_to_buy: Callable[[Layout], int]
    # Given what is being tried and its jobs.
    carry_out_all: Callable[[str, list[SearchJob]], Iterable[Finding]]

    def fewest(self, shapes: Mapping[Layout, FleetModel]) -> Sized | None:
        """Of layouts that stand for their proportions. None if all miss the targets at any size."""
        answerers = self._estimated_answerers(shapes)
        if not answerers:
            return None
        share = min(1.0, self.confirm_turns / self.demand.turns_per_hour)
        share = min(share, _USUAL_MOST_WORKERS / next(iter(answerers.values())))
        guesses = {shape: math.ceil(share * count) for shape, count in answerers.items()}
        for layout in self._screened(guesses, share):
            if sized := self._confirmed(layout, share):
                return sized
        return None

    def gains(self, sized: Sized, others: Sequence[FleetModel]) -> list[float]:
        """How many times the load of its simulated fleet each serves, on the first seed."""
        rate = sized.findings[0].sessions_per_hour
        jobs = [self._job(other, self.confirm_turns, rate * PRECISION) for other in others]
        findings = self.carry_out_all("what a larger fleet or tier would serve", jobs)
        return [finding.sessions_per_hour / rate for finding in findings]

    def _estimated_answerers(self, shapes: Mapping[Layout, FleetModel]) -> dict[Layout, float]:
        """Likeliest first: replicas at each TP size, and each mechanism's best split between prefill and decode."""
        rates = {shape: _USUAL_SHARE * self.estimator.sessions_per_hour(fleet) for shape, fleet in shapes.items()}
        counts = {
            shape: shape.answerers * self.demand.sessions_per_hour / rate for shape, rate in rates.items() if rate
        }

        def promise(shape: Layout) -> tuple[int, bool]:
            return self.gpus_to_buy(shape.resized(math.ceil(counts[shape]))), shape.mechanism == "pd-colo"

        kinds: dict[str | int, Layout] = {}
        for shape in sorted(counts, key=promise):
            kinds.setdefault(shape.mechanism if shape.prefill_workers else shape.direct_tp_size, shape)
        return {shape: counts[shape] for shape in kinds.values()}

    def _screened(self, guesses: dict[Layout, int], share: float) -> list[Layout]:
        """Best first. A rival is tried only at sizes that would beat the best, so one run usually rules it out."""
        rate = rounded_rate(share * self.demand.sessions_per_hour)

        def gpus(layout: Layout) -> int:
            return self.gpus_to_buy(layout.resized(math.ceil(layout.answerers / share)))

        found: list[Layout] = []
        for shape, guess in guesses.items():
            most = min(_MOST_ANSWERERS, _MOST_GROWTH * guess)
            while found and most and gpus(shape.resized(most)) >= gpus(found[0]):
                most -= 1
            if most and (layout := self._smallest(shape, most if found else min(guess, most), most, rate)):
                found.insert(0, layout)
        return found

    def _smallest(self, shape: Layout, guess: int, most: int, rate: float) -> Layout | None:
        failed, passed = 0, 0
        count = guess
        while True:
            layout = shape.resized(count)
            job = replace(self._job(self.model_of(layout), self.screen_turns, rate), least=rate, most=rate)
            (finding,) = self.carry_out_all(f"screening {layout.in_words}", [job])
            if finding.passed:
                passed = count
            else:
                failed = count
            if passed and passed <= max(failed + 1, PRECISION * failed):
                return shape.resized(passed)
            if failed >= most:
                return None
            if not passed:
                count = min(most, 2 * failed)
            elif not failed:
                count = 3 * passed // 4
            else:
                count = (failed + passed) // 2

    def _confirmed(self, screened: Layout, share: float) -> Sized | None:
        """A fleet serves at least as much for each worker as a smaller one, so a figure is only ever scaled up."""
        wanted = self.demand.sessions_per_hour
        best: Sized | None = None
        too_few = 0
        count = screened.answerers
        for _ in range(_MOST_CONFIRMATIONS):
            layout = screened.resized(count)
            sized = Sized(needed=layout, simulated=layout, findings=self._on_every_seed(layout, share * wanted))
            served = sized.sessions_per_hour
            needed = math.ceil(count * wanted / served) if served else 2 * count
            if served >= wanted:
                best = sized
            elif served and share < 1 and not best:
                return replace(sized, needed=layout.resized(needed))
            else:
                too_few = count
            count = max(needed, too_few + 1)
            if count > _MOST_ANSWERERS or (best and count >= best.needed.answerers):
                break
        return best

    def _on_every_seed(self, layout: Layout, guess: float) -> list[Finding]:
        """The first finds a rate, and the others can only lower it."""
        fleet = self.model_of(layout)
        job = self._job(fleet, self.confirm_turns, guess)
        if layout.answerers == 1:
            # The smallest fleet may have room for far more than is asked.
            job = replace(job, guess=max(guess, _USUAL_SHARE * self.estimator.sessions_per_hour(fleet)))
        findings = list(self.carry_out_all(f"confirming {layout.in_words}", [job]))
        if (rate := findings[0].passed_rate) and len(self.seeds) > 1:
            jobs = [replace(job, seed=seed, guess=rate, most=rate) for seed in self.seeds[1:]]
            findings += self.carry_out_all(f"confirming {layout.in_words} on other seeds", jobs)
        return findings

    def _job(self, fleet: FleetModel, turns: int, guess: float) -> SearchJob:
        return SearchJob(
            fleet=fleet,
            length=TrialLength(turns),
            seed=self.seeds[0],
            attainment=self.attainment,
            guess=guess,
            precision=PRECISION,
            least=guess / 4,
        )
