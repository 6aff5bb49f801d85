"""Commands that serve until they are stopped."""

from contextlib import suppress

from warmturn.cli import groups
from warmturn.fleet.settings import FleetSettings
from warmturn.gateway.settings import GatewaySettings, Keys
from warmturn.routing.settings import RoutingSettings
from warmturn.runs.settings import ServeSettings
from warmturn.worker.settings import ModelSettings, WorkerSettings


def serve(
    *,
    settings: groups.Serve = ServeSettings(),
    model: groups.Model = ModelSettings(),
    fleet: groups.Fleet = FleetSettings(),
    routing: groups.Routing = RoutingSettings(),
    verbose: groups.Verbose = False,
) -> None:
    """Launch a fleet and its router, and keep them up."""
    from warmturn.runs.lifetime import run_interruptibly
    from warmturn.runs.serve import serve

    with suppress(KeyboardInterrupt):
        run_interruptibly(serve(settings, model, fleet, routing))


def route(
    *,
    settings: groups.Gateway = GatewaySettings(),
    api_key: groups.ClientKey = None,
    admin_key: groups.AdminKey = None,
    worker_api_key: groups.WorkerKey = None,
    routing: groups.Routing = RoutingSettings(),
    verbose: groups.Verbose = False,
) -> None:
    """Run the router alone, in front of running built-in, vLLM or SGLang workers."""
    from warmturn.gateway.server import run_gateway

    run_gateway(settings, routing, Keys(api_key=api_key, admin_key=admin_key, worker_api_key=worker_api_key))


def worker(
    *,
    settings: groups.Worker = WorkerSettings(),
    model: groups.Model = ModelSettings(),
    verbose: groups.Verbose = False,
) -> None:
    """Run one built-in worker."""
    from warmturn.worker.server import run_worker

    run_worker(model, settings)
