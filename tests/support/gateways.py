"""Around a router under test."""

from aiohttp import web
from support.http import call, eventually

from warmturn.routing.router import WorkerLoad


def mock_worker(host, like, handler):
    """Introduces itself as the real worker `like` does, and is always healthy."""
    models = call(f"{like.url}/v1/models").json

    async def introduce(request):
        return web.json_response(models)

    return host.mock({"/v1/models": introduce, "/health": introduce, "/{path:.*}": handler})


def assert_idle(router):
    eventually(lambda: all(load == WorkerLoad() for load in router.core.loads.values()) and not router.door.open_count)


def states(url, headers=None):
    return {worker["name"]: worker["state"] for worker in call(f"{url}/workers", None, headers).json["workers"]}


def worker_of(reply):
    return reply.headers["x-warmturn-worker"]
