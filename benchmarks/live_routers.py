"""Real routers in front of timed workers that emulate 8 H200 with Qwen3-Coder-30B-A3B, on one accelerated clock.

python benchmarks/live_routers.py claude-code-all/ [SGLANG_ROUTER [VLLM_ROUTER [SMG]]]      (their commands)

Each router gets new workers and the same held-out sessions, as chat messages with agents' habits. A session has
its id in x-smg-routing-key, the header that sglang-router's `manual` mode reads. Pauses are cut to 300 s, as in any
live run. Times are on the emulated clock, and each router takes a third of its warm-up and measured time.

The peers have no gate, so ours runs both ways. A newcomer's wait at the gate counts in its TTFT. "Left out" counts
sessions that were under way at the start and that the gate refused: they make that row's load lighter.
"""

import argparse
import subprocess
import sys
import tempfile
import time
import urllib.request
from contextlib import ExitStack, suppress
from pathlib import Path
from typing import get_args

import psutil
from policy_study import GPUS, MODEL, held_out_half

from warmturn.common.errors import flag_name
from warmturn.common.network import LOOPBACK, free_port
from warmturn.cost.estimate import ServerConfig
from warmturn.cost.lookup import find_profile
from warmturn.measure.settings import Habit, TargetSettings
from warmturn.measure.stored import load_run
from warmturn.trace.formats.native import write_trace
from warmturn.trace.load import load_trace
from warmturn.trace.reshape import keep_requests

SPEED_UP = 3
CLIENTS_HABITS = ["moving-marks", "side-calls", "title-call"]
WARMTURN = (sys.executable, "-m", "warmturn")
GATED = "warmturn"
UNGATED = "warmturn --no-gate"
HEADING = " turns failed side calls failed attainment goodput/s  TTFT p50    p99  reused  left out  CPU busy"
PROFILE = find_profile(MODEL.hardware, MODEL.model_path, ServerConfig())


def parse_options():
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("trace", type=Path)
    for peer in ("sglang_router", "vllm_router", "smg"):
        parser.add_argument(peer, nargs="?")
    add_load_options(parser, session_rate=140, warm_up_s=300, steady_s=420)
    return parser.parse_args()


def add_load_options(parser, **defaults):
    parser.add_argument("--habit", nargs="*", choices=get_args(Habit), default=CLIENTS_HABITS, help="Or name none.")
    for name, default in defaults.items():
        parser.add_argument(flag_name(name), type=float, default=default)


def our_router(*flags, program=WARMTURN):
    """Its command, which the workers' URLs complete."""
    return lambda urls: [*program, "route", *flags, *(f"--direct-url={url}" for url in urls)]


def routers(sglang_router, vllm_router=None, smg=None):
    """Each one's command, which the workers' URLs complete."""

    def peer(*words, log_level="warn"):
        metrics = ["--prometheus-host", LOOPBACK, "--prometheus-port", free_port()]
        return lambda urls: [*words, "--log-level", log_level, *metrics, "--worker-urls", *urls]

    commands = {UNGATED: our_router("--no-gate")}
    if program := sglang_router:
        commands["sglang-router cache_aware"] = peer(program, "launch", "--policy", "cache_aware")
        # By default it would place a new session at random.
        commands["sglang-router manual"] = peer(
            program, "launch", "--policy", "manual", "--assignment-mode", "min_load"
        )
    if program := vllm_router:
        commands["vllm-router cache_aware"] = peer(program, "--policy", "cache_aware", log_level="warning")
    if program := smg:
        commands["smg cache_aware"] = peer(program, "launch", "--policy", "cache_aware")
    # Last, since its run goes on until the newcomers that it held have been let in.
    commands[GATED] = our_router()
    return commands


def start(stack, command, log=subprocess.DEVNULL):
    port = free_port()
    words = map(str, [*command, "--host", LOOPBACK, "--port", port])
    process = stack.enter_context(subprocess.Popen(list(words), stdout=log, stderr=log))
    stack.callback(process.kill)
    return f"http://{LOOPBACK}:{port}"


def wait_for(url, limit_s=120, process=None):
    """Gives up at once if the process that should answer has ended."""
    deadline_s = time.monotonic() + limit_s
    while time.monotonic() < deadline_s and (process is None or process.poll() is None):
        with suppress(OSError), urllib.request.urlopen(url, timeout=5):
            return
        time.sleep(0.2)
    raise SystemExit(f"{url} did not answer")


def start_worker(stack):
    flags = ["--engine", "timed", "--model-path", MODEL.model_path, "--hardware", MODEL.hardware]
    flags += ["--speed-up", SPEED_UP, "--host-cache-bytes", 4 * PROFILE.cache_bytes]
    url = start(stack, [*WARMTURN, "worker", *flags])
    wait_for(f"{url}/health")
    return url


def load_flags(options):
    flags = ["--prompt-format", "chat", *(f"--habit={habit}" for habit in options.habit)]
    for name in ("session_rate", "warm_up_s", "steady_s"):
        flags += [flag_name(name), getattr(options, name)]
    return flags


def emulation_flags():
    flags = ["--time-scale", SPEED_UP, "--model", MODEL.model_path]
    flags += ["--model-path", MODEL.model_path, "--hardware", MODEL.hardware]
    # The targets, on the faster clock.
    for name in ("slo_ttft_s", "slo_ttft_prefill_factor", "slo_tpot_ms"):
        flags += [flag_name(name), getattr(TargetSettings, name) / SPEED_UP]
    return flags


def replay(router_command, flags, output):
    """Returns the run, and how busy the machine's cores were."""
    with ExitStack() as stack:
        output.parent.mkdir(parents=True, exist_ok=True)
        url = start(stack, router_command, stack.enter_context(output.with_name("router.log").open("w")))
        wait_for(f"{url}/v1/models")
        psutil.cpu_percent()
        words = ["replay", "--router-url", url, "--output", output, *flags]
        subprocess.run([*WARMTURN, *map(str, words)], stdout=subprocess.DEVNULL, check=False)
        return load_run(output), psutil.cpu_percent()


def write_fitting_trace(source, output, context_tokens):
    """A session ends at its first turn that is too long. The chat template adds a few tokens to each message."""
    trace = held_out_half(load_trace(source))
    longest = 0.95 * context_tokens
    fitting = set()
    for each in trace.requests:
        if each.input_length + each.output_length <= longest and (each.after is None or each.after in fitting):
            fitting.add(each.request_id)
    write_trace(keep_requests(trace, fitting), output)


def figures_of(run, speed_up=1):
    summary = run.summary
    if summary.ttft_s is None:
        return f" answered no turn: {next((record.error for record in run.records), 'none was due')}"
    reused = (summary.tokens.reused or 0) / summary.tokens.input_counted
    return (
        f"{summary.turns:6}{summary.turns_not_served:7}{summary.side_calls:11}{summary.side_calls_failed:7}"
        f"{summary.attainment:11.1%}{summary.goodput_rps / speed_up:10.2f}"
        f"{speed_up * summary.ttft_s.p50:10.2f}{speed_up * summary.ttft_s.p99:7.1f}{reused:8.1%}"
        f"{summary.sessions_left_out:10}"
    )


def main():
    options = parse_options()
    print(f"Habits: {', '.join(options.habit) or 'none'}")
    print(f"{'timed workers':26}{HEADING}")
    with tempfile.TemporaryDirectory() as folder:
        trace = Path(folder, "trace.jsonl")
        write_fitting_trace(options.trace, trace, PROFILE.context_tokens)
        flags = ["--trace", trace, *load_flags(options), *emulation_flags()]
        for name, command in routers(options.sglang_router, options.vllm_router, options.smg).items():
            with ExitStack() as stack:
                worker_urls = [start_worker(stack) for _ in range(GPUS)]
                run, busy = replay(command(worker_urls), flags, Path(folder, name, "metrics.jsonl"))
            print(f"{name:26}{figures_of(run, SPEED_UP)}{busy:9.0f}%", flush=True)


if __name__ == "__main__":
    main()
