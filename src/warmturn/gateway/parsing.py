"""From a client's request to what the routing core needs to know of it."""

import asyncio
import re
from collections.abc import Awaitable, Callable
from concurrent.futures import ThreadPoolExecutor
from typing import TypeVar

import msgspec
from aiohttp import web
from msgspec import Struct

from warmturn.gateway.bodies import RequestBody
from warmturn.gateway.callers import Caller, current_caller
from warmturn.gateway.model_pool import ModelPool
from warmturn.gateway.prompts import is_one_sequence
from warmturn.gateway.stored_responses import StoredResponses
from warmturn.gateway.worker_registry import WorkerRegistry
from warmturn.routing.model import Prompt
from warmturn.routing.workers import Needs
from warmturn.wire import headers
from warmturn.wire.apis import GENERATE, RESPONSES, Api
from warmturn.wire.apis.content import BILLING_LINE
from warmturn.wire.apis.openings import opening_key
from warmturn.wire.apis.prompts import PromptParts, PromptReader
from warmturn.wire.bodies import Fields, fields_within, is_given, is_true, text_in
from warmturn.wire.errors import ApiError

_Result = TypeVar("_Result")

_PASSED_HEADERS = (
    "anthropic-version",
    "anthropic-beta",
    "openai-beta",
    "traceparent",
    "tracestate",
    headers.REQUEST_ID,
)
_BILLING_LINE = re.compile(rf'{BILLING_LINE}[^"\\]*'.encode())
_BILLING_LINE_BYTES = 512


class ParsedRequest(Struct, frozen=True, kw_only=True):
    http: web.Request
    arrived_s: float
    api: Api
    body: RequestBody
    pool: ModelPool
    caller: Caller | None
    passed_headers: dict[str, str]
    is_streamed: bool
    # The router has asked for the usage, and the client has not.
    hides_usage: bool
    # The worker may keep the answer for a later `previous_response_id`.
    may_be_stored: bool
    parts: PromptParts
    prompt: Prompt
    session: str | None
    parent_session: str | None
    # The client would rather be held at the gate than refused at once.
    is_patient: bool
    needs: Needs
    # The conversation that its `previous_response_id` belongs to.
    conversation: str | None

    @property
    def team_name(self) -> str | None:
        return self.caller.team.name if self.caller else None


class RequestParser:
    def __init__(self, registry: WorkerRegistry, stored_responses: StoredResponses) -> None:
        self._registry = registry
        self._stored_responses = stored_responses
        self._reader = PromptReader()
        # A large body is parsed off the event loop, where it would stall every stream. One at a time bounds the copies.
        self._large_body_thread = ThreadPoolExecutor(1, thread_name_prefix="large-bodies")
        self._large_body_reader = PromptReader()

    def close(self) -> None:
        self._large_body_thread.shutdown(wait=False, cancel_futures=True)

    async def parse(self, request: web.Request, api: Api, body: RequestBody, arrived_s: float) -> ParsedRequest:
        await self.split(body)
        caller = current_caller.get()
        pool, needs, conversation = await self.needs_of(body, caller, request.headers.get(headers.TARGET_WORKER))
        if caller:
            salt_for_team(body, caller)
        if api is GENERATE and "model" in body.fields:
            _respell_model(body, needs)
        salt = _salt_of(body.fields, pool, needs)
        if body.is_large:
            parts = await self._off_loop(_read, api, body, salt, self._large_body_reader)
        else:
            parts = _read(api, body, salt, self._reader)
        is_streamed = is_true(body.fields, "stream")
        is_only_turn = headers.says_true(request.headers, headers.ONLY_TURN)
        return ParsedRequest(
            http=request,
            arrived_s=arrived_s,
            api=api,
            body=body,
            pool=pool,
            caller=caller,
            passed_headers=_passed_headers(request),
            is_streamed=is_streamed,
            hides_usage=is_streamed and api.has_optional_usage and _ask_for_usage(body),
            may_be_stored=api is RESPONSES and body.fields.get("store") != msgspec.Raw(b"false"),
            parts=parts,
            prompt=pool.estimator.prompt_of(parts, api.max_output_tokens(body.fields) or 0, is_only_turn),
            session=_session_name(headers.named_session(request.headers), caller),
            parent_session=_session_name(headers.named_parent(request.headers), caller),
            is_patient=not headers.says_true(request.headers, headers.NO_WAIT),
            needs=needs,
            conversation=conversation,
        )

    def forget(self, request: ParsedRequest) -> None:
        """For a turn that was not served. The large bodies' reader belongs to its thread, and sees few prompts."""
        self._reader.forget(request.parts)

    async def split(self, body: RequestBody) -> None:
        """Splits the body into its top-level fields, unless that has been done."""
        if body.fields:
            return
        if body.is_large:
            await self._off_loop(body.parse)
        else:
            body.parse()

    async def opening_key(self, api: Api, body: RequestBody) -> bytes:
        """The body must have been split."""
        if body.is_large:
            return await self._off_loop(opening_key, api, body.fields)
        return opening_key(api, body.fields)

    async def needs_of(
        self, body: RequestBody, caller: Caller | None, target_index: str | None = None
    ) -> tuple[ModelPool, Needs, str | None]:
        """Returns the request's model, what it needs of a worker, and the conversation of its stored response."""
        fields = body.fields
        previous_id = text_in(fields, "previous_response_id")
        stored = await self._stored_responses.find(previous_id, caller) if previous_id else None
        stored_in = self._registry.server_of[stored.worker].pool if stored else None
        pool = self._registry.pools.choose(body, stored_in)
        if stored_in and stored_in is not pool:
            raise ApiError(f"The previous response is of the model `{stored_in.name}`", param="previous_response_id")
        needs = Needs(
            adapter=_adapter_in(fields, pool),
            needs_one_worker=bool(previous_id) or is_true(fields, "background"),
            stored_on=stored.worker if stored else None,
            target=None if target_index is None else _target_worker(target_index, pool),
            is_one_sequence=is_one_sequence(fields),
        )
        conversation = stored.conversation if stored else None
        return pool, needs, conversation

    def _off_loop(self, function: Callable[..., _Result], *arguments: object) -> Awaitable[_Result]:
        return asyncio.get_running_loop().run_in_executor(self._large_body_thread, function, *arguments)


def salt_for_team(body: RequestBody, caller: Caller) -> None:
    """The router's keys and the workers' both follow this field."""
    own_salt = text_in(body.fields, "cache_salt")
    if own_salt is None and is_given(body.fields, "cache_salt"):
        raise ApiError("`cache_salt` must be one string", param="cache_salt")
    body.set("cache_salt", caller.cache_salt(own_salt))


def _session_name(given: str | None, caller: Caller | None) -> str | None:
    if not given:
        return None
    name = headers.header_safe(given)
    return caller.session(name) if caller else name


def _adapter_in(fields: Fields, pool: ModelPool) -> str | None:
    if not pool.adapters:
        return None
    model = text_in(fields, "model") or ""
    # SGLang also takes `base:adapter`, and a field of its own.
    names = (model, model.partition(":")[2], text_in(fields, "lora_path"))
    return next((name for name in names if name in pool.adapters), None)


def _respell_model(body: RequestBody, needs: Needs) -> None:
    """`/generate` has no such field but at this router, and names an adapter in another."""
    body.remove("model")
    if needs.adapter:
        body.set("lora_path", needs.adapter)


def _salt_of(fields: Fields, pool: ModelPool, needs: Needs) -> bytes:
    """An adapter's KV is not the base model's, and a stored response stands before the input."""
    salt = f"{needs.adapter or ''}{text_in(fields, 'previous_response_id') or ''}".encode()
    if pool.shows_billing_line and "system" in fields:
        billing_line = _BILLING_LINE.search(memoryview(fields["system"]), 0, _BILLING_LINE_BYTES)
        # SGLang leaves this line in the prompt, so prompts that differ in it share no KV.
        if billing_line:
            salt += billing_line[0]
    return salt


def _read(api: Api, body: RequestBody, salt: bytes, reader: PromptReader) -> PromptParts:
    parts = reader.read(api, body.fields, salt)
    if parts.has_named_attachments:
        body.unname_attachments(api.prompt_fields)
    return parts


def _target_worker(index: str, pool: ModelPool) -> str:
    by_index = {str(number): name for number, name in enumerate(pool.router.workers.answering_names())}
    if index not in by_index:
        raise ApiError(f"{headers.TARGET_WORKER} must be from 0 to {len(by_index) - 1}")
    return by_index[index]


def _passed_headers(request: web.Request) -> dict[str, str]:
    return {name: value for name in _PASSED_HEADERS if (value := request.headers.get(name)) and value.isascii()}


def _ask_for_usage(body: RequestBody) -> bool:
    """Without it lengths and cache hits would be guesses. Returns whether the client had not asked."""
    options = fields_within(body.fields, "stream_options")
    if is_true(options, "include_usage"):
        return False
    body.set("stream_options", {**options, "include_usage": True})
    return True
