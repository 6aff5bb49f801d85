"""Replaying a trace against a server that is already up."""

import random
from dataclasses import asdict, replace

from warmturn.common.errors import require
from warmturn.fleet.commands import router_command
from warmturn.fleet.settings import FleetSettings
from warmturn.fleet.supervisor import Supervisor
from warmturn.fleet.topology import find_running, require_possible
from warmturn.measure.records import Run
from warmturn.measure.servers import describe_server
from warmturn.measure.settings import LoadSettings, TargetSettings
from warmturn.measure.workload import prepare_workload
from warmturn.routing.settings import RoutingSettings
from warmturn.runs.recording import Recording
from warmturn.runs.settings import ReplaySettings
from warmturn.trace.load import load_trace


async def replay(
    settings: ReplaySettings,
    fleet: FleetSettings,
    routing: RoutingSettings,
    load: LoadSettings,
    targets: TargetSettings,
) -> Run:
    require(settings.output.resolve() != settings.trace.resolve(), "--output would overwrite --trace")
    recording = Recording(
        label=settings.output.stem,
        output=settings.output,
        workload=prepare_workload(load_trace(settings.trace), load),
        load=load,
        targets=targets,
        request_timeout_s=settings.timeout_s,
        # The server may still have an earlier run's prompts cached.
        salt=random.getrandbits(48),
        settings=asdict(settings),
    )
    if settings.router_url is not None:
        require(
            (fleet, routing) == (FleetSettings(), RoutingSettings()),
            "the fleet and routing options apply only without --router-url, when replay starts its own router",
        )
        return await recording.play(await describe_server(settings.router_url, settings.model))

    mechanism = routing.only_mechanism()
    require_possible(mechanism, fleet)
    require(
        not fleet.extra_server_args and fleet.bootstrap_port_base is None,
        "replay launches no workers, so it takes neither --extra-server-args nor --bootstrap-port-base",
    )
    routing = routing.resolved(mechanism, recording.workload.length_scale)
    recording = replace(
        recording,
        label=mechanism.value,
        settings=recording.settings | asdict(routing) | {"mechanism": mechanism},
    )
    topology = find_running(fleet)
    with Supervisor(settings.output.with_name(settings.output.name + ".logs")) as supervisor:
        await supervisor.start([router_command(topology, routing)], settings.timeout_s)
        server = await describe_server(topology.url(topology.router_port), settings.model)
        return await supervisor.watching(recording.play(server))
