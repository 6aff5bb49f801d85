"""The fewest GPUs for a load: estimate all layouts, screen a few, confirm one on several seeds, hold it for a day.

A fleet's size is its count of answerers, the decode and direct workers. Prefill workers follow in proportion.
"""

import math
from bisect import bisect_left
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass, replace
from functools import partial

from warmturn.plan_formats.layout import FleetLayout
from warmturn.plan_formats.purchase import SIZING_PRECISION, Demand
from warmturn.planner.estimator import USUAL_SHARE, Estimator
from warmturn.sim.capacity import WORKING_DAY_S, TrialLength, rounded_rate
from warmturn.sim.fleet import FleetModel
from warmturn.sim.search import DAY_PRECISION, Finding, SearchJob, on_every_seed

_SCREEN_PRECISION = 1.2
# A larger fleet is scaled from one of about so many workers.
_USUAL_MOST_WORKERS = 24
_MOST_ANSWERERS = 128
# What misses the targets with so many times its estimated workers is too slow at any load.
_MOST_GROWTH = 16
_MOST_CONFIRMATIONS = 5
_MOST_DAYS = 8


@dataclass(frozen=True)
class Day:
    """A working day of the load. Where that would take too long, a part of the fleet has that part of the load."""

    layout: FleetLayout
    job: SearchJob
    finding: Finding


@dataclass(frozen=True, kw_only=True)
class Sized:
    # Without spare workers.
    needed: FleetLayout
    # The most that it is known to serve.
    sessions_per_hour: float
    # The layout of the short runs: the same, or one that it was scaled from.
    simulated: FleetLayout
    # One for each seed.
    findings: list[Finding]
    day: Day | None = None
    # What the largest fleet that failed its day found.
    lost_day: Finding | None = None

    @property
    def worst(self) -> Finding:
        return min(self.findings, key=lambda finding: finding.passed_rate)


@dataclass(frozen=True, kw_only=True)
class Sizer:
    demand: Demand
    estimator: Estimator
    attainment: float
    # The turns that a trial measures.
    screen_turns: int
    confirm_turns: int
    # None for single requests, which have no sessions to fill a fleet over a day.
    day: TrialLength | None
    seeds: Sequence[int]
    model_of: Callable[[FleetLayout], FleetModel]
    # With any spare workers.
    gpus_to_buy: Callable[[FleetLayout], int]
    # Given what is being tried and its jobs.
    carry_out_all: Callable[[str, list[SearchJob]], Iterable[Finding]]

    def fewest(self, shapes: Mapping[FleetLayout, FleetModel]) -> Sized | None:
        """Sizes the best of `shapes`, which stand for their proportions. Returns None if no size meets the targets."""
        answerers = self._estimated_answerers(shapes)
        if not answerers:
            return None
        # A large load is simulated in part, on that share of the fleet.
        share = min(1.0, self.confirm_turns / self.demand.turns_per_hour)
        share = min(share, _USUAL_MOST_WORKERS / next(iter(answerers.values())))
        for layout, rate in self._screened(answerers, share):
            confirmed = self._confirmed(layout, rate, share)
            if confirmed and (held := self._held(confirmed)):
                return held
        return None

    def gains(self, sized: Sized, others: Sequence[FleetModel]) -> list[float]:
        """Returns how many times the load of the simulated fleet each of the others serves, on the first seed."""
        rate = sized.findings[0].sessions_per_hour
        estimate = self.estimator.sessions_per_hour(self.model_of(sized.simulated))
        jobs = []
        for other in others:
            expected_gain = max(SIZING_PRECISION, self.estimator.sessions_per_hour(other) / estimate)
            job = self._job(other, self.confirm_turns, rate * expected_gain)
            jobs.append(replace(job, least=rate / 4, precision=_SCREEN_PRECISION))
        findings = self.carry_out_all("what a larger fleet, a tier or narrower types would serve", jobs)
        return [finding.sessions_per_hour / rate for finding in findings]

    def _estimated_answerers(self, shapes: Mapping[FleetLayout, FleetModel]) -> dict[FleetLayout, float]:
        """Estimates the size that each kind of shape needs, with the likeliest first.

        The kinds are replicas at each TP and DP size, and each mechanism's best split of prefill and decode.
        """
        counts = {}
        for shape, fleet in shapes.items():
            if rate := USUAL_SHARE * self.estimator.sessions_per_hour(fleet):
                counts[shape] = shape.answerers * self.demand.sessions_per_hour / rate

        def likeliest_first(shape: FleetLayout) -> tuple[int, bool, float, bool]:
            gpus = self.gpus_to_buy(shape.resized(math.ceil(counts[shape])))
            return gpus, shape.mechanism == "pd-colo", counts[shape], shape.has_expert_parallel

        kinds: dict[object, FleetLayout] = {}
        for shape in sorted(counts, key=likeliest_first):
            kind = shape.mechanism if shape.prefill_workers else (shape.direct_tp_size, shape.direct_dp_size)
            kinds.setdefault(kind, shape)
        return {shape: counts[shape] for shape in kinds.values()}

    def _screened(self, answerers: dict[FleetLayout, float], share: float) -> list[tuple[FleetLayout, float]]:
        """Returns layouts with their rates, best first. A rival starts at the load that would win, to fail soon."""
        wanted = self.demand.sessions_per_hour
        found: list[tuple[FleetLayout, float]] = []
        fewest_gpus = math.inf
        for shape, estimate in answerers.items():
            count = self._most_answerers(shape, fewest_gpus) if found else max(1.0, estimate)
            if not count:
                continue
            layout = shape.resized(min(_MOST_ANSWERERS, math.ceil(share * count)))
            rate = rounded_rate(wanted * layout.answerers / count)
            job = replace(
                self._job(self.model_of(layout), self.screen_turns, rate),
                precision=_SCREEN_PRECISION,
                least=rate if found else rate / _MOST_GROWTH,
                # One worker would do from there on.
                most=rounded_rate(wanted * layout.answerers),
            )
            (finding,) = self.carry_out_all(f"screening {layout.in_words}", [job])
            if not finding.passed:
                continue
            needed = max(1, math.ceil(layout.answerers * wanted / finding.sessions_per_hour))
            gpus = self.gpus_to_buy(layout.resized(needed))
            if gpus < fewest_gpus:
                fewest_gpus = gpus
                found.insert(0, (layout, finding.sessions_per_hour))
        return found

    def _most_answerers(self, shape: FleetLayout, fewest_gpus: float) -> int:
        """Returns the largest size of this shape that takes fewer GPUs than that."""
        return bisect_left(
            range(1, int(fewest_gpus)), fewest_gpus, key=lambda count: self.gpus_to_buy(shape.resized(count))
        )

    def _confirmed(self, screened: FleetLayout, screened_rate: float, share: float) -> Sized | None:
        """Finds the size that serves the load on every seed.

        A fleet serves at least as much for each worker as a smaller one, so a figure is only ever scaled up.
        """
        wanted = self.demand.sessions_per_hour
        worker_rate = screened_rate / screened.answerers
        best: Sized | None = None
        too_few = 0
        count = min(_MOST_ANSWERERS, math.ceil(share * wanted / worker_rate))
        for _ in range(_MOST_CONFIRMATIONS):
            layout = screened.resized(count)
            findings = self._confirm_size(layout, count * worker_rate)
            served = min(finding.passed_rate for finding in findings)
            sized = Sized(needed=layout, sessions_per_hour=served, simulated=layout, findings=findings)
            worker_rate = served / count if served else worker_rate / 2
            needed = math.ceil(wanted / worker_rate)
            if served >= wanted:
                best = sized
            elif served and share < 1 and not best:
                # This was a part of the fleet, and the whole follows in proportion.
                return replace(sized, needed=layout.resized(needed), sessions_per_hour=needed * worker_rate)
            else:
                too_few = count
            count = max(needed, too_few + 1) if served else 2 * count
            if count > _MOST_ANSWERERS or (best and count >= best.needed.answerers):
                break
        return best

    def _held(self, sized: Sized) -> Sized | None:
        """Finds the size that lasts a working day, since short runs can miss a fleet's filling up."""
        if self.day is None:
            return sized
        wanted = self.demand.sessions_per_hour
        count = sized.needed.answerers
        # Scaling errs towards too many, so a size less is tried too if it might do.
        fewer = min(count - 1, math.ceil(count / SIZING_PRECISION))
        is_near = sized.sessions_per_hour * fewer / count * SIZING_PRECISION**2 >= DAY_PRECISION * wanted
        counts = [fewer, count] if is_near and sized.needed != sized.simulated else [count]
        best: Sized | None = None
        lost: Finding | None = None
        too_few = 0
        for attempt in range(_MOST_DAYS):
            for tried, day in zip(counts, self._days(self.day, sized.simulated, counts), strict=True):
                if day.finding.passed:
                    served = sized.sessions_per_hour if tried == count else wanted
                    best = replace(sized, needed=sized.simulated.resized(tried), sessions_per_hour=served, day=day)
                    break
                too_few = tried
                lost = day.finding
            # The size grows ever faster until one passes, and is then found by bisection.
            if best is None:
                counts = [math.ceil(too_few * min(2, SIZING_PRECISION ** (2**attempt)))]
            elif too_few and best.needed.answerers > math.ceil(SIZING_PRECISION * too_few):
                counts = [(too_few + best.needed.answerers) // 2]
            else:
                break
        return replace(best, lost_day=lost) if best else None

    def _days(self, length: TrialLength, shape: FleetLayout, counts: list[int]) -> Iterator[Day]:
        """Runs a day at each size, with a step to spare: at a load that only just passed, another day might fail."""
        most_turns = length.most_turns or 0
        share = min(1.0, most_turns / (self.demand.turns_per_hour * WORKING_DAY_S / 3600))
        layouts = []
        jobs = []
        for count in counts:
            # Fewer workers than the short runs had would even out their load worse, and fail for that alone.
            part = max(shape.answerers, math.ceil(share * count))
            layout = shape.resized(min(_MOST_ANSWERERS, count, part))
            rate = rounded_rate(DAY_PRECISION * self.demand.sessions_per_hour * layout.answerers / count)
            # Workers are whole, so its part of the load may be more than the share.
            excess = min(2, layout.answerers / count / share)
            day = TrialLength(length.turns, math.ceil(most_turns * excess))
            job = self._job(self.model_of(layout), length.turns, rate)
            layouts.append(layout)
            jobs.append(replace(job, length=day, least=rate, most=rate))
        names = ", and ".join(shape.resized(count).workers_in_words for count in counts)
        findings = self.carry_out_all(f"a working day on {names}, which takes the longest", jobs)
        return map(Day, layouts, jobs, findings)

    def _confirm_size(self, layout: FleetLayout, guess: float) -> list[Finding]:
        fleet = self.model_of(layout)
        job = self._job(fleet, self.confirm_turns, guess)
        if layout.answerers == 1 and guess >= self.demand.sessions_per_hour:
            # The smallest fleet may have room for far more than is asked.
            job = replace(job, guess=max(guess, USUAL_SHARE * self.estimator.sessions_per_hour(fleet)))
        stage = f"confirming {layout.in_words}"
        run_first = partial(self.carry_out_all, stage)
        run_others = partial(self.carry_out_all, f"{stage} on other seeds")
        return on_every_seed(job, self.seeds, run_first, run_others)

    def _job(self, fleet: FleetModel, turns: int, guess: float) -> SearchJob:
        return SearchJob(
            fleet=fleet,
            length=TrialLength(turns),
            seed=self.seeds[0],
            attainment=self.attainment,
            guess=guess,
            precision=SIZING_PRECISION,
            least=guess / 4,
        )
