"""Servers that are not ours, and say what a test tells them to."""

import asyncio
import json
import random

from aiohttp import web


def event(usage=None, **choice):
    return b"data: " + json.dumps({"choices": [choice] if choice else [], "usage": usage}).encode() + b"\n\n"


def streaming(script):
    """A handler. `script` takes the body and the headers, and yields the bytes of the answer."""

    async def answer(request):
        response = web.StreamResponse(headers={"Content-Type": "text/event-stream"})
        await response.prepare(request)
        async for content in script(await request.json(), request.headers):
            await response.write(content)
        return response

    return answer


def fixed(payload, status=200):
    async def answer(request):
        return web.Response(text=payload if isinstance(payload, str) else json.dumps(payload), status=status)

    return answer


def scripted(host, script, path="/v1/completions"):
    return ["--router-url", host.mock({path: streaming(script)}).url, "--model", "m"]


def playing(*parts):
    """A script that sends these bytes, and sleeps for these numbers."""

    async def script(body, headers):
        for part in parts:
            if isinstance(part, bytes):
                yield part
            else:
                await asyncio.sleep(part)

    return script


def recorder(host, delay_s=0.0):
    """Returns the flags that name it, and a list that gets each request's body and answer."""
    exchanges, generator = [], random.Random(0)

    async def script(body, headers):
        answer = [generator.randrange(40_000, 50_000) for _ in range(body["max_tokens"])]
        exchanges.append((body | {"headers": headers}, answer))
        await asyncio.sleep(delay_s)
        yield event(token_ids=answer, finish_reason="length")

    return scripted(host, script), exchanges
