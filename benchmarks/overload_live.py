"""Goodput past capacity on one real engine, with the gate and without.

python benchmarks/overload_live.py claude-code-all/ http://127.0.0.1:8100 [--ungated 26 32 40] [--gated 40 48]

The rates, in sessions an hour, suit vLLM on an H200 with Qwen3-8B and 54 GiB of KV cache. Each gets a new router.
The peak is the best goodput without the gate. A rate takes two to three minutes.
"""

import argparse
import subprocess
import tempfile
from contextlib import ExitStack
from pathlib import Path

from live_routers import WARMTURN, our_router, start, wait_for

from warmturn.measure.stored import load_run

LOAD = {
    "--length-scale": 0.15,
    "--time-scale": 10,
    "--warm-up-s": 300,
    "--slo-ttft-s": 0.5,
    "--slo-ttft-prefill-factor": 0,
}


def parse_options():
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("trace", type=Path)
    parser.add_argument("worker_url")
    parser.add_argument("--ungated", nargs="+", type=float, default=[26, 32, 40])
    parser.add_argument("--gated", nargs="+", type=float, default=[40, 48])
    parser.add_argument("--steady-s", type=float, default=700)
    return parser.parse_args()


def replay(options, rate, is_gated):
    with tempfile.TemporaryDirectory() as folder, ExitStack() as stack:
        gate = "--gate" if is_gated else "--no-gate"
        router_url = start(stack, our_router(gate)([options.worker_url]))
        wait_for(f"{router_url}/v1/models")
        output = Path(folder, "metrics.jsonl")
        flags = LOAD | {
            "--trace": options.trace,
            "--router-url": router_url,
            "--session-rate": rate,
            "--steady-s": options.steady_s,
            "--output": output,
        }
        command = [*WARMTURN, "replay", "--leave-out-too-long", *(f"{name}={value}" for name, value in flags.items())]
        ended = subprocess.run(command, capture_output=True, text=True, check=False)
        if not output.exists():
            raise SystemExit(ended.stderr)
        return load_run(output).summary


def in_words(summary):
    waits = summary.waits
    follow_up_p99_s = waits.follow_up_ttft_s.p99 if waits.follow_up_ttft_s else float("nan")
    reused = summary.tokens.reused / (summary.tokens.input_counted or 1)
    return (
        f"{summary.goodput_rps:.2f} good turns/s with a mean prompt of {summary.good_prompt_tokens or 0:,.0f}, "
        f"{summary.attainment:.0%} on target, {reused:.0%} reused, follow-ups' TTFT p99 {follow_up_p99_s:.2f} s, "
        f"{waits.newcomers_waited} of {waits.newcomers} newcomers waited, "
        f"{summary.sessions_left_out} sessions left out"
    )


def main():
    options = parse_options()
    peak = 0.0
    for rate in options.ungated:
        summary = replay(options, rate, is_gated=False)
        peak = max(peak, summary.goodput_rps)
        print(f"No gate at {rate:g}: {in_words(summary)}", flush=True)
    for rate in options.gated:
        summary = replay(options, rate, is_gated=True)
        of_peak = f"{summary.goodput_rps / peak:.0%} of the peak" if peak else "There was no peak"
        print(f"Gate at {rate:g}: {in_words(summary)}. {of_peak}", flush=True)


if __name__ == "__main__":
    main()
