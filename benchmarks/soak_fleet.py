"""The soak's routers and workers, as processes that can be started, killed and asked."""

import asyncio
import math
import os
import secrets
import subprocess
import sys
import time
from contextlib import suppress
from dataclasses import dataclass
from itertools import count

import aiohttp

from warmturn.common.network import LOOPBACK, free_port, url_of

# Each one's workers, by role.
MODELS = {"disaggregated": ("decode", "decode", "prefill"), "colocated": ("direct", "direct")}
ROUTERS = 2
WORKER_FLAGS = ["--device=cpu", "--dtype=float32", "--kv-cache-bytes=1MiB", "--host-cache-bytes=4MiB"]
ROUTER_FLAGS = ["--policy=default", "--kvcache-direct-max-uncached-tokens=64"]
HANG_S = 120
POLL_S = 0.1


class Hang(Exception):
    pass


async def until(awaited, condition, limit_s=HANG_S):
    with suppress(TimeoutError):
        async with asyncio.timeout(limit_s):
            while True:
                with suppress(aiohttp.ClientError):
                    if await condition():
                        return
                await asyncio.sleep(POLL_S)
    raise Hang(awaited)


@dataclass(eq=False)
class Member:
    name: str
    process: subprocess.Popen
    port: int
    # A router has neither.
    model: str | None = None
    role: str | None = None
    was_killed: bool = False
    was_stopped: bool = False

    @property
    def url(self):
        return url_of(LOOPBACK, self.port)


class SoakedFleet:
    def __init__(self, http, models_folder, logs):
        # Those that clients are sent to.
        self.routers = []
        # Those that the routers should list.
        self.workers = []
        # With those that have ended.
        self.members = []
        self.last_kill_s = -math.inf
        self._http = http
        self._models_folder = models_folder
        self._logs = logs
        self._admin_key = secrets.token_hex()
        self._router_ports = [free_port() for _ in range(ROUTERS)]
        self._numbers = count()
        for model, roles in MODELS.items():
            self.workers += [self.start_worker(model, role, free_port()) for role in roles]

    @property
    def survivors(self):
        return {"router": self.routers[0], "worker": self.workers[0]}

    def close(self):
        for member in self.members:
            member.process.kill()
            member.process.wait()

    def start_worker(self, model, role, port):
        words = ["worker", f"--model-path={self._models_folder / model}", f"--served-model-name={model}"]
        name, process = self._start(f"{model}-{role}", [*words, *WORKER_FLAGS], port)
        self.members.append(Member(name, process, port, model, role))
        return self.members[-1]

    async def start_routers(self):
        for worker in self.workers:
            await self.until_answers(worker, "/health")
        for port in self._router_ports:
            await self.start_router(port)

    async def start_router(self, port):
        words = ["route", *ROUTER_FLAGS]
        words += [f"--{worker.role}-url={worker.url}" for worker in self.workers]
        words += [f"--peer-url={url_of(LOOPBACK, each)}" for each in self._router_ports]
        router = Member(*self._start("router", words, port), port)
        self.members.append(router)
        await self.until_answers(router, "/readyz")
        self.routers.append(router)

    async def kill(self, member):
        member.was_killed = True
        self.last_kill_s = time.monotonic()
        member.process.kill()
        await asyncio.to_thread(member.process.wait)

    async def stop(self, member):
        async def has_ended():
            return member.process.poll() is not None

        member.was_stopped = True
        member.process.terminate()
        await until(f"{member.name} ends", has_ended)

    async def call(self, member, path, method="GET", body=None):
        headers = {"Authorization": f"Bearer {self._admin_key}"}
        async with self._http.request(method, member.url + path, json=body, headers=headers) as reply:
            reply.raise_for_status()
            return await (reply.json() if reply.content_type == "application/json" else reply.text())

    async def listed_by(self, router):
        """By URL, since each router has its own names."""
        return {entry["url"]: entry for entry in (await self.call(router, "/workers"))["workers"]}

    async def until_answers(self, member, path):
        async def answers():
            if member.process.poll() is not None:
                raise Hang(f"{member.name} answers, but it has exited")
            await self.call(member, path)
            return True

        await until(f"{member.name} answers", answers)

    async def until_listed(self, worker, state):
        """By every router. With a state of None, until none lists it."""

        async def all_agree():
            lists = [await self.listed_by(router) for router in self.routers]
            return all(each.get(worker.url, {}).get("state") == state for each in lists)

        await until(f"{worker.name} is {state or 'removed'}", all_agree)

    def _start(self, kind, words, port):
        name = f"{kind}-{next(self._numbers)}"
        # There are more workers than cores.
        environment = os.environ | {"WARMTURN_ADMIN_KEY": self._admin_key, "OMP_NUM_THREADS": "1"}
        command = [sys.executable, "-m", "warmturn", *words, f"--port={port}"]
        with (self._logs / f"{name}.log").open("w") as log:
            return name, subprocess.Popen(command, stdout=log, stderr=log, env=environment)
