"""The connections that carry turns to workers, and to other routers.

A stream's every token crosses the router, and a general client wakes a task for each. Here the socket's own callback
hands the bytes on. `benchmarks/router_cost.py --aiohttp-client` shows what that gains.
"""

import asyncio
import ssl
from collections import deque
from collections.abc import Awaitable, Callable, Mapping
from contextlib import suppress
from dataclasses import dataclass
from functools import lru_cache
from typing import cast

import httptools
from yarl import URL

from warmturn.common.network import ENGINE_KEEP_ALIVE_S, give_up_on_silence
from warmturn.wire.bodies import Buffers
from warmturn.wire.sse import JSON_EVENT

_CONNECT_TIMEOUT_S = 10.0
_MAX_HEAD_BYTES = 2**20
_EVENT_CHUNK_END = b"\n\n\r\n"


@dataclass(slots=True, kw_only=True)
class ChunkRelay:
    """The fast path of a stream, from the worker's socket straight to the client's.

    Nearly every read is whole HTTP chunks of whole events. Such a read is written on as it is, and never parsed.
    """

    write: Callable[[bytes], None]
    unsent_bytes: Callable[[], int]
    # A read that has these bytes in it is parsed after all.
    mark: bytes
    # The last few reads, and how many events have passed.
    recent: deque[bytes]
    event_count: int = 0


class BrokenReply(Exception):
    """A worker's answer did not arrive whole."""


class NoConnection(BrokenReply):
    """The request never reached the worker."""


class _ClosedUnanswered(BrokenReply):
    """On a connection that was idle, the worker may have been closing it as the request left."""


class Reply(asyncio.Protocol):
    """A connection, as the answer to its latest request. Leaving it early closes it, which aborts that request."""

    status = 0
    content_type = ""

    def __init__(self, idle: list["Reply"], passed: tuple[bytes, ...]) -> None:
        self._idle = idle
        self._passed = passed
        # Those of its headers that the client should see too.
        self.passed_headers: dict[str, str] = {}
        self._parts: list[bytes] = []
        # The parser calls this for each HTTP chunk, so it is no Python function.
        self.on_body = self._parts.append
        self._parser: httptools.HttpResponseParser | None = None
        self._sink: Callable[[bytes], bool] | None = None
        self._relay: ChunkRelay | None = None
        # The relay, while the parser stands between two chunks and so need not see those that are relayed.
        self._open_relay: ChunkRelay | None = None
        self._is_between_chunks = False
        self._changed: asyncio.Future[None] | None = None
        self._expiry: asyncio.TimerHandle | None = None
        self._failure: Exception | None = None
        self._is_whole = False
        # Without a length or chunks, the body ends with the connection.
        self._has_length = False
        self._is_reusable = False
        self._head_bytes = 0

    def __enter__(self) -> "Reply":
        return self

    def __exit__(self, *exception: object) -> None:
        # The parser refers back to us, and a cycle would keep the request's buffers until a collection.
        self._parser = None
        self._sink = None
        self._relay = None
        self._open_relay = None
        self._parts.clear()
        if self._is_reusable and not (self._transport.is_closing() or self._transport.get_write_buffer_size()):
            self._transport.resume_reading()
            self._expiry = asyncio.get_running_loop().call_later(ENGINE_KEEP_ALIVE_S, self._transport.close)
            self._idle.append(self)
        else:
            self._transport.abort()

    @property
    def is_sent(self) -> bool:
        """No byte of the request is still in our buffers."""
        return not self._transport.get_write_buffer_size()

    def give_up(self) -> None:
        self._fail(BrokenReply("it stopped answering"))

    def reuse(self) -> bool:
        """Stops an idle connection from expiring. False if it is closing already."""
        if self._expiry:
            self._expiry.cancel()
        return not self._transport.is_closing()

    async def send(self, head: bytes, body: Buffers, on_sent: Callable[["Reply"], None]) -> "Reply":
        """Returns once the answer's headers have come."""
        self.status = 0
        self._head_bytes = 0
        self.content_type = "application/octet-stream"
        self.passed_headers = {}
        self._is_whole = False
        self._has_length = False
        self._is_reusable = False
        self._parser = httptools.HttpResponseParser(self)
        try:
            self._transport.writelines([head, *body])
            on_sent(self)
            while not self.status:
                await self._until_changed()
        except BaseException:
            self.__exit__()
            raise
        return self

    async def read_some(self) -> bytes:
        """Empty at the end."""
        while not (self._parts or self._is_whole):
            await self._until_changed()
        return self._take_parts()

    async def read(self) -> bytes:
        while not self._is_whole:
            await self._until_changed()
        return self._take_parts()

    async def stream_to(self, sink: Callable[[bytes], bool], relay: ChunkRelay | None) -> bool:
        """Gives the sink all that the relay does not take. True at the end, or False once the sink says it is full."""
        self._sink = sink
        self._relay = relay
        self._open_relay = relay if self._is_between_chunks else None
        self._transport.resume_reading()
        self._feed_sink()
        while self._sink is not None and not self._is_whole:
            await self._until_changed()
        return self._is_whole and not self._parts

    async def unless_broken(self, waiting: Awaitable[None]) -> None:
        """Wait for something else, but no longer than the rest of the answer can still come."""
        task = asyncio.ensure_future(waiting)
        task.add_done_callback(lambda _: self._wake())
        try:
            while not (task.done() or self._is_whole):
                await self._until_changed()
            await task
        finally:
            task.cancel()

    # asyncio's callbacks.

    def connection_made(self, transport: asyncio.BaseTransport) -> None:
        self._transport = cast(asyncio.Transport, transport)

    def data_received(self, data: bytes) -> None:
        relay = self._open_relay
        if relay and data.endswith(_EVENT_CHUNK_END) and relay.mark not in data and not relay.unsent_bytes():
            try:
                relay.write(data)
            except RuntimeError:
                # uvloop's word for a client that has just left.
                self._fail(ConnectionResetError())
            relay.recent.append(data)
            relay.event_count += data.count(JSON_EVENT)
        else:
            self._parse(data)

    def _parse(self, data: bytes) -> None:
        try:
            if self._parser is None or self._is_whole:
                raise BrokenReply("it sent what was not asked for")
            if not self.status:
                self._head_bytes += len(data)
            self._parser.feed_data(data)
            # If the line break at the end was no part of the body, it closed a chunk.
            ends_an_event = bool(self._parts) and self._parts[-1].endswith(b"\n\n")
            self._is_between_chunks = ends_an_event and data.endswith(_EVENT_CHUNK_END)
            self._open_relay = self._relay if self._is_between_chunks else None
            if not self.status and self._head_bytes > _MAX_HEAD_BYTES:
                raise BrokenReply("its headers do not end")
            self._feed_sink()
        except (httptools.HttpParserError, httptools.HttpParserUpgrade):
            self._fail(BrokenReply("its answer is not HTTP"))
        except Exception as error:
            self._fail(error)
        if self._sink is None or self._is_whole:
            self._wake()

    def connection_lost(self, error: Exception | None) -> None:
        if self in self._idle:
            self._idle.remove(self)
        if self.status and not (self._has_length or error or self._failure):
            self._is_whole = True
        failure = BrokenReply if self._head_bytes else _ClosedUnanswered
        self._fail(failure("it closed the connection"))

    # The parser's callbacks.

    def on_header(self, name: bytes, value: bytes) -> None:
        name = name.lower()
        if name == b"content-type":
            self.content_type = value.partition(b";")[0].strip().lower().decode("latin-1")
        elif name in (b"content-length", b"transfer-encoding"):
            self._has_length = True
        elif name.startswith(self._passed) and value.isascii() and value.decode().isprintable():
            self.passed_headers[name.decode()] = value.decode()

    def on_headers_complete(self) -> None:
        # A status under 200 is only an interim answer.
        if self._parser and (status := self._parser.get_status_code()) >= 200:
            self.status = status

    def on_message_complete(self) -> None:
        if self._parser and self.status:
            self._is_whole = True
            self._is_reusable = self._parser.should_keep_alive()

    # Between those callbacks and the task that waits.

    def _feed_sink(self) -> None:
        if self._sink is None or not self._parts:
            return
        if not self._sink(self._take_parts()):
            # The client is slow, so TCP is left to hold the worker back.
            self._sink = None
            self._relay = None
            self._open_relay = None
            self._transport.pause_reading()

    def _take_parts(self) -> bytes:
        content = b"".join(self._parts)
        self._parts.clear()
        return content

    def _fail(self, failure: Exception) -> None:
        self._failure = self._failure or failure
        self._transport.abort()
        self._wake()

    def _wake(self) -> None:
        if self._changed and not self._changed.done():
            self._changed.set_result(None)

    async def _until_changed(self) -> None:
        if self._failure:
            raise self._failure
        self._changed = asyncio.get_running_loop().create_future()
        await self._changed


class HttpClient:
    def __init__(
        self,
        headers: Mapping[str, str],
        tls: ssl.SSLContext | None,
        silence_s: int,
        passed_prefixes: tuple[str, ...] = (),
    ) -> None:
        """`passed_prefixes` are of the answers' headers that the client should see, beside `Retry-After`."""
        self._passed = (b"retry-after", *map(str.encode, passed_prefixes))
        self._headers = _header_lines(headers)
        self._tls = tls
        self._silence_s = silence_s
        self._idle: dict[str, list[Reply]] = {}

    def close(self) -> None:
        for reply in [reply for idle in self._idle.values() for reply in idle]:
            reply.connection_lost(None)

    async def post(
        self, url: str, path: str, headers: Mapping[str, str], body: Buffers, on_sent: Callable[[Reply], None]
    ) -> Reply:
        """The caller enters the reply as a context. `body` is emptied, so that no caller's frame keeps it alive."""
        length = f"Content-Length: {sum(map(len, body))}\r\n"
        head = f"{_request_lines(url, path)}{self._headers}{_header_lines(headers)}{length}\r\n".encode()
        try:
            if reused := self._reused(url):
                try:
                    return await reused.send(head, body, on_sent)
                except _ClosedUnanswered:
                    if not body:
                        # The body has been released meanwhile, so it cannot be sent again.
                        raise
            connection = await self._connect(url)
            return await connection.send(head, body, on_sent)
        finally:
            body.clear()

    def _reused(self, url: str) -> Reply | None:
        idle = self._idle.get(url)
        while idle:
            if (reply := idle.pop()).reuse():
                return reply
        return None

    async def _connect(self, url: str) -> Reply:
        parts = URL(url)
        idle = self._idle.setdefault(url, [])
        if parts.scheme == "https":
            self._tls = self._tls or ssl.create_default_context()
        try:
            async with asyncio.timeout(_CONNECT_TIMEOUT_S):
                transport, reply = await asyncio.get_running_loop().create_connection(
                    lambda: Reply(idle, self._passed),
                    parts.raw_host or "",
                    parts.port or 0,
                    ssl=self._tls if parts.scheme == "https" else None,
                )
        except OSError as error:
            raise NoConnection("it takes no connection") from error
        with suppress(OSError, AttributeError):
            give_up_on_silence(transport.get_extra_info("socket"), self._silence_s)
        return reply


@lru_cache(maxsize=2**15)
def _request_lines(url: str, path: str) -> str:
    whole = URL(url + path)
    return f"POST {whole.raw_path_qs} HTTP/1.1\r\nHost: {whole.host_port_subcomponent}\r\n"


def _header_lines(headers: Mapping[str, str]) -> str:
    return "".join([f"{name}: {value}\r\n" for name, value in headers.items() if value.isprintable()])
