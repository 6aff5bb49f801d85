"""The main job: for each mechanism a fresh fleet, the same requests, and then one report over them all."""

from dataclasses import asdict, dataclass, field, replace
from pathlib import Path

from warmturn.common.errors import require
from warmturn.common.files import write_json
from warmturn.common.network import is_this_machine
from warmturn.common.units import counted
from warmturn.fleet.commands import commands_to_start, router_command
from warmturn.fleet.keys import completed_keys
from warmturn.fleet.model import Fleet
from warmturn.fleet.supervisor import Supervisor
from warmturn.fleet.topology import Topology, reserved_topology
from warmturn.gateway.settings import Keys
from warmturn.jobs.lifetime import new_run_folder
from warmturn.jobs.live import demo
from warmturn.jobs.live.recording import Recording, keys_of_own_router
from warmturn.jobs.live.scaling import engine_step_times, fit_to_workers, sample_size
from warmturn.jobs.live.settings import LiveSettings
from warmturn.measure.context import leave_out_too_long
from warmturn.measure.records import Run, UnloadedSpeed
from warmturn.measure.servers import client_for_workers, describe_server, worker_state
from warmturn.measure.settings import ClientSettings, LoadSettings, TargetSettings
from warmturn.measure.unloaded import measure_unloaded_speed
from warmturn.measure.workload import Workload, live_load, prepare_workload
from warmturn.modelling.ideal_prefill import IdealPrefill, ideal_prefill_of
from warmturn.report.page import write_page
from warmturn.report.progress import note, waiting
from warmturn.routing.config import Mechanism
from warmturn.routing.model import Role
from warmturn.routing.settings import RoutingSettings
from warmturn.trace.agents import make_agent_trace
from warmturn.trace.formats.native import write_trace
from warmturn.trace.load import load_trace, require_runs_outside_trace
from warmturn.trace.model import Trace
from warmturn.trace.sampling import sample_sessions
from warmturn.trace.settings import AgentTraceSettings, SampleSettings
from warmturn.wire.info import WorkerProfile


@dataclass(frozen=True)
class _Contender:
    label: str
    mechanism: Mechanism
    routing: RoutingSettings
    all_direct: bool = False


@dataclass(frozen=True)
class _SharedTerms:
    """What every contender is sent, and is judged by."""

    workload: Workload
    load: LoadSettings
    targets: TargetSettings
    ideal_prefill: IdealPrefill
    # In words, where the targets follow from the workers' speed.
    targets_rule: str | None = None


@dataclass(kw_only=True)
class LiveBenchmark:
    settings: LiveSettings
    fleet: Fleet
    sampling: SampleSettings
    load: LoadSettings
    sending: ClientSettings
    # None if no flag set any.
    targets: TargetSettings | None
    # For the TTFT target, whatever the workers are.
    hardware: str | None = None
    is_demo: bool = field(init=False)
    runs: list[Run] = field(default_factory=list, init=False)
    page: Path | None = field(default=None, init=False)
    # Only a running worker knows its device and context, so the first fleet settles this for all.
    _terms: _SharedTerms | None = field(default=None, init=False)

    def __post_init__(self) -> None:
        has_usual_sample = self.settings.trace is None and not self.settings.use_trace_as_sample
        has_usual_load = self.sampling == SampleSettings() and self.load == LoadSettings(seed=self.load.seed)
        self.is_demo = has_usual_sample and has_usual_load and demo.is_demo_fleet(self.fleet) and not self.hardware
        if self.is_demo:
            self.fleet = demo.on_cpu(self.fleet)

    async def run(self, given_keys: Keys) -> None:
        """If a later mechanism fails or is interrupted, those that have finished still get their report."""
        for host in (*(each.host for each in self.fleet.hosts), self.fleet.router_host):
            require(
                is_this_machine(host), f"{host} is another machine: run `serve` on each host, then `replay --fleet`"
            )
        contenders = self._contenders()
        sample = self._sample()
        self.load = live_load(sample, self.load)
        keys = keys_of_own_router(completed_keys(self.fleet, given_keys))
        # A dry run, so that a fault in any contender's fleet or in --hardware is refused before anything starts.
        for topology in map(self._reserve, contenders):
            commands_to_start(topology, topology.workers, keys)
        ideal_prefill_of(self.fleet, self.hardware)
        folder = new_run_folder(self.settings.output_root)
        try:
            for contender in contenders:
                self.runs.append(await self._run_contender(contender, sample, folder, keys))
        finally:
            if self.runs:
                write_page(self.runs, [], folder / "report.html")
                self.page = folder / "report.html"

    def _contenders(self) -> list[_Contender]:
        fleet = self.fleet
        routing = fleet.routing
        contenders = [_Contender(mechanism.value, mechanism, routing) for mechanism in self._mechanisms()]
        can_move_caches = routing.policy_name == "cost" and fleet.has_our_connector
        # `cost-direct` makes every worker a direct one. In a fleet with no prefill worker, kvcache-centric is the same.
        if not routing.mechanism and can_move_caches and Role.PREFILL in fleet.roles:
            without_seeding = routing.for_mechanisms([Mechanism.PD_COLO])
            contenders.append(_Contender("cost-direct", Mechanism.KVCACHE_CENTRIC, without_seeding, all_direct=True))
        if self.is_demo and not (routing.policy or routing.policy_weights):
            return _with_usual_replicas(contenders, adds_round_robin=not routing.mechanism)
        return contenders

    def _reserve(self, contender: _Contender) -> Topology:
        return reserved_topology(self.fleet, contender.mechanism, pick_free_ports=True, all_direct=contender.all_direct)

    def _mechanisms(self) -> list[Mechanism]:
        named = self.fleet.routing.mechanisms()
        for mechanism in named:
            self.fleet.require_mechanism(mechanism)
        obstacles = {mechanism: self.fleet.why_not(mechanism) for mechanism in named or Mechanism}
        for obstacle in filter(None, obstacles.values()):
            note(f"Left out: {obstacle}.")
        return [mechanism for mechanism, obstacle in obstacles.items() if obstacle is None]

    def _sample(self) -> Trace:
        if self.is_demo:
            return demo.demo_sessions(self.load.seed)
        least_sessions, least_requests = sample_size(len(self.fleet.roles))
        if self.settings.trace is None:
            trace = make_agent_trace(AgentTraceSettings(session_count=2 * least_sessions, seed=self.load.seed))
        else:
            require_runs_outside_trace(self.settings.output_root, self.settings.trace)
            trace = load_trace(self.settings.trace)
        if self.settings.use_trace_as_sample:
            require(
                self.sampling == SampleSettings(), "--use-trace-as-sample excludes the sampling options: leave them out"
            )
            return trace
        return sample_sessions(trace, self.sampling, self.load.seed, least_sessions, least_requests)

    async def _run_contender(self, contender: _Contender, sample: Trace, folder: Path, keys: Keys) -> Run:
        topology = self._reserve(contender)
        timeout_s = self.settings.timeout_s
        label = contender.label
        mechanism = contender.mechanism
        if caveat := self.fleet.caveat(mechanism):
            note(f"{mechanism}: {caveat}")
        with Supervisor(folder / label / "logs") as supervisor:
            with waiting(f"{label}: starting {counted(len(topology.workers), 'worker')} and a router"):
                await supervisor.start(commands_to_start(topology, topology.workers, keys), timeout_s)
                unloaded = await supervisor.watching(self._unloaded_speed(topology, keys))
                self._terms = self._terms or await self._settle_terms(sample, topology, unloaded, folder, keys)
                routing = self._routing_of(contender, self._terms.workload.length_scale)
                await supervisor.start([router_command(topology, routing, keys=keys)], timeout_s)
            recording = self._recording(label, self._terms, routing, unloaded, folder)
            run = await supervisor.watching(recording.play(topology.router_url(), keys))
            states = {worker.name: await worker_state(worker, keys) for worker in run.summary.workers}
            write_json(folder / label / "workers.json", states)
            return run

    def _routing_of(self, contender: _Contender, length_scale: float) -> RoutingSettings:
        """A user who gave no --length-scale meant the threshold in the trace's own lengths."""
        routing = contender.routing
        threshold = routing.kvcache_direct_max_uncached_tokens
        if threshold is not None and self.load.length_scale is None:
            routing = replace(routing, kvcache_direct_max_uncached_tokens=round(threshold * length_scale))
        return routing.resolved(contender.mechanism, length_scale)

    async def _unloaded_speed(self, topology: Topology, keys: Keys) -> UnloadedSpeed | None:
        """Every fleet of the demo is timed, which warms them all alike and shows how far the machine has drifted."""
        if not self.is_demo:
            return None
        async with client_for_workers(keys) as client:
            return await measure_unloaded_speed(client, [worker.url for worker in topology.workers])

    async def _settle_terms(
        self, sample: Trace, topology: Topology, unloaded: UnloadedSpeed | None, folder: Path, keys: Keys
    ) -> _SharedTerms:
        if unloaded:
            return self._demo_terms(sample, unloaded, folder)
        async with client_for_workers(keys) as client:
            server = await describe_server(client, topology.workers[0].url)
        profile = server.model.warmturn
        times = profile.estimated_step_times if profile else engine_step_times(self.fleet.model)
        sample, load = fit_to_workers(sample, self.load, server.context_tokens, times, len(topology.workers))
        write_trace(leave_out_too_long(sample, load, server.context_tokens), folder / "sample.jsonl")
        workload = prepare_workload(sample, load, server.context_tokens)
        ideal_prefill = ideal_prefill_of(self._on_its_device(profile), self.hardware)
        return _SharedTerms(workload, self.load, self.targets or TargetSettings(), ideal_prefill)

    def _demo_terms(self, sessions: Trace, speed: UnloadedSpeed, folder: Path) -> _SharedTerms:
        sample, load = demo.size_demo(sessions, self.load, speed)
        write_trace(sample, folder / "sample.jsonl")
        workload = prepare_workload(sample, load)
        if self.targets:
            return _SharedTerms(workload, load, self.targets, ideal_prefill_of(self.fleet, self.hardware))
        targets = demo.demo_targets(speed)
        return _SharedTerms(workload, load, targets, demo.demo_ideal_prefill(speed), demo.describe_targets(speed))

    def _on_its_device(self, profile: WorkerProfile | None) -> Fleet:
        """With `--device auto` settled. It is a GPU, unless a built-in worker found none."""
        model = self.fleet.model
        if model.device != "auto" or model.engine == "timed":
            return self.fleet
        is_on_cpu = profile is not None and not profile.placement.startswith("cuda")
        return replace(self.fleet, model=replace(model, device="cpu" if is_on_cpu else "cuda"))

    def _recording(
        self, label: str, terms: _SharedTerms, routing: RoutingSettings, unloaded: UnloadedSpeed | None, folder: Path
    ) -> Recording:
        stated = asdict(self.settings) | self.fleet.settings() | asdict(routing) | asdict(self.sampling)
        stated |= {"mechanism": routing.only_mechanism(), "targets_rule": terms.targets_rule}
        return Recording(
            label=label,
            output=folder / label / "metrics.jsonl",
            workload=terms.workload,
            load=terms.load,
            sending=self.sending,
            targets=terms.targets,
            ideal_prefill=terms.ideal_prefill,
            request_timeout_s=self.settings.request_timeout_s or self.settings.timeout_s,
            # The same for every mechanism. Their caches are cold because their workers are new.
            salt=self.load.seed,
            routing=routing,
            unloaded=unloaded,
            settings=stated,
        )


def _with_usual_replicas(contenders: list[_Contender], adds_round_robin: bool) -> list[_Contender]:
    """As replicas are run without warmturn: at best with sticky sessions, and often behind a plain load balancer."""
    changed = []
    for contender in contenders:
        if contender.mechanism is not Mechanism.PD_COLO:
            changed.append(contender)
            continue
        if adds_round_robin:
            changed.append(_Contender("round-robin", Mechanism.PD_COLO, replace(contender.routing, policy="default")))
        # At these lengths it also beats `cost` where no cache can move, so it is the stronger baseline.
        changed.append(replace(contender, routing=replace(contender.routing, policy="sticky")))
    return changed
