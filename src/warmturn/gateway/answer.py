"""A worker's answer on its way to the client: whole lines, as they came, with the ends kept for the account."""

import re
from collections import deque

import aiohttp
from aiohttp import web

from warmturn import httpd
from warmturn.gateway.apis import Api, Usage, with_cached_tokens
from warmturn.gateway.connections import BrokenReply, Reply
from warmturn.wire import sse
from warmturn.wire.errors import ApiError

# Usage stands in a stream's last events, and for Anthropic's API in its first as well.
_KEPT_BYTES = 4096
_LAST_WORDS_BYTES = 256
_ERROR_EVENT = re.compile(rb'^(?:event: error\s+)?data: ?(\{\s*(?:"type":\s*"error"|"error":).*\})', re.MULTILINE)
_ERROR_CODE = re.compile(rb'"code":\s*([45]\d\d)\b')


class Answer:
    def __init__(self, request: web.Request, api: Api, headers: dict[str, str]) -> None:
        self.stream: web.StreamResponse | None = None
        self.is_whole = False
        self.chunk_count = 0
        # Set where the worker would count a transfer as cache hits.
        self.most_cached_tokens: int | None = None
        self._request = request
        self._api = api
        self._headers = headers
        self._head = b""
        self._recent: deque[bytes] = deque(maxlen=6)
        self._unfinished = bytearray()

    @property
    def usage(self) -> Usage:
        return Usage.read(self._head + self._tail())

    @property
    def has_said_last_words(self) -> bool:
        """A client may hang up on seeing them, before the worker's side has closed."""
        if self._api.last_words is None:
            return self.usage.output_tokens is not None
        return self._api.last_words in self._tail()[-_LAST_WORDS_BYTES:]

    @property
    def has_reported_error(self) -> bool:
        tail = self._tail()
        return b'"error"' in tail and _ERROR_EVENT.search(tail) is not None

    def refusal_in(self, first: bytes, reply: Reply) -> web.Response | None:
        """Engines send their headers early, so they can report a failure only as the stream's first event."""
        if (event := _ERROR_EVENT.match(first)) is None:
            return None
        code = _ERROR_CODE.search(event[1])
        return self._response(reply, int(code[1]) if code else 502, "application/json", event[1])

    def whole(self, reply: Reply, body: bytes) -> web.Response:
        return self._response(reply, reply.status, reply.content_type, body)

    async def pass_on(self, first: bytes, reply: Reply) -> web.StreamResponse:
        """Reads only as fast as the client does."""
        request, stream = self._request, httpd.event_stream()
        self.stream, self._head = stream, first[:_KEPT_BYTES]
        stream.headers.update(self._headers | reply.passed_headers)
        await stream.prepare(request)
        # Writing nothing would not send the headers, and from here on bytes go straight to the socket.
        await stream.write(self._ready(first) or b"\n")
        transport, protocol, is_chunked = request.transport, request.protocol, request.version >= aiohttp.HttpVersion11

        def send(received: bytes) -> bool:
            if transport is None or transport.is_closing():
                raise ConnectionResetError
            if content := self._ready(received):
                transport.write(b"%x\r\n%b\r\n" % (len(content), content) if is_chunked else content)
            return not protocol.writing_paused

        while not await reply.pour_into(send):
            await reply.unless_broken(request.writer.drain())
        if self._unfinished:
            self._recent.append(bytes(self._unfinished))
        if self._api.last_words and not self.has_said_last_words:
            raise BrokenReply("the stream ended early")
        self.is_whole = True
        await stream.write_eof(bytes(self._unfinished))
        return stream

    async def end_with(self, failure: ApiError) -> web.StreamResponse:
        assert self.stream is not None
        # The blank line ends whatever event was under way.
        await self.stream.write_eof(b"\n" + self._api.error_event(failure))
        return self.stream

    def _response(self, reply: Reply, status: int, content_type: str, body: bytes) -> web.Response:
        if status == 200:
            self._head = body = self._corrected(body)
            self.is_whole = True
        headers = self._headers | reply.passed_headers
        return web.Response(body=body, status=status, content_type=content_type, headers=headers)

    def _ready(self, received: bytes) -> bytes:
        """What the client can be sent now."""
        if self._unfinished or not received.endswith(b"\n"):
            received = _whole_lines(self._unfinished, received)
        if received:
            received = received if self.most_cached_tokens is None else self._corrected(received)
            self._recent.append(received)
            self.chunk_count += 1
        return received

    def _tail(self) -> bytes:
        return b"".join(chunk[-_KEPT_BYTES:] for chunk in self._recent)

    def _corrected(self, content: bytes) -> bytes:
        return content if self.most_cached_tokens is None else with_cached_tokens(content, self.most_cached_tokens)


def _whole_lines(unfinished: bytearray, received: bytes) -> bytes:
    """Keeps half a line back, so that a failure never leaves the client with half an event."""
    unfinished += received
    if len(unfinished) > sse.MAX_EVENT_BYTES:
        raise BrokenReply("an event is over the size limit")
    end = unfinished.rfind(b"\n", len(unfinished) - len(received)) + 1
    lines = bytes(unfinished[:end])
    del unfinished[:end]
    return lines
