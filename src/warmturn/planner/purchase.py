"""Finding the fewest GPUs for a load, on each kind of card, and what they cost."""

from collections.abc import Callable, Iterable, Iterator, Sequence
from dataclasses import dataclass, replace
from statistics import fmean

import msgspec

from warmturn import __version__
from warmturn.common.errors import RunError, UsageError, require
from warmturn.common.files import write_json
from warmturn.common.processes import process_pool
from warmturn.cost.estimate import WeightsTooLargeError
from warmturn.cost.lookup import USUAL_HARDWARE, is_calibration, is_file
from warmturn.cost.trust import expected_error
from warmturn.fleet.file import write_fleet
from warmturn.fleet.model import Fleet
from warmturn.fleet.settings import MAX_LOCAL_WORKERS, ROLES
from warmturn.jobs.simulated.simulate import trace_to_simulate
from warmturn.measure.context import leave_out_too_long
from warmturn.measure.settings import LoadSettings, TargetSettings
from warmturn.modelling.fleet_model import block_tokens_for, model_fleet
from warmturn.plan_formats.layout import FleetLayout
from warmturn.plan_formats.purchase import (
    LONGEST_MEASURED_PROMPT_TOKENS,
    SIZING_PRECISION,
    Demand,
    FleetCost,
    HeldDay,
    Offer,
    Purchase,
    Upgrade,
)
from warmturn.planner.candidates import (
    able_to_meet_target,
    modelled_layouts,
    prepare_outputs,
    require_one_search,
    skipped_share,
    stated_settings,
)
from warmturn.planner.demand import demand_of
from warmturn.planner.estimator import Estimator
from warmturn.planner.layouts import fleet_of, shapes_of
from warmturn.planner.nodes import gpus_of, gpus_per_node, packed_into_nodes, placed_on_hosts
from warmturn.planner.pinning import pinned
from warmturn.planner.settings import PlanSettings, PurchaseSettings
from warmturn.planner.sizer import Day, Sized, Sizer
from warmturn.planner.upgrades import upgraded_fleets
from warmturn.report.page import write_purchase_page
from warmturn.report.progress import note, waiting
from warmturn.report.purchases import offer_in_words
from warmturn.routing.config import Mechanism
from warmturn.sim.capacity import LoadTest, TrialLength
from warmturn.sim.fleet import FleetModel
from warmturn.sim.search import Finding, SearchJob, carry_out, working_day
from warmturn.trace.model import Trace
from warmturn.trace.reshape import scale_lengths


@dataclass(frozen=True, kw_only=True)
class _CardOption:
    """One --hardware, with the rest of what the user has fixed."""

    base: Fleet
    price: float | None
    has_spare: bool
    block_tokens: int
    length_scale: float

    @property
    def name(self) -> str:
        return self.base.model.hardware or USUAL_HARDWARE

    def shapes(self) -> dict[FleetLayout, FleetModel]:
        layouts = shapes_of(self.base, self.length_scale)
        roomy = self._with_budget(MAX_LOCAL_WORKERS * gpus_per_node(self.base))
        try:
            return modelled_layouts(roomy, layouts, self.block_tokens, self.length_scale)[0]
        except WeightsTooLargeError as error:
            is_fixed = any(self.base.hosts[0].given_tp_size(role) for role in ROLES)
            if self.base.model.is_ours or is_fixed:
                raise
            remedy = (
                "a worker has one node at most, so try a larger card, or a checkpoint in fewer bits, "
                'for which --extra-server-args "--quantization fp8" can stand'
            )
            raise WeightsTooLargeError(error.cause, remedy) from error

    def fleet_of(self, layout: FleetLayout) -> Fleet:
        return fleet_of(self._with_budget(gpus_of(self.base, layout)), layout)

    def model_of(self, layout: FleetLayout) -> FleetModel:
        return model_fleet(self.fleet_of(layout), Mechanism(layout.mechanism), self.block_tokens, self.length_scale)

    def to_buy(self, layout: FleetLayout) -> FleetLayout:
        if not self.has_spare:
            return layout
        counts = {f"{role}_workers": count + 1 for role in ROLES if (count := layout.workers(role))}
        return msgspec.structs.replace(layout, **counts)

    def gpus_to_buy(self, layout: FleetLayout) -> int:
        return gpus_of(self.base, self.to_buy(layout))

    def _with_budget(self, gpus: int) -> Fleet:
        return replace(self.base, hosts=(replace(self.base.hosts[0], gpu_budget=gpus),))


@dataclass(frozen=True)
class _SizedCard:
    """The fewest GPUs of one card."""

    card: _CardOption
    sizer: Sizer
    sized: Sized

    @property
    def outlay(self) -> float:
        return self.card.gpus_to_buy(self.sized.needed) * (self.card.price or 1.0)


@dataclass(frozen=True, kw_only=True)
class PurchaseSearch:
    settings: PlanSettings
    purchase: PurchaseSettings
    # One for each --hardware.
    fleets: Sequence[Fleet]
    load: LoadSettings
    targets: TargetSettings
    tell: Callable[[str], None] = note
    show: Callable[[Purchase], None] = lambda _: None

    def run(self, trace: Trace | None = None) -> Purchase:
        """Without a trace, it is the one that the settings name.

        If the trials of upgrades are interrupted, the plan is written and shown without them.
        """
        settings = self.settings
        self._require_open_question()
        prepare_outputs(settings)
        if trace is None:
            with waiting("Reading the trace"):
                trace = trace_to_simulate(settings.trace, self.load.seed)
        shapes, ruled_out = self._shapes(trace)
        # One context for all, so that every card meets the same turns.
        longest_context = max(fleet.context_tokens for _, each in shapes for fleet in each.values())
        test = LoadTest(leave_out_too_long(trace, self.load, longest_context), self.load, self.targets)
        demand = demand_of(test, self.purchase.users)
        self.tell(f"The load is {demand.sessions_per_hour:g} sessions and {demand.turns_per_hour:,.0f} turns an hour.")
        found = []
        with process_pool(carry_out, test, settings.jobs) as map_jobs:
            for card, own_shapes in shapes:
                sizer = self._sizer(card, test, demand, map_jobs)
                try:
                    found.append(_SizedCard(card, sizer, self._fewest(sizer, own_shapes, test.trace)))
                except RunError as error:
                    ruled_out[card.name] = str(error)
            if not found:
                raise RunError(_causes(ruled_out))
            found.sort(key=lambda each: each.outlay)
            answer = self._purchase(found, ruled_out, test, left_out=len(trace.requests) - len(test.trace.requests))
            best, *others = answer.offers
            try:
                self.tell(f"{offer_in_words(best)} Simulating upgrades. Ctrl-C skips them, and keeps this plan.")
                best = msgspec.structs.replace(best, upgrades=self._upgrades(found[0]))
                answer = msgspec.structs.replace(answer, offers=[best, *others])
            finally:
                self._write(answer, found[0])
                self.show(answer)
        return answer

    def _purchase(self, found: list[_SizedCard], ruled_out: dict[str, str], test: LoadTest, left_out: int) -> Purchase:
        """The settings that it states are those of the cheapest, which is the first."""
        cheapest = found[0]
        model = cheapest.card.model_of(cheapest.sized.simulated)
        stated = stated_settings(self.settings, cheapest.card.base, self.load, self.targets, model)
        del stated["gpu_budget"]
        return Purchase(
            demand=cheapest.sizer.demand,
            offers=[self._offer(each, test) for each in found],
            ruled_out=ruled_out,
            trace_sessions=len(test.trace.families()),
            unmeasured_share=fmean(each.input_length > LONGEST_MEASURED_PROMPT_TOKENS for each in test.trace.requests),
            left_out=left_out,
            settings=stated,
            versions={"warmturn": __version__},
        )

    def _write(self, purchase: Purchase, cheapest: _SizedCard) -> None:
        settings = self.settings
        if settings.output and settings.page:
            write_json(settings.output, purchase)
            write_purchase_page(purchase, settings.page)
        if settings.write_fleet:
            layout = cheapest.sized.simulated
            fleet = pinned(cheapest.card.fleet_of(layout), cheapest.card.model_of(layout))
            write_fleet(placed_on_hosts(fleet, purchase.offers[0].layout), settings.write_fleet)

    def _require_open_question(self) -> None:
        price_count = len(self.purchase.gpu_hour_price)
        card_count = len(self.fleets)
        require(
            price_count in (0, card_count),
            f"give one --gpu-hour-price for each --hardware, not {price_count} for {card_count}",
        )
        for fleet in self.fleets:
            require_one_search(fleet, self.load)
            require(
                not any(host.names_workers for host in fleet.hosts),
                "for a given load, plan finds the counts of workers: "
                "leave out --prefill-workers, --decode-workers and --direct-workers",
            )
        require(
            len({fleet.model.model_path.lower() for fleet in self.fleets}) == 1,
            "these --hardware are for different models: give --model-path",
        )

    def _shapes(self, trace: Trace) -> tuple[list[tuple[_CardOption, dict[FleetLayout, FleetModel]]], dict[str, str]]:
        """Returns each card with its layouts that hold the model, and why the other cards have none."""
        length_scale = self.load.length_scale or 1.0
        block_tokens = block_tokens_for(scale_lengths(trace, length_scale))
        prices = self.purchase.gpu_hour_price or [None] * len(self.fleets)
        shapes = []
        ruled_out = {}
        for fleet, price in zip(self.fleets, prices, strict=True):
            card = _CardOption(
                base=fleet,
                price=price,
                has_spare=self.purchase.spare_worker,
                block_tokens=block_tokens,
                length_scale=length_scale,
            )
            self.tell(f"{card.name}: listing the layouts that hold the model")
            try:
                shapes.append((card, card.shapes()))
            except UsageError as error:
                ruled_out[card.name] = str(error)
        if not shapes:
            raise UsageError(_causes(ruled_out))
        return shapes, ruled_out

    def _sizer(
        self,
        card: _CardOption,
        test: LoadTest,
        demand: Demand,
        map_jobs: Callable[[Iterable[SearchJob]], Iterator[Finding]],
    ) -> Sizer:
        def carry_out_all(stage: str, jobs: list[SearchJob]) -> Iterator[Finding]:
            self.tell(f"{card.name}: {stage}")
            return map_jobs(jobs)

        return Sizer(
            demand=demand,
            estimator=Estimator(test),
            attainment=self.settings.attainment,
            # A warm-up can be as long as the measured time, so half the turns are left for it.
            screen_turns=self.settings.screen_turns // 2,
            confirm_turns=self.settings.confirm_turns // 2,
            day=working_day(test, self.settings.confirm_turns // 2) if test.trace.follow_ups() else None,
            seeds=range(self.load.seed, self.load.seed + self.settings.seeds),
            model_of=card.model_of,
            gpus_to_buy=card.gpus_to_buy,
            carry_out_all=carry_out_all,
        )

    def _fewest(self, sizer: Sizer, shapes: dict[FleetLayout, FleetModel], trace: Trace) -> Sized:
        sized = sizer.fewest(able_to_meet_target(shapes, trace, self.settings.attainment))
        if sized is None:
            raise RunError(
                "no layout meets the targets at any size that was tried: "
                "raise --slo-tpot-ms, --slo-ttft-s or --max-mean-latency-s, or lower --attainment"
            )
        return sized

    def _offer(self, found: _SizedCard, test: LoadTest) -> Offer:
        card = found.card
        sized = found.sized
        model = card.model_of(sized.simulated)
        layout = card.to_buy(sized.needed)
        gpus = card.gpus_to_buy(sized.needed)
        length = TrialLength(found.sizer.confirm_turns)
        limit = sized.lost_day or sized.worst
        return Offer(
            hardware=card.name,
            gpu=model.workers[0].profile.hardware,
            gpus=gpus,
            hosts=len(packed_into_nodes(card.base, layout)),
            layout=layout,
            spare_gpus=gpus - gpus_of(card.base, sized.needed),
            sessions_per_hour=sized.sessions_per_hour,
            binds=f"gate ({limit.gate_bound})" if limit.gate_bound else limit.binds,
            simulated_layout=sized.simulated,
            is_scaled=sized.simulated != sized.needed,
            trials=sized.worst.trials,
            measured_s=test.load_at(model, sized.worst.passed_rate, length, self.load.seed).steady_s or 0,
            day=_held_day(sized.day, test),
            cost=FleetCost.of(gpus, card.price, found.sizer.demand) if card.price else None,
            skipped_share=skipped_share(test.trace, model.context_tokens),
            is_calibrated=is_calibration(card.name),
            expected_error=None if is_file(card.name) else expected_error(card.name, card.base.model.engine),
        )

    def _upgrades(self, found: _SizedCard) -> list[Upgrade]:
        card = found.card
        sized = found.sized
        needed = sized.needed
        rate = sized.sessions_per_hour
        larger = needed.resized(needed.answerers + 1)
        next_size = Upgrade(kind="workers", added_gpus=card.gpus_to_buy(larger) - card.gpus_to_buy(needed))
        upgrades = []
        tried = {}
        proportion = larger.answerers / needed.answerers
        # A search would not resolve so small a step.
        if needed != sized.simulated or proportion < SIZING_PRECISION**2:
            upgrades.append(msgspec.structs.replace(next_size, sessions_per_hour=proportion * rate, is_scaled=True))
        else:
            tried[next_size] = card.model_of(larger)
        for upgrade, other in upgraded_fleets(card.base, card.model_of(sized.simulated).workers[-1]).items():
            try:
                tried[upgrade] = replace(card, base=other).model_of(sized.simulated)
            except UsageError as error:
                self.tell(f"Not tried ({upgrade.kind}): {error}.")
        for upgrade, gain in zip(tried, found.sizer.gains(sized, list(tried.values())), strict=True):
            upgrades.append(msgspec.structs.replace(upgrade, sessions_per_hour=gain * rate))
        return upgrades


def _held_day(day: Day | None, test: LoadTest) -> HeldDay | None:
    if day is None or day.finding.passed is None:
        return None
    load = test.load_at(day.job.fleet, day.finding.passed_rate, day.job.length, day.job.seed)
    return HeldDay(layout=day.layout, measured_s=load.steady_s or 0, trial=day.finding.passed)


def _causes(ruled_out: dict[str, str]) -> str:
    if len(causes := set(ruled_out.values())) == 1:
        return causes.pop()
    return "; ".join(f"on {name}, {cause}" for name, cause in ruled_out.items())
