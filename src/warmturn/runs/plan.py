"""Searching for the layout that sustains the most sessions."""

from collections.abc import Iterator
from dataclasses import asdict, dataclass, replace
from pathlib import Path

from warmturn import __version__
from warmturn.common.errors import UsageError, changed_flags, require
from warmturn.common.files import prepare_to_write, require_other_files, write_json
from warmturn.common.processes import process_pool
from warmturn.fleet.commands import launch_script
from warmturn.fleet.file import write_fleet
from warmturn.fleet.model import Fleet
from warmturn.fleet.settings import ROLES, PrintSettings
from warmturn.measure.settings import LoadSettings, TargetSettings
from warmturn.report.page import write_plan_page
from warmturn.report.progress import note, progress
from warmturn.routing.settings import Mechanism
from warmturn.runs.layouts import fleet_of, layouts_of
from warmturn.runs.modelling import block_tokens_for, model_fleet
from warmturn.runs.server_arguments import read_server_arguments
from warmturn.runs.settings import PlanSettings
from warmturn.runs.simulate import note_flags_without_effect, trace_to_simulate
from warmturn.sim.capacity import LoadTest
from warmturn.sim.fleet import FleetModel
from warmturn.sim.planner import Finding, Job, Planner, carry_out
from warmturn.sim.ranking import Layout, Ranking
from warmturn.trace.model import Trace

_OF_ONE_RUN = ("--session-rate", "--steady-s", "--time-scale", "--pace", "--request-limit")
# Beyond the fewest that any layout skips. It would otherwise win by leaving out the hardest turns.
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
        page = settings.output and settings.output.with_suffix(".html")
        for path in filter(None, (settings.write_fleet, page)):
            require_other_files(path, settings.trace, settings.output, None if path is page else page)
            prepare_to_write(path)
        trace = trace_to_simulate(settings.trace, settings.output, self.load.seed)
        ranking = self.of(trace)
        if settings.output and page:
            write_json(settings.output, ranking)
            write_plan_page(ranking, page)
        if not ranking.candidates[0].sessions_per_hour:
            return ranking, None
        winner = self._to_launch(ranking)
        if settings.write_fleet:
            write_fleet(winner, settings.write_fleet)
        return ranking, launch_script(winner, PrintSettings())

    def of(self, trace: Trace) -> Ranking:
        settings, load = self.settings, self.load
        for flag in set(changed_flags(load)) & set(_OF_ONE_RUN):
            raise UsageError(
                f"{flag.replace('--pace', '--no-pace')} sets the load of one run, and plan searches for the load"
            )
        self.fleet.routing.require_no_oracle()
        test = LoadTest(trace, load, self.targets)
        fleets = self._fleets(test.trace)
        note_flags_without_effect(self.fleet)
        with process_pool(carry_out, test, settings.jobs) as map_jobs:

            def carry_out_all(stage: str, jobs: list[Job]) -> Iterator[Finding]:
                with progress(stage, len(jobs), "searches") as on_step:
                    for finding in map_jobs(jobs):
                        on_step(False)
                        yield finding

            candidates = Planner(
                test=test,
                fleets=fleets,
                attainment=settings.attainment,
                screen_turns=settings.screen_turns,
                confirm_turns=settings.confirm_turns,
                seeds=range(load.seed, load.seed + settings.seeds),
                carry_out_all=carry_out_all,
            ).rank()
        best = fleets[Layout(**{name: getattr(candidates[0], name) for name in Layout.__struct_fields__})]
        checked = test.load_at(candidates[0].sessions_per_hour or 1, settings.confirm_turns, load.seed)
        profile = best.workers[-1].profile
        stated = asdict(settings) | self.fleet.settings() | asdict(checked) | asdict(self.targets)
        stated |= {"model": profile.model, "gpu": profile.hardware, "cost_origin": profile.origin}
        stated["link_gb_per_s"] = profile.link_bytes_per_s / 1e9
        return Ranking(
            candidates=candidates,
            pruned=len(fleets) - len(candidates),
            skipped_share=_too_long(test.trace, best) / len(trace.requests),
            settings={name: str(value) if isinstance(value, Path) else value for name, value in stated.items()},
            versions={"warmturn": __version__},
        )

    def _fleets(self, trace: Trace) -> dict[Layout, FleetModel]:
        """A layout that cannot run is left out. So is one that could not hold turns which another can."""
        fleets, refusals, block_tokens = {}, [], block_tokens_for(trace)
        for role in ROLES:
            # What is not modelled is refused, even where only some layouts would have it.
            read_server_arguments(self.fleet.hosts[0].extra_arguments(role), self.fleet.model.engine)
        for layout in layouts_of(self.fleet, self.load.length_scale or 1):
            try:
                fleet = fleet_of(self.fleet, layout)
                fleets[layout] = model_fleet(
                    fleet, Mechanism(layout.mechanism), block_tokens, self.load.length_scale or 1
                )
            except UsageError as error:
                refusals.append(str(error))
        if not fleets:
            cause = refusals[-1] if refusals else "--gpu-budget is too small for this mechanism or TP size"
            raise UsageError(
                cause
                + "; built-in workers have one rank, so give --engine vllm"
                * ("raise the TP" in cause and self.fleet.model.is_ours)
            )
        for cause in dict.fromkeys(refusals):
            note(f"Left out: {cause}.")
        by_context = {fleet.context_tokens: fleet for fleet in fleets.values()}
        counts = {context: _too_long(trace, fleet) for context, fleet in by_context.items()}
        require(
            min(counts.values()) < len(trace.requests),
            f"every turn is longer than the context of {max(counts)} tokens: "
            "give a --model-path with a longer one, or a --length-scale",
        )
        most = min(counts.values()) + _MOST_SKIPPED_SHARE * len(trace.requests)
        return {layout: fleet for layout, fleet in fleets.items() if counts[fleet.context_tokens] <= most}

    def _to_launch(self, ranking: Ranking) -> Fleet:
        fleet = fleet_of(self.fleet, ranking.candidates[0])
        model = fleet.model
        return replace(
            fleet, model=model if model.engine == "timed" else replace(model, hardware=None, link_gb_per_s=None)
        )


def _too_long(trace: Trace, fleet: FleetModel) -> int:
    context_tokens = fleet.context_tokens
    return sum(request.input_length + request.output_length > context_tokens for request in trace.requests)
