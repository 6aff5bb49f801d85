"""Replaying a trace against a server that is already up."""

import random
from dataclasses import asdict, dataclass, replace
from pathlib import Path

from warmturn.common.errors import flag_name, require
from warmturn.common.files import fresh_path, require_other_files
from warmturn.common.flags import given_fields
from warmturn.common.network import LOOPBACK, listen, port_of
from warmturn.fleet.commands import router_command
from warmturn.fleet.keys import own_keys
from warmturn.fleet.model import Fleet
from warmturn.fleet.supervisor import Supervisor
from warmturn.fleet.topology import topology_of
from warmturn.gateway.settings import Keys
from warmturn.jobs.live.recording import Recording, keys_of_own_router
from warmturn.jobs.live.run_files import prepare_run_files
from warmturn.jobs.live.settings import ReplaySettings
from warmturn.measure.client import Client
from warmturn.measure.records import Run, summary_path
from warmturn.measure.servers import describe_server
from warmturn.measure.settings import ClientSettings, LoadSettings, TargetSettings
from warmturn.measure.workload import live_load, prepare_workload
from warmturn.modelling.fleet_model import hardware_file
from warmturn.modelling.ideal_prefill import IdealPrefill, ideal_prefill_of, named_ideal_prefill
from warmturn.trace.load import load_trace, require_other_than_trace
from warmturn.trace.model import Trace

_ROUTER_START_TIMEOUT_S = 600.0
_FOR_THE_TARGET = ("model_path", "device")


@dataclass(frozen=True, kw_only=True)
class TraceReplay:
    settings: ReplaySettings
    fleet: Fleet
    fleet_file: Path | None
    load: LoadSettings
    sending: ClientSettings
    targets: TargetSettings
    # For the TTFT target, whatever the workers are.
    hardware: str | None

    async def run(self, keys: Keys) -> Run:
        settings = self.settings
        require(not settings.output.is_dir(), f"--output {settings.output} is a folder: name a file to write")
        for output in (settings.output, summary_path(settings.output)):
            require_other_than_trace(output, settings.trace)
            require_other_files(output, self.fleet_file, hardware_file(self.hardware))
        prepare_run_files(settings.output)
        trace = load_trace(settings.trace)
        if settings.router_url is None:
            return await self._through_own_router(trace, keys)
        worker_count = self._workers_behind_url()
        recording = self._recording(trace, named_ideal_prefill(self.fleet, self.hardware))
        # Any server can pass for our router and list any workers, so it gets the fleet's keys only for polling.
        if not self.sending.pool_poll_interval_s:
            keys = Keys(api_key=keys.api_key)
        return await self._play(replace(recording, worker_count=worker_count), trace, settings.router_url, keys)

    def _recording(self, trace: Trace, ideal_prefill: IdealPrefill) -> Recording:
        settings = self.settings
        load = live_load(trace, self.load)
        return Recording(
            label=settings.label or settings.output.stem,
            output=settings.output,
            # Which turns are too long is known only once the server answers.
            workload=prepare_workload(trace, replace(load, leave_out_too_long=False)),
            load=load,
            sending=self.sending,
            targets=self.targets,
            ideal_prefill=ideal_prefill,
            request_timeout_s=settings.timeout_s,
            # The server may still have an earlier run's prompts cached.
            salt=random.getrandbits(48),
            routing=self.fleet.routing,
            settings=asdict(settings),
        )

    async def _play(self, recording: Recording, trace: Trace, url: str, keys: Keys) -> Run:
        if self.load.leave_out_too_long:
            async with Client(api_key=keys.api_key) as client:
                server = await describe_server(client, url, self.settings.model, keys)
            recording = replace(recording, workload=prepare_workload(trace, recording.load, server.context_tokens))
        return await recording.play(url, keys, self.settings.model)

    def _workers_behind_url(self) -> int:
        fleet = self.fleet
        allowed = set(_FOR_THE_TARGET)
        if self.sending.header_mode == "target-worker":
            allowed |= {"policy", "policy_weights", "direct_workers", "decode_workers"}
        groups = (fleet.model, fleet.engine, fleet.routing, *fleet.hosts)
        given = dict.fromkeys(name for settings in groups for name in given_fields(settings))
        unused = [flag_name(name) for name in given if name not in allowed]
        require(
            not unused,
            f"leave out {', '.join(unused)}, and name the run with --label: "
            "the fleet and routing options apply only without --router-url, when replay starts its own router; "
            "--header-mode target-worker takes --policy and --direct-workers or --decode-workers, "
            "and the TTFT target takes --model-path and --hardware or --device",
        )
        return sum((host.decode_workers or 0) + host.direct_workers for host in fleet.hosts)

    async def _through_own_router(self, trace: Trace, given_keys: Keys) -> Run:
        """The fleet's options say how it was launched. They find its workers, and go into the summary."""
        settings = self.settings
        fleet = self.fleet
        mechanism = fleet.routing.only_mechanism()
        fleet.require_mechanism(mechanism)
        recording = self._recording(trace, ideal_prefill_of(fleet, self.hardware))
        routing = fleet.routing.resolved(mechanism, recording.workload.length_scale)
        stated = recording.settings | fleet.settings() | asdict(routing) | {"mechanism": mechanism}
        recording = replace(recording, label=settings.label or mechanism.value, settings=stated)
        # A fleet file's router may be up already, or belong on another machine.
        host = LOOPBACK if self.fleet_file else fleet.router_host
        port = 0 if self.fleet_file else fleet.hosts[0].router_port or 0
        with listen(host, port, "--router-host or --router-port") as listener:
            first = replace(fleet.hosts[0], router_host=host, router_port=port_of(listener))
            topology = topology_of(replace(fleet, hosts=(first, *fleet.hosts[1:])), mechanism)
        # The workers are up already, so a key cannot be made up for them.
        worker_key = own_keys(fleet, given_keys.worker_api_key).worker_api_key
        keys = keys_of_own_router(replace(given_keys, worker_api_key=worker_key))
        with Supervisor(fresh_path(settings.output.with_name(settings.output.name + ".logs"))) as supervisor:
            await supervisor.start([router_command(topology, routing, keys=keys)], _ROUTER_START_TIMEOUT_S)
            return await supervisor.watching(self._play(recording, trace, topology.router_url(), keys))
