"""Around a router under test."""

import asyncio
from types import SimpleNamespace

from aiohttp import web
from support.http import call, eventually
from support.mocks import fixed


def mock_worker(host, like, handler):
    """Introduces itself as the real worker `like` does, and is always healthy."""
    models = call(f"{like.url}/v1/models").json

    async def introduce(request):
        return web.json_response(models)

    unserved = dict.fromkeys(("/server_info", "/kv/sessions"), fixed("", 404))
    return host.mock({"/v1/models": introduce, "/health": introduce, **unserved, "/{path:.*}": handler})


def gauges(router):
    lines = call(f"{router.url}/metrics").content.decode().splitlines()
    return {name: float(value) for name, value in (line.rsplit(" ", 1) for line in lines if line[0] != "#")}


def assert_idle(router):
    def is_idle():
        in_flight = ("warmturn_worker_requests", "warmturn_open_requests")
        return not any(value for name, value in gauges(router).items() if name.startswith(in_flight))

    def loads():
        return [load for pool in router.registry.pools for load in pool.router.loads.values()]

    eventually(is_idle)
    # A peer's part of the load goes with its next report.
    eventually(lambda: not any(load.queued_prefill_tokens or load.context_tokens for load in loads()))
    assert router.limits.usual_bodies.taken == router.limits.large_bodies.taken == 0


ADMIN = {"Authorization": "Bearer admin"}


def states(url, headers=ADMIN):
    return {worker["name"]: worker["state"] for worker in call(f"{url}/workers", None, headers).json["workers"]}


def worker_of(reply):
    return reply.headers["x-warmturn-worker"]


def engine(host, name, reply=None, delay_s=0.0, status=200, pages=None):
    """A server that notes what it is sent, and which requests were hung up on."""
    seen = SimpleNamespace(bodies=[], headers=[], cancelled=0)

    async def generate(request):
        seen.bodies.append(await request.json())
        seen.headers.append(request.headers)
        try:
            await asyncio.sleep(delay_s)
        except asyncio.CancelledError:
            seen.cancelled += 1
            raise
        return web.json_response(reply or {}, status=status)

    routes = {
        "/v1/models": fixed({"data": [{"id": "m", "owned_by": name}]}),
        "/health": fixed(""),
        "/metrics": fixed(""),
        "/kv_event_sources": fixed({}),
    }
    hosted = host.mock(routes | (pages or {}) | {"/{path:.*}": generate})
    seen.url, seen.stop = hosted.url, hosted.stop
    return seen


def sglang(host, mode, dp_size=1, info=None, pages=None, **options):
    info = {"disaggregation_mode": mode, "dp_size": dp_size, "disaggregation_bootstrap_port": 9001} | (info or {})
    return engine(host, "sglang", pages={"/server_info": fixed(info)} | (pages or {}), **options)
