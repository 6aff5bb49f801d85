"""Replaying a trace against a server that is already up."""

import random
from dataclasses import asdict, dataclass, replace

from warmturn.common.errors import require
from warmturn.fleet.commands import router_command
from warmturn.fleet.settings import FleetSettings
from warmturn.fleet.supervisor import Supervisor
from warmturn.fleet.topology import find_running, require_possible
from warmturn.gateway.settings import KEY_VARIABLES
from warmturn.measure.records import Run
from warmturn.measure.settings import ClientSettings, LoadSettings, TargetSettings
from warmturn.measure.workload import prepare_workload
from warmturn.routing.settings import RoutingSettings
from warmturn.runs.recording import Recording
from warmturn.runs.settings import ReplaySettings
from warmturn.trace.load import load_trace, require_other_than_trace

_ROUTER_START_TIMEOUT_S = 600.0


@dataclass(frozen=True, kw_only=True)
class TraceReplay:
    settings: ReplaySettings
    fleet: FleetSettings
    routing: RoutingSettings
    load: LoadSettings
    sending: ClientSettings
    targets: TargetSettings

    async def run(self, api_key: str | None) -> Run:
        settings = self.settings
        require(not settings.output.is_dir(), f"{settings.output} is a folder: name a file to write")
        require_other_than_trace(settings.output, settings.trace)
        recording = Recording(
            label=settings.label or settings.output.stem,
            output=settings.output,
            workload=prepare_workload(load_trace(settings.trace), self.load),
            load=self.load,
            sending=self.sending,
            targets=self.targets,
            request_timeout_s=settings.timeout_s,
            # The server may still have an earlier run's prompts cached.
            salt=random.getrandbits(48),
            policy=self.routing.policy,
            settings=asdict(settings),
        )
        if settings.router_url is None:
            return await self._through_own_router(recording, api_key)
        recording = replace(recording, worker_count=self._workers_behind_url())
        return await recording.play(settings.router_url, settings.model, api_key)

    def _workers_behind_url(self) -> int:
        fleet, routing = FleetSettings(), RoutingSettings()
        if self.sending.header_mode == "target-worker":
            fleet = replace(fleet, decode_workers=self.fleet.decode_workers, direct_workers=self.fleet.direct_workers)
            routing = replace(routing, policy=self.routing.policy)
        require(
            (self.fleet, self.routing) == (fleet, routing),
            "the fleet and routing options apply only without --router-url, when replay starts its own router; "
            "--header-mode target-worker takes --policy and --direct-workers or --decode-workers",
        )
        return (fleet.decode_workers or 0) + fleet.direct_workers

    async def _through_own_router(self, recording: Recording, api_key: str | None) -> Run:
        settings, fleet, mechanism = self.settings, self.fleet, self.routing.only_mechanism()
        require_possible(mechanism, fleet)
        require(
            not fleet.extra_server_args and fleet.bootstrap_port_base is None,
            "replay launches no workers, so it takes neither --extra-server-args nor --bootstrap-port-base",
        )
        routing = self.routing.resolved(mechanism, recording.workload.length_scale)
        stated = recording.settings | asdict(routing) | {"mechanism": mechanism}
        recording = replace(recording, label=settings.label or mechanism.value, settings=stated)
        topology = find_running(fleet)
        with Supervisor(settings.output.with_name(settings.output.name + ".logs")) as supervisor:
            # The key is for the workers, and stays off the command line.
            command = router_command(topology, routing)
            command.environment.update({KEY_VARIABLES["worker_api_key"]: api_key or None})
            await supervisor.start([command], _ROUTER_START_TIMEOUT_S)
            return await supervisor.watching(recording.play(topology.url(topology.router_port), settings.model))
