"""Commands that simulate, and so need no GPU."""

from functools import partial
from typing import TYPE_CHECKING, Annotated, TypeAlias

from cyclopts import Parameter

from warmturn.cli import groups
from warmturn.cli.groups import Flags
from warmturn.common.errors import EXIT_FAILED, require
from warmturn.fleet.settings import EngineSettings, FleetSettings
from warmturn.jobs.simulated.settings import SimulateSettings, SweepSettings
from warmturn.measure.settings import LoadSettings, TargetSettings
from warmturn.planner.settings import PlanFleetSettings, PlanModelSettings, PlanSettings, PurchaseSettings
from warmturn.routing.settings import RoutingSettings
from warmturn.worker.settings import SimulatedModelSettings

if TYPE_CHECKING:
    from warmturn.plan_formats.purchase import Purchase
    from warmturn.plan_formats.ranking import Ranking

_SimulateFlag: TypeAlias = Annotated[
    str, Parameter(allow_leading_hyphen=True, help="Any flags of `simulate` but --output and --label, for all runs.")
]


def simulate(
    *,
    settings: Flags[SimulateSettings] = SimulateSettings(),
    fleet_file: groups.FleetFile = None,
    model: groups.SimulatedModel = SimulatedModelSettings(),
    engine: groups.Engine = EngineSettings(),
    workers: groups.Fleet = FleetSettings(),
    routing: groups.Routing = RoutingSettings(),
    load: groups.Load = LoadSettings(),
    targets: groups.Targets = TargetSettings(),
    verbose: groups.Verbose = False,
) -> None:
    from warmturn.jobs.simulated.simulate import simulate_to_files
    from warmturn.modelling.fleet_model import fleet_to_simulate, require_other_than_fleet
    from warmturn.report.runs import run_section
    from warmturn.report.terminal import print_sections

    fleet = fleet_to_simulate(fleet_file, model, engine, workers, routing)
    require_other_than_fleet(fleet, fleet_file, settings.output)
    run = simulate_to_files(settings, fleet, load, targets)
    print_sections([run_section([run])])
    stated = run.summary.settings
    print(f"\nSimulated with {stated['data_types']}, and links of {stated['link']}.")
    if settings.output:
        print(f"\nRecords: {settings.output}")


def plan(
    *,
    settings: Flags[PlanSettings] = PlanSettings(),
    purchase: Flags[PurchaseSettings] = PurchaseSettings(),
    fleet_file: groups.FleetFile = None,
    model: groups.PlanModel = PlanModelSettings(),
    engine: groups.Engine = EngineSettings(),
    workers: groups.PlanFleet = PlanFleetSettings(),
    routing: groups.Routing = RoutingSettings(),
    load: groups.Load = LoadSettings(),
    targets: groups.Targets = TargetSettings(),
    verbose: groups.Verbose = False,
) -> int:
    from warmturn.planner.budget import BudgetSearch
    from warmturn.planner.candidates import fleets_to_plan
    from warmturn.planner.purchase import PurchaseSearch

    fleets = fleets_to_plan(fleet_file, settings, model, engine, workers.searched(purchase), routing)
    if purchase.is_asked:
        show = partial(_print_purchase, settings=settings)
        PurchaseSearch(settings=settings, purchase=purchase, fleets=fleets, load=load, targets=targets, show=show).run()
        return 0
    require(len(fleets) == 1, "several --hardware are compared for a load: give --users or --busiest-hour")
    show = partial(_print_ranking, settings=settings, has_secret=fleets[0].has_secret)
    ranking = BudgetSearch(settings=settings, fleet=fleets[0], load=load, targets=targets, show=show).run()
    return 0 if ranking.candidates[0].sessions_per_hour else EXIT_FAILED


def _print_purchase(purchase: "Purchase", settings: PlanSettings) -> None:
    from warmturn.report.purchases import purchase_section
    from warmturn.report.terminal import print_sections

    print_sections([purchase_section(purchase)])
    if settings.write_fleet:
        advice = ", in which to put the hosts' addresses" if purchase.offers[0].hosts > 1 else ""
        print(f"\nFleet: {settings.write_fleet}{advice}. `print-launch --fleet` prints its commands.")
    if settings.output:
        print(f"\nFigures: {settings.output}\nReport: {settings.page}")


def _print_ranking(ranking: "Ranking", commands: str | None, settings: PlanSettings, has_secret: bool) -> None:
    from warmturn.report.plan_charts import text_chart
    from warmturn.report.plans import masked_commands, plan_section
    from warmturn.report.terminal import print_sections

    print_sections([plan_section(ranking)])
    print(f"\n{text_chart(ranking)}")
    if commands:
        print()
        print(masked_commands(commands) if has_secret else commands)
    if settings.output:
        print(f"\nRanking: {settings.output}\nReport: {settings.page}")


def sweep(
    *flags: _SimulateFlag,
    settings: Flags[SweepSettings] = SweepSettings(),
    verbose: groups.Verbose = False,
) -> None:
    from warmturn.jobs.simulated.scenario import options_in
    from warmturn.jobs.simulated.sweep import PAGE_NAME, TABLE_NAME, SweepRuns, sweep_to_files
    from warmturn.report.overview import run_sections
    from warmturn.report.terminal import print_sections

    planned = SweepRuns(options_in(flags), settings.values(), settings.seeds)
    runs, folder = sweep_to_files(planned, settings.jobs, settings.output_root)
    print_sections(run_sections(runs)[:1])
    print(f"\nReport: {folder / PAGE_NAME}\nFigures: {folder / TABLE_NAME}")
