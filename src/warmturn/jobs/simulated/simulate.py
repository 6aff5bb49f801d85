"""`replay` in virtual time."""

from collections.abc import Callable, Mapping, Sequence
from dataclasses import asdict, replace
from pathlib import Path
from typing import Any

from warmturn.common.errors import require
from warmturn.common.files import Companion, drafted_lines, prepare_companion, prepare_to_write, write_json
from warmturn.fleet.model import Fleet
from warmturn.jobs.simulated.settings import SimulateSettings
from warmturn.measure.context import too_long
from warmturn.measure.records import Record, Run, summary_path
from warmturn.measure.settings import LoadSettings, TargetSettings
from warmturn.measure.summary import SIMULATED_ENGINE, summarise
from warmturn.measure.workload import Workload, prepare_workload, run_settings
from warmturn.modelling.fleet_model import block_tokens_for, model_fleet, modelled_settings
from warmturn.report.progress import note, progress
from warmturn.sim.fleet import FleetModel, WorkerModel
from warmturn.sim.simulation import Simulation
from warmturn.sim.warm_up import settled_after_s
from warmturn.trace.agents import make_agent_trace
from warmturn.trace.load import load_trace, require_other_than_trace
from warmturn.trace.model import Trace
from warmturn.trace.reshape import scale_lengths
from warmturn.trace.settings import AgentTraceSettings
from warmturn.wire.info import WorkerEntry, WorkerProfile

_GENERATED_SESSIONS = 64


class FleetModelRun:
    """A simulation of a `FleetModel`. Making one checks everything, so no file is touched if it cannot start."""

    def __init__(
        self,
        trace: Trace,
        model: FleetModel,
        load: LoadSettings,
        targets: TargetSettings,
        label: str | None = None,
        stated: Mapping[str, Any] | None = None,
        workload: Workload | None = None,
    ) -> None:
        """`stated` goes into the summary's settings. A `workload` is sent in place of the one that `load` describes."""
        scaled = scale_lengths(trace, load.length_scale or 1.0)
        require(
            len(too_long(scaled, model.context_tokens)) < len(scaled.requests),
            f"every turn is longer than the workers' context of {model.context_tokens} tokens: "
            "give a --model-path with a longer one, or a --length-scale",
        )
        if load.steady_s and load.warm_up_s is None:
            load = replace(load, warm_up_s=settled_after_s(scaled, load, model))
        mechanism = model.routing.only_mechanism()
        self.workload = workload or prepare_workload(trace, load, model.context_tokens)
        self.label = label or f"{mechanism}, {model.routing.policy_name}"
        self.simulation = Simulation(model, self.workload, self._keep)
        settings = {"trace": None, **(stated or {})} | asdict(model.routing) | modelled_settings(model)
        self._settings = run_settings(self.workload, load, targets, settings | {"mechanism": mechanism})
        self._measured_s = load.measured_s
        self._model = model
        self._targets = targets
        self._records: list[Record] = []
        self._on_record: Callable[[Record], None] | None = None

    def run(self, on_record: Callable[[Record], None] | None = None) -> Run:
        self._on_record = on_record
        self.simulation.run()
        return self.result(is_partial=False)

    def result(self, is_partial: bool) -> Run:
        summary = summarise(
            self._records,
            label=self.label,
            partial=is_partial,
            targets=self._targets,
            workers=list(map(_entry, self._model.workers)),
            settings=self._settings,
            versions={},
            skipped=self.simulation.skipped,
            unsent=self.simulation.unsent(self._targets),
            measured_s=self._measured_s,
            left_out=self.workload.left_out,
            pauses_cut=self.workload.pauses_cut,
        )
        return Run(summary, self._records)

    def _keep(self, record: Record) -> None:
        self._records.append(record)
        if self._on_record:
            self._on_record(record)


class SimulatedRun(FleetModelRun):
    """A simulation of a fleet as flags or a fleet file describe it."""

    def __init__(
        self, trace: Trace, settings: SimulateSettings, fleet: Fleet, load: LoadSettings, targets: TargetSettings
    ) -> None:
        require(
            not settings.cold_start or bool(load.unrecorded_s),
            "--cold-start needs a warm-up: give --steady-s or --warm-up-s",
        )
        length_scale = load.length_scale or 1.0
        block_tokens = block_tokens_for(scale_lengths(trace, length_scale))
        model = model_fleet(fleet, fleet.routing.only_mechanism(), block_tokens, length_scale)
        super().__init__(trace, model, load, targets, settings.label, asdict(settings) | fleet.settings())
        self.simulation.starts_cold = settings.cold_start


def simulate_to_files(settings: SimulateSettings, fleet: Fleet, load: LoadSettings, targets: TargetSettings) -> Run:
    require_disk_for_its_speed([fleet])
    output = settings.output
    if output:
        prepare_output(output, settings.trace)
        prepare_output(summary_path(output), settings.trace)
        prepare_companion(summary_path(output), Companion.SUMMARY)
    trace = trace_to_simulate(settings.trace, load.seed)
    simulated = SimulatedRun(trace, settings, fleet, load, targets)
    note_simultaneous_starts(trace, load)
    if output is None:
        return _run_with_progress(simulated, lambda record: None)
    with drafted_lines(output, [summary_path]) as draft:
        try:
            run = _run_with_progress(simulated, draft.write)
        except KeyboardInterrupt:
            write_json(summary_path(draft.path), simulated.result(is_partial=True).summary)
            note(f"The turns so far are in {draft.path}")
            raise
        write_json(summary_path(draft.path), run.summary)
    return run


def require_disk_for_its_speed(fleets: Sequence[Fleet]) -> None:
    """A sweep may set the speed for all its runs, and give only some of them a disk tier."""
    has_speed = any(fleet.engine.disk_gb_per_s for fleet in fleets)
    has_disk = any(fleet.engine.disk_bytes for fleet in fleets)
    require(has_disk or not has_speed, "--disk-gb-per-s needs --disk-cache-bytes")


def note_simultaneous_starts(trace: Trace, load: LoadSettings) -> None:
    if not trace.has_common_clock and load.session_rate is None and load.agents is None and load.pace:
        note("This trace has no common clock, so all its sessions start at once. --session-rate spreads them.")


def prepare_output(output: Path, trace_path: Path | None) -> None:
    if trace_path:
        require_other_than_trace(output, trace_path)
    prepare_to_write(output)


def trace_to_simulate(path: Path | None, seed: int) -> Trace:
    if path is None:
        return make_agent_trace(AgentTraceSettings(session_count=_GENERATED_SESSIONS, seed=seed))
    return load_trace(path)


def _run_with_progress(simulated: SimulatedRun, write: Callable[[Record], None]) -> Run:
    with progress(simulated.label, simulated.workload.turn_count, "turns") as show:

        def on_record(record: Record) -> None:
            write(record)
            show(record.error is not None)

        return simulated.run(on_record)


def _entry(worker: WorkerModel) -> WorkerEntry:
    spec = worker.spec
    cost = worker.profile
    limits = worker.limits
    profile = WorkerProfile(
        engine=SIMULATED_ENGINE,
        model=cost.model,
        random_weights=False,
        dtype="",
        fingerprint="",
        hardware=f"{cost.hardware} x {cost.gpu_count}" if cost.gpu_count > 1 else cost.hardware,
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
