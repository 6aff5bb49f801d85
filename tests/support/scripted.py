"""A stand-in for vLLM or SGLang with a prefix cache and no model, which says what a test tells it to."""

import asyncio
import hashlib
import json
from collections import defaultdict
from dataclasses import dataclass
from enum import Enum, auto

from aiohttp import web
from support.exchanges import replayed
from support.scripted_apis import CHARACTERS_PER_TOKEN, SPELLINGS, Answer, error_body, render

MODEL = "base"
USUAL_ANSWER = "That is done, and the tests pass."
BLOCK_TOKENS = 16
CAPACITY_TOKENS = 1_000_000
_BLOCK_CHARACTERS = BLOCK_TOKENS * CHARACTERS_PER_TOKEN


class Fault(Enum):
    """Beside these, a fault may be an HTTP status or a recorded exchange. `/health` passes under all of them."""

    ERROR_BEFORE_TOKEN = auto()
    ERROR_AFTER_TOKEN = auto()
    # It takes requests, and sends what comes before a prefill, until the fault is lifted.
    FROZEN = auto()


@dataclass
class SeenTurn:
    path: str
    headers: dict
    content: bytes
    # As the model sees it.
    prompt: str = ""
    cached_tokens: int = 0

    @property
    def body(self):
        return json.loads(self.content)

    @property
    def prompt_tokens(self):
        return len(self.prompt) // CHARACTERS_PER_TOKEN


class ScriptedWorker:
    """Its public attributes may be changed while it runs. Prefills take turns, and decodes overlap."""

    def __init__(self, host, engine="vllm", role="direct", adapters=(), script=None, **attributes):
        self.engine = engine
        self.role = role
        self.model = MODEL
        self.version = "0.36.0" if engine == "vllm" else "1.0.1"
        self.frontend = "python"
        self.adapters = list(adapters)
        # From a `SeenTurn` to a text or a `ToolCall`.
        self.script = script or (lambda turn: USUAL_ANSWER)
        self.fault = None
        # From a `SeenTurn` to a fault for that turn alone.
        self.fault_for = lambda turn: None
        self.prefill_s = 0.0
        self.prefill_s_per_token = 0.0
        self.token_s = 0.0
        self.is_asleep = False
        self.answers_health = True
        self.can_reset = True
        # SGLang draws it anew at each start.
        self.random_seed = 1
        assert attributes.keys() <= vars(self).keys()
        vars(self).update(attributes)
        self.turns = []
        self.other_calls = []
        self.running = 0
        self._blocks = set()
        self._stored = {}
        self._prefilling = asyncio.Lock()
        self._token_counts = defaultdict(int)
        hosted = host.mock(self._routes())
        self.url = hosted.url
        self.stop = hosted.stop

    @property
    def computed_tokens(self):
        return self._token_counts["queries"] - self._token_counts["hits"]

    @property
    def cached_blocks(self):
        return len(self._blocks)

    def flush(self):
        self._blocks.clear()

    def _routes(self):
        routes = dict.fromkeys(SPELLINGS, self._turn) | {
            "/health": self._health,
            "/metrics": self._metrics,
            "/v1/models": self._models,
            "/tokenize": self._tokenize,
            "/detokenize": self._detokenize,
            "/v1/embeddings": self._embeddings,
            "/v1/messages/count_tokens": self._count_tokens,
            "/v1/responses/{id}": self._stored_response,
            "/v1/responses/{id}/cancel": self._stored_response,
        }
        if self.engine == "vllm":
            return routes | {
                "/reset_prefix_cache": self._reset,
                "/is_sleeping": self._is_sleeping,
                "/version": self._version,
            }
        return routes | {
            "/flush_cache": self._reset,
            "/server_info": self._server_info,
            "/v1/models/{id:.+}": self._model,
        }

    async def _turn(self, request):
        headers = {name.lower(): value for name, value in request.headers.items()}
        turn = SeenTurn(request.path, headers, await request.read())
        self.turns.append(turn)
        body = turn.body
        previous_id = body.get("previous_response_id")
        if not self._serves(body):
            return self._error(f"The model `{body['model']}` does not exist.", 404)
        if previous_id and previous_id not in self._stored:
            return self._error(f"Response with id '{previous_id}' not found.", 404)
        turn.prompt = (self._stored[previous_id][1] if previous_id else "") + render(body, self.engine)
        fault = self.fault or self.fault_for(turn)
        if isinstance(fault, int):
            return self._error("It cannot be served.", fault)
        if isinstance(fault, dict):
            return replayed(fault)
        spelling = SPELLINGS[request.path](self.engine, body, Answer(self.script(turn), turn.prompt_tokens))
        self.running += 1
        try:
            if body.get("stream"):
                return await self._stream(request, turn, spelling, fault)
            return await self._whole(turn, spelling, fault)
        finally:
            self.running -= 1

    async def _whole(self, turn, spelling, fault):
        if fault in (Fault.ERROR_BEFORE_TOKEN, Fault.ERROR_AFTER_TOKEN):
            # Long enough for another leg of the turn to have begun its answer.
            await asyncio.sleep(0.1)
            return self._error("The engine failed.", 500)
        await self._prefill(turn, spelling.answer)
        await asyncio.sleep(self.token_s * len(spelling.answer.tokens))
        self._store(turn, spelling)
        return web.json_response(spelling.whole())

    async def _stream(self, request, turn, spelling, fault):
        response = web.StreamResponse(headers={"Content-Type": "text/event-stream; charset=utf-8"})
        await response.prepare(request)

        async def send(events):
            if events is None:
                request.transport.close()
            for event in events or ():
                await response.write(event)

        await send(spelling.before_prefill())
        if fault is Fault.ERROR_BEFORE_TOKEN:
            # Long enough for what came before to reach the router alone.
            await asyncio.sleep(0.01)
            await send(spelling.failure("The engine failed."))
            return response
        await self._prefill(turn, spelling.answer)
        await send(spelling.before_first_token())
        for token in spelling.answer.tokens:
            await send([spelling.token(token)])
            await asyncio.sleep(self.token_s)
            if fault is Fault.ERROR_AFTER_TOKEN:
                await send(spelling.failure("The engine failed."))
                return response
        self._store(turn, spelling)
        await send(spelling.ending())
        return response

    async def _prefill(self, turn, answer):
        await _until(lambda: self.fault is not Fault.FROZEN and not self.is_asleep)
        keys = _block_keys(turn.body.get("model", self.model) + turn.body.get("cache_salt", ""), turn.prompt)
        async with self._prefilling:
            hits = next((count for count, key in enumerate(keys) if key not in self._blocks), len(keys))
            turn.cached_tokens = answer.cached_tokens = hits * BLOCK_TOKENS
            await asyncio.sleep(self.prefill_s + self.prefill_s_per_token * (turn.prompt_tokens - turn.cached_tokens))
            self._blocks.update(keys)
        self._token_counts["queries"] += turn.prompt_tokens
        self._token_counts["hits"] += turn.cached_tokens

    def _store(self, turn, spelling):
        if turn.path == "/v1/responses" and turn.body.get("store", True):
            response = spelling.whole()
            self._stored[response["id"]] = response, turn.prompt + spelling.answer.text

    async def _stored_response(self, request):
        self.other_calls.append(request.path)
        if request.match_info["id"] not in self._stored:
            return self._error(f"Response with id '{request.match_info['id']}' not found.", 404)
        return web.json_response(self._stored[request.match_info["id"]][0])

    async def _health(self, request):
        await _until(lambda: self.answers_health)
        return web.Response()

    async def _is_sleeping(self, request):
        return web.json_response({"is_sleeping": self.is_asleep})

    async def _version(self, request):
        return web.json_response({"version": self.version})

    async def _server_info(self, request):
        mode = "null" if self.role == "direct" else self.role
        info = {"disaggregation_mode": mode, "dp_size": 1, "max_total_num_tokens": CAPACITY_TOKENS}
        info |= {"random_seed": self.random_seed, "version": self.version, "frontend": self.frontend}
        # The router only passes this port on to the decode worker.
        return web.json_response(info | {"disaggregation_bootstrap_port": request.url.port})

    async def _metrics(self, request):
        if self.engine != "vllm":
            raise web.HTTPNotFound
        labels = f'engine="0",model_name="{self.model}"'
        blocks = CAPACITY_TOKENS // BLOCK_TOKENS
        lines = [
            f'vllm:cache_config_info{{block_size="{BLOCK_TOKENS}",engine="0",num_gpu_blocks="{blocks}"}} 1.0',
            f"vllm:num_requests_running{{{labels}}} {self.running}",
            f"vllm:num_requests_waiting{{{labels}}} 0",
            f"vllm:kv_cache_usage_perc{{{labels}}} 0.0",
            f"vllm:prefix_cache_queries_total{{{labels}}} {self._token_counts['queries']}",
            f"vllm:prefix_cache_hits_total{{{labels}}} {self._token_counts['hits']}",
            f'vllm:engine_sleep_state{{{labels},sleep_state="awake"}} {int(not self.is_asleep)}',
            f'vllm:engine_sleep_state{{{labels},sleep_state="weights_offloaded"}} {int(self.is_asleep)}',
            f'vllm:engine_sleep_state{{{labels},sleep_state="discard_all"}} 0',
            "process_start_time_seconds 1798213000.0",
        ]
        return web.Response(text="\n".join(lines) + "\n")

    def _cards(self):
        card = {"object": "model", "created": 1_798_213_000, "owned_by": self.engine}
        base = card | {"id": self.model, "root": self.model, "parent": None, "max_model_len": 262_144}
        adapters = [
            card | {"id": name, "root": name, "parent": self.model, "max_model_len": None} for name in self.adapters
        ]
        return [base, *adapters]

    async def _models(self, request):
        return web.json_response({"object": "list", "data": self._cards()})

    async def _model(self, request):
        for card in self._cards():
            if card["id"] == request.match_info["id"]:
                return web.json_response(card)
        return self._error(f"The model '{request.match_info['id']}' does not exist", 404)

    async def _tokenize(self, request):
        self.other_calls.append(request.path)
        tokens = list(render(await request.json(), self.engine).encode())
        return web.json_response({"count": len(tokens), "max_model_len": 262_144, "tokens": tokens})

    async def _detokenize(self, request):
        self.other_calls.append(request.path)
        text = bytes((await request.json())["tokens"]).decode()
        return web.json_response({"prompt" if self.engine == "vllm" else "text": text})

    async def _count_tokens(self, request):
        self.other_calls.append(request.path)
        if isinstance(fault := self.fault_for(SeenTurn(request.path, {}, await request.read())), dict):
            return replayed(fault)
        prompt = render(await request.json(), self.engine)
        return web.json_response({"input_tokens": len(prompt) // CHARACTERS_PER_TOKEN})

    async def _embeddings(self, request):
        self.other_calls.append(request.path)
        body = await request.json()
        if not self._serves(body):
            return self._error(f"The model `{body['model']}` does not exist.", 404)
        embedding = {"object": "embedding", "index": 0, "embedding": [len(body["input"]), 0.5]}
        return web.json_response({"object": "list", "model": body.get("model"), "data": [embedding]})

    async def _reset(self, request):
        self.other_calls.append(request.path)
        if self.can_reset:
            self.flush()
        if self.engine == "vllm":
            return web.json_response({"success": self.can_reset})
        if self.can_reset:
            return web.Response(text="Cache flushed.\n")
        return web.Response(text="Flush cache failed.\n", status=400)

    def _serves(self, body):
        return self.engine == "sglang" or body.get("model", self.model) in (self.model, *self.adapters)

    def _error(self, message, status):
        return web.json_response(error_body(self.engine, message, status), status=status)


async def _until(condition):
    while not condition():  # noqa: ASYNC110 (it is a test's own thread that changes it)
        await asyncio.sleep(0.02)


def _block_keys(model, prompt):
    chain = hashlib.blake2b(model.encode(), digest_size=16)
    keys = []
    for end in range(_BLOCK_CHARACTERS, len(prompt) + 1, _BLOCK_CHARACTERS):
        chain.update(prompt[end - _BLOCK_CHARACTERS : end].encode())
        keys.append(chain.digest())
    return keys


def scripted_fleet(host, count, engine="vllm", router_options=None, **attributes):
    """A router under the default policy, and its direct workers. Worker N is named `direct-N`."""
    workers = [ScriptedWorker(host, engine, **attributes) for _ in range(count)]
    return host.router(direct=workers, **{"policy": "cost"} | (router_options or {})), workers
