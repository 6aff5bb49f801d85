"""A read-only page of how the router stands now."""

import time
from functools import cache
from typing import NamedTuple

import jinja2
from aiohttp import web

from warmturn import __version__
from warmturn.gateway.auth import STATUS_PATH
from warmturn.gateway.callers import given_session
from warmturn.gateway.limits import Limits
from warmturn.gateway.metrics import Metrics
from warmturn.gateway.model_pool import ModelPool
from warmturn.gateway.peers.group import RouterGroup
from warmturn.gateway.worker_registry import WorkerRegistry
from warmturn.routing.gate import GateReport
from warmturn.routing.load import WorkerLoad
from warmturn.routing.model import State, WorkerSpec

_MAX_HELD_SHOWN = 100
_HEADERS = {
    "Content-Security-Policy": "default-src 'none'; style-src 'unsafe-inline'; frame-ancestors 'none'",
    "Cache-Control": "no-store",
    "X-Content-Type-Options": "nosniff",
}


class _WorkerRow(NamedTuple):
    spec: WorkerSpec
    url: str
    state: State
    trouble: str | None
    load: WorkerLoad


class _HeldRow(NamedTuple):
    session: str | None
    team: str
    is_paused: bool
    prompt_tokens: int
    held_s: float


class _ModelSection(NamedTuple):
    name: str
    workers: list[_WorkerRow]
    gate: GateReport | None
    held: list[_HeldRow]
    # Since the router's start.
    reused_share: float | None


class StatusPage:
    def __init__(self, registry: WorkerRegistry, limits: Limits, metrics: Metrics, routers: RouterGroup | None) -> None:
        self._registry = registry
        self._limits = limits
        self._metrics = metrics
        self._routers = routers

    def routes(self) -> list[web.RouteDef]:
        return [web.get(STATUS_PATH, self._show)]

    async def _show(self, request: web.Request) -> web.Response:
        now_s = time.monotonic()
        page = _template().render(
            version=__version__,
            limits=self._limits,
            routers=self._routers,
            models=[self._section(pool, now_s) for pool in self._registry.pools],
            silent_servers=[server for server in self._registry.servers.values() if server.pool is None],
            max_held_shown=_MAX_HELD_SHOWN,
        )
        return web.Response(
            body=page.encode(errors="replace"), content_type="text/html", charset="utf-8", headers=_HEADERS
        )

    def _section(self, pool: ModelPool, now_s: float) -> _ModelSection:
        pool.router.conversations.expire(now_s)
        passed_over = pool.router.passed_over(now_s)
        workers = []
        for name, worker in pool.workers.items():
            state, trouble = self._registry.server_of[name].standing_of(name, passed_over)
            spec = pool.router.workers.specs[name]
            workers.append(_WorkerRow(spec, worker.url, state, trouble, pool.router.loads[name]))
        gate = pool.gate.report(now_s) if pool.gate else None
        return _ModelSection(pool.name, workers, gate, _held_in(pool, now_s), self._metrics.reused_share(pool.name))


def _held_in(pool: ModelPool, now_s: float) -> list[_HeldRow]:
    if pool.gate is None:
        return []
    rows = []
    for turn, came_s, is_paused in pool.gate.held_turns():
        session = turn.conversation.session.name
        if session and turn.team.name:
            session = given_session(session)
        rows.append(_HeldRow(session, turn.team.name, is_paused, turn.prompt.tokens, now_s - came_s))
    return sorted(rows, key=lambda row: row.held_s, reverse=True)


@cache
def _template() -> jinja2.Template:
    loader = jinja2.PackageLoader("warmturn.gateway", ".")
    environment = jinja2.Environment(loader=loader, autoescape=True, undefined=jinja2.StrictUndefined)
    return environment.get_template("status.html")
