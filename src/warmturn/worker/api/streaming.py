"""Sending a generation, as server-sent events or whole."""

from collections.abc import Callable

import msgspec
from aiohttp import web

from warmturn import httpd
from warmturn.wire import sse
from warmturn.wire.errors import ApiError
from warmturn.worker.generation import Delta, Generation


async def stream_events(
    request: web.Request, generation: Generation, events_of: Callable[[Delta], list[dict[str, object]]]
) -> web.StreamResponse:
    """Headers go out with the first token, so that an earlier failure can still have its own status."""
    response = httpd.event_stream()
    try:
        async for delta in generation.deltas():
            content = b"".join(map(sse.encode_event, events_of(delta)))
            await response.prepare(request)
            if delta.ending:
                await response.write_eof(content + sse.DONE_EVENT)
            else:
                await response.write(content)
    except ApiError as error:
        if not response.prepared:
            raise
        await response.write_eof(sse.encode_event(error.body()))
    return response


async def send_whole(
    request: web.Request, generation: Generation, body_of: Callable[[Delta], dict[str, object]]
) -> web.StreamResponse:
    """Here too headers go out with the first token. They are how a router learns that the prefill is over."""
    response = web.StreamResponse(headers={"Content-Type": "application/json"})
    whole = Delta()
    try:
        async for delta in generation.deltas():
            whole.text += delta.text
            whole.tokens += delta.tokens
            whole.ending = delta.ending
            await response.prepare(request)
    except ApiError:
        if not (response.prepared and request.transport):
            raise
        # Too late for a status, and a broken connection cannot pass for an answer.
        request.transport.abort()
        return response
    await response.write_eof(msgspec.json.encode(body_of(whole)))
    return response
