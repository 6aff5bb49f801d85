"""One router process."""

import logging
import socket
from collections.abc import AsyncIterator
from contextlib import asynccontextmanager

import aiohttp
import msgspec
import prometheus_client
import uvloop
from aiohttp import web

from warmturn import httpd
from warmturn.common.errors import require
from warmturn.common.network import listen, port_of, url_of
from warmturn.gateway.metrics import Metrics
from warmturn.gateway.relay import Relay
from warmturn.gateway.settings import GatewaySettings
from warmturn.gateway.workers import Upstream, meet_workers
from warmturn.routing.router import Router
from warmturn.routing.settings import Mechanism, RoutingSettings
from warmturn.wire.info import ModelList, WorkerEntry, WorkerList

log = logging.getLogger(__name__)

_GENERATION_PATHS = ("/v1/completions", "/v1/chat/completions", "/generate")
# An answer may take as long as it likes. The client's own patience ends it.
_UPSTREAM_TIMEOUT = aiohttp.ClientTimeout(total=None, sock_connect=10)


def run_gateway(settings: GatewaySettings, routing: RoutingSettings) -> None:
    listener = listen(settings.host, settings.port)

    async def serve() -> None:
        async with serving_gateway(settings, routing, listener):
            log.info("routing %s at %s", routing.only_mechanism(), url_of(settings.host, port_of(listener)))
            await httpd.until_signalled()

    uvloop.run(serve())


@asynccontextmanager
async def serving_gateway(
    settings: GatewaySettings, routing: RoutingSettings, listener: socket.socket
) -> AsyncIterator[Router]:
    mechanism = routing.only_mechanism()
    async with aiohttp.ClientSession(connector=aiohttp.TCPConnector(limit=0), timeout=_UPSTREAM_TIMEOUT) as http:
        workers = await meet_workers(settings, http)
        fingerprints = {each.card.warmturn.fingerprint for each in workers.values() if each.card.warmturn}
        require(
            len(fingerprints) == 1 or mechanism is Mechanism.PD_COLO,
            f"{mechanism} moves KV between the workers, and their weights or data types differ",
        )
        specs = [upstream.spec for upstream in workers.values()]
        router = Router(specs, mechanism, routing.policy, routing.direct_max_uncached_tokens())
        metrics = Metrics(router)
        relay = Relay(router, workers, http, metrics)
        app = httpd.new_app()
        app.add_routes([web.post(path, relay.handle) for path in _GENERATION_PATHS])
        app.add_routes(_status_routes(router, list(workers.values()), metrics))
        async with httpd.serving(app, listener):
            yield router


def _status_routes(router: Router, workers: list[Upstream], metrics: Metrics) -> list[web.RouteDef]:
    async def health(request: web.Request) -> web.Response:
        return httpd.json_response({"status": "ok"})

    async def models(request: web.Request) -> web.Response:
        shortest = min(upstream.card.max_model_len or 0 for upstream in workers)
        return httpd.json_response(ModelList([msgspec.structs.replace(workers[0].card, max_model_len=shortest)]))

    async def list_workers(request: web.Request) -> web.Response:
        entries = [
            WorkerEntry(
                each.spec.name,
                each.spec.role,
                each.url,
                router.loads[each.spec.name].requests,
                each.card.warmturn,
                router.answerers.index(each.spec.name) if each.spec.name in router.answerers else None,
            )
            for each in workers
        ]
        return httpd.json_response(WorkerList(entries))

    async def prometheus(request: web.Request) -> web.Response:
        content_type = {"Content-Type": prometheus_client.CONTENT_TYPE_LATEST}
        return web.Response(body=prometheus_client.generate_latest(metrics.registry), headers=content_type)

    return [
        web.get("/health", health),
        web.get("/v1/models", models),
        web.get("/workers", list_workers),
        web.get("/metrics", prometheus),
    ]
