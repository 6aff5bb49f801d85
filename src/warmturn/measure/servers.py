"""Asking a server what it is, and how full."""

from dataclasses import dataclass, field

import msgspec

from warmturn.common.errors import RunError, require
from warmturn.measure.client import CHAT_PATH, COMPLETIONS_PATH, Client
from warmturn.wire.bodies import Body
from warmturn.wire.info import ModelCard, ModelList, ServerInfo, WorkerEntry, WorkerList
from warmturn.wire.prometheus import MetricsPage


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
    if profile := server.model.warmturn:
        listed = await get_if_served(client, f"{url}/workers", WorkerList)
        workers = listed.workers if listed else [WorkerEntry("worker", "direct", url, 0, profile)]
        return Server(url, server.model, workers, profile.versions)
    if server.engine:
        path = "/version" if server.engine == "vllm" else "/server_info"
        if found := await get_if_served(client, url + path, _Version):
            return Server(url, server.model, versions={server.engine: found.version})
    return server


async def worker_state(url: str) -> ServerInfo:
    async with Client() as client:
        state = await get_if_served(client, f"{url}/server_info", ServerInfo)
    if state is None:
        raise RunError(f"{url} is not a warmturn worker")
    return state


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
