"""Which worker has each stored response. No other can go on from it."""

import asyncio
from collections import OrderedDict
from contextlib import suppress
from urllib.parse import quote

import aiohttp
from msgspec import Struct
from yarl import URL

from warmturn.gateway.callers import Caller
from warmturn.gateway.worker_registry import WorkerRegistry
from warmturn.gateway.worker_server import WorkerServer
from warmturn.wire.apis import RESPONSES
from warmturn.wire.errors import ApiError

MAX_RESPONSE_ID_LENGTH = 256

_MAX_REMEMBERED = 100_000
_SEARCH_TIMEOUT_S = 5.0


class StoredResponse(Struct, frozen=True, gc=False):
    worker: str
    conversation: str | None = None


class StoredResponses:
    def __init__(self, registry: WorkerRegistry) -> None:
        self._registry = registry
        self._by_id: OrderedDict[str, StoredResponse] = OrderedDict()

    def note(self, response_id: str, stored: StoredResponse) -> None:
        self._by_id[response_id] = stored
        if len(self._by_id) > _MAX_REMEMBERED:
            self._by_id.popitem(last=False)

    def knows(self, response_id: str) -> bool:
        return response_id in self._by_id

    async def find(self, response_id: str, caller: Caller | None) -> StoredResponse | None:
        """One that this router has not seen, as after a restart, is asked for on every server."""
        if caller and not caller.owns_response(response_id):
            raise no_such_response()
        stored = self._by_id.get(response_id)
        if stored and stored.worker in self._registry.workers:
            return stored
        # It goes into a URL, where dots alone would name another route.
        if len(response_id) > MAX_RESPONSE_ID_LENGTH or not response_id.strip("."):
            return None
        servers = self._registry.live_servers()
        answers = await asyncio.gather(*(self._has(server, response_id) for server in servers))
        for server, has_it in zip(servers, answers, strict=True):
            if has_it and server.workers:
                return StoredResponse(server.workers[0].spec.name)
        return None

    async def _has(self, server: WorkerServer, response_id: str) -> bool:
        url = URL(f"{server.address.url}{RESPONSES.path}/{quote(response_id, safe='')}", encoded=True)
        with suppress(aiohttp.ClientError, TimeoutError):
            async with asyncio.timeout(_SEARCH_TIMEOUT_S), self._registry.http.get(url, allow_redirects=False) as reply:
                return reply.status == 200
        return False


def no_such_response() -> ApiError:
    return ApiError("No worker has this response", status=404)
