"""Commands that replay traces and report on them."""

from pathlib import Path
from typing import Annotated

from cyclopts import Parameter

from warmturn.cli import groups
from warmturn.common.errors import EXIT_FAILED
from warmturn.fleet.settings import EngineSettings, FleetSettings
from warmturn.measure.settings import ClientSettings, LoadSettings, TargetSettings
from warmturn.routing.settings import Mechanism, RoutingSettings
from warmturn.runs.settings import LiveSettings
from warmturn.trace.settings import SampleSettings
from warmturn.worker.settings import ModelSettings


def benchmark_live(
    *,
    settings: groups.Live = LiveSettings(),
    fleet_file: groups.FleetFile = None,
    model: groups.Model = ModelSettings(),
    engine: groups.Engine = EngineSettings(),
    workers: groups.Fleet = FleetSettings(),
    routing: groups.Routing = RoutingSettings(),
    sampling: groups.Sampling = SampleSettings(),
    load: groups.Load = LoadSettings(),
    sending: groups.Sending = ClientSettings(),
    targets: groups.Targets = TargetSettings(),
    verbose: groups.Verbose = False,
) -> int:
    from warmturn.fleet.file import describe_fleet
    from warmturn.report.runs import run_exhibit
    from warmturn.report.terminal import print_exhibits
    from warmturn.runs.lifetime import run_interruptibly
    from warmturn.runs.live import LiveBenchmark

    benchmark = LiveBenchmark(
        settings=settings,
        fleet=describe_fleet(fleet_file, model, engine, workers, routing, list(Mechanism)),
        sampling=sampling,
        load=load,
        sending=sending,
        targets=targets,
    )
    try:
        run_interruptibly(benchmark.run())
    finally:
        if benchmark.page:
            print_exhibits([run_exhibit(benchmark.runs)])
            print(f"\nReport: {benchmark.page}")
    return EXIT_FAILED if any(run.summary.failed for run in benchmark.runs) else 0


def replay(
    *,
    settings: groups.Replay,
    api_key: groups.ApiKey = None,
    fleet_file: groups.FleetFile = None,
    model: groups.Model = ModelSettings(),
    engine: groups.Engine = EngineSettings(),
    workers: groups.Fleet = FleetSettings(),
    routing: groups.Routing = RoutingSettings(),
    load: groups.Load = LoadSettings(),
    sending: groups.Sending = ClientSettings(),
    targets: groups.Targets = TargetSettings(),
    verbose: groups.Verbose = False,
) -> int:
    from warmturn.fleet.file import describe_fleet
    from warmturn.report.runs import run_exhibit
    from warmturn.report.terminal import print_exhibits
    from warmturn.runs.lifetime import run_interruptibly
    from warmturn.runs.replay import TraceReplay

    fleet = describe_fleet(fleet_file, model, engine, workers, routing)
    job = TraceReplay(
        settings=settings, fleet=fleet, is_from_file=bool(fleet_file), load=load, sending=sending, targets=targets
    )
    run = run_interruptibly(job.run(api_key))
    print_exhibits([run_exhibit([run])])
    print(f"\nRecords: {settings.output}")
    return EXIT_FAILED if run.summary.failed else 0


def report(
    *paths: Annotated[Path, Parameter(help="Records, probes' results, or folders to search for both.")],
    output: Annotated[Path, Parameter(help="The page.")] = Path("report.html"),
    csv: Annotated[Path | None, Parameter(help="The figures as CSV. Defaults to the page's path with .csv.")] = None,
    verbose: groups.Verbose = False,
) -> None:
    from warmturn.report.probes import group_probes, probe_exhibit
    from warmturn.report.runs import group_runs, run_exhibit
    from warmturn.report.terminal import print_exhibits
    from warmturn.runs.reporting import write_report

    table = csv or output.parent / f"{output.stem}.csv"
    results = write_report(paths, output, table)
    print_exhibits([*map(run_exhibit, group_runs(results.runs)), *map(probe_exhibit, group_probes(results.probes))])
    print(f"\nReport: {output}\nFigures: {table}")
