"""Routes that generate nothing: what the worker is, how full it is, and the verbs on its cache."""

import asyncio
import time
from functools import partial

import aiohttp
import msgspec
from aiohttp import web

from warmturn import httpd
from warmturn.common.network import url_of
from warmturn.cost.steps import prefill_seconds
from warmturn.transfer.errors import TransferError
from warmturn.wire.bodies import decode_body
from warmturn.wire.errors import ApiError
from warmturn.wire.info import KvEventSource, LastFlush, ModelCard, ModelList, ServerInfo, WorkerProfile
from warmturn.wire.kv import HoldName, KvTransferParams, RankAddress, SessionList, SessionTurn, Taken
from warmturn.wire.requests import AdmissionQuery, FlushQuery, Parsed
from warmturn.worker.api.handoff import find_source, own_host
from warmturn.worker.service import Worker

_FLUSH_RETRY_S = 0.05


class ControlApi:
    def __init__(
        self, worker: Worker, profile: WorkerProfile, kv_events: KvEventSource | None, http: aiohttp.ClientSession
    ) -> None:
        self._http = http
        self._worker = worker
        self._scheduler = worker.scheduler
        self._profile = profile
        self._kv_events = kv_events
        self._started_unix = int(time.time())
        self._flush_count = 0
        self._flushed_s = 0.0

    def routes(self) -> list[web.RouteDef]:
        return [
            web.get("/health", self._health),
            web.get("/v1/models", self._models),
            web.get("/server_info", self._server_info),
            web.get("/query", self.query),
            web.post("/reset_prefix_cache", self._reset_prefix_cache),
            web.get("/flush_cache", self._flush_cache),
            web.post("/flush_cache", self._flush_cache),
            web.get("/kv/admission", self._admission),
            web.get("/kv/sessions", self._sessions),
            web.post("/kv/drop", self._drop),
            web.post("/kv/take", self._take),
            web.post("/kv/release", self._release),
        ]

    async def query(self, request: web.Request) -> web.Response:
        if hold_id := request.query.get("transfer_id"):
            await self._worker.wait_for_hold(hold_id)
        listener = url_of(own_host(request), self._worker.exchange.port, "tcp")
        return httpd.json_response({"0": RankAddress(self._worker.model.engine_id, {"0": {"0": listener}})})

    async def _health(self, request: web.Request) -> web.Response:
        return httpd.json_response({"status": "ok"})

    async def _models(self, request: web.Request) -> web.Response:
        profile = self._profile
        last_flush = LastFlush(self._flush_count, time.monotonic() - self._flushed_s)
        card = ModelCard(
            profile.model,
            created=self._started_unix,
            max_model_len=profile.max_model_len,
            warmturn=profile,
            warmturn_engine_id=self._worker.model.engine_id,
            warmturn_last_flush=last_flush if self._flush_count else None,
        )
        return httpd.json_response(ModelList([card]))

    async def _server_info(self, request: web.Request) -> web.Response:
        return httpd.json_response(
            ServerInfo(
                profile=self._profile,
                engine_id=self._worker.model.engine_id,
                pages=self._scheduler.page_counts(),
                load=self._scheduler.load(),
                pulled_bytes=dict(self._worker.exchange.pulled_bytes),
                failed_pulls=self._worker.exchange.failed_pulls,
                kv_events=self._kv_events,
                prompt_tokens=self._scheduler.prompt_tokens,
                host_pages=self._scheduler.tiers.host_page_counts(),
            )
        )

    async def _reset_prefix_cache(self, request: web.Request) -> web.Response:
        await self._worker.wait_for_moves()
        return httpd.json_response({"success": self._clear_cache()})

    async def _flush_cache(self, request: web.Request) -> web.Response:
        deadline_s = time.monotonic() + _parse_query(request, FlushQuery).timeout
        await self._worker.wait_for_moves()
        while not self._clear_cache():
            if time.monotonic() >= deadline_s:
                raise ApiError("The cache was not flushed: requests or transfers are using it")
            await asyncio.sleep(_FLUSH_RETRY_S)
        return httpd.json_response({"success": True})

    def _clear_cache(self) -> bool:
        if not self._scheduler.clear_cache():
            return False
        self._flush_count += 1
        self._flushed_s = time.monotonic()
        return True

    async def _admission(self, request: web.Request) -> web.Response:
        query = _parse_query(request, AdmissionQuery)
        backlog_s = partial(prefill_seconds, self._profile.estimated_step_times, 0)
        return httpd.json_response(self._scheduler.admission(query.session_id, query.tokens, backlog_s))

    async def _sessions(self, request: web.Request) -> web.Response:
        tiers = self._scheduler.tiers
        block_tokens = self._scheduler.limits.block_tokens
        resident = {
            name: blocks * block_tokens for name in tiers.session_ids() if (blocks := tiers.resident_blocks(name))
        }
        return httpd.json_response(SessionList(resident))

    async def _drop(self, request: web.Request) -> web.Response:
        turn = decode_body(await request.read(), SessionTurn)
        await self._worker.wait_for_moves()
        freed_pages = self._scheduler.tiers.drop(turn)
        return httpd.json_response({"freed_tokens": freed_pages * self._scheduler.limits.block_tokens})

    async def _take(self, request: web.Request) -> web.Response:
        params = decode_body(await request.read(), KvTransferParams)
        if params.take is None or not params.names_source:
            raise ApiError("Give `take`, and remote_bootstrap_addr or else remote_host and remote_port")
        try:
            order = await find_source(params, None, self._http)
        except TransferError as error:
            return httpd.json_response(Taken(0, error=str(error)))
        return httpd.json_response(await self._worker.taker.take(params.take, order.source))

    async def _release(self, request: web.Request) -> web.Response:
        hold = decode_body(await request.read(), HoldName)
        released = self._scheduler.tiers.holds.release(hold.transfer_id)
        self._worker.reschedule()
        return httpd.json_response({"released": released})


def _parse_query(request: web.Request, kind: type[Parsed]) -> Parsed:
    try:
        return msgspec.convert(dict(request.query), kind, strict=False)
    except msgspec.ValidationError as error:
        raise ApiError(f"Invalid query: {error}") from error
