"""Who gets in: keys, a bounded queue, and nobody new once the router is draining."""

import asyncio
import hmac
from contextlib import suppress

from aiohttp import web
from aiohttp.typedefs import Handler

from warmturn import httpd
from warmturn.common.network import is_loopback
from warmturn.gateway.apis import APIS
from warmturn.gateway.settings import Keys, ServingSettings
from warmturn.wire.errors import ApiError

_OPEN_PATHS = ("/health", "/metrics")
_NOT_LOCAL_HEADERS = ("Forwarded", "X-Forwarded-For", "X-Real-IP", "Via", "Origin")
_RETRY_AFTER_S = "1"
_DRAIN_POLL_S = 0.05


class Door:
    def __init__(self, settings: ServingSettings, keys: Keys) -> None:
        self.is_draining = False
        self.open_count = self.queued_count = self.turned_away_count = 0
        self._settings = settings
        self._keys = keys
        self._places = asyncio.Semaphore(settings.max_concurrent_requests)

    @web.middleware
    async def admit(self, request: web.Request, handler: Handler) -> web.StreamResponse:
        api = APIS.get(request.path)
        try:
            self._check_key(request)
            return await (self._in_turn(request, handler) if api else handler(request))
        except ApiError as error:
            response = httpd.json_response(api.error_body(error) if api else error.body(), error.status)
            if error.status in (429, 503):
                response.headers["Retry-After"] = _RETRY_AFTER_S
            return response

    async def drain(self) -> None:
        self.is_draining = True
        with suppress(TimeoutError):
            async with asyncio.timeout(self._settings.drain_timeout_s):
                while self.open_count or self.queued_count:  # noqa: ASYNC110
                    await asyncio.sleep(_DRAIN_POLL_S)

    def _check_key(self, request: web.Request) -> None:
        if not request.path.startswith("/workers"):
            if self._keys.api_key and request.path not in _OPEN_PATHS and not _presents(request, self._keys.api_key):
                raise ApiError("The API key is missing or wrong", status=401, code="invalid_api_key")
        elif self._keys.admin_key:
            if not _presents(request, self._keys.admin_key):
                raise ApiError("The admin key is missing or wrong", status=403)
        elif self._keys.api_key or not _is_local(request):
            raise ApiError("/workers needs --admin-key, unless there are no keys and the caller is local", status=403)

    async def _in_turn(self, request: web.Request, handler: Handler) -> web.StreamResponse:
        """A body is read only once its request has a place, so a full queue holds none."""
        if self.is_draining:
            raise ApiError("The router is shutting down", status=503)
        if self._places.locked():
            await self._queue()
        else:
            await self._places.acquire()
        self.open_count += 1
        try:
            return await handler(request)
        finally:
            self.open_count -= 1
            self._places.release()

    async def _queue(self) -> None:
        if self.queued_count < self._settings.max_queued_requests:
            self.queued_count += 1
            try:
                with suppress(TimeoutError):
                    async with asyncio.timeout(self._settings.queue_timeout_s):
                        await self._places.acquire()
                    return
            finally:
                self.queued_count -= 1
        self.turned_away_count += 1
        raise ApiError("The router is full; try again shortly", status=429, code="rate_limit_exceeded")


def _presents(request: web.Request, key: str) -> bool:
    scheme, _, bearer = request.headers.get("Authorization", "").partition(" ")
    offered = (bearer.strip() if scheme.lower() == "bearer" else "", request.headers.get("x-api-key", ""))
    return any(hmac.compare_digest(each.encode(errors="surrogateescape"), key.encode()) for each in offered)


def _is_local(request: web.Request) -> bool:
    """A proxy or a web page on this machine speaks for someone who is not."""
    if any(name in request.headers for name in _NOT_LOCAL_HEADERS):
        return False
    return is_loopback(request.remote or "")
