"""Real workers and routers on real sockets, inside the test's process so that their memory can be looked at."""

import asyncio
import threading
from dataclasses import dataclass, fields

import uvloop
from aiohttp import web

from warmturn import httpd
from warmturn.common.network import listen, port_of
from warmturn.gateway.server import serving_gateway
from warmturn.gateway.settings import GatewaySettings, Keys, ServingSettings
from warmturn.routing.settings import RoutingSettings
from warmturn.worker.server import Listeners, load_model, serving_worker
from warmturn.worker.settings import ModelSettings, WorkerSettings


@dataclass
class Hosted:
    url: str
    core: object
    stop: object
    bootstrap_url: str | None = None


class HostedRouter:
    def __init__(self, url, gateway, stop):
        self.url = url
        self.stop = stop
        self.drain = gateway.drain
        self.limits = gateway.limits
        self.gating = gateway.gating
        self.routers = gateway.routers
        self.registry = gateway.registry
        self.workers = gateway.registry.workers

    @property
    def core(self):
        """Of its only model."""
        (pool,) = self.registry.pools
        return pool.router


class Host:
    def __enter__(self):
        self._loop = uvloop.new_event_loop()
        self._thread = threading.Thread(target=self._loop.run_forever, daemon=True)
        self._thread.start()
        self._stops = []
        return self

    def __exit__(self, *exception):
        for stop in reversed(self._stops):
            stop()
        self._loop.call_soon_threadsafe(self._loop.stop)
        self._thread.join()
        self._loop.close()

    def run(self, coroutine):
        return asyncio.run_coroutine_threadsafe(coroutine, self._loop).result(30)

    def worker(self, **options):
        own = {field.name: options.pop(field.name) for field in fields(WorkerSettings) if field.name in options}
        key = options.pop("worker_api_key", None)
        model_settings, settings = ModelSettings(**options), WorkerSettings(**{"port": 0} | own)
        listeners = Listeners.bind(settings, key)
        model = load_model(model_settings, settings)
        hosted = self._serve(serving_worker(model, model_settings, settings, listeners), listeners.http)
        hosted.bootstrap_url = listeners.bootstrap and f"http://127.0.0.1:{port_of(listeners.bootstrap)}"
        return hosted

    def timed_worker(self, **options):
        return self.worker(engine="timed", **{"kv_cache_bytes": "1GiB"} | options)

    def router(
        self,
        prefill=(),
        decode=(),
        direct=(),
        mechanism="kvcache-centric",
        policy=None,
        threshold=None,
        **options,
    ):
        keys = Keys(**{name: options.pop(name) for name in list(options) if name in Keys.__annotations__})
        urls = {"prefill_url": prefill, "decode_url": decode, "direct_url": direct}
        urls = {name: tuple(each.url for each in workers) for name, workers in urls.items()}
        serving, routing = (
            {field.name: options.pop(field.name) for field in fields(group) if field.name in options}
            for group in (ServingSettings, RoutingSettings)
        )
        settings = GatewaySettings(**urls | options)
        threshold = threshold if mechanism == "kvcache-centric" else None
        routing = RoutingSettings(
            mechanism=(mechanism,), policy=policy, kvcache_direct_max_uncached_tokens=threshold, **routing
        )
        listener = listen(settings.listen_at[0], settings.port or 0)
        hosted = self._serve(serving_gateway(settings, ServingSettings(**serving), routing, keys, listener), listener)
        return HostedRouter(hosted.url, hosted.core, hosted.stop)

    def mock(self, routes):
        """For faults that a real server will not produce on cue. `routes` maps paths to handlers."""
        app, listener = web.Application(client_max_size=2**26), listen("127.0.0.1", 0)
        app.add_routes([web.route("*", path, handler) for path, handler in routes.items()])
        return self._serve(httpd.serving(app, listener), listener)

    def _serve(self, context, listener):
        url, ready, stopping = (
            f"http://{listener.getsockname()[0]}:{port_of(listener)}",
            threading.Event(),
            asyncio.Event(),
        )
        cores = []

        async def serve():
            try:
                async with context as core:
                    cores.append(core)
                    ready.set()
                    await stopping.wait()
            finally:
                ready.set()

        served = asyncio.run_coroutine_threadsafe(serve(), self._loop)

        def stop():
            self._loop.call_soon_threadsafe(stopping.set)
            served.result(30)

        ready.wait()
        if not cores:
            served.result()
        self._stops.append(stop)
        return Hosted(url, cores[0], stop)
