"""One router process."""

import asyncio
import gc
import logging
import signal
import socket
import ssl
from collections.abc import AsyncIterator
from contextlib import AsyncExitStack, asynccontextmanager, closing
from dataclasses import dataclass
from itertools import cycle

import aiohttp
import uvloop
from aiohttp import web

from warmturn import httpd
from warmturn.common.errors import UsageError, require
from warmturn.common.network import ENGINE_KEEP_ALIVE_S, give_up_on_silence, listen, port_of, url_of
from warmturn.common.units import counted
from warmturn.gateway.accounts import Accounts
from warmturn.gateway.admin import AdminApi
from warmturn.gateway.auth import check_access
from warmturn.gateway.dialects.base import ServerAddress
from warmturn.gateway.dns import DnsSource
from warmturn.gateway.expected_models import ExpectedModels
from warmturn.gateway.gating import Gating
from warmturn.gateway.http_client import HttpClient
from warmturn.gateway.kubernetes.watcher import PodWatcher
from warmturn.gateway.kubernetes.workers import PodMetrics, PodSource
from warmturn.gateway.limits import Limits
from warmturn.gateway.membership import Membership, MembershipSource
from warmturn.gateway.metrics import Metrics
from warmturn.gateway.model_pools import ModelPools
from warmturn.gateway.parsing import RequestParser
from warmturn.gateway.passthrough import Passthrough
from warmturn.gateway.peers.forwarding import Forwarder
from warmturn.gateway.peers.group import RouterGroup
from warmturn.gateway.peers.lists import router_lists
from warmturn.gateway.peers.messages import REPORT_PATH
from warmturn.gateway.peers.metrics import PeerMetrics
from warmturn.gateway.proxy import Proxy
from warmturn.gateway.recorder import Recorder
from warmturn.gateway.request_ids import add_request_id, assign_request_id
from warmturn.gateway.settings import GatewaySettings, Keys, ServingSettings, server_url
from warmturn.gateway.status import StatusPage
from warmturn.gateway.stored_responses import StoredResponses
from warmturn.gateway.team_directory import TeamDirectory
from warmturn.gateway.tracing_choice import tracing_if_asked
from warmturn.gateway.worker_registry import WorkerRegistry
from warmturn.routing.model import Role, unmet_need
from warmturn.routing.settings import RoutingSettings
from warmturn.wire import headers
from warmturn.wire.apis import APIS

log = logging.getLogger(__name__)

# For a peer that has vanished or takes no byte. A slow answer has no limit.
_SILENCE_S = 300


@dataclass(frozen=True)
class Gateway:
    limits: Limits
    registry: WorkerRegistry
    gating: Gating
    routers: RouterGroup | None

    async def drain(self) -> None:
        if self.gating.held_count:
            log.info("telling %s at the gate to try again", counted(self.gating.held_count, "request"))
        self.gating.close()
        await self.limits.drain()
        if self.routers:
            await self.routers.linger()


def run_gateway(settings: GatewaySettings, serving: ServingSettings, routing: RoutingSettings, keys: Keys) -> None:
    routing.require_no_oracle()
    listener = listen(*settings.listen_at, "--host or --port")

    async def serve() -> None:
        async with serving_gateway(settings, serving, routing, keys, listener) as gateway:
            # Otherwise every full collection walks all that has been imported, with streams waiting.
            gc.freeze()
            url = url_of(settings.listen_at[0], port_of(listener), serving.scheme)
            log.info("routing %s at %s", routing.only_mechanism(), url)
            if await httpd.until_signalled() == signal.SIGTERM:
                log.info("draining %d requests; SIGINT ends them", gateway.limits.requests.taken)
                ends = [asyncio.create_task(gateway.drain()), asyncio.create_task(_until_interrupted())]
                await asyncio.wait(ends, return_when=asyncio.FIRST_COMPLETED)

    uvloop.run(serve())


async def _until_interrupted() -> None:
    """SIGTERM may come twice, from an init system and from `serve`."""
    while await httpd.until_signalled() != signal.SIGINT:
        pass


@asynccontextmanager
async def serving_gateway(
    settings: GatewaySettings, serving: ServingSettings, routing: RoutingSettings, keys: Keys, listener: socket.socket
) -> AsyncIterator[Gateway]:
    """Builds a router's parts and serves on `listener`. They are closed in the reverse order."""
    addresses = _addresses(settings)
    serving_tls, worker_tls = _tls(serving)
    _require_workable(settings, addresses, routing, keys)
    config = routing.config()
    limits = Limits(serving)
    teams = TeamDirectory(serving.teams, keys, limits.set_shares) if serving.teams else None
    authorization = {"Authorization": f"Bearer {keys.worker_api_key}"} if keys.worker_api_key else {}
    async with AsyncExitStack() as stack:
        http = await stack.enter_async_context(_control_session(authorization, worker_tls))
        client = HttpClient({"Content-Type": "application/json", **authorization}, worker_tls, _SILENCE_S)
        stack.callback(client.close)
        registry = WorkerRegistry(ModelPools(config, serving), routing, settings, serving, teams, http)
        stack.push_async_callback(registry.close)
        if teams:
            registry.in_background(teams.follow_file())
        source = await _membership_source(settings, serving, addresses, registry.pools.expected, stack)
        await _find_workers(registry, source, addresses)

        metrics = Metrics(registry, limits, config.has_gate)
        if settings.selector:
            metrics.collectors.register(PodMetrics(registry))
        stored_responses = StoredResponses(registry)
        parser = stack.enter_context(closing(RequestParser(registry, stored_responses)))
        recorder = stack.enter_context(closing(Recorder(serving.record))) if serving.record else None
        if tracing := tracing_if_asked():
            stack.push_async_callback(asyncio.to_thread, tracing.close)
        accounts = Accounts(metrics, recorder, stored_responses, tracing)
        gating = Gating(limits, accounts)

        routers = None
        forwarder = None
        if settings.has_peers and keys.admin_key:
            # Neither of these clients has the workers' key.
            peers_http = await stack.enter_async_context(_control_session({}, worker_tls))
            peers_client = HttpClient({}, worker_tls, _SILENCE_S, (headers.OWN_PREFIX,))
            stack.callback(peers_client.close)
            routers = RouterGroup(
                keys.admin_key, registry, limits, stored_responses, peers_http, serving.health_timeout_s
            )
            lists = await router_lists(settings, serving.scheme, stack)
            stack.push_async_callback(routers.close)
            forwarder = Forwarder(routers, registry.pools, parser, peers_client)
            metrics.collectors.register(PeerMetrics(forwarder))

        proxy = Proxy(registry, limits, parser, gating, client, accounts, forwarder, serving.max_attempts)
        passthrough = Passthrough(registry, limits, parser, stored_responses, serving.max_attempts)

        app = _new_app(keys, teams, routers)
        handle_turn = tracing.traced(proxy.handle) if tracing else proxy.handle
        app.add_routes(web.post(path, handle_turn) for path in APIS)
        app.add_routes(passthrough.routes())
        app.add_routes(AdminApi(registry, limits, metrics, keys).routes())
        app.add_routes(StatusPage(registry, limits, metrics, routers).routes())
        await stack.enter_async_context(httpd.serving(app, give_up_on_silence(listener, _SILENCE_S), serving_tls))
        # This runs before the server closes, so that turns at the gate still get their answer.
        stack.callback(gating.close)
        if routers:
            await routers.start(lists)
        yield Gateway(limits, registry, gating, routers)


async def _find_workers(
    registry: WorkerRegistry, source: MembershipSource | None, addresses: list[ServerAddress]
) -> None:
    if source:
        await Membership(source, registry).start()
    else:
        await registry.start(addresses)
    await registry.until_recalled()
    if not registry.workers:
        log.warning("no worker is up yet, so turns get a 503")


def _new_app(keys: Keys, teams: TeamDirectory | None, routers: RouterGroup | None) -> web.Application:
    """With what every route has: a request id, the check of its key, and among several routers this one's id."""

    def receive(request: web.Request) -> None:
        assign_request_id(request)
        check_access(request, keys, teams)

    app = httpd.new_app(receive)
    app.on_response_prepare.append(add_request_id)
    if routers:
        app.on_response_prepare.append(routers.add_router_id)
        app.router.add_post(REPORT_PATH, routers.answer_question)
    return app


def _require_workable(
    settings: GatewaySettings, addresses: list[ServerAddress], routing: RoutingSettings, keys: Keys
) -> None:
    """With no worker named, any may yet be added."""
    require(
        bool(addresses or settings.selector or keys.admin_key),
        "name at least one worker with --direct-url, --decode-url, --prefill-url or --selector, "
        "or add them later with --admin-key",
    )
    require(
        bool(keys.admin_key) or not settings.has_peers, "routers know each other by --admin-key: give each the same"
    )
    roles = [address.role for address in addresses] or list(Role)
    if need := unmet_need(routing.only_mechanism(), roles):
        raise UsageError(f"--mechanism {need}: give its URL, or another mechanism")
    routing.require_effect(has_prefill_workers=Role.PREFILL in roles)
    # A user's own policy that cannot be made must not wait for the first worker to show it.
    routing.new_policy()


async def _membership_source(
    settings: GatewaySettings,
    serving: ServingSettings,
    addresses: list[ServerAddress],
    expected: ExpectedModels,
    stack: AsyncExitStack,
) -> MembershipSource | None:
    if settings.selector:
        watcher = await stack.enter_async_context(PodWatcher(settings.selector, settings.namespace))
        return PodSource(watcher, expected)
    if settings.follow_dns:
        return DnsSource(addresses, serving.health_interval_s, expected)
    return None


def _addresses(settings: GatewaySettings) -> list[ServerAddress]:
    ports = cycle(settings.bootstrap_port or [None])
    tier_ports = cycle(settings.host_tier_port or [None])
    return [
        *(ServerAddress(Role.PREFILL, server_url(url), next(ports)) for url in settings.prefill_url),
        *(ServerAddress(Role.DECODE, server_url(url)) for url in settings.decode_url),
        *(ServerAddress(Role.DIRECT, server_url(url), host_tier_port=next(tier_ports)) for url in settings.direct_url),
    ]


def _tls(settings: ServingSettings) -> tuple[ssl.SSLContext | None, ssl.SSLContext | None]:
    """The context for serving clients, and the one for reaching workers."""
    serving = None
    to_workers = None
    try:
        if settings.tls_cert:
            serving = ssl.create_default_context(ssl.Purpose.CLIENT_AUTH)
            serving.load_cert_chain(settings.tls_cert, settings.tls_key)
        if settings.worker_ca:
            to_workers = ssl.create_default_context(cafile=settings.worker_ca)
    except OSError as error:
        raise UsageError(f"--tls-cert, --tls-key or --worker-ca cannot be used: {error}") from error
    return serving, to_workers


def _control_session(authorization: dict[str, str], tls: ssl.SSLContext | None) -> aiohttp.ClientSession:
    """For questions to workers, each of which has its own time limit."""
    connector = aiohttp.TCPConnector(limit=0, keepalive_timeout=ENGINE_KEEP_ALIVE_S, ssl=tls or True)
    timeout = aiohttp.ClientTimeout(total=None, sock_connect=10)
    return aiohttp.ClientSession(
        connector=connector, timeout=timeout, headers=authorization, cookie_jar=aiohttp.DummyCookieJar()
    )
