"""A client's body: read within the limits, rid of the fields that are not a client's to set, and released early."""

import asyncio
import mmap
from collections.abc import Callable, Iterable, Mapping
from typing import Self

import msgspec
from aiohttp import StreamReader, web

from warmturn.gateway.budget import Budget
from warmturn.gateway.limits import LARGE_BODY_BYTES, Limits
from warmturn.wire.apis.content import without_attachment_names
from warmturn.wire.bodies import (
    MAX_BODY_BYTES,
    Buffers,
    Fields,
    body_too_large,
    decode_body,
    encode_fields,
    fields_within,
    split_fields,
)
from warmturn.wire.errors import ApiError

_UPLOAD_TIMEOUT_S = 120.0
_RELEASE_CHECK_S = 1.0

_ROUTER_FIELDS = frozenset(
    # They name hosts for a worker to contact, or choose a rank.
    {"kv_transfer_params", "ec_transfer_params", "encoder_urls", "encoder_handoff", "http_worker_ipc", "decode_tp_size"}
    | {"bootstrap_host", "bootstrap_port", "bootstrap_room", "bootstrap_pair_key"}
    | {"routed_dp_rank", "disagg_prefill_dp_rank", "data_parallel_rank"}
    # They put a request, or its cache, ahead of other clients'.
    | {"priority", "kv_hints"}
    # They name a request, a stored response, a session or an attachment's cache entry, which may be another client's.
    | {"rid", "request_id", "session_id", "session_params", "mm_hashes", "mm_content_hashes"}
)
# vLLM copies this object into the place where it looks for those fields.
_EXTRA_ARGUMENTS = "vllm_xargs"


class RequestBody:
    """The only holder of a body's bytes, so `release` frees them."""

    def __init__(self, limits: Limits, team: str | None) -> None:
        self.fields: Fields = {}
        self.is_released = False
        self._limits = limits
        self._team = team
        self._content: bytes | memoryview = b""
        self._is_changed = False
        self._budget: Budget | None = None
        self._taken_bytes = 0
        self._release_timer: asyncio.TimerHandle | None = None

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *exception: object) -> None:
        self.release()

    @property
    def is_large(self) -> bool:
        return len(self._content) > LARGE_BODY_BYTES

    @property
    def is_budget_over_half(self) -> bool:
        return self._budget is not None and self._budget.is_over_half(self._team)

    async def read(self, request: web.Request) -> None:
        """Reading stops while there is no room, so a client that waits is held back by TCP."""
        is_compressed = "Content-Encoding" in request.headers
        size = None if is_compressed else request.content_length
        if size is not None and size > MAX_BODY_BYTES:
            raise body_too_large()
        if size is not None and size > LARGE_BODY_BYTES:
            await self._read_large(request, [], size)
        else:
            await self._read_usual(request)
        self._keep_only(len(self._content))

    def parse(self) -> None:
        self.fields = split_fields(self._content)
        for name in _ROUTER_FIELDS.intersection(self.fields):
            self.remove(name)
        extra = fields_within(self.fields, _EXTRA_ARGUMENTS)
        if not _ROUTER_FIELDS.isdisjoint(extra):
            self.set(_EXTRA_ARGUMENTS, {name: raw for name, raw in extra.items() if name not in _ROUTER_FIELDS})

    def set(self, name: str, value: object) -> None:
        self.fields[name] = msgspec.Raw(msgspec.json.encode(value))
        self._is_changed = True

    def remove(self, name: str) -> None:
        del self.fields[name]
        self._is_changed = True

    def encoded(self, added: Mapping[str, object] | None = None) -> Buffers:
        """Every field that is not changed keeps its bytes."""
        if added:
            return encode_fields({**self.fields, **added})
        return encode_fields(self.fields) if self._is_changed else [self._content]

    def unname_attachments(self, names: Iterable[str]) -> None:
        for name in self.fields.keys() & names:
            self.set(name, without_attachment_names(decode_body(self.fields[name], object)))

    def release(self) -> None:
        self.cancel_early_release()
        self.is_released = True
        self.fields = {}
        self._content = b""
        self._keep_only(0)

    def release_when_needed(self, sent: list[Buffers], is_sent: Callable[[], bool]) -> None:
        """Releases the body, and the copies in `sent`, once it has been sent and other requests wait for its room.

        A whole answer or a long queue can take minutes. Being able to retry is not worth refusing others for.
        """

        def check() -> None:
            if self._budget and self._budget.has_waiters and is_sent():
                for body in sent:
                    body.clear()
                self.release()
            else:
                self.release_when_needed(sent, is_sent)

        self._release_timer = asyncio.get_running_loop().call_later(_RELEASE_CHECK_S, check)

    def cancel_early_release(self) -> None:
        if self._release_timer:
            self._release_timer.cancel()
            self._release_timer = None

    async def _read_usual(self, request: web.Request) -> None:
        """Bytes are charged as they arrive, so that slow uploads do not take the room of others."""
        stream = request.content
        budget = self._limits.usual_bodies
        self._budget = budget
        parts = []
        deadline_s = asyncio.get_running_loop().time() + _UPLOAD_TIMEOUT_S
        while part := stream.read_nowait() or await _next_part(stream, deadline_s):
            await self._limits.take(budget, len(part), self._team)
            self._taken_bytes += len(part)
            parts.append(part)
            if self._taken_bytes > LARGE_BODY_BYTES:
                await self._read_large(request, parts, MAX_BODY_BYTES)
                return
        self._content = b"".join(parts)

    async def _read_large(self, request: web.Request, first_parts: list[bytes], most_bytes: int) -> None:
        """Room for all of it is taken at once, or half-read bodies could fill the budget and wait for each other."""
        await self._limits.take(self._limits.large_bodies, most_bytes, self._team)
        self._keep_only(0)
        self._budget = self._limits.large_bodies
        self._taken_bytes = most_bytes
        # Unlike the heap, a mapping goes back to the system when it is freed.
        mapping = mmap.mmap(-1, most_bytes, flags=mmap.MAP_PRIVATE)
        while first_parts:
            _append(mapping, first_parts.pop(0))
        deadline_s = asyncio.get_running_loop().time() + _UPLOAD_TIMEOUT_S
        while part := await _next_part(request.content, deadline_s):
            _append(mapping, part)
        self._content = memoryview(mapping)[: mapping.tell()]

    def _keep_only(self, size: int) -> None:
        """Gives the rest of what was taken back to the budget."""
        if self._budget and size < self._taken_bytes:
            self._budget.give_back(self._taken_bytes - size, self._team)
            self._taken_bytes = size


def _append(mapping: mmap.mmap, part: bytes) -> None:
    if mapping.tell() + len(part) > len(mapping):
        raise body_too_large()
    mapping.write(part)


async def _next_part(stream: StreamReader, deadline_s: float) -> bytes:
    if stream.at_eof():
        return b""
    try:
        async with asyncio.timeout_at(deadline_s):
            return await stream.readany()
    except TimeoutError:
        raise ApiError(f"The body did not arrive within {_UPLOAD_TIMEOUT_S:g} s", status=408) from None
