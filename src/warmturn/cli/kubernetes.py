"""The command that prepares a fleet for Kubernetes."""

from pathlib import Path

from warmturn.cli import groups
from warmturn.fleet.settings import EngineSettings, FleetSettings
from warmturn.routing.settings import RoutingSettings
from warmturn.worker.settings import ModelSettings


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
