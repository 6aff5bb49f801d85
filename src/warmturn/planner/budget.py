"""Ranking the layouts of a GPU budget by the sessions that each sustains."""

from collections.abc import Callable, Iterator
from contextlib import contextmanager
from dataclasses import dataclass

import msgspec

from warmturn import __version__
from warmturn.common.files import write_json
from warmturn.common.processes import process_pool
from warmturn.fleet.commands import launch_script
from warmturn.fleet.file import write_fleet
from warmturn.fleet.model import Fleet
from warmturn.fleet.settings import PrintSettings
from warmturn.jobs.simulated.simulate import trace_to_simulate
from warmturn.measure.context import leave_out_too_long
from warmturn.measure.settings import LoadSettings, TargetSettings
from warmturn.measure.workload import Workload, pacing_of
from warmturn.modelling.fleet_model import block_tokens_for
from warmturn.plan_formats.layout import FleetLayout
from warmturn.plan_formats.ranking import Ranked, Ranking
from warmturn.planner.candidates import (
    able_to_meet_target,
    modelled_layouts,
    prepare_outputs,
    require_one_search,
    skipped_share,
    stated_settings,
)
from warmturn.planner.disk_gain import disk_gain
from warmturn.planner.layouts import fleet_of, layouts_of
from warmturn.planner.nodes import placed_on_hosts
from warmturn.planner.pinning import pinned
from warmturn.planner.ranker import Ranker
from warmturn.planner.settings import PlanSettings
from warmturn.report.page import write_plan_page
from warmturn.report.plans import winner_in_words
from warmturn.report.progress import note, progress
from warmturn.sim.capacity import LoadTest
from warmturn.sim.fleet import FleetModel
from warmturn.sim.search import Finding, SearchJob, carry_out, working_day
from warmturn.trace.model import Trace
from warmturn.trace.reshape import scale_lengths


@dataclass(frozen=True, kw_only=True)
class BudgetSearch:
    settings: PlanSettings
    fleet: Fleet
    load: LoadSettings
    targets: TargetSettings
    # Gets the winner's launch commands too, if any layout sustains a load.
    show: Callable[[Ranking, str | None], None]

    def run(self) -> Ranking:
        """If the trial of a disk tier is interrupted, the plan is written and shown without it."""
        settings = self.settings
        require_one_search(self.fleet, self.load)
        prepare_outputs(settings)
        trace = trace_to_simulate(settings.trace, self.load.seed)
        fleets = self._fleets(scale_lengths(trace, self.load.length_scale or 1.0))
        # One context for all, so that every layout meets the same turns.
        longest_context = max(fleet.context_tokens for fleet in fleets.values())
        fitting = leave_out_too_long(trace, self.load, longest_context)
        test = LoadTest(fitting, self.load, self.targets)
        fleets = able_to_meet_target(fleets, test.trace, settings.attainment)
        with self._ranker(test, fleets) as ranker:
            candidates = ranker.rank()
            ranking = self._ranking(test, fleets, candidates, left_out=len(trace.requests) - len(fitting.requests))
            try:
                if self.fleet.has_plugin:
                    note(f"{winner_in_words(ranking)} Ctrl-C from now on keeps this plan.")
                gain = disk_gain(self.fleet, candidates[0], ranker)
                ranking = msgspec.structs.replace(ranking, disk_gain=gain)
            finally:
                self._write_and_show(ranking, fleets)
        return ranking

    def _write_and_show(self, ranking: Ranking, fleets: dict[FleetLayout, FleetModel]) -> None:
        settings = self.settings
        best = ranking.candidates[0]
        if settings.output and settings.page:
            write_json(settings.output, ranking)
            write_plan_page(ranking, settings.page)
        commands = None
        if best.sessions_per_hour:
            winner = pinned(fleet_of(self.fleet, best), fleets[best.layout])
            winner = placed_on_hosts(winner, best)
            commands = launch_script(winner.to_launch(), PrintSettings())
            if settings.write_fleet:
                write_fleet(winner, settings.write_fleet)
        self.show(ranking, commands)

    def _fleets(self, trace: Trace) -> dict[FleetLayout, FleetModel]:
        """Models each layout of the budget. One that cannot run is left out."""
        length_scale = self.load.length_scale or 1.0
        layouts = layouts_of(self.fleet, length_scale)
        fleets, refusals = modelled_layouts(self.fleet, layouts, block_tokens_for(trace), length_scale)
        for cause in refusals:
            note(f"Left out: {cause}.")
        return fleets

    @contextmanager
    def _ranker(self, test: LoadTest, fleets: dict[FleetLayout, FleetModel]) -> Iterator[Ranker]:
        settings = self.settings
        with process_pool(carry_out, test, settings.jobs) as map_jobs:

            def carry_out_all(stage: str, jobs: list[SearchJob]) -> Iterator[Finding]:
                with progress(stage, len(jobs), "searches") as on_step:
                    for finding in map_jobs(jobs):
                        on_step(False)
                        yield finding

            yield Ranker(
                test=test,
                fleets=fleets,
                attainment=settings.attainment,
                screen_turns=settings.screen_turns,
                confirm_turns=settings.confirm_turns,
                seeds=range(self.load.seed, self.load.seed + settings.seeds),
                carry_out_all=carry_out_all,
            )

    def _ranking(
        self,
        test: LoadTest,
        fleets: dict[FleetLayout, FleetModel],
        candidates: list[Ranked],
        left_out: int,
    ) -> Ranking:
        best = fleets[candidates[0].layout]
        day = working_day(test, self.settings.confirm_turns)
        held_load = test.load_at(best, candidates[0].sessions_per_hour or 1, day, self.load.seed)
        workload = Workload(test.trace, pacing_of(test.trace, self.load), 1.0)
        has_pauses = workload.pacing.uses_think_time
        return Ranking(
            candidates=candidates,
            pruned=len(fleets) - len(candidates),
            skipped_share=skipped_share(test.trace, best.context_tokens),
            left_out=left_out,
            pauses_cut=workload.pauses_cut,
            longest_pause_s=max(each.think_s or 0.0 for each in test.trace.requests) if has_pauses else None,
            has_follow_ups=bool(test.trace.follow_ups()),
            disk_gain=None,
            settings=stated_settings(self.settings, self.fleet, held_load, self.targets, best),
            versions={"warmturn": __version__},
        )
