"""Routes that generate nothing: health, models, metrics, and managing workers."""

import asyncio
from contextlib import suppress
from typing import Annotated

import aiohttp
import msgspec
import prometheus_client
from aiohttp import web
from msgspec.structs import replace

from warmturn import __version__, httpd
from warmturn.common.errors import UsageError
from warmturn.common.network import require_url
from warmturn.gateway.apis import MESSAGES
from warmturn.gateway.dialects.base import ServerAddress
from warmturn.gateway.door import Door
from warmturn.gateway.member import Server
from warmturn.gateway.metrics import Metrics
from warmturn.gateway.pool import Pool
from warmturn.routing.model import Role
from warmturn.routing.router import Router
from warmturn.wire.bodies import decode_body
from warmturn.wire.errors import ApiError
from warmturn.wire.info import ModelList, WorkerEntry, WorkerList
from warmturn.wire.kv import Port

_COUNT_TIMEOUT_S = 30


class _NewWorker(msgspec.Struct, forbid_unknown_fields=True):
    url: Annotated[str, msgspec.Meta(max_length=2048)]
    role: Role = Role.DIRECT
    bootstrap_port: Port | None = None
    host_tier_port: Port | None = None


class AdminApi:
    def __init__(self, router: Router, pool: Pool, door: Door, metrics: Metrics) -> None:
        self._router = router
        self._pool = pool
        self._door = door
        self._metrics = metrics

    def routes(self) -> list[web.RouteDef]:
        return [
            web.get("/health", self._health),
            web.get("/v1/models", self._models),
            web.post(f"{MESSAGES.path}/count_tokens", self._count_tokens),
            web.get("/metrics", self._prometheus),
            web.get("/workers", self._list),
            web.post("/workers", self._add),
            web.post("/workers/{name}/drain", self._drain),
            web.delete("/workers/{name}", self._remove),
        ]

    async def _health(self, request: web.Request) -> web.Response:
        status = "draining" if self._door.is_draining else "ok" if self._router.roster.usable()[1] else "no worker"
        return httpd.json_response({"status": status}, 200 if status == "ok" else 503)

    async def _models(self, request: web.Request) -> web.Response:
        servers = [each for each in self._pool.servers.values() if not each.trouble] or self._pool.servers.values()
        cards = [worker.card for server in servers for worker in server.workers]
        shortest = min(filter(None, (card.max_model_len for card in cards)), default=None)
        listed = [replace(each, max_model_len=shortest) for each in cards[:1]]
        return httpd.json_response(ModelList(listed, warmturn_router=__version__))

    async def _count_tokens(self, request: web.Request) -> web.Response:
        """It computes nothing, so any worker will do."""
        body, (_, answerers) = await request.read(), self._router.roster.usable()
        for spec in answerers:
            url, json = self._pool.workers[spec.name].url + request.path, {"Content-Type": "application/json"}
            with suppress(aiohttp.ClientError, TimeoutError):
                async with (
                    asyncio.timeout(_COUNT_TIMEOUT_S),
                    self._pool.http.post(url, data=body, headers=json, allow_redirects=False) as reply,
                ):
                    return web.Response(body=await reply.read(), status=reply.status, content_type=reply.content_type)
        raise ApiError("No worker is up to count tokens", status=503)

    async def _prometheus(self, request: web.Request) -> web.Response:
        content_type = {"Content-Type": prometheus_client.CONTENT_TYPE_LATEST}
        return web.Response(body=prometheus_client.generate_latest(self._metrics.registry), headers=content_type)

    async def _list(self, request: web.Request) -> web.Response:
        return self._entries(*self._pool.servers.values())

    async def _add(self, request: web.Request) -> web.Response:
        new = decode_body(await request.read(), _NewWorker)
        try:
            require_url(new.url)
            address = ServerAddress(new.role, new.url.rstrip("/"), new.bootstrap_port, new.host_tier_port)
            return self._entries(await self._pool.add(address))
        except UsageError as error:
            raise ApiError(str(error), param="url") from error

    async def _drain(self, request: web.Request) -> web.Response:
        server = self._named_in(request)
        server.drain()
        return self._entries(server)

    async def _remove(self, request: web.Request) -> web.Response:
        server = self._named_in(request)
        self._pool.remove(server, at_once=request.query.get("force", "").lower() in ("1", "true"))
        return self._entries(server, status=202)

    def _named_in(self, request: web.Request) -> Server:
        name = request.match_info["name"]
        if name not in self._pool.servers:
            raise ApiError(f"No server is named {name}; a rank leaves with its server", status=404)
        return self._pool.servers[name]

    def _entries(self, *servers: Server, status: int = 200) -> web.Response:
        indices = {name: index for index, name in enumerate(self._router.roster.answering_names())}
        entries = []
        for server in servers:
            address = server.address
            entry = WorkerEntry(server.name, address.role, address.url, 0, None, None, server.state, server.trouble)
            ranks = [
                replace(
                    entry,
                    name=worker.spec.name,
                    requests_in_flight=max(self._router.loads[worker.spec.name].requests, server.awaited_reads),
                    profile=worker.card.warmturn,
                    target_index=indices.get(worker.spec.name),
                )
                for worker in server.workers
            ]
            entries += ranks or [entry]
        return httpd.json_response(WorkerList(entries), status)
