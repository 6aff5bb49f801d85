"""Searching for the layout that sustains the most sessions."""

from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import asdict, dataclass
from pathlib import Path

from warmturn import __version__
from warmturn.common.errors import RunError, UsageError, changed_flags, require
from warmturn.common.files import Companion, prepare_companion, require_other_files, write_json
from warmturn.common.processes import process_pool
from warmturn.fleet.commands import launch_script
from warmturn.fleet.file import write_fleet
from warmturn.fleet.model import Fleet
from warmturn.fleet.settings import ROLES, PrintSettings
from warmturn.measure.context import leave_out_too_long, too_long
from warmturn.measure.settings import LoadSettings, TargetSettings
from warmturn.measure.workload import Workload, pacing_of
from warmturn.report.page import write_plan_page
from warmturn.report.progress import note, progress
from warmturn.routing.config import Mechanism
from warmturn.runs.disk_gain import disk_gain
from warmturn.runs.layouts import fleet_of, layouts_of
from warmturn.runs.modelling import block_tokens_for, model_fleet, modelled_settings, require_simulable
from warmturn.runs.pinning import pinned, require_context_of_model
from warmturn.runs.server_arguments import read_server_arguments
from warmturn.runs.settings import PlanSettings
from warmturn.runs.simulate import prepare_output, trace_to_simulate
from warmturn.sim.capacity import LoadTest
from warmturn.sim.fleet import FleetModel
from warmturn.sim.planner import Planner
from warmturn.sim.ranking import DiskGain, Layout, Ranked, Ranking
from warmturn.sim.search import Finding, SearchJob, carry_out, working_day
from warmturn.trace.model import Trace
from warmturn.trace.reshape import scale_lengths

_OF_ONE_RUN = ("--session-rate", "--agents", "--steady-s", "--time-scale", "--pace", "--request-limit")
# Beyond the fewest that any layout skips. It could otherwise spend its allowance of misses on the hardest turns.
_MOST_SKIPPED_SHARE = 0.005


@dataclass(frozen=True, kw_only=True)
class Planning:
    settings: PlanSettings
    fleet: Fleet
    load: LoadSettings
    targets: TargetSettings

    def run(self) -> tuple[Ranking, str | None]:
        """With the winner's launch commands, if any layout sustains a load."""
        settings = self.settings
        self._require_one_search()
        self._prepare_outputs()
        trace = trace_to_simulate(settings.trace, self.load.seed)
        fleets = self._fleets(scale_lengths(trace, self.load.length_scale or 1.0))
        # One context for all, so that every layout meets the same turns.
        longest_context = max(fleet.context_tokens for fleet in fleets.values())
        fitting = leave_out_too_long(trace, self.load, longest_context)
        test = LoadTest(fitting, self.load, self.targets)
        fleets = self._able_to_meet_target(fleets, test.trace)
        with self._planner(test, fleets) as planner:
            candidates = planner.rank()
            gain = disk_gain(self.fleet, candidates[0], planner)
        ranking = self._ranking(test, fleets, candidates, gain, left_out=len(trace.requests) - len(fitting.requests))
        if settings.output and settings.page:
            write_json(settings.output, ranking)
            write_plan_page(ranking, settings.page)
        if not candidates[0].sessions_per_hour:
            return ranking, None
        winner = pinned(fleet_of(self.fleet, candidates[0]), fleets[candidates[0].layout])
        commands = launch_script(winner.to_launch(), PrintSettings())
        if settings.write_fleet:
            write_fleet(winner, settings.write_fleet)
        return ranking, commands

    def _require_one_search(self) -> None:
        for flag in set(changed_flags(self.load)) & set(_OF_ONE_RUN):
            raise UsageError(
                f"{flag.replace('--pace', '--no-pace')} sets the load of one run, and plan searches for the load"
            )
        self.fleet.routing.require_no_oracle()
        require(
            self.fleet.engine.disk_gb_per_s is None or self.fleet.has_plugin,
            "--disk-gb-per-s needs --disk-cache-bytes or --kv-plugin",
        )

    def _prepare_outputs(self) -> None:
        settings = self.settings
        outputs = [path for path in (settings.output, settings.page, settings.write_fleet) if path]
        for index, path in enumerate(outputs):
            require_other_files(path, *outputs[:index])
            prepare_output(path, settings.trace)
        if settings.page:
            prepare_companion(settings.page, Companion.PAGE)

    def _fleets(self, trace: Trace) -> dict[Layout, FleetModel]:
        """A layout that cannot run is left out."""
        # What is not modelled is refused, even where only some layouts would have it.
        require_simulable(self.fleet)
        for role in ROLES:
            read_server_arguments(self.fleet.hosts[0].extra_arguments(role), self.fleet.model.engine)
        length_scale = self.load.length_scale or 1.0
        block_tokens = block_tokens_for(trace)
        fleets = {}
        refusals = []
        for layout in layouts_of(self.fleet, length_scale):
            try:
                fleet = fleet_of(self.fleet, layout)
                simulated = model_fleet(fleet, Mechanism(layout.mechanism), block_tokens, length_scale)
                require_context_of_model(fleet, simulated)
                fleets[layout] = simulated
            except UsageError as error:
                refusals.append(str(error))
        if not fleets:
            cause = refusals[-1] if refusals else "--gpu-budget is too small for this mechanism or TP size"
            if self.fleet.model.is_ours and "TP size" in cause:
                cause += "; built-in workers have one rank, and those of --engine vllm can have more"
            raise UsageError(cause)
        for cause in dict.fromkeys(refusals):
            note(f"Left out: {cause}.")
        return fleets

    def _able_to_meet_target(self, fleets: dict[Layout, FleetModel], trace: Trace) -> dict[Layout, FleetModel]:
        """Without those that could not hold turns which another can."""
        contexts = {fleet.context_tokens for fleet in fleets.values()}
        shares = {context: _skipped_share(trace, context) for context in contexts}
        least_share = min(shares.values())
        if 1 - least_share < self.settings.attainment:
            raise RunError(
                f"no layout can have {self.settings.attainment:.1%} of the turns on target, since {least_share:.1%} "
                f"are longer than the context of {max(contexts)} tokens: use a model or a cache that holds them, "
                "or plan for the others with --leave-out-too-long"
            )
        most_share = least_share + _MOST_SKIPPED_SHARE
        return {layout: fleet for layout, fleet in fleets.items() if shares[fleet.context_tokens] <= most_share}

    @contextmanager
    def _planner(self, test: LoadTest, fleets: dict[Layout, FleetModel]) -> Iterator[Planner]:
        settings = self.settings
        with process_pool(carry_out, test, settings.jobs) as map_jobs:

            def carry_out_all(stage: str, jobs: list[SearchJob]) -> Iterator[Finding]:
                with progress(stage, len(jobs), "searches") as on_step:
                    for finding in map_jobs(jobs):
                        on_step(False)
                        yield finding

            yield Planner(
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
        fleets: dict[Layout, FleetModel],
        candidates: list[Ranked],
        gain: DiskGain | None,
        left_out: int,
    ) -> Ranking:
        best = fleets[candidates[0].layout]
        day = working_day(test, self.settings.confirm_turns)
        held_load = test.load_at(best, candidates[0].sessions_per_hour or 1, day, self.load.seed)
        stated = asdict(self.settings) | self.fleet.settings() | asdict(held_load) | asdict(self.targets)
        stated |= modelled_settings(best) | {"gate": best.routing.config().has_gate}
        workload = Workload(test.trace, pacing_of(test.trace, self.load), 1.0)
        has_pauses = workload.pacing.uses_think_time
        return Ranking(
            candidates=candidates,
            pruned=len(fleets) - len(candidates),
            skipped_share=_skipped_share(test.trace, best.context_tokens),
            left_out=left_out,
            pauses_cut=workload.pauses_cut,
            longest_pause_s=max(each.think_s or 0.0 for each in test.trace.requests) if has_pauses else None,
            has_follow_ups=bool(test.trace.follow_ups()),
            disk_gain=gain,
            settings={name: str(value) if isinstance(value, Path) else value for name, value in stated.items()},
            versions={"warmturn": __version__},
        )


def _skipped_share(trace: Trace, context_tokens: int) -> float:
    return len(too_long(trace, context_tokens)) / len(trace.requests)
