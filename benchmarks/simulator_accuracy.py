"""The simulator beside real runs that it was not fitted to: calibrate one worker, then replay and simulate alike.

python benchmarks/simulator_accuracy.py gpu claude-code-all/ --worker-url http://127.0.0.1:8100
python benchmarks/simulator_accuracy.py gpu claude-code-all/ --model-path Qwen/Qwen3-8B --random-weights
python benchmarks/simulator_accuracy.py cpu claude-code/ --engine-command VLLM

Without --worker-url, `serve` starts the worker, and gets all other flags. The loads of `gpu` suit an H200 with Qwen3-8B
and 54 GiB of KV cache. Both runs are without the gate, and with pauses cut to 300 s.
"""

import argparse
import subprocess
from contextlib import ExitStack
from pathlib import Path

from live_routers import WARMTURN, our_router, start, wait_for
from overload_live import LOAD

from warmturn.common.network import LOOPBACK, free_port
from warmturn.measure.stored import load_run

LOADS = {
    "gpu": LOAD | {"--steady-s": 700},
    "cpu": {"--length-scale": 0.02, "--time-scale": 5, "--warm-up-s": 0, "--steady-s": 1800},
}
# In sessions an hour: a light load, and the knee.
RATES = {"gpu": (12, 26), "cpu": (4, 9)}
VLLM_ON_A_CPU = (
    *("--engine", "vllm", "--device", "cpu", "--dtype", "float32", "--kv-cache-bytes", "2GiB", "--extra-server-args"),
    "--enforce-eager --max-num-batched-tokens 2048 --max-model-len 8192 --gpu-memory-utilization 0.1",
)
# What vLLM does not report outside its development mode, and longer prefills for a slow device.
VLLM_FACTS = ("--tp-size", 1, "--max-step-tokens", 2048, "--dtype", "float32", "--longest-s", 10)
START_S = 900


def parse_options():
    parser = argparse.ArgumentParser(
        description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter, allow_abbrev=False
    )
    parser.add_argument("kind", choices=LOADS)
    parser.add_argument("trace", type=Path)
    parser.add_argument("--worker-url", help="Of an idle worker. A vLLM needs the flags of docs/calibrating.md.")
    parser.add_argument("--rates", nargs="+", type=float, help="Sessions an hour.")
    parser.add_argument("--seed", type=int, default=0)
    parser.add_argument("--output", type=Path, default=Path("outputs/simulator-accuracy"), help="A folder.")
    return parser.parse_known_args()


def warmturn(*arguments):
    return subprocess.run([*WARMTURN, *map(str, arguments)], check=True, stdout=subprocess.PIPE, text=True).stdout


def start_worker(stack, output, fleet_flags):
    port = free_port()
    flags = ["--direct-workers=1", f"--direct-port-base={port}", f"--router-port={free_port()}"]
    server = stack.enter_context(subprocess.Popen([*WARMTURN, "serve", *flags, "--output-root", output, *fleet_flags]))
    stack.callback(server.terminate)
    url = f"http://{LOOPBACK}:{port}"
    wait_for(f"{url}/health", START_S, server)
    return url


def load_flags(kind, trace, rate, seed):
    flags = LOADS[kind] | {"--trace": trace, "--session-rate": rate, "--seed": seed, "--max-think-s": 300}
    return ["--leave-out-too-long", *(f"{name}={value}" for name, value in flags.items())]


def replay(worker_url, load, output):
    with ExitStack() as stack:
        router_url = start(stack, our_router("--no-gate")([worker_url]))
        wait_for(f"{router_url}/v1/models")
        warmturn("replay", *load, "--router-url", router_url, "--output", output)
    return load_run(output).summary


def simulate(calibration, load, start_flags, output):
    fleet = ["--hardware", calibration, "--direct-workers", 1, "--no-gate"]
    warmturn("simulate", *load, *fleet, *start_flags, "--output", output)
    return load_run(output).summary


def figures_of(summary):
    return {
        "Good turns a second": summary.goodput_rps,
        "TTFT p50, ms": 1000 * summary.ttft_s.p50,
        "TTFT p90, ms": 1000 * summary.ttft_s.p90,
        "TPOT p50, ms": 1000 * summary.tpot_s.p50,
        "TPOT p90, ms": 1000 * summary.tpot_s.p90,
    }


def print_comparison(rate, live, simulated):
    if live.settings["workload_id"] != simulated.settings["workload_id"]:
        raise SystemExit("the two runs were not given the same requests")
    print(f"{rate:g} sessions an hour: {live.turns} turns, {live.attainment:.0%} good. Live and simulated (goal: 15%)")
    for name, measured in figures_of(live).items():
        modelled = figures_of(simulated)[name]
        error = f"{modelled / measured - 1:+7.0%}" if measured else ""
        print(f"  {name:20}{measured:9.2f}{modelled:9.2f}{error}", flush=True)


def main():
    options, fleet_flags = parse_options()
    if options.worker_url and fleet_flags:
        raise SystemExit(f"--worker-url excludes {fleet_flags[0]}")
    is_cpu = options.kind == "cpu"
    calibration = options.output / "calibration.json"
    start_flags = ["--cold-start"] if LOADS[options.kind]["--warm-up-s"] else []
    with ExitStack() as stack:
        url = options.worker_url or start_worker(stack, options.output, [*VLLM_ON_A_CPU * is_cpu, *fleet_flags])
        print(warmturn("calibrate", "--url", url, "--output", calibration, *VLLM_FACTS * is_cpu))
        for rate in options.rates or RATES[options.kind]:
            load = load_flags(options.kind, options.trace, rate, options.seed)
            live = replay(url, load, options.output / f"live-{rate:g}.jsonl")
            simulated = simulate(calibration, load, start_flags, options.output / f"simulated-{rate:g}.jsonl")
            print_comparison(rate, live, simulated)


if __name__ == "__main__":
    main()
