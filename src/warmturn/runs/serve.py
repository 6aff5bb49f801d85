"""Launching a fleet and its router, and keeping them up."""

import asyncio

from warmturn.fleet.commands import router_command, worker_commands
from warmturn.fleet.settings import FleetSettings
from warmturn.fleet.supervisor import Supervisor
from warmturn.fleet.topology import lay_out, require_possible
from warmturn.report.progress import note, waiting
from warmturn.routing.settings import RoutingSettings
from warmturn.runs.lifetime import new_run_folder
from warmturn.runs.settings import ServeSettings
from warmturn.worker.settings import ModelSettings


async def serve(settings: ServeSettings, model: ModelSettings, fleet: FleetSettings, routing: RoutingSettings) -> None:
    """Runs until it is cancelled, or until one of the processes dies."""
    mechanism = routing.only_mechanism()
    require_possible(mechanism, fleet)
    model.require_installed()
    topology = lay_out(fleet, pick_free_ports=False)
    folder = new_run_folder(settings.output_root)
    with Supervisor(folder) as supervisor:
        with waiting(f"Starting {len(topology.seats)} worker(s) and a router"):
            await supervisor.start(worker_commands(topology, fleet, model), settings.timeout_s)
            await supervisor.start([router_command(topology, routing, takes_keys=True)], settings.timeout_s)
        note(f"Serving {model.model_name} under {mechanism} at {topology.url(topology.router_port)}/v1")
        note(f"Logs are in {folder}. Ctrl-C stops everything.")
        await supervisor.watching(asyncio.Event().wait())
