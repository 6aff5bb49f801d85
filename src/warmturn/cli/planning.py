"""Commands that need no GPU to choose a layout, and the one that measures what they work from."""

from warmturn.cli import groups
from warmturn.fleet.settings import EngineSettings, FleetSettings
from warmturn.measure.settings import LoadSettings, TargetSettings
from warmturn.routing.settings import RoutingSettings
from warmturn.runs.settings import SimulateSettings
from warmturn.worker.settings import ModelSettings


def simulate(
    *,
    settings: groups.Simulate = SimulateSettings(),
    fleet_file: groups.FleetFile = None,
    model: groups.Model = ModelSettings(),
    engine: groups.Engine = EngineSettings(),
    workers: groups.Fleet = FleetSettings(),
    routing: groups.Routing = RoutingSettings(),
    load: groups.Load = LoadSettings(),
    targets: groups.Targets = TargetSettings(),
    verbose: groups.Verbose = False,
) -> None:
    """Run a trace through the real router and scheduler in virtual time, with a cost model for the GPUs."""
    from warmturn.fleet.file import describe_fleet
    from warmturn.report.runs import run_exhibit
    from warmturn.report.terminal import print_exhibits
    from warmturn.runs.simulate import SimulatedRun

    fleet = describe_fleet(fleet_file, model, engine, workers, routing, is_simulated=True)
    print_exhibits([run_exhibit([SimulatedRun(settings=settings, fleet=fleet, load=load, targets=targets).run()])])
    if settings.output:
        print(f"\nRecords: {settings.output}")
