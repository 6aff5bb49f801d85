"""For the router's benchmarks: bodies as coding agents send them, and mock vLLM workers that answer them."""

import asyncio
import json
import logging
import random
from itertools import count

import uvloop
from aiohttp import web

MODEL = "mock"
PATHS = {"chat": "/v1/chat/completions", "messages": "/v1/messages", "responses": "/v1/responses"}
TOKEN = b'" the"'
PACE_S = 0.01
# Of an answer whose pace is "cold".
COLD_PREFILL_S = 1.0
OPEN_STREAMS = 1000
# The mocks answer far faster than workers, so only a cache of this size has room for all that is sent in a few minutes.
AMPLE_TOKENS = 2_000_000_000

_generator = random.Random(0)
_WORDS = ["".join(_generator.choices("abcdefghijklmnopqrstuvwxyz", k=_generator.randint(2, 9))) for _ in range(5000)]


def prose(size):
    return " ".join(_generator.choices(_WORDS, k=size // 5))[:size]


SYSTEM_PROMPT = prose(20_000)


def request_for(pace, tokens):
    """The last message tells the mock how to answer, since some routers drop fields that they do not know."""
    return f"answer={pace}:{tokens};"


class Conversation:
    """About 200 KB in 80 messages. Each turn adds two, and moves the cache mark to the newest."""

    def __init__(self, api, message_count=78):
        self.api = api
        self.headers = {"x-session-id": f"{_generator.getrandbits(64):x}"}
        self._history = [self._message(index, prose(2250)) for index in range(message_count)]

    def next_body(self, pace, tokens):
        text = f"{prose(600)} {request_for(pace, tokens)}"
        newest = text
        if self.api != "responses":
            # Claude Code sends it as a marked block, and from the next turn on as a plain string.
            newest = [{"type": "text", "text": text, "cache_control": {"type": "ephemeral"}}]
        messages = ",".join([*self._history, self._message(0, newest)])
        self._history += [self._message(0, text), self._message(1, prose(200))]
        system = json.dumps(SYSTEM_PROMPT)
        fields = {
            "chat": f'"max_tokens":{tokens},"messages":[{{"role":"system","content":{system}}},{messages}]',
            "messages": f'"max_tokens":{tokens},"system":{system},"messages":[{messages}]',
            "responses": f'"store":false,"instructions":{system},"input":[{messages}]',
        }
        return f'{{"model":"{MODEL}","stream":true,{fields[self.api]}}}'.encode()

    def _message(self, index, content):
        return json.dumps({"role": ("user", "assistant")[index % 2], "content": content}, separators=(",", ":"))


def _data(payload):
    return b"data: %s\n\n" % json.dumps(payload, separators=(",", ":")).encode()


def _event(kind, **fields):
    return b"event: %s\n" % kind.encode() + _data({"type": kind, **fields})


def _chat_events(prompt_tokens, tokens, wants_usage):
    def chunk(delta, finish_reason=None):
        choice = {"index": 0, "delta": delta, "logprobs": None, "finish_reason": finish_reason}
        return _data(head | {"choices": [choice]})

    head = {"id": "chatcmpl-1", "object": "chat.completion.chunk", "created": 1, "model": MODEL}
    usage = {"prompt_tokens": prompt_tokens, "completion_tokens": tokens, "total_tokens": prompt_tokens + tokens}
    closing = [chunk({}, "length"), _data(head | {"choices": [], "usage": usage}), b"data: [DONE]\n\n"]
    if not wants_usage:
        del closing[1]
    return [chunk({"role": "assistant", "content": ""})], chunk({"content": " the"}), closing


def _messages_events(prompt_tokens, tokens, wants_usage):
    usage = {"input_tokens": prompt_tokens, "output_tokens": 0}
    message = {"id": "msg_1", "type": "message", "role": "assistant", "content": [], "model": MODEL, "usage": usage}
    opening = [
        _event("message_start", message=message),
        _event("content_block_start", index=0, content_block={"type": "text", "text": ""}),
    ]
    closing = [
        _event("content_block_stop", index=0),
        _event("message_delta", delta={"stop_reason": "max_tokens"}, usage=usage | {"output_tokens": tokens}),
        _event("message_stop"),
    ]
    return opening, _event("content_block_delta", index=0, delta={"type": "text_delta", "text": " the"}), closing


def _responses_events(prompt_tokens, tokens, wants_usage):
    response = {"id": "resp_1", "object": "response", "model": MODEL, "status": "in_progress", "output": []}
    usage = {"input_tokens": prompt_tokens, "output_tokens": tokens, "total_tokens": prompt_tokens + tokens}
    place = {"item_id": "msg_1", "output_index": 0, "content_index": 0, "sequence_number": 2}
    opening = [_event(f"response.{kind}", response=response) for kind in ("created", "in_progress")]
    closing = [_event("response.completed", response=response | {"status": "completed", "usage": usage})]
    return opening, _event("response.output_text.delta", delta=" the", logprobs=[], **place), closing


_EVENTS = {PATHS["chat"]: _chat_events, PATHS["messages"]: _messages_events, PATHS["responses"]: _responses_events}


class _Mock:
    def __init__(self, capacity_tokens):
        self._capacity_tokens = capacity_tokens
        self._everyone = asyncio.Event()
        self._arrivals = count(1)

    async def answer(self, request):
        content = await request.content.read()
        start = content.rfind(b"answer=") + len(b"answer=")
        pace, tokens = content[start : content.index(b";", start)].split(b":")
        wants_usage = b'"include_usage":true' in content[:2000] + content[-2000:]
        opening, token, closing = _EVENTS[request.path](len(content) // 4, int(tokens), wants_usage)
        # A worker does not keep a body while it answers.
        del content
        if pace == b"cold":
            await asyncio.sleep(COLD_PREFILL_S)
        response = web.StreamResponse(headers={"Content-Type": "text/event-stream"})
        await response.prepare(request)
        for event in opening:
            await response.write(event)
        for index in range(int(tokens)):
            await response.write(token)
            if pace == b"paced":
                await asyncio.sleep(PACE_S)
            elif pace == b"together" and index == 0:
                await self._until_all_have_begun()
        for event in closing:
            await response.write(event)
        return response

    async def _until_all_have_begun(self):
        everyone = self._everyone
        if next(self._arrivals) % OPEN_STREAMS == 0:
            everyone.set()
            self._everyone = asyncio.Event()
        await everyone.wait()

    async def render(self, request):
        """vllm-router asks for token ids. These are equal where the bodies are."""
        content = await request.read()
        ids = ",".join(map(_IDS.__getitem__, content[::4]))
        return web.Response(text=f'{{"token_ids":[{ids}]}}', content_type="application/json")

    async def metrics(self, request):
        labels = f'block_size="16",engine="0",num_gpu_blocks="{self._capacity_tokens // 16}"'
        return web.Response(text=f"vllm:cache_config_info{{{labels}}} 1.0\n")

    async def describe(self, request):
        card = {"id": MODEL, "object": "model", "owned_by": "vllm", "root": MODEL, "max_model_len": 10**6}
        return web.json_response({"object": "list", "data": [card], "model_path": MODEL, "version": "0.33.0"})


_IDS = list(map(str, range(256)))


def run_mocks(listeners, capacity_tokens):
    async def serve():
        mock = _Mock(capacity_tokens)
        app = web.Application(client_max_size=2**26)
        app.add_routes(web.post(path, mock.answer) for path in PATHS.values())
        app.add_routes([web.post("/v1/chat/completions/render", mock.render), web.get("/metrics", mock.metrics)])
        app.add_routes(
            web.get(path, mock.describe) for path in ("/health", "/v1/models", "/version", "/get_model_info")
        )
        runner = web.AppRunner(app, access_log=None)
        await runner.setup()
        for listener in listeners:
            await web.SockSite(runner, listener, backlog=4096).start()
        await asyncio.Event().wait()

    # Some routers try gRPC first.
    logging.disable()
    uvloop.run(serve())
