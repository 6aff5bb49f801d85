"""The commands. A module is imported only once it is chosen, and its work once it runs, so that `--help` is quick."""

from dataclasses import dataclass

from cyclopts import App, Parameter

from warmturn import __version__


@dataclass(frozen=True, kw_only=True)
class Subcommand:
    # As it is typed after `warmturn`.
    name: str
    # In this package, as module:function.
    function: str
    summary: str
    # Each is what follows the name on a command line.
    examples: tuple[str, ...]
    # What most people need. Its help opens with these, in this order.
    common_flags: str


SECTIONS = {
    "Try it": [
        Subcommand(
            name="benchmark-live",
            function="measuring:benchmark_live",
            summary="Start workers, replay the same agent sessions under each mechanism, and compare them.",
            examples=(
                "",
                "--engine timed --model-path Qwen/Qwen3-8B",
                "--engine vllm --model-path Qwen/Qwen3-8B --kv-plugin --trace sessions/",
            ),
            common_flags="--trace --engine --model-path --mechanism --prefill-workers --decode-workers --output-root",
        ),
    ],
    "Serve": [
        Subcommand(
            name="route",
            function="fleets:route",
            summary="Run the router in front of vLLM, SGLang or built-in workers that are already up.",
            examples=("--direct-url http://gpu-1:8000 --direct-url http://gpu-2:8000 --port 8080",),
            common_flags="--direct-url --prefill-url --decode-url --host --port --api-key --worker-api-key",
        ),
        Subcommand(
            name="serve",
            function="fleets:serve",
            summary="Start workers and their router, and keep them up.",
            examples=(
                "--engine vllm --model-path Qwen/Qwen3-8B --direct-workers 2 --kv-plugin",
                "--engine timed --model-path Qwen/Qwen3-8B --direct-workers 2",
                "--direct-workers 2",
            ),
            common_flags="--engine --model-path --direct-workers --direct-tp-size --kv-plugin --extra-server-args "
            "--router-port --api-key --fleet",
        ),
        Subcommand(
            name="print-launch",
            function="fleets:print_launch",
            summary="Print the commands that `serve` would run, host by host.",
            examples=("--engine vllm --model-path Qwen/Qwen3-32B --direct-workers 4 --direct-tp-size 2 --kv-plugin",),
            common_flags="--engine --model-path --direct-workers --direct-tp-size --kv-plugin --fleet",
        ),
        Subcommand(
            name="print-values",
            function="fleets:print_values",
            summary="Print a fleet as values for the Helm chart.",
            examples=("--engine vllm --model-path Qwen/Qwen3-8B --direct-workers 4 --kv-plugin", "--fleet fleet.toml"),
            common_flags="--engine --model-path --direct-workers --direct-tp-size --kv-plugin --fleet",
        ),
        Subcommand(
            name="worker",
            function="fleets:worker",
            summary="Run one built-in or timed worker.",
            examples=("--model-path Qwen/Qwen3-0.6B --port 30000", "--engine timed --model-path Qwen/Qwen3-8B"),
            common_flags="--engine --model-path --device --host --port --kv-cache-bytes",
        ),
    ],
    "Measure": [
        Subcommand(
            name="replay",
            function="measuring:replay",
            summary="Send a trace to a running server or fleet, and record every request.",
            examples=("--trace sessions/ --output run.jsonl --router-url http://127.0.0.1:8000 --length-scale 0.02",),
            common_flags="--trace --output --router-url --api-key --session-rate --steady-s --length-scale "
            "--time-scale --prompt-format",
        ),
        Subcommand(
            name="report",
            function="measuring:report",
            summary="Make tables, one offline HTML page and a CSV file from any runs and probes.",
            examples=("outputs/live", "before.jsonl after.jsonl --output compared.html"),
            common_flags="PATHS --output --csv",
        ),
        Subcommand(
            name="probe transfer",
            function="probes:transfer",
            summary="Measure how long a KV hand-off takes at each prompt length.",
            examples=("", "--src-host gpu-1 --dst-host gpu-2 --dst-port 8000 --out transfer.json"),
            common_flags="--src-host --src-port --dst-host --dst-port --sizes --out",
        ),
        Subcommand(
            name="probe interference",
            function="probes:interference",
            summary="Measure how much a large prefill slows running decodes.",
            examples=("", "--decode-endpoint http://gpu-1:8000 --prefill-endpoint http://gpu-2:8000"),
            common_flags="--decode-endpoint --prefill-endpoint --prefill-sizes --out-dir",
        ),
        Subcommand(
            name="probe eviction",
            function="probes:eviction",
            summary="Measure which cached prefixes survive a long request.",
            examples=("", "--base-url http://gpu-1:8000 --output eviction.json"),
            common_flags="--base-url --warm-prefixes --prefix-len --pressure-len --output",
        ),
    ],
    "Simulate and plan, with no GPU": [
        Subcommand(
            name="plan",
            function="planning:plan",
            summary="Find the GPUs for so many users and what they cost, or rank the layouts of a GPU budget.",
            examples=(
                "--trace sessions/ --engine vllm --users 300 --hardware h200 --gpu-hour-price 3",
                "--trace sessions/ --engine vllm --model-path Qwen/Qwen3-32B --hardware h200 --gpu-budget 8",
            ),
            common_flags="--trace --engine --model-path --hardware --users --gpu-hour-price --gpu-budget --write-fleet",
        ),
        Subcommand(
            name="simulate",
            function="planning:simulate",
            summary="Run a trace through the real router and scheduler, in virtual time on modelled GPUs.",
            examples=("--model-path Qwen/Qwen3-8B --direct-workers 8 --session-rate 60 --steady-s 3600",),
            common_flags="--trace --engine --model-path --hardware --direct-workers --policy --session-rate "
            "--steady-s --output",
        ),
        Subcommand(
            name="sweep",
            function="planning:sweep",
            summary="Simulate over loads, seeds, policies or any other flag, and draw the curves.",
            examples=("--direct-workers 4 --steady-s 3600 --vary session-rate=30,60,90 --vary policy=cost,sticky",),
            common_flags="--vary FLAGS --seeds",
        ),
        Subcommand(
            name="calibrate",
            function="probes:calibrate",
            summary="Time a real worker, so that simulations use its speeds.",
            examples=("--url http://gpu-1:8000 --output h100.json",),
            common_flags="--url --output --transfer --api-key",
        ),
    ],
    "Traces": [
        Subcommand(
            name="profile",
            function="traces:profile",
            summary="Describe a trace, set a run against its ideal, or compare two runs.",
            examples=("--trace sessions/", "--baseline-metrics before.jsonl --candidate-metrics after.jsonl"),
            common_flags="--trace --metrics --baseline-metrics --candidate-metrics",
        ),
        Subcommand(
            name="convert-trace",
            function="traces:convert_trace",
            summary="Write sessions, a log or any trace in our format, which holds no text.",
            examples=("--trace sessions/ --output trace.jsonl.gz",),
            common_flags="--trace --output",
        ),
        Subcommand(
            name="sample-sessions",
            function="traces:sample_sessions",
            summary="Take whole sessions from a trace.",
            examples=("--trace sessions/ --output sample.jsonl --session-sample-rate 0.1",),
            common_flags="--trace --output --session-sample-rate --max-requests",
        ),
        Subcommand(
            name="normalize-trace-lengths",
            function="traces:normalize_trace_lengths",
            summary="Keep a trace's timing and sessions, and fix its lengths.",
            examples=("--trace sessions/ --output fixed.jsonl --initial-input-length 20000",),
            common_flags="--trace --output --initial-input-length --append-input-length --output-length",
        ),
        Subcommand(
            name="make-agent-trace",
            function="traces:make_agent_trace",
            summary="Write synthetic sessions that are shaped like a coding agent's.",
            examples=("--output agents.jsonl --session-count 64",),
            common_flags="--output --session-count --turns-per-session --seed",
        ),
        Subcommand(
            name="make-small-append-trace",
            function="traces:make_small_append_trace",
            summary="Write sessions with a long first prompt and equal, short appends.",
            examples=("--output appends.jsonl --session-count 32",),
            common_flags="--output --session-count --turns-per-session",
        ),
    ],
}
COMMANDS = {command.name: command for section in SECTIONS.values() for command in section}


def _new_app() -> App:
    root = App(
        name="warmturn",
        version=__version__,
        # We print the help ourselves.
        help_flags=(),
        # Otherwise each flag that may repeat would get an --empty-flag.
        default_parameter=Parameter(negative_iterable=()),
    )
    probe = root.command(App(name="probe", help_flags=()))
    for command in COMMANDS.values():
        parent, _, own_name = command.name.rpartition(" ")
        (probe if parent else root).command(f"warmturn.cli.{command.function}", name=own_name)
    return root


app = _new_app()
