"""What the soak does to its fleet, one thing after another: kills of workers and routers, and rollouts."""

import asyncio
import random
import time
from functools import partial
from itertools import cycle

from soak_checks import ROUTERS_KILLED, WORKERS_KILLED, WORKERS_ROLLED, leaked_pages
from soak_fleet import MODELS

from warmturn.common.network import free_port

REST_S = 10
ROUTER_ABSENCE_S = 5


class Faults:
    def __init__(self, fleet, outcomes):
        self._fleet = fleet
        self._outcomes = outcomes

    async def run(self, duration_s):
        """The fleet is whole again when it returns."""
        end_s = time.monotonic() + duration_s
        disaggregated, colocated = (partial(self._roll_out, model) for model in MODELS)
        faults = cycle([colocated, self._kill_router, self._kill_worker, disaggregated])
        await asyncio.sleep(REST_S)
        while time.monotonic() < end_s:
            await next(faults)()
            await asyncio.sleep(REST_S)

    async def _kill_worker(self):
        """It comes back at its address, and no router is told."""
        fleet = self._fleet
        old = random.choice(self._mortal(fleet.workers))
        _say(f"Killing {old.name}")
        await fleet.kill(old)
        self._outcomes[WORKERS_KILLED] += 1
        new = fleet.start_worker(old.model, old.role, old.port)
        fleet.workers[fleet.workers.index(old)] = new
        await fleet.until_answers(new, "/health")
        await fleet.until_listed(new, "up")

    async def _kill_router(self):
        fleet = self._fleet
        router = random.choice(self._mortal(fleet.routers))
        _say(f"Killing {router.name}")
        fleet.routers.remove(router)
        await fleet.kill(router)
        self._outcomes[ROUTERS_KILLED] += 1
        await asyncio.sleep(ROUTER_ABSENCE_S)
        await fleet.start_router(router.port)

    async def _roll_out(self, model):
        for old in self._mortal(self._fleet.workers):
            if old.model == model:
                _say(f"Replacing {old.name}")
                await self._add_one_like(old)
                await self._remove(old)
                self._outcomes[WORKERS_ROLLED] += 1

    async def _add_one_like(self, old):
        fleet = self._fleet
        new = fleet.start_worker(old.model, old.role, free_port())
        await fleet.until_answers(new, "/health")
        fleet.workers.append(new)
        for router in fleet.routers:
            await fleet.call(router, "/workers", "POST", {"url": new.url, "role": new.role})
        await fleet.until_listed(new, "up")

    async def _remove(self, worker):
        fleet = self._fleet
        fleet.workers.remove(worker)
        for router in fleet.routers:
            entry = (await fleet.listed_by(router))[worker.url]
            await fleet.call(router, f"/workers/{entry['name']}", "DELETE")
        await fleet.until_listed(worker, None)
        # Its leaks would end with it.
        self._outcomes.update(await leaked_pages(fleet, worker))
        await fleet.stop(worker)

    def _mortal(self, members):
        return [each for each in members if each not in self._fleet.survivors.values()]


def _say(text):
    """With the time, by which to find it in the logs."""
    print(time.strftime("%X"), text, flush=True)
