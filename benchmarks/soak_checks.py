"""What the soak judges, apart from answers. Each check gives counts, and one that begins with a capital must be 0."""

import asyncio
import re
from collections import Counter
from contextlib import suppress

import psutil
from prometheus_client.parser import text_string_to_metric_families
from soak_fleet import ROUTERS, Hang, until

MOST_GROWTH_MB = 20
SAMPLE_INTERVAL_S = 5
# A lease on a reader that was killed has to run out.
SETTLING_S = 35

WORKERS_KILLED, ROUTERS_KILLED, WORKERS_ROLLED = "workers killed", "routers killed", "workers replaced in rollouts"
SESSIONS_MOVED, FORWARDED = "sessions moved off those", "turns that the surviving router sent on"
MUST_HAPPEN = [
    *(f"right, disaggregated, {route}" for route in ("direct", "move", "prefill")),
    "right, colocated, direct",
    "disconnected",
    WORKERS_KILLED,
    ROUTERS_KILLED,
    WORKERS_ROLLED,
    SESSIONS_MOVED,
    FORWARDED,
]


def is_amiss(outcomes):
    return any(count and outcome[0].isupper() for outcome, count in outcomes.items())


def never_tried(outcomes):
    """A run proves nothing about what it did not do."""
    return Counter(f"MISSING: {outcome}" for outcome in MUST_HAPPEN if not outcomes[outcome])


def found_in(logs):
    text = "".join(path.read_text(errors="replace") for path in logs.glob("*.log"))
    moved = sum(map(int, re.findall(r"is removed: .*; (\d+) sessions moved", text)))
    return {SESSIONS_MOVED: moved, "TRACEBACKS in the logs": text.count("Traceback (most recent call last)")}


class MemoryWatch:
    def __init__(self, members):
        self._processes = {name: psutil.Process(member.process.pid) for name, member in members.items()}
        self._sizes_mb = {name: [] for name in members}

    async def run(self):
        while True:
            self.sample()
            await asyncio.sleep(SAMPLE_INTERVAL_S)

    def sample(self):
        for name, process in self._processes.items():
            with suppress(psutil.NoSuchProcess):
                self._sizes_mb[name].append(process.memory_info().rss / 1e6)

    def judge(self):
        grown = 0
        for name, sizes in self._sizes_mb.items():
            settled_mb, later_mb, last_mb = (sizes[(len(sizes) - 1) * third // 3] for third in (1, 2, 3))
            print(f"After each third of the run the {name} holds {settled_mb:.1f}, {later_mb:.1f} and {last_mb:.1f} MB")
            grown += last_mb - settled_mb > MOST_GROWTH_MB
        return {"GROWN processes": grown}


async def leaked_pages(fleet, worker):
    """Of a worker that gets no more turns."""

    async def pages_in_use():
        state = await fleet.call(worker, "/server_info")
        return sum(pages["total"] - pages["free"] - pages["cached"] for pages in (state["pages"], state["host_pages"]))

    return {"LEAKED pages": await _once_settled(pages_in_use)}


async def left_behind(fleet):
    """Once the clients have stopped."""
    ended = [each for each in fleet.members if each.process.poll() is not None]
    found = Counter(f"DIED: {each.name}" for each in ended if not (each.was_killed or each.was_stopped))
    if found:
        return found
    for worker in fleet.workers:
        found.update(await leaked_pages(fleet, worker))
    for router in fleet.routers:
        found.update(await _left_in_router(fleet, router))
    found[FORWARDED] = await _metric(fleet, fleet.survivors["router"], "warmturn_forwarded_total")
    return found


async def _left_in_router(fleet, router):
    async def open_turns():
        entries = (await fleet.listed_by(router)).values()
        in_flight = sum(entry["requests_in_flight"] for entry in entries)
        return max(in_flight, await _metric(fleet, router, "warmturn_open_requests"))

    async def misjudged_members():
        listed = {(url, entry["state"]) for url, entry in (await fleet.listed_by(router)).items()}
        running = {(worker.url, "up") for worker in fleet.workers}
        return len(dict(listed ^ running)) + ROUTERS - await _metric(fleet, router, "warmturn_routers_up")

    return {
        "STUCK turns": await _once_settled(open_turns),
        "MISJUDGED workers and peers": await _once_settled(misjudged_members),
    }


async def _metric(fleet, router, name):
    """Summed over its labels."""
    families = text_string_to_metric_families(await fleet.call(router, "/metrics"))
    values = [sample.value for family in families for sample in family.samples if sample.name == name]
    if not values:
        raise LookupError(f"{router.name} has no metric {name}")
    return int(sum(values))


async def _once_settled(count):
    async def is_zero():
        return not await count()

    try:
        await until("it is 0", is_zero, SETTLING_S)
    except Hang:
        return await count()
    return 0
