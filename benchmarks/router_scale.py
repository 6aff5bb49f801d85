"""How the router holds up: a decision among 256 workers, and its process's memory over 150,000 sessions.

python benchmarks/router_scale.py
"""

import asyncio
import json
import multiprocessing
import statistics
import sys
import time
from itertools import count

import aiohttp
import uvloop
from router_cost import ask, body, conversations, router, run_mocks

from warmturn.common.network import listen, port_of
from warmturn.gateway.prompts import prompt_of
from warmturn.routing.model import Role, WorkerSpec
from warmturn.routing.router import Router
from warmturn.routing.settings import RoutingSettings
from warmturn.wire.bodies import split_fields

WORKERS, LIVE_SESSIONS, SESSIONS = 256, 1024, 150_000


def time_decisions(prefill_workers):
    """Prompts of 200 KB that share a system prompt, with every worker holding sessions and most of them busy."""
    roles = [Role.PREFILL] * prefill_workers + [Role.DECODE] * (WORKERS - prefill_workers)
    core = Router([WorkerSpec(f"w{index}", role, 650_000) for index, role in enumerate(roles)], RoutingSettings())
    system, *history = conversations()[0]
    in_flight, times_s = [], []
    for turn in range(3):
        for number in range(LIVE_SESSIONS):
            messages = [system, {"role": "user", "content": str(number)}, *history[: 71 + 2 * turn * (1 + number % 2)]]
            prompt = prompt_of(split_fields(json.dumps({"messages": messages}).encode()))
            started_s = time.perf_counter()
            in_flight.append(core.route(prompt, str(number), 0.0))
            times_s.append(time.perf_counter() - started_s)
            if in_flight[-1].prefill_worker:
                core.prefilled(in_flight[-1], 0.0)
            core.started(in_flight[-1], 0.0, is_timely=False)
            if len(in_flight) > WORKERS:
                core.finished(in_flight.pop(0), 0.0, 400)
    quantiles_ms = [1e3 * each for each in statistics.quantiles(times_s, n=100)]
    print(f"{prefill_workers} of {WORKERS} for prefill: p50 {quantiles_ms[49]:.2f} ms, p99 {quantiles_ms[98]:.2f} ms")


async def watch_memory(url, process):
    """Every session is new, and every other one has no name."""
    numbers = count(1)

    async def send(http):
        while (number := next(numbers)) <= SESSIONS:
            http.headers.update({"x-session-id": str(number) if number % 2 else ""})
            await ask(http, url, body([{"role": "user", "content": f"{number} " * 300}], "once", 1))
            if number % 25_000 == 0:
                print(f"{number:7} sessions: {process.memory_info().rss / 1e6:.0f} MB")

    async def connection():
        async with aiohttp.ClientSession() as http:
            await send(http)

    while not any(each.status == "LISTEN" for each in process.net_connections()):  # noqa: ASYNC110
        await asyncio.sleep(0.2)
    await asyncio.gather(*(connection() for _ in range(16)))


def main():
    for prefill_workers in (0, 64):
        time_decisions(prefill_workers)
    listeners = [listen("127.0.0.1", 0) for _ in range(2)]
    multiprocessing.get_context("fork").Process(target=run_mocks, args=(listeners,), daemon=True).start()
    workers = [f"http://127.0.0.1:{port_of(each)}" for each in listeners]
    with router("warmturn", [sys.executable, "-m", "warmturn"], workers) as (url, process):
        uvloop.run(watch_memory(url, process))


if __name__ == "__main__":
    main()
