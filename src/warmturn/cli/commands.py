"""The commands. Each imports its work only when it runs, so that `--help` is quick."""

from cyclopts import App, Parameter

from warmturn import __version__
from warmturn.cli import fleets, measuring, planning, probes, traces

app = App(
    name="warmturn",
    help="KV-cache-centric serving for agent workloads.",
    version=__version__,
    default_parameter=Parameter(negative_iterable=()),
)
_probe = App(name="probe", help="Measure one thing about a server: transfer, interference or eviction.", sort_key=4)

app.command(measuring.benchmark_live, sort_key=0)
app.command(measuring.replay, sort_key=1)
app.command(measuring.report, sort_key=2)
app.command(traces.profile, sort_key=3)
app.command(planning.simulate, sort_key=3.1)
app.command(planning.plan, sort_key=3.2)
app.command(planning.calibrate, sort_key=3.3)
app.command(_probe)
_probe.command(probes.transfer)
_probe.command(probes.interference)
_probe.command(probes.eviction)
app.command(fleets.serve, sort_key=5)
app.command(fleets.print_launch, sort_key=6)
app.command(fleets.route, sort_key=7)
app.command(fleets.worker, sort_key=8)
app.command(traces.sample_sessions, sort_key=9)
app.command(traces.normalize_trace_lengths, sort_key=10)
app.command(traces.make_small_append_trace, sort_key=11)
app.command(traces.make_agent_trace, sort_key=12)
