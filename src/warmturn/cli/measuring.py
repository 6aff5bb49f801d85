"""Commands that replay traces and report on them."""

import os
from dataclasses import replace
from pathlib import Path
from typing import Annotated, TypeAlias

from cyclopts import Parameter

from warmturn.cli import groups
from warmturn.cli.groups import Flags, key_flag
from warmturn.common.errors import EXIT_FAILED
from warmturn.fleet.settings import EngineSettings, FleetSettings
from warmturn.gateway.settings import KEY_VARIABLES, Keys
from warmturn.jobs.live.settings import LiveSettings, ReplaySettings
from warmturn.measure.settings import ClientSettings, LoadSettings, TargetSettings
from warmturn.routing.config import Mechanism
from warmturn.routing.settings import RoutingSettings
from warmturn.trace.settings import SampleSettings
from warmturn.worker.settings import ModelSettings

_ClientKey: TypeAlias = Annotated[str | None, key_flag("api_key", "The key to send to the server.")]
_AdminKey: TypeAlias = Annotated[str | None, key_flag("admin_key", "The key for reading our router's /workers.")]
_WorkerKey: TypeAlias = Annotated[str | None, key_flag("worker_api_key", "The key to send to the workers.")]

# Known by its identity, since a flag may be given at its default value.
_NO_TARGET_FLAGS = TargetSettings()


def _as_launched(model: ModelSettings) -> ModelSettings:
    """--hardware sets the TTFT target on any engine, but only timed workers are started with it."""
    return model if model.engine == "timed" else replace(model, hardware=None)


def benchmark_live(
    *,
    settings: Flags[LiveSettings] = LiveSettings(),
    fleet_file: groups.FleetFile = None,
    model: groups.Model = ModelSettings(),
    engine: groups.Engine = EngineSettings(),
    workers: groups.Fleet = FleetSettings(),
    routing: groups.Routing = RoutingSettings(),
    sampling: groups.Sampling = SampleSettings(),
    load: groups.Load = LoadSettings(),
    sending: groups.Client = ClientSettings(),
    targets: groups.Targets = _NO_TARGET_FLAGS,
    verbose: groups.Verbose = False,
) -> int:
    from warmturn.fleet.file import describe_fleet
    from warmturn.jobs.lifetime import run_interruptibly
    from warmturn.jobs.live.benchmark import LiveBenchmark
    from warmturn.report.runs import brief_section, run_section
    from warmturn.report.terminal import print_sections

    keys = Keys(**{name: os.environ.get(variable) or None for name, variable in KEY_VARIABLES.items()})
    benchmark = LiveBenchmark(
        settings=settings,
        fleet=describe_fleet(fleet_file, _as_launched(model), engine, workers, routing, list(Mechanism)),
        sampling=sampling,
        load=load,
        sending=sending,
        targets=None if targets is _NO_TARGET_FLAGS else targets,
        hardware=model.hardware,
    )
    try:
        run_interruptibly(benchmark.run(keys))
    finally:
        if benchmark.page:
            section_of = brief_section if benchmark.is_demo else run_section
            print_sections([section_of(benchmark.runs)])
            print(f"\nReport: {benchmark.page}")
    return EXIT_FAILED if any(run.summary.failed for run in benchmark.runs) else 0


def replay(
    *,
    settings: Flags[ReplaySettings],
    api_key: _ClientKey = None,
    admin_key: _AdminKey = None,
    worker_api_key: _WorkerKey = None,
    fleet_file: groups.FleetFile = None,
    model: groups.Model = ModelSettings(),
    engine: groups.Engine = EngineSettings(),
    workers: groups.Fleet = FleetSettings(),
    routing: groups.Routing = RoutingSettings(),
    load: groups.Load = LoadSettings(),
    sending: groups.Client = ClientSettings(),
    targets: groups.Targets = TargetSettings(),
    verbose: groups.Verbose = False,
) -> int:
    from warmturn.fleet.file import describe_fleet
    from warmturn.jobs.lifetime import run_interruptibly
    from warmturn.jobs.live.replay import TraceReplay
    from warmturn.report.runs import run_section
    from warmturn.report.terminal import print_sections

    fleet = describe_fleet(fleet_file, _as_launched(model), engine, workers, routing)
    job = TraceReplay(
        settings=settings,
        fleet=fleet,
        fleet_file=fleet_file,
        load=load,
        sending=sending,
        targets=targets,
        hardware=model.hardware,
    )
    keys = Keys(api_key=api_key or None, admin_key=admin_key or None, worker_api_key=worker_api_key or None)
    run = run_interruptibly(job.run(keys))
    print_sections([run_section([run])])
    print(f"\nRecords: {settings.output}")
    return EXIT_FAILED if run.summary.failed else 0


def report(
    *paths: Annotated[Path, Parameter(help="Records, probes' results, or folders to search for both.")],
    output: Annotated[
        Path | None, Parameter(help="The HTML page. Defaults to report.html, or the next free name.")
    ] = None,
    csv: Annotated[Path | None, Parameter(help="The figures as CSV. Defaults to the page's path with .csv.")] = None,
    verbose: groups.Verbose = False,
) -> None:
    from warmturn.jobs.reporting import report_files, write_report
    from warmturn.report.overview import run_sections
    from warmturn.report.probes import group_probes, probe_section
    from warmturn.report.terminal import print_sections

    page, table = report_files(output, csv)
    results = write_report(paths, page, table)
    print_sections([*run_sections(results.runs), *map(probe_section, group_probes(results.probes))])
    print(f"\nReport: {page}\nFigures: {table}")
