"""The commands. Each imports its work only when it runs, so that `--help` is quick."""

from contextlib import suppress
from pathlib import Path
from typing import Annotated

from cyclopts import App, Parameter

from warmturn import __version__
from warmturn.cli import groups
from warmturn.fleet.settings import FleetSettings
from warmturn.gateway.settings import GatewaySettings
from warmturn.measure.settings import LoadSettings, TargetSettings
from warmturn.routing.settings import RoutingSettings
from warmturn.runs.settings import LiveSettings, ServeSettings
from warmturn.trace.settings import AgentTraceSettings, SampleSettings
from warmturn.worker.settings import ModelSettings, WorkerSettings

EXIT_REQUESTS_FAILED = 1

app = App(
    name="warmturn",
    help="KV-cache-centric serving for agent workloads.",
    version=__version__,
    default_parameter=Parameter(negative_iterable=()),
)


@app.command(sort_key=0)
def benchmark_live(
    *,
    settings: groups.Live = LiveSettings(),
    model: groups.Model = ModelSettings(),
    fleet: groups.Fleet = FleetSettings(),
    routing: groups.Routing = RoutingSettings(),
    sampling: groups.Sampling = SampleSettings(),
    load: groups.Load = LoadSettings(),
    targets: groups.Targets = TargetSettings(),
    verbose: groups.Verbose = False,
) -> int:
    """Compare mechanisms on real workers: launch, replay agent sessions, stop, report."""
    from warmturn.report.terminal import print_comparison
    from warmturn.runs.lifetime import run_interruptibly
    from warmturn.runs.live import LiveBenchmark

    benchmark = LiveBenchmark(
        settings=settings,
        model=model,
        fleet=fleet,
        routing=routing,
        sampling=sampling,
        load=load,
        targets=targets,
    )
    runs, page = run_interruptibly(benchmark.run())
    print_comparison(runs)
    print(f"\nReport: {page}")
    return EXIT_REQUESTS_FAILED if any(run.summary.failed for run in runs) else 0


@app.command(sort_key=1)
def replay(
    *,
    settings: groups.Replay,
    fleet: groups.Fleet = FleetSettings(),
    routing: groups.Routing = RoutingSettings(),
    load: groups.Load = LoadSettings(),
    targets: groups.Targets = TargetSettings(),
    verbose: groups.Verbose = False,
) -> int:
    """Send a trace to a running server or fleet, and record every request."""
    from warmturn.report.terminal import print_comparison
    from warmturn.runs.lifetime import run_interruptibly
    from warmturn.runs.replay import replay

    run = run_interruptibly(replay(settings, fleet, routing, load, targets))
    print_comparison([run])
    print(f"\nRecords: {settings.output}")
    return EXIT_REQUESTS_FAILED if run.summary.failed else 0


@app.command(sort_key=2)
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


@app.command(sort_key=3)
def route(
    *,
    settings: groups.Gateway = GatewaySettings(),
    routing: groups.Routing = RoutingSettings(),
    verbose: groups.Verbose = False,
) -> None:
    """Run the router alone, in front of running workers."""
    from warmturn.gateway.server import run_gateway

    run_gateway(settings, routing)


@app.command(sort_key=4)
def worker(
    *,
    settings: groups.Worker = WorkerSettings(),
    model: groups.Model = ModelSettings(),
    verbose: groups.Verbose = False,
) -> None:
    """Run one built-in worker."""
    from warmturn.worker.server import run_worker

    run_worker(model, settings)


@app.command(sort_key=5)
def make_agent_trace(
    *,
    output: Annotated[Path, Parameter(help="The trace to write.")],
    settings: groups.AgentTrace = AgentTraceSettings(),
    verbose: groups.Verbose = False,
) -> None:
    """Write seeded synthetic sessions shaped like a coding agent's."""
    from warmturn.trace.agents import make_agent_trace
    from warmturn.trace.formats.native import write_trace

    trace = make_agent_trace(settings)
    write_trace(trace, output)
    print(f"Wrote {trace.session_count()} sessions with {len(trace.requests)} turns to {output}")
