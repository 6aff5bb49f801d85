"""The router's own routes: health, models, metrics, and managing workers."""

import asyncio
import time
from collections.abc import Iterator
from typing import Annotated

import aiohttp
import msgspec
import prometheus_client
from aiohttp import web

from warmturn import __version__, httpd
from warmturn.common.errors import UsageError
from warmturn.common.network import require_url
from warmturn.gateway.auth import FLUSH_PATHS, METRICS_PATH, may_see_teams
from warmturn.gateway.dialects.base import ServerAddress
from warmturn.gateway.limits import Limits
from warmturn.gateway.metrics import Metrics
from warmturn.gateway.settings import Keys, server_url
from warmturn.gateway.worker_registry import WorkerRegistry
from warmturn.gateway.worker_server import GRACE_S, WorkerServer
from warmturn.routing.model import Role
from warmturn.wire.bodies import decode_body, decode_or_none
from warmturn.wire.errors import ApiError
from warmturn.wire.info import ModelCard, ModelList, WorkerEntry, WorkerList
from warmturn.wire.kv import Port

_FLUSH_TIMEOUT_S = 60.0
_LONGEST_GRACE_S = 86_400


class _NewWorker(msgspec.Struct, forbid_unknown_fields=True):
    url: Annotated[str, msgspec.Meta(max_length=2048)]
    role: Role = Role.DIRECT
    bootstrap_port: Port | None = None
    host_tier_port: Port | None = None


class _FlushReply(msgspec.Struct):
    success: bool = True


class AdminApi:
    def __init__(self, registry: WorkerRegistry, limits: Limits, metrics: Metrics, keys: Keys) -> None:
        self._registry = registry
        self._limits = limits
        self._metrics = metrics
        self._keys = keys

    def routes(self) -> list[web.RouteDef]:
        return [
            web.get("/livez", self._liveness),
            web.get("/readyz", self._readiness),
            web.get("/health", self._readiness),
            web.get("/v1/models", self._models),
            web.get("/v1/models/{id:.+}", self._model),
            web.get(METRICS_PATH, self._prometheus),
            web.get("/workers", self._list),
            web.post("/workers", self._add),
            web.post("/workers/{name}/drain", self._drain),
            web.post("/workers/{name}/undrain", self._undrain),
            web.delete("/workers/{name}", self._remove),
            *(web.post(path, self._flush) for path in FLUSH_PATHS),
        ]

    async def _liveness(self, request: web.Request) -> web.Response:
        """A restart would bring no worker back, and would cut a drain short."""
        return httpd.json_response({"status": "ok"})

    async def _readiness(self, request: web.Request) -> web.Response:
        """One model's outage must not take the others' router away."""
        if self._limits.is_draining:
            return httpd.json_response({"status": "draining"}, 503)
        if not any(pool.can_serve for pool in self._registry.pools):
            return httpd.json_response({"status": "no worker"}, 503)
        return httpd.json_response({"status": "ok"})

    async def _models(self, request: web.Request) -> web.Response:
        return httpd.json_response(ModelList(list(self._cards().values()), warmturn_router=__version__))

    async def _model(self, request: web.Request) -> web.Response:
        name = request.match_info["id"]
        cards = self._cards()
        pools = self._registry.pools
        if name not in cards:
            name = pools.alias_target(name) or name
        if name not in cards:
            raise pools.not_served(name)
        return httpd.json_response(cards[name])

    def _cards(self) -> dict[str, ModelCard]:
        """A name that models share has the card of the one that answers to it."""
        pools = self._registry.pools
        return {card.id: card for pool in pools for card in pool.cards() if pools.named(card.id) is pool}

    async def _prometheus(self, request: web.Request) -> web.Response:
        page = prometheus_client.generate_latest(self._metrics.collectors)
        if may_see_teams(request, self._keys):
            page += prometheus_client.generate_latest(self._metrics.teams)
        return web.Response(body=page, headers={"Content-Type": prometheus_client.CONTENT_TYPE_LATEST})

    async def _list(self, request: web.Request) -> web.Response:
        return self._entries(*self._registry.servers.values())

    async def _add(self, request: web.Request) -> web.Response:
        new = decode_body(await request.read(), _NewWorker)
        try:
            require_url(new.url)
            address = ServerAddress(new.role, server_url(new.url), new.bootstrap_port, new.host_tier_port)
            return self._entries(await self._registry.add(address))
        except UsageError as error:
            raise ApiError(str(error), param="url") from error

    async def _drain(self, request: web.Request) -> web.Response:
        server = self._named_in(request)
        self._registry.drain(server, _grace_in(request))
        return self._entries(server)

    async def _undrain(self, request: web.Request) -> web.Response:
        server = self._named_in(request)
        if server.is_leaving:
            raise ApiError(f"{server.name} is being removed; add it again once it has gone", status=409)
        if server.is_draining:
            self._registry.undrain(server)
        return self._entries(server)

    async def _remove(self, request: web.Request) -> web.Response:
        server = self._named_in(request)
        at_once = request.query.get("force", "").lower() in ("1", "true")
        self._registry.remove(server, "an operator asked for that", at_once, _grace_in(request))
        return self._entries(server, status=202)

    async def _flush(self, request: web.Request) -> web.Response:
        servers = list(self._registry.servers.values())
        causes = await asyncio.gather(*map(self._flush_server, servers))
        failed = {server.name: cause for server, cause in zip(servers, causes, strict=True) if cause}
        return httpd.json_response({"success": not failed, "failed": failed}, 502 if failed else 200)

    async def _flush_server(self, server: WorkerServer) -> str | None:
        """Returns why its cache was not emptied."""
        if not server.workers:
            return server.trouble
        dialect = server.workers[0].dialect
        try:
            async with (
                asyncio.timeout(_FLUSH_TIMEOUT_S),
                self._registry.http.post(server.address.url + dialect.flush_path, allow_redirects=False) as reply,
            ):
                result = decode_or_none(await reply.read(), _FlushReply) or _FlushReply()
        except (aiohttp.ClientError, TimeoutError):
            return "it does not answer"
        if reply.status == 404:
            return "it has no such route: start vLLM with VLLM_SERVER_DEV_MODE=1"
        if reply.status not in (200, 400):
            return f"it answers {reply.status}"
        if reply.status == 400 or not result.success:
            return "its cache is in use"
        for name in server.worker_names:
            server.router.note_emptied(name)
        return None

    def _named_in(self, request: web.Request) -> WorkerServer:
        name = request.match_info["name"]
        if name not in self._registry.servers:
            raise ApiError(f"No server is named {name}; a rank leaves with its server", status=404)
        return self._registry.servers[name]

    def _entries(self, *servers: WorkerServer, status: int = 200) -> web.Response:
        routers = [pool.router for pool in self._registry.pools]
        indices = {name: index for each in routers for index, name in enumerate(each.workers.answering_names())}
        passed_over = {name for each in routers for name in each.passed_over(time.monotonic())}
        entries = [entry for server in servers for entry in _entries_of(server, indices, passed_over)]
        return httpd.json_response(WorkerList(entries), status)


def _entries_of(server: WorkerServer, indices: dict[str, int], passed_over: set[str]) -> Iterator[WorkerEntry]:
    """One for each rank, or one for a server that has yet to say which it has."""
    address = server.address
    if not server.workers:
        yield WorkerEntry(
            name=server.name,
            role=address.role,
            url=address.url,
            requests_in_flight=0,
            profile=None,
            state=server.state,
            trouble=server.why_down,
        )
    for worker in server.workers:
        name = worker.spec.name
        state, trouble = server.standing_of(name, passed_over)
        yield WorkerEntry(
            name=name,
            role=address.role,
            url=address.url,
            requests_in_flight=max(server.router.loads[name].requests, server.awaited_reads),
            profile=worker.card.warmturn,
            target_index=indices.get(name),
            state=state,
            trouble=trouble,
            model=worker.card.id,
            sessions_to_move=sum(1 for _ in server.left_to_move(name)),
            sessions_moved=server.moved_from(name),
        )


def _grace_in(request: web.Request) -> float:
    seconds = Annotated[float, msgspec.Meta(ge=0, le=_LONGEST_GRACE_S)]
    try:
        return float(msgspec.convert(request.query.get("grace_s", GRACE_S), seconds, strict=False))
    except msgspec.ValidationError as error:
        raise ApiError(f"grace_s is a number of seconds, from 0 to {_LONGEST_GRACE_S}", param="grace_s") from error
