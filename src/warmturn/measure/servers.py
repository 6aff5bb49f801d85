"""Asking a server what it is."""

from dataclasses import dataclass

import aiohttp
import msgspec

from warmturn.common.errors import RunError, UsageError
from warmturn.wire.bodies import Body
from warmturn.wire.info import ModelCard, ModelList, ServerInfo, WorkerEntry, WorkerList

_TIMEOUT = aiohttp.ClientTimeout(total=30)


@dataclass(frozen=True)
class Server:
    url: str
    model: ModelCard
    # Empty for a server that is not ours.
    workers: list[WorkerEntry]


async def describe_server(url: str, model_name: str | None = None) -> Server:
    url = url.rstrip("/").removesuffix("/v1")
    models = await _get_if_served(url, "/v1/models", ModelList)
    cards = [card for card in (models.data if models else []) if model_name in (None, card.id)]
    if not cards and model_name is None:
        raise UsageError(f"{url} lists no model: name one with --model")
    card = cards[0] if cards else ModelCard(model_name or "")
    if card.warmturn is None:
        return Server(url, card, [])
    listed = await _get_if_served(url, "/workers", WorkerList)
    return Server(url, card, listed.workers if listed else [WorkerEntry("worker", "direct", url, 0, card.warmturn)])


async def worker_state(url: str) -> ServerInfo:
    state = await _get_if_served(url, "/server_info", ServerInfo)
    if state is None:
        raise RunError(f"{url} is not a warmturn worker")
    return state


async def _get_if_served(url: str, path: str, kind: type[Body]) -> Body | None:
    try:
        async with aiohttp.request("GET", url + path, timeout=_TIMEOUT) as reply:
            return msgspec.json.decode(await reply.read(), type=kind) if reply.ok else None
    except msgspec.DecodeError:
        return None
    except (aiohttp.ClientError, TimeoutError) as error:
        raise UsageError(f"no server answers at {url}: {str(error) or 'timed out'}") from error
