"""Asking a server what it is, and how full."""

import asyncio
from contextlib import suppress
from dataclasses import dataclass, field

import msgspec

from warmturn.common.errors import UsageError, require
from warmturn.measure.client import CHAT_PATH, COMPLETIONS_PATH, Client
from warmturn.wire.bodies import Body
from warmturn.wire.info import ModelCard, ModelList, ServerInfo, WorkerEntry, WorkerList
from warmturn.wire.prometheus import MetricsPage

_REST_POLLS, _REST_POLL_S = 50, 0.1
_ENGINE_COUNTS = {
    "vllm:computed_tokens": ("vllm:prompt_tokens_by_source_total", {"source": "local_compute"}),
    "vllm:cached_tokens": ("vllm:prompt_tokens_by_source_total", {"source": "local_cache_hit"}),
    "vllm:received_tokens": ("vllm:prompt_tokens_by_source_total", {"source": "external_kv_transfer"}),
    "sglang:computed_tokens": ("sglang:realtime_tokens_total", {"mode": "prefill_compute"}),
    "sglang:cached_tokens": ("sglang:realtime_tokens_total", {"mode": "prefill_cache"}),
}


class _Version(msgspec.Struct):
    version: str


@dataclass(frozen=True)
class Server:
    url: str
    model: ModelCard
    # Empty for a server that is not ours.
    workers: list[WorkerEntry] = field(default_factory=list)
    versions: dict[str, str] = field(default_factory=dict)

    @property
    def engine(self) -> str | None:
        return self.model.engine

    @property
    def vocab_size(self) -> int | None:
        return self.model.warmturn.vocab_size if self.model.warmturn else None


async def describe_server(client: Client, url: str, model_name: str | None = None) -> Server:
    url = url.rstrip("/").removesuffix(COMPLETIONS_PATH).removesuffix(CHAT_PATH).removesuffix("/v1")
    models = await get_if_served(client, f"{url}/v1/models", ModelList)
    listed_cards = models.data if models else []
    cards = [card for card in listed_cards if model_name in (None, card.id, card.root)]
    require(bool(cards) or model_name is not None, f"{url} lists no model: name one with --model")
    # Gateways may serve more than they list, and engines do not.
    require(
        bool(cards) or not any(card.engine for card in listed_cards),
        client.printable(f"{url} does not serve {model_name}, but {', '.join(card.id for card in listed_cards)}"),
    )
    server = Server(url, cards[0] if cards else ModelCard(model_name or ""))
    listed = await get_if_served(client, f"{url}/workers", WorkerList) if models and models.warmturn_router else None
    if profile := server.model.warmturn:
        workers = listed.workers if listed else [WorkerEntry("worker", "direct", url, 0, profile)]
        return Server(url, server.model, workers, profile.versions)
    if server.engine:
        path = "/version" if server.engine == "vllm" else "/server_info"
        found = None
        # A router's workers may be out of this client's reach.
        with suppress(UsageError):
            found = await get_if_served(
                client, (listed.workers[0].url if listed and listed.workers else url) + path, _Version
            )
        return Server(
            url, server.model, listed.workers if listed else [], {server.engine: found.version} if found else {}
        )
    return server


async def worker_state(worker: WorkerEntry) -> ServerInfo | dict[str, float] | None:
    """A built-in worker's description of itself, or an engine's own counts of what it computed and was sent."""
    async with Client() as client:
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
    require(status != 401, f"{url} answers 401: give the right --api-key, or set WARMTURN_API_KEY")
    try:
        return msgspec.json.decode(content, type=kind) if status == 200 else None
    except (msgspec.DecodeError, UnicodeDecodeError, RecursionError):
        return None


async def read_metrics(client: Client, url: str) -> MetricsPage:
    status, content = await client.control("GET", f"{url}/metrics")
    return MetricsPage(content if status == 200 else b"")
