"""How the router holds up: a decision among 256 workers, and its memory under images, sessions and refusals.

python benchmarks/router_scale.py [decisions] [images] [sessions] [refusals]
"""

import asyncio
import base64
import gc
import json
import os
import random
import statistics
import sys
import time
from collections import Counter
from itertools import count
from pathlib import Path

import uvloop
from agent_traffic import AMPLE_TOKENS, MODEL, PATHS, TOKEN, Conversation, request_for
from router_cost import WARMTURN, new_client, router, start_mocks, take_turn, until_serving

from warmturn.gateway.prompts import TokenEstimator
from warmturn.routing.model import Outcome, Role, WorkerSpec
from warmturn.routing.router import Router
from warmturn.routing.settings import RoutingSettings
from warmturn.wire.apis import CHAT, Usage
from warmturn.wire.apis.prompts import PromptReader
from warmturn.wire.bodies import split_fields
from warmturn.wire.headers import NO_WAIT

WORKERS, LIVE_SESSIONS, SESSIONS, IMAGES = 256, 1024, 150_000, 200
REFUSED_SESSIONS, HELD_AT_ONCE = 100_000, 256
# The router remembers as many prefixes as its workers hold, so its memory follows this.
USUAL_CAPACITY_TOKENS = 650_000
# Of each mock, for a fleet that a few conversations fill.
SMALL_CAPACITY_TOKENS = 200_000
MOST_RESIDENTS = 50


def time_decisions(prefill_workers):
    """Prompts of 200 KB that share a system prompt, with every worker holding conversations and most of them busy."""
    roles = [Role.PREFILL] * prefill_workers + [Role.DECODE] * (WORKERS - prefill_workers)
    specs = [WorkerSpec(f"w{index}", role, USUAL_CAPACITY_TOKENS) for index, role in enumerate(roles)]
    core = Router(specs, RoutingSettings().config())
    reader = PromptReader()
    estimator = TokenEstimator()
    conversations = [Conversation("chat") for _ in range(LIVE_SESSIONS)]
    in_flight = []
    times_s = []
    # As the router does once it has started.
    gc.freeze()
    for _ in range(3):
        for number, conversation in enumerate(conversations):
            prompt = estimator.prompt_of(reader.read(CHAT, split_fields(conversation.next_body("now", 400))))
            started_s = time.perf_counter()
            turn = core.identify(prompt, str(number), 0.0)
            core.reserve(turn, 0.0)
            times_s.append(time.perf_counter() - started_s)
            core.note_first_token(turn, 0.0, is_timed=False)
            in_flight.append(turn)
            if len(in_flight) > WORKERS:
                core.release(in_flight[0], Outcome.OK, 0.0, Usage(in_flight[0].prompt.tokens, 50))
                core.finish(in_flight.pop(0), 0.0)
    quantiles_ms = [1e3 * each for each in statistics.quantiles(times_s, n=100)]
    print(f"{prefill_workers} of {WORKERS} for prefill: p50 {quantiles_ms[49]:.2f} ms, p99 {quantiles_ms[98]:.2f} ms")


def megabytes(process, field="VmRSS"):
    lines = Path(f"/proc/{process.pid}/status").read_text().splitlines()
    return next(int(line.split()[1]) for line in lines if line.startswith(field)) * 1024 / 1e6


async def send_images(url, process):
    """All at once, of 5 to 20 MB. Before that, one alone shows how long it stalls another stream."""
    noise = memoryview(base64.b64encode(os.urandom(16_000_000)))

    async def send(http, number, size):
        parts = [{"type": "image_url", "image_url": {"url": f"data:image/png;base64,{number:08}|"}}]
        parts.append({"type": "text", "text": request_for("paced", 300)})
        body = {"model": MODEL, "stream": True, "messages": [{"role": "user", "content": parts}]}
        head, tail = json.dumps(body).encode().split(b"|")

        async def pieces():
            yield head
            for start in range(0, size, 2**18):
                yield noise[start : min(size, start + 2**18)]
            yield tail

        length = {"Content-Length": str(len(head) + size + len(tail))}
        async with http.post(url + PATHS["chat"], data=pieces(), headers=length) as reply:
            return (await reply.read()).count(TOKEN) == 300

    async def longest_gap_s(http):
        body = Conversation("chat", 0).next_body("paced", 200)
        async with http.post(url + PATHS["chat"], data=body) as reply:
            times_s = [time.perf_counter() async for _ in reply.content.iter_any()]
        return max(map(float.__sub__, times_s[1:], times_s))

    async with new_client() as http:
        await until_serving(http, url, process)
        before = megabytes(process)
        watch = asyncio.create_task(longest_gap_s(http))
        await asyncio.sleep(0.3)
        await send(http, IMAGES, 15_000_000)
        print(f"Beside an image of 15 MB, the longest gap between tokens 10 ms apart is {1e3 * await watch:.0f} ms")
        sizes = random.Random(0).choices(range(5_000_000, 20_000_001), k=IMAGES)
        answered = sum(await asyncio.gather(*(send(http, *each) for each in enumerate(sizes))))
    await asyncio.sleep(10)
    peak, after = megabytes(process, "VmHWM"), megabytes(process)
    print(f"{answered} of {IMAGES} answered; {before:.0f} MB before, {peak:.0f} at the peak and {after:.0f} 10 s later")


async def send_sessions(url, process):
    """Every session is new, and every other one has no name."""
    numbers = count(1)

    async def send(http):
        while (number := next(numbers)) <= SESSIONS:
            conversation = Conversation("chat", 0)
            if number % 2:
                conversation.headers = {}
            await take_turn(http, url, conversation, "once", 1)
            if number % 25_000 == 0:
                print(f"{number:7} sessions: {megabytes(process):.0f} MB", flush=True)

    async with new_client() as http:
        await until_serving(http, url, process)
        await asyncio.gather(*(send(http) for _ in range(16)))


async def send_refused(url, process):
    """The fleet is kept full. Every session is new, every other one has no name, and none comes back.

    The first of them are held, until they have half of the router's places. The rest are refused at once.
    """
    numbers = count(1)
    statuses = Counter()

    async def first_status(http, conversation, extra_headers):
        # The gate keeps no room for a cache that takes no time to compute again.
        content = conversation.next_body("cold", 1)
        async with http.post(url + PATHS["chat"], data=content, headers=conversation.headers | extra_headers) as reply:
            await reply.read()
            return reply.status

    async def fill(http):
        residents = []
        while await first_status(http, newcomer := Conversation("chat"), {NO_WAIT: "true"}) == 200:
            residents.append(newcomer)
            if len(residents) > MOST_RESIDENTS:
                raise SystemExit("the gate never closed")
            # The gate keeps no room for sessions that never pause and go on.
            await asyncio.sleep(0.2)
            for _ in range(2):
                await take_turn(http, url, newcomer, "once", 1)
        return residents

    async def keep_working(http, residents):
        while True:
            await asyncio.sleep(1)
            for resident in residents:
                await take_turn(http, url, resident, "once", 1)

    async def send(http):
        while statuses[503] < REFUSED_SESSIONS:
            conversation = Conversation("chat", 0)
            if next(numbers) % 2:
                conversation.headers = {}
            status = await first_status(http, conversation, {})
            statuses[status] += 1
            if status == 503 and statuses[503] % (REFUSED_SESSIONS // 10) == 0:
                print(f"{statuses[503]:7} refused: {megabytes(process):.0f} MB", flush=True)

    async with new_client() as http:
        await until_serving(http, url, process)
        residents = await fill(http)
        print(f"{len(residents)} sessions fill the fleet: {megabytes(process):.0f} MB")
        working = asyncio.create_task(keep_working(http, residents))
        senders = [asyncio.create_task(send(http)) for _ in range(HELD_AT_ONCE + 16)]
        finished, _ = await asyncio.wait([working, *senders], return_when=asyncio.FIRST_COMPLETED)
        for task in (working, *senders):
            task.cancel()
        finished.pop().result()
    print(f"Answers by status: {dict(statuses)}")


def main():
    parts = {
        "images": (send_images, AMPLE_TOKENS, []),
        "sessions": (send_sessions, USUAL_CAPACITY_TOKENS, []),
        "refusals": (send_refused, SMALL_CAPACITY_TOKENS, [f"--max-concurrent-requests={2 * HELD_AT_ONCE}"]),
    }
    known = ["decisions", *parts]
    chosen = sys.argv[1:] or known
    if not set(chosen) <= set(known):
        sys.exit(f"the parts are {', '.join(known)}")
    if "decisions" in chosen:
        for prefill_workers in (0, 64):
            time_decisions(prefill_workers)
    for name, (send, capacity_tokens, flags) in parts.items():
        if name in chosen:
            with router("warmturn", WARMTURN, start_mocks(capacity_tokens), flags) as (url, process):
                uvloop.run(send(url, process))


if __name__ == "__main__":
    main()
