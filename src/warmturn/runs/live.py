"""The main job: for each mechanism a fresh fleet, the same requests, and then one report over them all."""

from dataclasses import asdict, dataclass, field
from pathlib import Path

from warmturn.common.errors import require
from warmturn.common.files import write_json
from warmturn.fleet.commands import router_command, worker_commands
from warmturn.fleet.settings import FleetSettings
from warmturn.fleet.supervisor import Supervisor
from warmturn.fleet.topology import Topology, lay_out, require_possible, roles_of
from warmturn.measure.records import Run
from warmturn.measure.servers import worker_state
from warmturn.measure.settings import ClientSettings, LoadSettings, TargetSettings
from warmturn.measure.workload import Workload, prepare_workload
from warmturn.report.page import write_page
from warmturn.report.progress import note, waiting
from warmturn.routing.model import unmet_need
from warmturn.routing.settings import Mechanism, RoutingSettings
from warmturn.runs.fitting import fit, sample_size
from warmturn.runs.lifetime import new_run_folder
from warmturn.runs.recording import Recording
from warmturn.runs.settings import LiveSettings
from warmturn.trace.agents import make_agent_trace
from warmturn.trace.formats.native import write_trace
from warmturn.trace.load import load_trace
from warmturn.trace.model import Trace
from warmturn.trace.sampling import sample_sessions
from warmturn.trace.settings import AgentTraceSettings, SampleSettings
from warmturn.worker.settings import ModelSettings


@dataclass(kw_only=True)
class LiveBenchmark:
    settings: LiveSettings
    model: ModelSettings
    fleet: FleetSettings
    routing: RoutingSettings
    sampling: SampleSettings
    load: LoadSettings
    sending: ClientSettings
    targets: TargetSettings
    runs: list[Run] = field(default_factory=list, init=False)
    page: Path | None = field(default=None, init=False)
    # Only a running worker knows its device and context, so the first fleet settles this for all.
    _workload: Workload | None = field(default=None, init=False)

    async def run(self) -> None:
        """If a later mechanism fails or is interrupted, those that have finished still get their report."""
        mechanisms, sample = self._mechanisms(), self._sample()
        self.model.require_installed()
        folder = new_run_folder(self.settings.output_root)
        try:
            for mechanism in mechanisms:
                self.runs.append(await self._run_mechanism(mechanism, sample, folder))
        finally:
            if self.runs:
                write_page(self.runs, [], folder / "report.html")
                self.page = folder / "report.html"

    def _mechanisms(self) -> list[Mechanism]:
        named = self.routing.mechanisms()
        for mechanism in named:
            require_possible(mechanism, self.fleet)
        needs = {mechanism: unmet_need(mechanism, roles_of(self.fleet)) for mechanism in named or Mechanism}
        for need in filter(None, needs.values()):
            note(f"Left out: {need}.")
        return [mechanism for mechanism, need in needs.items() if need is None]

    def _sample(self) -> Trace:
        least_sessions, least_requests = sample_size(sum(self.fleet.worker_counts))
        if self.settings.trace is None:
            trace = make_agent_trace(AgentTraceSettings(session_count=2 * least_sessions, seed=self.load.seed))
        else:
            trace = load_trace(self.settings.trace)
        if self.settings.use_trace_as_sample:
            require(self.sampling == SampleSettings(), "--use-trace-as-sample excludes the sampling options")
            return trace
        return sample_sessions(trace, self.sampling, self.load.seed, least_sessions, least_requests)

    async def _run_mechanism(self, mechanism: Mechanism, sample: Trace, folder: Path) -> Run:
        topology, timeout_s = lay_out(self.fleet, pick_free_ports=True), self.settings.timeout_s
        with Supervisor(folder / mechanism / "logs") as supervisor:
            with waiting(f"{mechanism}: starting {len(topology.seats)} worker(s) and a router"):
                await supervisor.start(worker_commands(topology, self.fleet, self.model), timeout_s)
                workload = self._workload = self._workload or await self._fit(sample, topology, folder)
                routing = self.routing.resolved(mechanism, workload.length_scale)
                await supervisor.start([router_command(topology, routing)], timeout_s)
            recording = self._recording(mechanism, workload, routing, folder)
            run = await supervisor.watching(recording.play(topology.url(topology.router_port)))
            states = {worker.name: await worker_state(worker.url) for worker in run.summary.workers}
            write_json(folder / mechanism / "workers.json", states)
            return run

    async def _fit(self, sample: Trace, topology: Topology, folder: Path) -> Workload:
        profile = (await worker_state(topology.url(topology.seats[0].port))).profile
        sample, load = fit(sample, self.load, profile, len(topology.seats))
        write_trace(sample, folder / "sample.jsonl")
        return prepare_workload(sample, load)

    def _recording(self, mechanism: Mechanism, workload: Workload, routing: RoutingSettings, folder: Path) -> Recording:
        groups = (self.settings, self.model, self.fleet, routing, self.sampling)
        return Recording(
            label=mechanism.value,
            output=folder / mechanism / "metrics.jsonl",
            workload=workload,
            load=self.load,
            sending=self.sending,
            targets=self.targets,
            request_timeout_s=self.settings.request_timeout_s or self.settings.timeout_s,
            # The same for every mechanism. Their caches are cold because their workers are new.
            salt=self.load.seed,
            policy=routing.policy,
            settings={name: value for group in groups for name, value in asdict(group).items()}
            | {"mechanism": mechanism},
        )
