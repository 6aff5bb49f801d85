"""The commands. A module is imported only once it is chosen, and its work once it runs, so that `--help` is quick."""

from cyclopts import App, Parameter

from warmturn import __version__

_COMMANDS = {
    "measuring:benchmark_live": "Compare mechanisms on real workers: launch, replay agent sessions, stop, report.",
    "measuring:replay": "Send a trace to a running server or fleet, and record every request.",
    "measuring:report": "Tables, one offline HTML page and CSV from any runs and probes.",
    "traces:profile": "What a trace is like, what a run made of it, and how two runs differ.",
    "planning:simulate": "Run a trace through the real router and scheduler, in virtual time on modelled GPUs.",
    "sweeping:sweep": "Simulate over loads, seeds, policies or any flag on all cores, and draw the curves.",
    "planning:plan": "Find the GPUs for so many users and what they cost, or rank the layouts of a GPU budget.",
    "calibrating:calibrate": "Fit a cost profile to running workers, or to the built-in model on this device.",
    "fleets:serve": "Launch a fleet and its router, and keep them up.",
    "fleets:print_launch": "Print every command of a fleet, shell-quoted, host by host.",
    "kubernetes:print_values": "Print a fleet as values for the Helm chart.",
    "fleets:route": "Run the router alone, in front of running built-in, vLLM or SGLang workers.",
    "fleets:worker": "Run one built-in worker.",
    "traces:convert_trace": "Write sessions, a log or any trace in our format, which holds no text.",
    "traces:sample_sessions": "Take whole sessions from a trace.",
    "traces:normalize_trace_lengths": "Keep a trace's timing and sessions, and fix its lengths.",
    "traces:make_small_append_trace": "Write sessions with a long first prompt and equal, short appends.",
    "traces:make_agent_trace": "Write seeded synthetic sessions shaped like a coding agent's.",
}
_PROBES = {
    "probes:transfer": "Hand-off time against KV size.",
    "probes:interference": "What a large prefill does to running decodes.",
    "probes:eviction": "Which cached prefixes survive pressure.",
}


def _add(parent: App, summaries: dict[str, str]) -> None:
    for place, (function, summary) in enumerate(summaries.items()):
        name = function.partition(":")[2].replace("_", "-")
        parent.command(f"warmturn.cli.{function}", name=name, help=summary, sort_key=place)


app = App(
    name="warmturn",
    help="KV-cache-centric serving for agent workloads.",
    help_format="plaintext",
    version=__version__,
    default_parameter=Parameter(negative_iterable=()),
)
_probe = App(name="probe", help="Measure one thing about a server: transfer, interference or eviction.", sort_key=7.5)
app.command(_probe)
_add(app, _COMMANDS)
_add(_probe, _PROBES)
