"""One conversation for any engine, and what passed between the router and real engines while they had it.

`make test-engines` writes the recordings anew when WARMTURN_RECORD_EXCHANGES names a folder.
"""

import json
import re
from functools import reduce
from pathlib import Path

import aiohttp
from aiohttp import web
from support.http import call

from warmturn.wire import sse
from warmturn.wire.apis import APIS, Usage
from warmturn.worker.settings import DEFAULT_MODEL

RECORDINGS = Path(__file__).parents[1] / "gateway" / "recorded"
TOOL = {"type": "function", "function": {"name": "look", "parameters": {"type": "object", "properties": {}}}}
# Of descriptions, only what the router reads is kept. The rest names the machine.
_KEPT_INFO = r"(attn_)?dp_size|max_total_num_tokens|disaggregation_(mode|bootstrap_port|decode_enable_radix_cache)"


def converse(url, topic, turns=3, sentences=75):
    """Chat turns, whole and streamed in turn. Each reply comes with its usage."""
    messages = [{"role": "system", "content": f"You know about {topic}. " * sentences}]
    for turn in range(turns):
        messages.append({"role": "user", "content": f"Say fact number {turn}."})
        streaming = {"stream": True, "stream_options": {"include_usage": True}} if turn % 2 else {}
        reply = ask(url, "/v1/chat/completions", topic, messages=messages, max_tokens=3, **streaming)
        parts = [choice["delta"] for event in reply.events for choice in event["choices"]]
        parts = parts or [reply.json["choices"][0]["message"]]
        messages.append({"role": "assistant", "content": "".join(part.get("content") or "" for part in parts)})
        yield reply


def use_other_apis(url):
    messages = [{"role": "user", "content": "Name one thing about the sea. " * 20}]
    yield ask(url, "/v1/chat/completions", "tools", messages=messages, tools=[TOOL], max_tokens=2)
    yield ask(url, "/v1/completions", "plain", prompt="The sea is deep. " * 30, max_tokens=2)
    yield ask(url, "/v1/messages", "anthropic", messages=messages, max_tokens=2, stream=True)
    yield ask(url, "/v1/responses", "responses", input="Name one river. " * 35, max_output_tokens=8, store=False)


def too_long_requests():
    """For a context of 4,096 tokens, by a name for each."""
    text = "word " * 5000
    messages = [{"role": "user", "content": text}]
    bodies = {
        "/v1/completions": {"prompt": text, "max_tokens": 2},
        "/v1/chat/completions": {"messages": messages, "max_tokens": 2},
        "/v1/messages": {"messages": messages, "max_tokens": 2},
        "/v1/responses": {"input": text, "max_output_tokens": 2, "store": False},
    }
    return {
        f"too long, {path}, {manner}": (path, body | {"stream": manner == "streamed"})
        for path, body in bodies.items()
        for manner in ("whole", "streamed")
    }


def thinking_requests():
    """By a name for each. A budget must be below the limit, so a stop sequence keeps the answers short."""
    body = {"messages": [{"role": "user", "content": "Name one river."}], "max_tokens": 1100, "temperature": 0}
    body["stop_sequences"] = [" "]
    requests = {}
    for thinking in ({"type": "enabled", "budget_tokens": 1024}, {"type": "adaptive"}, {"type": "disabled"}):
        asked = body | {"thinking": thinking}
        name = f"thinking {thinking['type']}"
        requests[f"{name}, whole"] = "/v1/messages", asked
        requests[f"{name}, streamed"] = "/v1/messages", asked | {"stream": True}
        requests[f"{name}, counted"] = "/v1/messages/count_tokens", asked
    return requests


def ask(url, path, session, **fields):
    reply = call(url + path, {"model": DEFAULT_MODEL, "temperature": 0, **fields}, {"x-session-id": session})
    assert reply.status == 200, reply.content
    reply.usage = usage_in(path, reply.content)
    return reply


def usage_in(path, content):
    if content.startswith(b"{"):
        return APIS[path].read_answer(content).usage
    events = map(APIS[path].read_event, sse.EventSplitter().feed(content))
    return reduce(Usage.merged, (event.usage for event in events), Usage())


def recording_proxy(host, url, exchanges):
    async def forward(request):
        body, headers = await request.read(), {"Content-Type": "application/json"}
        exchange = {"path": request.path, "request": json.loads(body) if body else None}
        exchanges.append(exchange)
        async with aiohttp.request(request.method, url + request.path, data=body or None, headers=headers) as reply:
            content = await reply.text()
        exchange |= {"status": reply.status, "type": reply.content_type, "reply": _scrubbed(request.path, content)}
        return replayed(exchange)

    return host.mock({"/{path:.*}": forward})


def replaying_server(host, exchanges, received):
    """Gives each path's recorded replies in order."""

    async def answer(request):
        body = await request.read()
        index = sum(each["path"] == request.path for each in received)
        recorded = [each for each in exchanges if each["path"] == request.path]
        if not recorded:
            return web.Response(status=404)
        received.append({"path": request.path, "request": json.loads(body) if body else None})
        return replayed(recorded[min(index, len(recorded) - 1)])

    return host.mock({"/{path:.*}": answer})


def replayed(exchange):
    return web.Response(text=exchange["reply"], status=exchange["status"], content_type=exchange["type"])


def _scrubbed(path, content):
    if path == "/metrics":
        return "".join(line + "\n" for line in content.splitlines() if line.startswith("vllm:cache_config_info"))
    if path == "/kv_event_sources":
        return "{}"
    if path == "/server_info":
        return json.dumps(
            {name: value for name, value in json.loads(content).items() if re.fullmatch(_KEPT_INFO, name)}
        )
    return re.sub(r'"root":"[^"]*",', "", content) if path == "/v1/models" else content
