"""Commands that launch and serve."""

from contextlib import suppress
from typing import Annotated, TypeAlias

from cyclopts import Parameter

from warmturn.cli import groups
from warmturn.fleet.settings import EngineSettings, FleetSettings, PrintSettings
from warmturn.gateway.settings import KEY_VARIABLES, GatewaySettings, Keys, ServingSettings
from warmturn.jobs.settings import ServeSettings
from warmturn.routing.settings import RoutingSettings
from warmturn.worker.settings import ModelSettings, WorkerSettings

DemandedKey: TypeAlias = Annotated[
    str | None, Parameter(env_var=KEY_VARIABLES["worker_api_key"], help="What the router and peers must present.")
]


def print_launch(
    *,
    settings: groups.Print = PrintSettings(),
    fleet_file: groups.FleetFile = None,
    model: groups.Model = ModelSettings(),
    engine: groups.Engine = EngineSettings(),
    workers: groups.Fleet = FleetSettings(),
    routing: groups.Routing = RoutingSettings(),
    verbose: groups.Verbose = False,
) -> None:
    from warmturn.fleet.commands import launch_script
    from warmturn.fleet.file import describe_fleet

    print(launch_script(describe_fleet(fleet_file, model, engine, workers, routing), settings))


def serve(
    *,
    settings: groups.Serve = ServeSettings(),
    fleet_file: groups.FleetFile = None,
    model: groups.Model = ModelSettings(),
    engine: groups.Engine = EngineSettings(),
    workers: groups.Fleet = FleetSettings(),
    routing: groups.Routing = RoutingSettings(),
    serving: groups.Serving = ServingSettings(),
    api_key: groups.ClientKey = None,
    admin_key: groups.AdminKey = None,
    worker_api_key: groups.WorkerKey = None,
    verbose: groups.Verbose = False,
) -> None:
    from warmturn.fleet.file import describe_fleet
    from warmturn.jobs.lifetime import run_interruptibly
    from warmturn.jobs.serve import serve

    keys = Keys(api_key=api_key, admin_key=admin_key, worker_api_key=worker_api_key)
    fleet = describe_fleet(fleet_file, model, engine, workers, routing)
    with suppress(KeyboardInterrupt):
        run_interruptibly(serve(settings, fleet, serving, keys))


def route(
    *,
    settings: groups.Gateway = GatewaySettings(),
    fleet_file: groups.FleetFile = None,
    serving: groups.Serving = ServingSettings(),
    api_key: groups.ClientKey = None,
    admin_key: groups.AdminKey = None,
    worker_api_key: groups.WorkerKey = None,
    routing: groups.Routing = RoutingSettings(),
    verbose: groups.Verbose = False,
) -> None:
    from warmturn.gateway.server import run_gateway

    if fleet_file:
        from warmturn.jobs.serve import router_for_fleet_file

        settings, routing = router_for_fleet_file(fleet_file, settings, routing)
    run_gateway(settings, serving, routing, Keys(api_key=api_key, admin_key=admin_key, worker_api_key=worker_api_key))


def worker(
    *,
    settings: groups.Worker = WorkerSettings(),
    model: groups.Model = ModelSettings(),
    worker_api_key: DemandedKey = None,
    verbose: groups.Verbose = False,
) -> None:
    from warmturn.worker.server import run_worker

    run_worker(model, settings, worker_api_key)
