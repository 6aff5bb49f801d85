"""Asking a server what it is, and how full."""

import asyncio
from contextlib import suppress
from dataclasses import dataclass, field

from warmturn.common.errors import UsageError, flag_name, require
from warmturn.gateway.settings import KEY_VARIABLES, Keys
from warmturn.measure.client import Client
from warmturn.wire.apis import APIS
from warmturn.wire.bodies import Body, decode_or_none
from warmturn.wire.info import EngineVersion, ModelCard, ModelList, ServerInfo, WorkerEntry, WorkerList
from warmturn.wire.prometheus import MetricsPage

_REST_POLLS = 50
_REST_POLL_S = 0.1
_NO_KEYS = Keys()
_VERSION = "/v1"
_ENDPOINTS = sorted((path.removeprefix(_VERSION) for path in APIS), key=len, reverse=True)
_ENGINE_COUNTS = {
    "vllm:computed_tokens": ("vllm:prompt_tokens_by_source_total", {"source": "local_compute"}),
    "vllm:cached_tokens": ("vllm:prompt_tokens_by_source_total", {"source": "local_cache_hit"}),
    "vllm:received_tokens": ("vllm:prompt_tokens_by_source_total", {"source": "external_kv_transfer"}),
    "sglang:computed_tokens": ("sglang:realtime_tokens_total", {"mode": "prefill_compute"}),
    "sglang:cached_tokens": ("sglang:realtime_tokens_total", {"mode": "prefill_cache"}),
}


@dataclass(frozen=True)
class Server:
    url: str
    model: ModelCard
    # Empty for a server that is neither our router nor our worker.
    workers: list[WorkerEntry] = field(default_factory=list)
    versions: dict[str, str] = field(default_factory=dict)
    # A router of ours, which lists its workers only to some callers.
    is_router: bool = False
    lists_workers: bool = False
    # Empty for a gateway that serves the APIs right under its URL.
    api_prefix: str = _VERSION

    def url_of(self, path: str) -> str:
        return self.url + self.api_prefix + path.removeprefix(_VERSION)

    @property
    def context_tokens(self) -> int | None:
        """What every worker takes. None where the server does not say."""
        stated = [self.model.max_model_len, *(each.profile.max_model_len for each in self.workers if each.profile)]
        return min(filter(None, stated), default=None)

    @property
    def engine(self) -> str | None:
        return self.model.engine

    @property
    def vocab_size(self) -> int | None:
        return self.model.warmturn.vocab_size if self.model.warmturn else None


async def describe_server(client: Client, url: str, model_name: str | None = None, keys: Keys = _NO_KEYS) -> Server:
    """`client` and its key are for `url` alone. `keys` are for a router's list of workers, and for those workers."""
    url = url.rstrip("/")
    for path in (*_ENDPOINTS, _VERSION):
        url = url.removesuffix(path)
    models, api_prefix = await _list_models(client, url)
    cards = models.data if models else []
    card = _card_of(model_name, cards, client, url)
    is_router = bool(models and models.warmturn_router)
    listed = _workers_of(card, cards, await _list_workers(client, url, keys)) if is_router else []
    workers = listed
    if card.warmturn and not listed:
        # One of our workers, reached directly or through a router that keeps its list to itself.
        workers = [WorkerEntry("worker", "direct", url, requests_in_flight=0, profile=card.warmturn)]
    return Server(
        url=url,
        model=card,
        workers=workers,
        versions=await _versions_of(card, listed, client, url, keys),
        is_router=is_router,
        lists_workers=bool(listed),
        api_prefix=api_prefix,
    )


async def _list_models(client: Client, url: str) -> tuple[ModelList | None, str]:
    """Returns the server's models, and the prefix of its APIs' paths."""
    models = await get_if_served(client, f"{url}/v1/models", ModelList)
    if models is None and await _has_endpoints(client, url) and not await _has_endpoints(client, url + _VERSION):
        return await get_if_served(client, f"{url}/models", ModelList), ""
    return models, _VERSION


def _card_of(model_name: str | None, cards: list[ModelCard], client: Client, url: str) -> ModelCard:
    """Without a name, it is the first."""
    for card in cards:
        if model_name in (None, card.id, card.root):
            return card
    if model_name is None:
        raise UsageError(f"{url} lists no model: name one with --model")
    # Gateways may serve more than they list, and engines do not.
    if any(card.engine for card in cards):
        served = ", ".join(card.id for card in cards)
        raise UsageError(client.printable(f"{url} does not serve {model_name}, but {served}"))
    return ModelCard(model_name)


async def _versions_of(
    card: ModelCard, listed: list[WorkerEntry], client: Client, url: str, keys: Keys
) -> dict[str, str]:
    if card.warmturn:
        return card.warmturn.versions
    if not card.engine:
        return {}
    if not listed:
        return await _engine_version(client, url, card.engine)
    async with client_for_workers(keys) as worker_client:
        return await _engine_version(worker_client, listed[0].url, card.engine)


async def _has_endpoints(client: Client, base_url: str) -> bool:
    """Not every gateway lists its models. A request with no body generates nothing."""
    for endpoint in _ENDPOINTS:
        status, _ = await client.control("POST", base_url + endpoint)
        if status not in (404, 405):
            return True
    return False


def client_for_workers(keys: Keys) -> Client:
    return Client(api_key=keys.worker_api_key, key_name="worker_api_key")


async def _list_workers(client: Client, url: str, keys: Keys) -> list[WorkerEntry]:
    """Empty where the router keeps them from this caller."""
    if keys.admin_key:
        async with Client(api_key=keys.admin_key, key_name="admin_key") as admin_client:
            listed = await get_if_served(admin_client, f"{url}/workers", WorkerList)
    else:
        listed = await get_if_served(client, f"{url}/workers", WorkerList)
    return listed.workers if listed else []


def _workers_of(card: ModelCard, cards: list[ModelCard], workers: list[WorkerEntry]) -> list[WorkerEntry]:
    """A router lists each base model before its other names and adapters, and names a worker by the base model."""
    if card not in cards:
        return workers
    served = {worker.model for worker in workers}
    bases = [each.id for each in cards[: cards.index(card) + 1] if each.id in served]
    # A worker that has yet to answer has no model.
    return [worker for worker in workers if worker.model is None or worker.model in bases[-1:]]


async def _engine_version(client: Client, url: str, engine: str) -> dict[str, str]:
    path = "/version" if engine == "vllm" else "/server_info"
    # A router's workers may be out of this client's reach.
    with suppress(UsageError):
        if found := await get_if_served(client, url + path, EngineVersion):
            return {engine: found.version}
    return {}


async def worker_state(worker: WorkerEntry, keys: Keys) -> ServerInfo | dict[str, float] | None:
    """A built-in worker's description of itself, or an engine's own counts of what it computed and was sent."""
    async with client_for_workers(keys) as client:
        if worker.profile:
            return await _state_at_rest(client, worker.url)
        page = await read_metrics(client, worker.url)
    counts = {name: page.total(metric, **labels) for name, (metric, labels) in _ENGINE_COUNTS.items()}
    return {name.partition(":")[2]: count for name, count in counts.items() if count is not None}


async def _state_at_rest(client: Client, url: str) -> ServerInfo | None:
    """A request that the client gave up runs on until its worker hears of that, and would look like a leak."""
    for _ in range(_REST_POLLS):
        info = await get_if_served(client, f"{url}/server_info", ServerInfo)
        if info is None or not info.pages.pinned:
            break
        await asyncio.sleep(_REST_POLL_S)
    return info


async def get_if_served(client: Client, url: str, kind: type[Body]) -> Body | None:
    status, content = await client.control("GET", url)
    require(
        status != 401,
        f"{url} answers 401: give the right {flag_name(client.key_name)}, or set {KEY_VARIABLES[client.key_name]}",
    )
    return decode_or_none(content, kind) if status == 200 else None


async def read_metrics(client: Client, url: str) -> MetricsPage:
    status, content = await client.control("GET", f"{url}/metrics")
    return MetricsPage(content if status == 200 else b"")
