"""A worker's answer on its way to the client.

A stream is held back until its first token, since until then the turn can still go elsewhere. From there its events
pass as they came, unparsed. Only its first and last few are read, for the usage and for how it ended.
"""

from collections import deque
from collections.abc import Callable, Iterator
from itertools import islice

import aiohttp
from aiohttp import web

from warmturn import httpd
from warmturn.gateway.cached_tokens import with_cached_tokens_capped
from warmturn.gateway.http_client import BrokenReply, ChunkRelay
from warmturn.gateway.samples import AnyReply
from warmturn.wire import sse
from warmturn.wire.apis import Api, Event, Usage
from warmturn.wire.bodies import UNREADABLE
from warmturn.wire.errors import ApiError

# After its last token a stream has no more events than this, even in the Responses API.
_CLOSING_EVENTS = 8
_USAGE_MARK = b'"prompt_tokens"'


class ClientAnswer:
    def __init__(self, request: web.Request, api: Api, headers: dict[str, str], hides_usage: bool) -> None:
        """With `hides_usage`, the router asked for the usage and the client did not."""
        self.stream: web.StreamResponse | None = None
        # Set where the worker would count a hand-off as cache hits.
        self.most_cached_tokens: int | None = None
        # What it has said. A stream's end is added by `read_ending`.
        self.usage = Usage()
        self.failure: ApiError | None = None
        self.response_id: str | None = None
        self.has_token = False
        self.is_complete = False
        self._request = request
        self._api = api
        self._headers = headers
        self._hides_usage = hides_usage
        self._is_chunked = request.version >= aiohttp.HttpVersion11
        self._relay: ChunkRelay | None = None
        self._sent_events = 0
        self._tokenless_events = 0
        self._recent: deque[bytes] = deque(maxlen=_CLOSING_EVENTS)
        self._unfinished = bytearray()

    @property
    def event_count(self) -> int:
        """How many events have gone to the client."""
        return self._sent_events + (self._relay.event_count if self._relay else 0)

    def final_usage(self) -> Usage:
        """Without a count from the worker, as when the client left early, an event is the best guess at a token."""
        is_counted = self.is_complete and self.usage.output_tokens is not None
        if is_counted or self.stream is None:
            return self.usage
        return self.usage.merged(Usage(output_tokens=max(0, self.event_count - self._tokenless_events)))

    def whole(self, reply: AnyReply, content: bytes) -> web.Response:
        """For an answer that is not streamed, or a worker's refusal."""
        if reply.status == 200:
            content = self._capped(content)
            self._note(read_leniently(self._api.read_answer, content))
            self.is_complete = True
        headers = self._headers | reply.passed_headers
        return web.Response(body=content, status=reply.status, content_type=reply.content_type, headers=headers)

    def error(self, failure: ApiError, reply: AnyReply | None = None) -> web.Response:
        response = httpd.json_response(self._api.error_body(failure), failure.status)
        response.headers.update(self._headers | (reply.passed_headers if reply else {}))
        return response

    async def until_first_token(self, reply: AnyReply, on_generating: Callable[[], None]) -> bytes:
        """Returns all that has come. `failure` is set if the stream reports one instead."""
        held = []
        held_bytes = 0
        while received := await reply.read_some():
            held.append(self._whole_lines(received))
            for payload in _payloads(self._capped(held[-1])):
                event = read_leniently(self._api.read_event, payload)
                self._note(event)
                if not event.is_opening:
                    return b"".join(held)
                self._tokenless_events += 1
                if not self._api.opens_before_prefill:
                    # Its tokens may be hidden, as reasoning can be.
                    on_generating()
            held_bytes += len(received)
            if held_bytes > sse.MAX_EVENT_BYTES:
                raise BrokenReply("its stream has no token")
        raise BrokenReply("its stream ended before any token")

    async def pass_on(self, first: bytes, reply: AnyReply) -> web.StreamResponse:
        """Reads only as fast as the client does."""
        request = self._request
        stream = httpd.event_stream()
        self.stream = stream
        stream.headers.update(self._headers | reply.passed_headers)
        await stream.prepare(request)
        # This write sends the headers too. From here on, bytes go straight to the socket.
        await stream.write(self._for_client(first) or b"\n")
        if request.transport and self._is_chunked and self.most_cached_tokens is None:
            self._relay = ChunkRelay(
                write=request.transport.write,
                unsent_bytes=request.transport.get_write_buffer_size,
                mark=_USAGE_MARK,
                recent=self._recent,
            )
        while not await reply.stream_to(self._send, self._relay):
            await reply.unless_broken(request.writer.drain())
        rest = self._for_client(bytes(self._unfinished))
        self.read_ending()
        if not (self.is_complete or self.failure):
            raise BrokenReply("its stream ended early")
        await stream.write_eof(rest)
        return stream

    async def end_with(self, failure: ApiError) -> web.StreamResponse:
        assert self.stream is not None
        # The blank line ends whatever event was under way.
        await self.stream.write_eof(b"\n" + self._api.error_event(failure))
        return self.stream

    def read_ending(self) -> None:
        """Reads the events after the last token, for the usage and for how the stream ended.

        It is also called when the client hangs up, as some do on seeing the last event. No event is read twice.
        """
        closing = []
        payloads = (payload for content in reversed(self._recent) for payload in _last_payloads(content))
        for payload in islice(payloads, _CLOSING_EVENTS):
            closing.append(read_leniently(self._api.read_event, payload))
            if closing[-1].has_token or closing[-1].is_opening:
                break
            if payload != sse.DONE:
                self._tokenless_events += 1
        for event in reversed(closing):
            self._note(event)
        self._recent.clear()

    def _send(self, content: bytes) -> bool:
        """It runs in the worker socket's callback, and returns whether the client can take more."""
        transport = self._request.transport
        if transport is None or transport.is_closing():
            raise ConnectionResetError
        if content := self._for_client(self._whole_lines(content)):
            transport.write(b"%x\r\n%b\r\n" % (len(content), content) if self._is_chunked else content)
        return not self._request.protocol.writing_paused

    def _for_client(self, content: bytes) -> bytes:
        """Counts the events in whole lines, and returns what the client is to get of them."""
        if self.most_cached_tokens is not None:
            content = self._capped(content)
        self._recent.append(content)
        self._sent_events += content.count(sse.JSON_EVENT)
        if self._hides_usage and _USAGE_MARK in content:
            return self._without_usage_event(content)
        return content

    def _without_usage_event(self, content: bytes) -> bytes:
        """A client that did not ask for it may not expect an event with no choices."""
        mark = content.rfind(_USAGE_MARK)
        start = content.rfind(b"\n", 0, mark) + 1
        line, _, after = content[start:].partition(b"\n")
        event = read_leniently(self._api.read_event, line.removeprefix(sse.DATA))
        if event.usage is None or event.has_token or event.finish_reason or event.failure:
            return content
        return content[:start] + after.lstrip(b"\r\n")

    def _whole_lines(self, received: bytes) -> bytes:
        """Keeps half a line back, so that a failure never leaves the client with half an event."""
        if not self._unfinished and received.endswith(b"\n"):
            return received
        self._unfinished += received
        if len(self._unfinished) > sse.MAX_EVENT_BYTES:
            raise BrokenReply("an event is over the size limit")
        end = self._unfinished.rfind(b"\n", len(self._unfinished) - len(received)) + 1
        lines = bytes(self._unfinished[:end])
        del self._unfinished[:end]
        return lines

    def _capped(self, content: bytes) -> bytes:
        if self.most_cached_tokens is None:
            return content
        return with_cached_tokens_capped(content, self.most_cached_tokens)

    def _note(self, event: Event) -> None:
        self.usage = self.usage.merged(event.usage)
        self.failure = self.failure or event.failure
        self.response_id = event.response_id or self.response_id
        self.has_token = self.has_token or event.has_token
        self.is_complete = self.is_complete or event.is_last


def read_leniently(read: Callable[[bytes], Event], content: bytes) -> Event:
    """What the router cannot read may still mean something to the client."""
    try:
        return read(content)
    except UNREADABLE:
        return Event()


def _payloads(content: bytes) -> Iterator[bytes]:
    start = 0
    while (end := content.find(b"\n", start)) >= 0:
        if content.startswith(sse.DATA, start):
            yield content[start + len(sse.DATA) : end].strip()
        start = end + 1


def _last_payloads(content: bytes) -> Iterator[bytes]:
    """The payloads of `data:` lines, the last first."""
    end = len(content)
    while end > 0:
        start = content.rfind(b"\n", 0, end) + 1
        if content.startswith(sse.DATA, start, end):
            yield content[start + len(sse.DATA) : end].strip()
        end = start - 1
