"""From a parsed request to a job that the engine can run to its end."""

import random
import uuid
from dataclasses import dataclass

import aiohttp
from aiohttp import web

from warmturn.common.errors import given_or
from warmturn.engine.eviction import Retention
from warmturn.transfer.errors import TransferError
from warmturn.wire import headers
from warmturn.wire.errors import ApiError
from warmturn.wire.kv import SessionTurn
from warmturn.wire.requests import GenerateRequest, OpenAiRequest, Sampling
from warmturn.worker.api.handoff import find_source
from warmturn.worker.api.prompts import PromptTokenizer, context_exceeded
from warmturn.worker.generation import Job
from warmturn.worker.runner import LoadedModel, SamplingRule, TokenIds

# With no length asked for, a model that has no end token would run to the end of its context.
_ENDLESS_MODEL_TOKENS = 128
_MAX_SESSION_ID_CHARACTERS = 512


@dataclass(frozen=True, kw_only=True)
class Output:
    """The options that each API spells in its own way."""

    sampling: Sampling
    max_tokens: int | None
    min_tokens: int | None
    seed: int | None
    logprobs: int | None = None


class JobMaker:
    def __init__(self, model: LoadedModel, model_name: str, http: aiohttp.ClientSession) -> None:
        self.model_name = model_name
        self.prompts = PromptTokenizer(model)
        self._model = model
        self._http = http

    def check_model(self, name: str | None) -> None:
        if name is not None and name != self.model_name:
            message = f"The model `{name}` is not served here; `{self.model_name}` is"
            raise ApiError(message, status=404, param="model", code="model_not_found")

    async def make(
        self,
        http_request: web.Request,
        request: OpenAiRequest | GenerateRequest,
        prompt_ids: TokenIds,
        output: Output,
    ) -> Job:
        sampling = output.sampling
        params = request.kv_transfer_params
        defaults = self._model.defaults
        rule = self._sampling_rule(output)
        stop = given_or(sampling.stop, defaults.stop_strings)
        max_tokens = self._output_length(len(prompt_ids), output)
        stop_ids = frozenset(self.prompts.of_ids(sampling.stop_token_ids, "stop_token_ids").tolist())
        session = _session_of(http_request, request.session_id)
        if params.do_remote_prefill and not params.names_source:
            message = "do_remote_prefill needs remote_host and remote_port, or remote_bootstrap_addr"
            raise ApiError(message, param="kv_transfer_params")
        pull = None
        pull_error = None
        if params.names_source:
            try:
                pull = await find_source(params, session, self._http)
            except TransferError as error:
                pull_error = str(error)
        return Job(
            prompt_ids=prompt_ids,
            max_tokens=max_tokens,
            min_tokens=given_or(output.min_tokens, min(defaults.min_new_tokens, max_tokens)),
            sampling=rule,
            stop_ids=stop_ids if sampling.ignore_eos else stop_ids | self._model.tokenizer.eos_ids,
            stop_strings=(stop,) if isinstance(stop, str) else tuple(stop),
            banned_first_ids=tuple(defaults.begin_suppress_tokens),
            skip_special_tokens=given_or(sampling.skip_special_tokens, defaults.skip_special_tokens),
            cache_salt=request.cache_salt,
            priority=request.priority,
            session=session,
            hold_id=(params.transfer_id or uuid.uuid4().hex) if params.do_remote_decode else None,
            retention=Retention(params.eviction_priority, params.evict_first),
            retires=params.retire,
            pull=pull,
            pull_error=pull_error,
        )

    def _sampling_rule(self, output: Output) -> SamplingRule:
        asked = output.sampling
        defaults = self._model.defaults
        rule = SamplingRule(
            temperature=given_or(asked.temperature, defaults.temperature if defaults.do_sample else 0.0),
            top_p=given_or(asked.top_p, defaults.top_p),
            top_k=max(given_or(asked.top_k, defaults.top_k), 0),
            min_p=given_or(asked.min_p, defaults.min_p),
            repetition_penalty=given_or(asked.repetition_penalty, defaults.repetition_penalty),
            presence_penalty=given_or(asked.presence_penalty, defaults.presence_penalty),
            frequency_penalty=given_or(asked.frequency_penalty, defaults.frequency_penalty),
            seed=given_or(output.seed, random.getrandbits(63)),
            logprobs=output.logprobs,
            banned_ids=tuple(defaults.suppress_tokens),
        )
        if rule.has_penalty and not self._model.has_logits:
            message = "A timed worker has no logits for repetition_penalty, presence_penalty or frequency_penalty"
            raise ApiError(message, code="unsupported_parameter")
        return rule

    def _output_length(self, prompt_tokens: int, output: Output) -> int:
        if prompt_tokens == 0:
            raise ApiError("The prompt is empty", param="prompt")
        room = self._model.max_model_len - prompt_tokens
        min_tokens = output.min_tokens or 0
        unasked = self._model.defaults.most_new_tokens(prompt_tokens)
        if unasked is None:
            unasked = room if self._model.tokenizer.eos_ids else _ENDLESS_MODEL_TOKENS
        max_tokens = output.max_tokens or max(1, min(room, max(unasked, min_tokens)))
        if max_tokens > room:
            raise context_exceeded(self._model.max_model_len, f"{prompt_tokens} prompt and {max_tokens} output tokens")
        if min_tokens > max_tokens:
            raise ApiError(f"min_tokens is {min_tokens}, above the limit of {max_tokens}", param="min_tokens")
        return max_tokens


def _session_of(request: web.Request, named_in_body: str | None) -> SessionTurn | None:
    session_id = headers.named_session(request.headers) or named_in_body
    turn = request.headers.get(headers.TURN, "0")
    if not session_id:
        return None
    if len(session_id) > _MAX_SESSION_ID_CHARACTERS or not session_id.isprintable():
        raise ApiError(f"A session id is printable text of at most {_MAX_SESSION_ID_CHARACTERS} characters")
    if not turn.isdecimal() or len(turn) > 18:
        raise ApiError(f"{headers.TURN} must be a whole number")
    return SessionTurn(session_id, int(turn))
