"""`replay` in virtual time."""

from contextlib import nullcontext
from dataclasses import asdict, dataclass
from pathlib import Path

from msgspec.structs import replace

from warmturn.common.errors import require
from warmturn.common.files import prepare_to_write, write_json, write_lines
from warmturn.fleet.model import Fleet
from warmturn.measure.records import Record, Run, summary_path
from warmturn.measure.settings import LoadSettings, TargetSettings
from warmturn.measure.summary import SIMULATED_ENGINE, summarise
from warmturn.measure.workload import prepare_workload, run_settings
from warmturn.report.progress import note, progress
from warmturn.runs.modelling import block_tokens_for, flags_without_effect, model_fleet
from warmturn.runs.settings import SimulateSettings
from warmturn.sim.fleet import WorkerModel
from warmturn.sim.simulation import Simulation
from warmturn.trace.agents import make_agent_trace
from warmturn.trace.load import load_trace, require_other_than_trace
from warmturn.trace.model import Trace
from warmturn.trace.settings import AgentTraceSettings
from warmturn.wire.info import WorkerEntry, WorkerProfile

_GENERATED_SESSIONS = 64


@dataclass(frozen=True, kw_only=True)
class SimulatedRun:
    settings: SimulateSettings
    fleet: Fleet
    load: LoadSettings
    targets: TargetSettings

    def run(self) -> Run:
        output = self.settings.output
        if output and self.settings.trace:
            require_other_than_trace(summary_path(output), self.settings.trace)
        trace = trace_to_simulate(self.settings.trace, output, self.load.seed)
        run = self.of(trace, shows_progress=True)
        note_flags_without_effect(self.fleet)
        if not trace.has_common_clock and self.load.session_rate is None and self.load.pace:
            note("This trace has no common clock, so all its sessions started at once. --session-rate spreads them.")
        if output:
            write_lines(output, run.records)
            write_json(summary_path(output), run.summary)
        return run

    def of(self, trace: Trace, shows_progress: bool = False) -> Run:
        workload, mechanism = prepare_workload(trace, self.load), self.fleet.routing.only_mechanism()
        model = model_fleet(self.fleet, mechanism, block_tokens_for(workload.trace), workload.length_scale)
        label, records = self.settings.label or f"{mechanism}, {model.routing.policy_name}", list[Record]()
        bar = progress(label, len(workload.trace.requests), "turns") if shows_progress else nullcontext(lambda _: None)
        with bar as show:

            def keep(record: Record) -> None:
                records.append(record)
                show(False)

            simulation = Simulation(model, workload, keep)
            simulation.run()
        require(
            bool(records) or not simulation.skipped,
            f"every turn is longer than the workers' context of {model.context_tokens} tokens: "
            "give a --model-path with a longer one, or a --length-scale",
        )
        profile = model.workers[-1].profile
        stated = asdict(self.settings) | self.fleet.settings() | asdict(model.routing)
        stated |= {"model": profile.model, "mechanism": mechanism, "cost_origin": profile.origin}
        summary = summarise(
            records,
            label=label,
            partial=False,
            targets=self.targets,
            workers=list(map(_entry, model.workers)),
            settings=run_settings(workload, self.load, self.targets, stated),
            versions={},
        )
        return Run(replace(summary, skipped=simulation.skipped), records)


def trace_to_simulate(path: Path | None, output: Path | None, seed: int) -> Trace:
    if output:
        prepare_to_write(output)
    if path is None:
        return make_agent_trace(AgentTraceSettings(session_count=_GENERATED_SESSIONS, seed=seed))
    if output:
        require_other_than_trace(output, path)
    return load_trace(path)


def note_flags_without_effect(fleet: Fleet) -> None:
    if flags := flags_without_effect(fleet):
        note(f"No simulated figure depends on {', '.join(flags)}.")


def _entry(worker: WorkerModel) -> WorkerEntry:
    spec, cost, limits = worker.spec, worker.profile, worker.limits
    profile = WorkerProfile(
        engine=SIMULATED_ENGINE,
        model=cost.model,
        random_weights=False,
        dtype="",
        fingerprint="",
        hardware=cost.hardware + f" x {cost.tp_size}" * (cost.tp_size > 1),
        placement=spec.name,
        vocab_size=0,
        max_model_len=min(cost.context_tokens, limits.capacity_tokens),
        block_tokens=limits.block_tokens,
        capacity_tokens=spec.capacity_tokens,
        kv_bytes_per_token=cost.kv_bytes_per_token,
        estimated_step_times=cost.step_times,
        versions={},
        host_capacity_tokens=spec.host_capacity_tokens,
        max_step_tokens=limits.max_step_tokens,
        state_bytes=cost.state_bytes,
    )
    return WorkerEntry(spec.name, spec.role, url="", requests_in_flight=0, profile=profile)
