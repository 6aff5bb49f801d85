"""Commands that launch and serve."""

from contextlib import suppress
from pathlib import Path
from typing import Annotated, TypeAlias

from cyclopts import Parameter

from warmturn.cli import groups
from warmturn.cli.groups import Flags, key_flag
from warmturn.fleet.settings import EngineSettings, FleetSettings, PrintSettings
from warmturn.gateway.settings import GatewaySettings, Keys, ServingSettings
from warmturn.jobs.settings import ServeSettings
from warmturn.routing.settings import RoutingSettings
from warmturn.worker.settings import ModelSettings, WorkerSettings

_ClientKey: TypeAlias = Annotated[str | None, key_flag("api_key", "The key that clients must present.", "Serving")]
_AdminKey: TypeAlias = Annotated[
    str | None, key_flag("admin_key", "The key for /status, for changing workers and for emptying caches.", "Serving")
]
_MetricsKey: TypeAlias = Annotated[
    str | None, key_flag("metrics_key", "The key that Prometheus must present at /metrics.", "Serving")
]
_WorkerKey: TypeAlias = Annotated[str | None, key_flag("worker_api_key", "The key to send to the workers.", "Serving")]
_DemandedKey: TypeAlias = Annotated[
    str | None, key_flag("worker_api_key", "The key that the router and peers must present.")
]


def print_launch(
    *,
    settings: Flags[PrintSettings] = PrintSettings(),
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


def print_values(
    *,
    fleet_file: groups.FleetFile = None,
    model: groups.Model = ModelSettings(),
    engine: groups.Engine = EngineSettings(),
    workers: groups.Fleet = FleetSettings(),
    routing: groups.Routing = RoutingSettings(),
    verbose: groups.Verbose = False,
) -> None:
    from warmturn.fleet.file import describe_fleet
    from warmturn.fleet.helm_values import helm_values
    from warmturn.report.progress import note

    fleet = describe_fleet(fleet_file, model, engine, workers, routing)
    print(helm_values(fleet))
    for path in filter(None, (fleet.model.model_path, fleet.model.hardware)):
        if path.startswith("/") or Path(path).exists():
            note(f"The workers need {path}: mount it with `workerPod.volumes` and `workerPod.volumeMounts`.")
    if caveat := fleet.caveat(fleet.routing.only_mechanism()):
        note(caveat)


def serve(
    *,
    settings: Flags[ServeSettings] = ServeSettings(),
    fleet_file: groups.FleetFile = None,
    model: groups.Model = ModelSettings(),
    engine: groups.Engine = EngineSettings(),
    workers: groups.Fleet = FleetSettings(),
    routing: groups.Routing = RoutingSettings(),
    serving: groups.Serving = ServingSettings(),
    api_key: _ClientKey = None,
    admin_key: _AdminKey = None,
    metrics_key: _MetricsKey = None,
    worker_api_key: _WorkerKey = None,
    verbose: groups.Verbose = False,
) -> None:
    from warmturn.fleet.file import describe_fleet
    from warmturn.jobs.lifetime import run_interruptibly
    from warmturn.jobs.serve import serve

    keys = Keys(api_key=api_key, admin_key=admin_key, metrics_key=metrics_key, worker_api_key=worker_api_key)
    fleet = describe_fleet(fleet_file, model, engine, workers, routing)
    with suppress(KeyboardInterrupt):
        run_interruptibly(serve(settings, fleet, serving, keys))


def route(
    *,
    settings: Flags[GatewaySettings] = GatewaySettings(),
    fleet_file: Annotated[Path | None, Parameter(name="--fleet", help="A fleet file, in place of the URLs.")] = None,
    serving: groups.Serving = ServingSettings(),
    api_key: _ClientKey = None,
    admin_key: _AdminKey = None,
    metrics_key: _MetricsKey = None,
    worker_api_key: _WorkerKey = None,
    routing: groups.Routing = RoutingSettings(),
    verbose: groups.Verbose = False,
) -> None:
    from warmturn.gateway.server import run_gateway

    if fleet_file:
        from warmturn.jobs.serve import router_for_fleet_file

        settings, routing = router_for_fleet_file(fleet_file, settings, routing)
    keys = Keys(api_key=api_key, admin_key=admin_key, metrics_key=metrics_key, worker_api_key=worker_api_key)
    run_gateway(settings, serving, routing, keys)


def worker(
    *,
    settings: Flags[WorkerSettings] = WorkerSettings(),
    model: groups.Model = ModelSettings(),
    worker_api_key: _DemandedKey = None,
    verbose: groups.Verbose = False,
) -> None:
    from warmturn.worker.server import run_worker

    run_worker(model, settings, worker_api_key)
