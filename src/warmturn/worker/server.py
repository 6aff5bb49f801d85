"""One worker process: bind, load, serve."""

import asyncio
import logging
import socket
import uuid
from collections.abc import AsyncIterator
from contextlib import AsyncExitStack, asynccontextmanager
from dataclasses import dataclass, field
from functools import partial

import aiohttp
import uvloop

from warmturn import __version__, httpd
from warmturn.common.heap import heap_frozen
from warmturn.common.network import checked_key, listen, port_of, url_of
from warmturn.transfer.protocol.greeting import require_secret_off_loopback, secret_for
from warmturn.wire.info import WorkerProfile
from warmturn.worker.api.control import ControlApi
from warmturn.worker.api.generate import GenerateApi
from warmturn.worker.api.jobs import JobMaker
from warmturn.worker.api.openai import OpenAiApi
from warmturn.worker.kv_events import KvEventPublisher
from warmturn.worker.runner import LoadedModel
from warmturn.worker.service import Worker
from warmturn.worker.settings import ModelSettings, WorkerSettings
from warmturn.worker.timed import load_timed

log = logging.getLogger(__name__)


@dataclass(frozen=True)
class Listeners:
    http: socket.socket
    kv: socket.socket
    bootstrap: socket.socket | None
    # What callers must present to any of them.
    api_key: str | None = field(repr=False)

    @classmethod
    def bind(cls, settings: WorkerSettings, api_key: str | None = None) -> "Listeners":
        kv = listen(settings.host, settings.kv_port, "--host or --kv-port")
        require_secret_off_loopback(kv.getsockname()[0], secret_for(api_key))
        bootstrap = None
        if settings.bootstrap_port is not None:
            bootstrap = listen(settings.host, settings.bootstrap_port, "--bootstrap-port")
        http = listen(settings.host, settings.port, "--host or --port")
        return cls(http=http, kv=kv, bootstrap=bootstrap, api_key=api_key)


def run_worker(model_settings: ModelSettings, settings: WorkerSettings, api_key: str | None) -> None:
    # Bind first: a busy port should not cost the minutes that loading can take.
    listeners = Listeners.bind(settings, checked_key(api_key, "worker_api_key"))
    model = load_model(model_settings, settings)

    async def serve() -> None:
        async with serving_worker(model, model_settings, settings, listeners):
            url = url_of(settings.host, port_of(listeners.http))
            log.info("serving %s at %s on %s", model_settings.model_name, url, model.placement)
            await httpd.until_signalled()

    # PyTorch and transformers bring a million objects, and a collection over them would stall a step.
    with heap_frozen():
        uvloop.run(serve())


def load_model(model_settings: ModelSettings, settings: WorkerSettings) -> LoadedModel:
    model_settings.require_launchable()
    engine_id = uuid.uuid4().hex
    if model_settings.engine == "timed":
        return load_timed(model_settings, settings, engine_id)
    model_settings.require_installed()
    from warmturn.worker.model.load import load_torch

    return load_torch(model_settings, settings, engine_id)


@asynccontextmanager
async def serving_worker(
    model: LoadedModel, model_settings: ModelSettings, settings: WorkerSettings, listeners: Listeners
) -> AsyncIterator[Worker]:
    key = listeners.api_key
    check_access = partial(httpd.require_key, key=key) if key else None
    # For a peer's /query. Only a caller that has presented this same key can name the peer.
    headers = {"Authorization": f"Bearer {key}"} if key else {}
    events = None
    if settings.kv_events_port is not None:
        events = KvEventPublisher(settings.host, settings.kv_events_port, model.limits.block_tokens, key)
    backend = model_settings.transfer_backend or "auto"
    worker = Worker(model, listeners.kv, secret_for(key), backend, events.publish if events else None)
    async with AsyncExitStack() as stack:
        # If the step loop fails, the group cancels the caller and the process ends.
        tasks = await stack.enter_async_context(asyncio.TaskGroup())
        http = await stack.enter_async_context(
            aiohttp.ClientSession(connector=aiohttp.TCPConnector(limit=0), headers=headers)
        )
        control = ControlApi(worker, _profile(model, model_settings), events.source if events else None, http)
        jobs = JobMaker(model, model_settings.model_name, http)
        app = httpd.new_app(check_access)
        app.add_routes([*OpenAiApi(worker, jobs).routes(), *GenerateApi(worker, jobs).routes(), *control.routes()])
        await stack.enter_async_context(httpd.serving(app, listeners.http))
        if listeners.bootstrap:
            bootstrap_app = httpd.new_app(check_access)
            bootstrap_app.router.add_get("/query", control.query)
            await stack.enter_async_context(httpd.serving(bootstrap_app, listeners.bootstrap))
        stack.callback(tasks.create_task(worker.run()).cancel)
        if events:
            stack.callback(tasks.create_task(events.serve()).cancel)
        yield worker


def _profile(model: LoadedModel, settings: ModelSettings) -> WorkerProfile:
    layout = model.layout
    return WorkerProfile(
        engine=settings.engine,
        model=settings.model_name,
        random_weights=settings.random_weights,
        dtype=layout.dtype,
        fingerprint=model.fingerprint.hex(),
        hardware=model.hardware_name,
        placement=model.placement,
        vocab_size=model.vocab_size,
        max_model_len=model.max_model_len,
        block_tokens=layout.block_tokens,
        capacity_tokens=model.limits.capacity_tokens,
        kv_bytes_per_token=layout.bytes_per_token,
        estimated_step_times=model.estimated_step_times,
        versions={"warmturn": __version__, **model.versions},
        host_capacity_tokens=model.limits.host_page_count * layout.block_tokens,
        max_step_tokens=model.limits.max_step_tokens,
        state_bytes=layout.state_pages * layout.page_bytes,
    )
