"""Every worker is replaced under load, on timed workers: failed turns and reuse, with and without moves.

python benchmarks/rollout.py claude-code-all/ [SGLANG_ROUTER] [--row NAME] ...

The workers, the sessions and the clock are those of live_routers.py. The rate is 70% of what policy_study.py finds
that as many workers sustain with these pauses. Workers are replaced one by one, at even intervals of the measured time.
Under every router, an old one is killed only once it is no longer listed and has answered its requests.
The gate is off, so that every row is sent the same sessions. Those under way at the start all come cold and at once,
and a gate would leave some of them out.
"""

import argparse
import json
import subprocess
import sys
import tempfile
import threading
import time
import urllib.request
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor
from contextlib import ExitStack
from dataclasses import dataclass
from pathlib import Path

import live_routers
import psutil
from live_routers import PROFILE, SPEED_UP, WARMTURN, our_router

from warmturn.measure.stored import load_run

SUSTAINED_A_WORKER = 145 / 8
LOAD = 0.7
ADMIN_KEY = "rollout"
# How long a worker takes to load, where it has to wait for the old one's GPU. On the emulated clock.
START_S = 60
POLL_S = 0.2
# The router as it would be with no moves between turns. A turn still pulls from a worker that is draining.
WITHOUT_MOVES = """
from warmturn.cli.main import main
from warmturn.routing.idle_moves import IdleMoves
IdleMoves.can_move_from = lambda *_: False
main()
"""
HEADING = "replaced  turns failed retried side calls failed  reused of ideal on target  TTFT p99  CPU busy"


@dataclass(frozen=True)
class Row:
    # The workers' URLs complete it.
    command: Callable
    rolls: bool = True


def parse_options():
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("trace", type=Path)
    parser.add_argument("sglang_router", nargs="?")
    parser.add_argument("--row", action="append", help="Defaults to all.")
    parser.add_argument("--workers", type=int, default=4)
    parser.add_argument("--no-surge", action="store_true", help="A new worker starts only when the old one has gone.")
    live_routers.add_load_options(parser, session_rate=None, warm_up_s=300, steady_s=600)
    options = parser.parse_args()
    options.session_rate = options.session_rate or LOAD * SUSTAINED_A_WORKER * options.workers
    return options


def rows(sglang_router):
    flags = ["--no-gate", "--admin-key", ADMIN_KEY]
    found = {
        "no rollout": Row(our_router(*flags), rolls=False),
        "rollout": Row(our_router(*flags)),
        "rollout without moves": Row(our_router(*flags, program=(sys.executable, "-c", WITHOUT_MOVES))),
    }
    if command := live_routers.routers(sglang_router).get("sglang-router cache_aware"):
        found["sglang-router, no rollout"] = Row(command, rolls=False)
        found["sglang-router, rollout"] = Row(command)
    return found


def call(url, body=None, method=None):
    headers = {"Authorization": f"Bearer {ADMIN_KEY}", "Content-Type": "application/json"}
    request = urllib.request.Request(url, body and json.dumps(body).encode(), headers, method=method)
    with urllib.request.urlopen(request, timeout=60) as reply:
        return json.load(reply)


class Rollout:
    """Both routers have these routes. Ours names a worker by `name`, and sglang-router by `id`."""

    def __init__(self, router_url, options):
        self.replaced = 0
        self.has_ended = threading.Event()
        self._url = f"{router_url}/workers"
        self._options = options

    def run(self, old_workers, new_workers):
        options = self._options
        self._wait_until(lambda: any(is_busy(worker.url) for worker in old_workers))
        measured_from_s = time.monotonic() + options.warm_up_s / SPEED_UP
        # The last interval is left for the last one's sessions to come back.
        interval_s = options.steady_s / SPEED_UP / (options.workers + 1)
        for index, (old, new) in enumerate(zip(old_workers, new_workers, strict=True)):
            if self.has_ended.wait(measured_from_s + index * interval_s - time.monotonic()):
                return
            if options.no_surge:
                self._remove(old)
                self.has_ended.wait(START_S / SPEED_UP)
                self._add(new)
            else:
                self._add(new)
                self._remove(old)
            self.replaced += not self.has_ended.is_set()

    def _add(self, worker):
        call(self._url, {"url": worker.url})
        self._wait_until(lambda: (entry := self._entry_of(worker)) and entry.get("is_healthy", True))

    def _remove(self, worker):
        entry = self._entry_of(worker)
        call(f"{self._url}/{entry.get('name') or entry['id']}", method="DELETE")
        self._wait_until(lambda: not self._entry_of(worker) and not is_busy(worker.url))
        worker.stack.close()

    def _entry_of(self, worker):
        return next((entry for entry in call(self._url)["workers"] if entry["url"] == worker.url), None)

    def _wait_until(self, condition):
        while not condition() and not self.has_ended.wait(POLL_S):
            pass


class Worker:
    def __init__(self, stack):
        self.stack = stack.enter_context(ExitStack())
        self.url = live_routers.start_worker(self.stack)


def is_busy(url):
    return any(call(f"{url}/server_info")["load"].values())


def measure(row, options, flags, output):
    output.parent.mkdir()
    with ExitStack() as stack:
        old_workers = [Worker(stack) for _ in range(options.workers)]
        # Started now, so that loading Python takes no CPU from the measured time.
        new_workers = [Worker(stack) for _ in range(options.workers if row.rolls else 0)]
        log = stack.enter_context(output.with_name("router.log").open("w"))
        url = live_routers.start(stack, row.command([worker.url for worker in old_workers]), log)
        live_routers.wait_for(f"{url}/v1/models")
        rollout = Rollout(url, options)
        threads = stack.enter_context(ThreadPoolExecutor())
        stack.callback(rollout.has_ended.set)
        rolling = threads.submit(rollout.run, old_workers, new_workers) if row.rolls else None
        psutil.cpu_percent()
        words = ["replay", "--router-url", url, "--output", output, *flags]
        subprocess.run([*WARMTURN, *map(str, words)], stdout=subprocess.DEVNULL, check=False)
        busy = psutil.cpu_percent()
        rollout.has_ended.set()
        if rolling:
            rolling.result()
    return f"{rollout.replaced:8}{figures_of(load_run(output))}{busy:9.0f}%"


def figures_of(run):
    summary = run.summary
    tokens = summary.tokens
    retried = sum(bool(record.retries) for record in run.records)
    return (
        f"{summary.turns:7}{summary.turns_not_served:7}{retried:8}{summary.side_calls:11}{summary.side_calls_failed:7}"
        f"{tokens.reused / tokens.input_counted:8.1%}{tokens.reused / tokens.ideal_reused:9.1%}"
        f"{summary.attainment:10.1%}{SPEED_UP * summary.ttft_s.p99:10.1f}"
    )


def main():
    options = parse_options()
    known = rows(options.sglang_router)
    if unknown := set(options.row or ()) - known.keys():
        raise SystemExit(f"--row takes {', '.join(map(repr, known))}, and not {unknown.pop()!r}")
    print(f"{options.workers} timed workers, {options.session_rate:.0f} sessions an hour")
    print(f"{'':26}{HEADING}")
    with tempfile.TemporaryDirectory() as folder:
        trace = Path(folder, "trace.jsonl")
        live_routers.write_fitting_trace(options.trace, trace, PROFILE.context_tokens)
        flags = ["--trace", trace, *live_routers.load_flags(options), *live_routers.emulation_flags()]
        for name in options.row or known:
            print(f"{name:26}{measure(known[name], options, flags, Path(folder, name, 'metrics.jsonl'))}", flush=True)


if __name__ == "__main__":
    main()
