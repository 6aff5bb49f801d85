"""Our router and sglang-router, in turn, before the same two real vLLM servers on one shared card.

python benchmarks/shared_card.py claude-code-all/ http://127.0.0.1:8101 http://127.0.0.1:8102 sglang-router

The servers take turns on the card, so each is slowed by the other's work. That compares the routers, and shows no
fleet's capacity. The load suits Qwen3-8B with 18 GiB of KV cache for each. Every router gets the same held-out
sessions, as in live_routers.py, with filler that no cache has seen. The four runs take about eight minutes.
"""

import argparse
import json
import urllib.request
from pathlib import Path

from live_routers import (
    GATED,
    HEADING,
    UNGATED,
    add_load_options,
    figures_of,
    load_flags,
    replay,
    routers,
    write_fitting_trace,
)
from overload_live import LOAD


def parse_options():
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("trace", type=Path)
    parser.add_argument("worker_urls", nargs=2)
    parser.add_argument("sglang_router", help="Its command.")
    add_load_options(parser, session_rate=20, warm_up_s=LOAD["--warm-up-s"], steady_s=700)
    parser.add_argument("--output", type=Path, default=Path("outputs/shared-card"), help="A folder for the runs.")
    return parser.parse_args()


def served_model(worker_url):
    with urllib.request.urlopen(f"{worker_url}/v1/models", timeout=10) as reply:
        return json.load(reply)["data"][0]


def print_verdict(summaries):
    """sglang-router is judged by its better mode, for each figure on its own."""
    if any(each.ttft_s is None or each.goodput_rps is None for each in summaries.values()):
        raise SystemExit("A router's turns could not be judged, so there is nothing to compare.")
    figures = {name: (each.goodput_rps, each.ttft_s.p99) for name, each in summaries.items()}
    ours = {name: figures.pop(name) for name in (GATED, UNGATED)}
    goodputs, tails_s = zip(*figures.values(), strict=True)
    for name, (goodput, tail_s) in (ours | {"sglang-router at its best": (max(goodputs), min(tails_s))}).items():
        print(f"On a shared card, {name}: {goodput:.2f} good turns a second, TTFT p99 {tail_s:.2f} s")


def main():
    options = parse_options()
    model = served_model(options.worker_urls[0])
    options.output.mkdir(parents=True, exist_ok=True)
    trace = options.output / "trace.jsonl"
    write_fitting_trace(options.trace, trace, model["max_model_len"] / LOAD["--length-scale"])
    flags = [f"{name}={value}" for name, value in LOAD.items() if name != "--warm-up-s"]
    flags += [*load_flags(options), "--trace", trace, "--model", model["id"]]
    print(f"Habits: {', '.join(options.habit) or 'none'}")
    print(f"{'two servers, shared card':26}{HEADING}")
    summaries = {}
    for name, command in routers(options.sglang_router).items():
        output = options.output / name.replace(" ", "-") / "metrics.jsonl"
        run, busy = replay(command(options.worker_urls), flags, output)
        print(f"{name:26}{figures_of(run)}{busy:9.0f}%", flush=True)
        summaries[name] = run.summary
    print_verdict(summaries)


if __name__ == "__main__":
    main()
