"""OpenAI's completions and chat, with vLLM's additions."""

import time
import uuid

from aiohttp import web

from warmturn import httpd
from warmturn.wire.apis import MESSAGES, RESPONSES
from warmturn.wire.bodies import split_fields
from warmturn.wire.errors import ApiError
from warmturn.wire.requests import ChatRequest, CompletionRequest, OpenAiRequest, parse_fields, parse_request
from warmturn.worker.api.choices import ChatChoice, ChoiceWriter, CompletionChoice, Json
from warmturn.worker.api.handoff import account_for, own_host
from warmturn.worker.api.jobs import JobMaker, Output
from warmturn.worker.api.streaming import send_whole, stream_events
from warmturn.worker.generation import Delta, Generation
from warmturn.worker.runner import TokenIds
from warmturn.worker.service import Worker

_DEFAULT_COMPLETION_TOKENS = 16


class OpenAiApi:
    def __init__(self, worker: Worker, jobs: JobMaker) -> None:
        self._worker = worker
        self._jobs = jobs

    def routes(self) -> list[web.RouteDef]:
        return [
            web.post("/v1/completions", self._complete),
            web.post("/v1/chat/completions", self._chat),
            web.post("/tokenize", self._tokenize),
            *(web.route("*", api.path + "{rest:(/.*)?}", self._refuse_api) for api in (MESSAGES, RESPONSES)),
        ]

    async def _refuse_api(self, http_request: web.Request) -> web.Response:
        raise ApiError(
            f"{MESSAGES.path} and {RESPONSES.path} need vLLM or SGLang, and this is a built-in or timed worker: "
            "start the workers with --engine vllm or --engine sglang, or use /v1/chat/completions",
            status=404,
        )

    async def _complete(self, http_request: web.Request) -> web.StreamResponse:
        request = parse_request(await http_request.read(), CompletionRequest)
        prompt_ids = await self._prompt_of(request)
        max_tokens = request.max_tokens or _DEFAULT_COMPLETION_TOKENS
        writer = CompletionChoice(request, self._worker.model.tokenizer, request.logprobs is not None)
        return await self._answer(http_request, request, prompt_ids, writer, max_tokens, request.logprobs)

    async def _chat(self, http_request: web.Request) -> web.StreamResponse:
        request = parse_request(await http_request.read(), ChatRequest)
        prompt_ids = await self._prompt_of(request)
        max_tokens = request.max_completion_tokens or request.max_tokens
        logprobs = request.top_logprobs if request.logprobs else None
        writer = ChatChoice(request, self._worker.model.tokenizer)
        return await self._answer(http_request, request, prompt_ids, writer, max_tokens, logprobs)

    async def _tokenize(self, http_request: web.Request) -> web.Response:
        fields = split_fields(await http_request.read())
        request = parse_fields(fields, ChatRequest) if "messages" in fields else parse_fields(fields, CompletionRequest)
        tokens = (await self._prompt_of(request)).tolist()
        max_model_len = self._worker.model.max_model_len
        return httpd.json_response({"count": len(tokens), "max_model_len": max_model_len, "tokens": tokens})

    async def _prompt_of(self, request: CompletionRequest | ChatRequest) -> TokenIds:
        self._jobs.check_model(request.model)
        if isinstance(request, ChatRequest):
            return await self._jobs.prompts.of_chat(request)
        return await self._jobs.prompts.of_completion(request)

    async def _answer(
        self,
        http_request: web.Request,
        request: OpenAiRequest,
        prompt_ids: TokenIds,
        writer: ChoiceWriter,
        max_tokens: int | None,
        logprobs: int | None,
    ) -> web.StreamResponse:
        output = Output(
            sampling=request,
            max_tokens=max_tokens,
            min_tokens=request.min_tokens,
            seed=request.seed,
            logprobs=logprobs,
        )
        job = await self._jobs.make(http_request, request, prompt_ids, output)
        with self._worker.generate(job) as generation:
            answer = _OpenAiAnswer(
                self._worker, generation, request, writer, self._jobs.model_name, own_host(http_request)
            )
            if request.stream:
                return await stream_events(http_request, generation, answer.events)
            return await send_whole(http_request, generation, answer.body)


class _OpenAiAnswer:
    def __init__(
        self,
        worker: Worker,
        generation: Generation,
        request: OpenAiRequest,
        writer: ChoiceWriter,
        model: str,
        host: str,
    ) -> None:
        self._worker = worker
        self._generation = generation
        self._request = request
        self._writer = writer
        self._host = host
        self._sent_tokens = 0
        self._head = {
            "id": f"{writer.id_prefix}-{uuid.uuid4().hex}",
            "object": writer.object_name,
            "created": int(time.time()),
            "model": model,
        }

    def events(self, delta: Delta) -> list[Json]:
        event = self.body(delta)
        options = self._request.stream_options
        usage = event["usage"]
        if not options.continuous_usage_stats:
            del event["usage"]
        if delta.ending and options.include_usage:
            return [event, self._head | {"choices": [], "usage": usage}]
        return [event]

    def body(self, delta: Delta) -> Json:
        prompt_ids = self._generation.job.prompt_ids
        choice = self._writer.write(delta)
        body: Json = self._head | {"choices": [choice]}
        if self._request.return_token_ids:
            choice["token_ids"] = [sampled.token_id for sampled in delta.tokens]
            if self._sent_tokens == 0:
                # Where vLLM puts them.
                parent = body if isinstance(self._request, ChatRequest) else choice
                parent["prompt_token_ids"] = prompt_ids.tolist()
        self._sent_tokens += len(delta.tokens)
        body["usage"] = {
            "prompt_tokens": len(prompt_ids),
            "completion_tokens": self._sent_tokens,
            "total_tokens": len(prompt_ids) + self._sent_tokens,
        }
        if delta.ending:
            asked = self._request.kv_transfer_params
            account = account_for(self._worker, self._generation, delta.ending.leg, asked, self._host)
            body["usage"]["prompt_tokens_details"] = {"cached_tokens": account.cached_tokens}
            body |= account.fields
        return body
