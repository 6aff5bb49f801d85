"""Several real routers beside one, in front of timed workers, behind a balancer that knows nothing of sessions.

python benchmarks/replicas.py [--parts reuse overload kill]

The workers emulate H200s with Qwen3-Coder-30B-A3B and small caches. The sessions are short and alike, so that a run of
two minutes has many, and their answers are short, so that it takes little CPU. Each run gets new workers and the same
sessions. "Strangers" are routers with no --peer-url. The balancer gives each connection to the next router, and any
session may use any connection.
"""

import argparse
import asyncio
import json
import os
import subprocess
import tempfile
import threading
import time
from contextlib import ExitStack, suppress
from itertools import count
from pathlib import Path

import psutil
import uvloop
from live_routers import WARMTURN, our_router, start, wait_for
from policy_study import MODEL

from warmturn.common.network import LOOPBACK, free_port
from warmturn.measure.stored import load_run

TRACE_FLAGS = ["--session-count=50", "--turns-per-session=6", "--inter-turn-gap-s=3"]
TRACE_FLAGS += ["--initial-input-length=16000", "--append-input-length=300", "--output-length=8"]
PARTS = ("reuse", "overload", "kill")
HEADING = f"{'timed workers':34} turns failed  goodput/s  reused  of ideal  waited  CPU busy"


def parse_options():
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("--parts", nargs="+", choices=PARTS, default=PARTS)
    parser.add_argument("--workers", type=int, default=2)
    parser.add_argument("--cache-tokens", type=int, default=200_000, help="Of each worker.")
    parser.add_argument("--capacity", type=float, default=2200, help="In sessions an hour.")
    parser.add_argument("--warm-up-s", type=float, default=20)
    parser.add_argument("--steady-s", type=float, default=60)
    parser.add_argument("--seed", type=int, default=0)
    return parser.parse_args()


class Balancer:
    """As a Kubernetes Service is: by connection, among those that take one."""

    def __init__(self, ports):
        self.port = free_port()
        self._ports = ports
        self._numbers = count()
        threading.Thread(target=lambda: uvloop.run(self._serve()), daemon=True).start()

    async def _serve(self):
        server = await asyncio.start_server(self._join, LOOPBACK, self.port, reuse_address=True)
        await server.serve_forever()

    async def _join(self, from_client, to_client):
        for _ in self._ports:
            with suppress(ConnectionRefusedError):
                port = self._ports[next(self._numbers) % len(self._ports)]
                from_router, to_router = await asyncio.open_connection(LOOPBACK, port)
                await asyncio.gather(self._pipe(from_client, to_router), self._pipe(from_router, to_client))
                return
        to_client.close()

    async def _pipe(self, reader, writer):
        with suppress(OSError, RuntimeError):
            while content := await reader.read(2**16):
                writer.write(content)
        writer.close()


def start_routers(stack, router_count, worker_urls, are_peers):
    ports = [free_port() for _ in range(router_count)]
    urls = [f"http://{LOOPBACK}:{port}" for port in ports]
    peer_flags = [f"--peer-url={url}" for url in urls if are_peers]
    environment = os.environ | {"WARMTURN_ADMIN_KEY": "benchmark"}
    processes = []
    for port in ports:
        command = our_router(f"--port={port}", *peer_flags)(worker_urls)
        processes.append(stack.enter_context(subprocess.Popen(command, env=environment, stderr=subprocess.DEVNULL)))
        stack.callback(processes[-1].kill)
    for url in urls:
        wait_for(f"{url}/readyz")
    return ports, processes


def replay(options, name, load, router_count, are_peers=True, kills=False):
    """`load` is in capacities."""
    with tempfile.TemporaryDirectory() as folder, ExitStack() as stack:
        worker = [*WARMTURN, "worker", "--engine", "timed", "--model-path", MODEL.model_path]
        worker += ["--hardware", MODEL.hardware, "--max-cache-tokens", options.cache_tokens]
        worker_urls = [start(stack, worker) for _ in range(options.workers)]
        for url in worker_urls:
            wait_for(f"{url}/health")
        ports, routers = start_routers(stack, router_count, worker_urls, are_peers and router_count > 1)
        output = Path(folder, "metrics.jsonl")
        flags = {
            "--trace": options.trace,
            "--router-url": f"http://{LOOPBACK}:{Balancer(ports).port}",
            "--output": output,
            "--timing": "think",
            "--model-path": MODEL.model_path,
            "--hardware": MODEL.hardware,
            "--progress-interval-s": 1,
            "--session-rate": load * options.capacity,
            "--warm-up-s": options.warm_up_s,
            "--steady-s": options.steady_s,
            "--seed": options.seed,
        }
        command = [*WARMTURN, "replay", *(f"{flag}={value}" for flag, value in flags.items())]
        psutil.cpu_percent()
        with subprocess.Popen(command, stdout=subprocess.DEVNULL, stderr=subprocess.PIPE, text=True) as client:
            killed_unix = kill_halfway(options, routers[0]) if kills else None
            errors = client.communicate()[1]
        if not output.exists():
            raise SystemExit(errors)
        run = load_run(output)
        print(f"{name:34}{figures_of(run)}{psutil.cpu_percent():9.0f}%", flush=True)
        if killed_unix:
            beat = json.loads(Path(folder, "replay-progress.jsonl").read_text().splitlines()[-1])
            print_after_kill(run, killed_unix - beat["t_unix"] + beat["elapsed_s"] - options.warm_up_s)


def kill_halfway(options, router):
    time.sleep(options.warm_up_s + options.steady_s / 2)
    router.kill()
    return time.time()


def reuse_of(records, whole="prompt_tokens"):
    answered = [each for each in records if not each.error]
    return sum(each.cached_tokens for each in answered) / (sum(getattr(each, whole) for each in answered) or 1)


def figures_of(run):
    summary = run.summary
    failed = sum(bool(each.error) and not each.gave_up for each in run.records)
    return (
        f"{summary.turns:6}{failed:7}{summary.goodput_rps:11.2f}{reuse_of(run.records):8.1%}"
        f"{reuse_of(run.records, 'ideal_cached_tokens'):10.1%}{summary.waits.newcomers_waited:8}"
    )


def print_after_kill(run, killed_s):
    """By how many of its session's turns have been sent since."""
    under_way = {each.session_id for each in run.records if each.sent_s < killed_s}
    later = {}
    for record in sorted(run.records, key=lambda each: each.sent_s):
        if record.sent_s >= killed_s and record.session_id in under_way:
            later.setdefault(record.session_id, []).append(record)
    before = [each for each in run.records if each.sent_s < killed_s]
    print(f"  before the kill: {reuse_of(before, 'ideal_cached_tokens'):.1%} of ideal")
    for index, name in enumerate(("first", "second")):
        records = [turns[index] for turns in later.values() if len(turns) > index]
        print(
            f"  {len(records)} sessions' {name} turn after it: {reuse_of(records, 'ideal_cached_tokens'):.1%} of ideal"
        )


def main():
    options = parse_options()
    with tempfile.TemporaryDirectory() as folder:
        options.trace = Path(folder, "trace.jsonl")
        command = [*WARMTURN, "make-small-append-trace", f"--output={options.trace}", *TRACE_FLAGS]
        subprocess.run(command, capture_output=True, check=True)
        print(HEADING)
        if "reuse" in options.parts:
            for router_count in (1, 2, 3):
                replay(options, f"{router_count} router(s), 0.7 x capacity", 0.7, router_count)
            replay(options, "2 strangers, 0.7 x capacity", 0.7, 2, are_peers=False)
        if "overload" in options.parts:
            for router_count in (1, 2):
                replay(options, f"{router_count} router(s), 2 x capacity", 2, router_count)
        if "kill" in options.parts:
            replay(options, "2 routers, of which 1 is killed", 0.7, 2, kills=True)


if __name__ == "__main__":
    main()
