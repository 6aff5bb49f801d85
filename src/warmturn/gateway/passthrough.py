"""Routes that are no turn, and so need no decision: any of a model's workers answers, or the one with the response."""

import asyncio
import time
from collections.abc import AsyncIterator
from contextlib import suppress

import aiohttp
from aiohttp import web

from warmturn.gateway.bodies import RequestBody
from warmturn.gateway.callers import Caller, current_caller, current_team_name
from warmturn.gateway.limits import Limits
from warmturn.gateway.model_pool import ModelPool
from warmturn.gateway.parsing import RequestParser, salt_for_team
from warmturn.gateway.stored_responses import StoredResponses, no_such_response
from warmturn.gateway.worker_registry import WorkerRegistry
from warmturn.gateway.worker_server import WorkerServer
from warmturn.routing.workers import Needs, NoRoute
from warmturn.wire.bodies import Buffers
from warmturn.wire.errors import CLIENT_STATUSES, ApiError

_EMBEDDINGS = "/v1/embeddings"
_COMPACT = "/v1/responses/compact"
_FOR_ANY_WORKER = (
    "/tokenize",
    "/detokenize",
    "/v1/tokenize",
    "/v1/detokenize",
    _EMBEDDINGS,
    "/v1/messages/count_tokens",
    "/v1/responses/input_tokens",
    _COMPACT,
)
# No dots or escapes, so that an id cannot name another of the worker's routes.
_RESPONSE = r"/v1/responses/{id:[\w-]+}"
_SILENCE_S = 300.0
_PIECE_BYTES = 2**18


class Passthrough:
    def __init__(
        self,
        registry: WorkerRegistry,
        limits: Limits,
        parser: RequestParser,
        stored_responses: StoredResponses,
        max_attempts: int,
    ) -> None:
        self._registry = registry
        self._limits = limits
        self._parser = parser
        self._stored_responses = stored_responses
        self._max_attempts = max_attempts

    def routes(self) -> list[web.RouteDef]:
        return [
            *(web.post(path, self._to_any_worker) for path in _FOR_ANY_WORKER),
            web.get(_RESPONSE, self._to_owner),
            web.delete(_RESPONSE, self._to_owner),
            web.get(f"{_RESPONSE}/input_items", self._to_owner),
            web.post(f"{_RESPONSE}/cancel", self._to_owner),
        ]

    async def _to_any_worker(self, request: web.Request) -> web.StreamResponse:
        caller = current_caller.get()
        team = current_team_name()
        async with self._limits.place(team):
            with RequestBody(self._limits, team) as body:
                await body.read(request)
                await self._parser.split(body)
                pool, needs, _ = await self._parser.needs_of(body, caller)
                if caller and request.path in (_EMBEDDINGS, _COMPACT):
                    _keep_cache_apart(request.path, body, pool, caller)
                servers = self._servers_for(pool, Needs(adapter=needs.adapter, stored_on=needs.stored_on))
                for server in servers:
                    if response := await self._ask(request, server, body, is_last=server is servers[-1]):
                        return response
                raise ApiError("No worker answers", status=503)

    async def _ask(
        self, request: web.Request, server: WorkerServer, body: RequestBody, is_last: bool
    ) -> web.StreamResponse | None:
        server.refused_thinking.leave_out_of(body)
        response = await self._forward(request, server.address.url, body.encoded(), is_last)
        if isinstance(response, web.Response) and server.refused_thinking.learn(body, response):
            return await self._forward(request, server.address.url, body.encoded(), is_last)
        return response

    async def _to_owner(self, request: web.Request) -> web.StreamResponse:
        async with self._limits.place(current_team_name()):
            stored = await self._stored_responses.find(request.match_info["id"], current_caller.get())
            if stored is None:
                raise no_such_response()
            url = self._registry.workers[stored.worker].url
            if response := await self._forward(request, url, [], is_last=True):
                return response
            raise ApiError(f"The worker {stored.worker}, which has this response, does not answer", status=503)

    def _servers_for(self, pool: ModelPool, needs: Needs) -> list[WorkerServer]:
        """In turn, since such requests are not counted in a worker's load."""
        try:
            eligible = pool.router.workers.eligible(needs, suspect=pool.router.health.suspended(time.monotonic()))
        except NoRoute as error:
            raise ApiError(f"The request cannot be served: {error}", status=503) from error
        servers = list(dict.fromkeys(self._registry.server_of[spec.name] for spec in eligible.answering))
        first = pool.passthrough_count % len(servers)
        pool.passthrough_count += 1
        return (servers[first:] + servers[:first])[: self._max_attempts]

    async def _forward(self, request: web.Request, url: str, body: Buffers, is_last: bool) -> web.StreamResponse | None:
        """None if the worker fails, and another may do better."""
        headers = {"Content-Type": "application/json"}
        if body:
            headers["Content-Length"] = str(sum(map(len, body)))
        with suppress(aiohttp.ClientError, TimeoutError):
            async with asyncio.timeout(_SILENCE_S):
                reply = await self._registry.http.request(
                    request.method,
                    url + request.path,
                    params=request.query,
                    data=_in_pieces(body) if body else None,
                    headers=headers,
                    allow_redirects=False,
                )
            async with reply:
                if reply.status >= 400 and reply.status not in CLIENT_STATUSES and not is_last:
                    return None
                if reply.status == 400:
                    # Whole, so that it can be read before the client gets it.
                    return web.Response(body=await reply.read(), status=400, content_type=reply.content_type)
                return await _relay(request, reply)
        return None


def _keep_cache_apart(path: str, body: RequestBody, pool: ModelPool, caller: Caller) -> None:
    """For the routes that run the model."""
    if path == _EMBEDDINGS and all(worker.dialect.salts_embeddings for worker in pool.workers.values()):
        salt_for_team(body, caller)
    elif not caller.shares_every_cache:
        raise ApiError(f"This model's engine cannot keep teams' caches apart on {path}", status=403)


async def _in_pieces(body: Buffers) -> AsyncIterator[memoryview]:
    """aiohttp may copy what it is given at once, and the budget counts a body only once."""
    for buffer in body:
        for start in range(0, len(buffer), _PIECE_BYTES):
            yield memoryview(buffer)[start : start + _PIECE_BYTES]


async def _relay(request: web.Request, reply: aiohttp.ClientResponse) -> web.StreamResponse:
    response = web.StreamResponse(status=reply.status, headers={"Content-Type": reply.content_type})
    await response.prepare(request)
    try:
        async for content in reply.content.iter_any():
            await response.write(content)
    except aiohttp.ClientError:
        # The client must not take half an answer for a whole one.
        if request.transport:
            request.transport.abort()
    return response
