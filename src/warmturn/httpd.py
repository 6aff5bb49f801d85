"""What the worker's and the router's HTTP servers have in common. Private."""

import asyncio
import hmac
import logging
import signal
import socket
import ssl
from collections.abc import AsyncIterator, Callable
from contextlib import asynccontextmanager

import msgspec
from aiohttp import web
from aiohttp.http import HttpProcessingError
from aiohttp.typedefs import Handler

from warmturn.common.network import BACKLOG
from warmturn.wire import sse
from warmturn.wire.apis import api_at
from warmturn.wire.bodies import MAX_BODY_BYTES, body_too_large
from warmturn.wire.errors import RETRY_STATUSES, ApiError

log = logging.getLogger(__name__)

# Orchestrators and scrapers have no key.
OPEN_PATHS = ("/health", "/livez", "/readyz", "/metrics")

_SHUTDOWN_GRACE_S = 1.0

# Raises `ApiError` for a caller who may not have this route.
AccessCheck = Callable[[web.Request], None]


def _without_quoted_request(record: logging.LogRecord) -> bool:
    """The parser quotes the line that it could not read, which may hold a key."""
    if record.exc_info and isinstance(record.exc_info[1], HttpProcessingError):
        record.msg = "a request was not valid HTTP"
        record.args = ()
        record.exc_info = None
    return True


_protocol_log = log.getChild("protocol")
_protocol_log.addFilter(_without_quoted_request)


def json_response(payload: object, status: int = 200) -> web.Response:
    return web.Response(body=msgspec.json.encode(payload), status=status, content_type="application/json")


def event_stream() -> web.StreamResponse:
    return web.StreamResponse(headers={"Content-Type": sse.CONTENT_TYPE, "Cache-Control": "no-cache"})


def new_app(check_access: AccessCheck | None = None) -> web.Application:
    """Every failure of a handler becomes an error in the shape of the API that was called."""

    @web.middleware
    async def guard(request: web.Request, handler: Handler) -> web.StreamResponse:
        try:
            if check_access:
                check_access(request)
            return await handler(request)
        except Exception as error:
            return _error_response(request, as_api_error(request, error))

    return web.Application(client_max_size=MAX_BODY_BYTES, middlewares=[guard])


def offered_keys(request: web.Request) -> tuple[str, str]:
    """OpenAI's clients send a bearer token, and Anthropic's `x-api-key`. Either may be empty."""
    scheme, _, credentials = request.headers.get("Authorization", "").partition(" ")
    bearer = credentials.strip() if scheme.lower() == "bearer" else ""
    return bearer, request.headers.get("x-api-key", "")


def presents_key(request: web.Request, key: str) -> bool:
    """The comparison takes constant time."""
    offered = offered_keys(request)
    return any(hmac.compare_digest(each.encode(errors="surrogateescape"), key.encode()) for each in offered)


def require_key(request: web.Request, key: str) -> None:
    if request.path not in OPEN_PATHS and not presents_key(request, key):
        raise wrong_key()


def wrong_key() -> ApiError:
    return ApiError("The API key is missing or wrong", status=401, code="invalid_api_key")


@asynccontextmanager
async def serving(
    app: web.Application, listener: socket.socket, tls: ssl.SSLContext | None = None
) -> AsyncIterator[None]:
    # Cancelling the handler is how a disconnect reaches the engine, or the workers behind a router.
    runner = web.AppRunner(
        app, access_log=None, logger=_protocol_log, handler_cancellation=True, shutdown_timeout=_SHUTDOWN_GRACE_S
    )
    await runner.setup()
    try:
        await web.SockSite(runner, listener, backlog=BACKLOG, ssl_context=tls).start()
        yield
    finally:
        await runner.cleanup()


async def until_signalled() -> signal.Signals:
    signalled: asyncio.Queue[signal.Signals] = asyncio.Queue()
    for number in (signal.SIGINT, signal.SIGTERM):
        asyncio.get_running_loop().add_signal_handler(number, signalled.put_nowait, number)
    return await signalled.get()


def as_api_error(request: web.Request, error: Exception) -> ApiError:
    match error:
        case ApiError():
            return error
        case web.HTTPRequestEntityTooLarge():
            return body_too_large()
        case web.RequestPayloadError():
            return ApiError("The body does not match its Content-Encoding")
        case web.HTTPError():
            return ApiError(f"{error.reason}: {request.method} {request.path}", status=error.status)
        case ConnectionResetError():
            # nginx's status for this. Nobody receives it.
            return ApiError("The client has gone", status=499)
    log.exception("%s %s failed", request.method, request.path)
    return ApiError("Internal error; the server's log has the details", status=500)


def _error_response(request: web.Request, error: ApiError) -> web.Response:
    response = json_response(api_at(request.path).error_body(error), error.status)
    response.headers.update(error.headers)
    if error.status in RETRY_STATUSES:
        response.headers["Retry-After"] = str(error.retry_after_s)
    return response
