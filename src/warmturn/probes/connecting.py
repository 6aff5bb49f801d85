"""From a URL to one idle worker that has described itself, or to a refusal."""

from collections.abc import AsyncIterator
from contextlib import AsyncExitStack, asynccontextmanager

import msgspec

from warmturn.common.errors import UsageError, require
from warmturn.measure.client import CHAT_PATH, COMPLETIONS_PATH, Client
from warmturn.probes.engines.base import Inspector
from warmturn.probes.engines.builtin import BuiltinInspector
from warmturn.probes.engines.sglang import SglangInspector
from warmturn.probes.engines.vllm import VllmInspector
from warmturn.probes.idleness import IdleCheck
from warmturn.probes.target import Target
from warmturn.wire.info import ModelCard, ModelList

_INSPECTORS: dict[str | None, type[Inspector]] = {
    "builtin": BuiltinInspector,
    "timed": BuiltinInspector,
    "vllm": VllmInspector,
    "sglang": SglangInspector,
}


@asynccontextmanager
async def connect(
    url: str, api_key: str | None = None, timeout_s: float = 600.0, model_name: str | None = None
) -> AsyncIterator[Target]:
    """Gives the idle worker at a URL, or raises a `UsageError` that says why it cannot be measured."""
    url = url.rstrip("/").removesuffix(COMPLETIONS_PATH).removesuffix(CHAT_PATH).removesuffix("/v1")
    async with AsyncExitStack() as stack:
        # The key may be in the environment for another server, so only one that asks for a key is sent it.
        client = await stack.enter_async_context(Client(timeout_s))
        status, content = await client.control("GET", f"{url}/v1/models")
        if status == 401 and api_key:
            client = await stack.enter_async_context(Client(timeout_s, api_key=api_key))
            status, content = await client.control("GET", f"{url}/v1/models")
        require(status != 401, f"{url} answers 401: give its key with --api-key, or in WARMTURN_WORKER_API_KEY")
        models = _models_in(content)
        # Other routers repeat a worker's list of models, and have a list of workers beside it.
        is_router = models.warmturn_router or await _lists_workers(client, url)
        require(not is_router, f"{url} is a router: name one of its workers")
        yield await _inspect(client, url, _card_of(client, url, models, model_name))


async def _lists_workers(client: Client, url: str) -> bool:
    status, _ = await client.control("GET", f"{url}/workers")
    return status == 200


async def _inspect(client: Client, url: str, card: ModelCard) -> Target:
    inspector = _INSPECTORS[card.engine](client, url, card)
    description = await inspector.describe()
    require(
        description.dp_size == 1,
        f"{url} has {description.dp_size} data-parallel ranks: measure a server started with --data-parallel-size 1",
    )
    idle_check = IdleCheck(inspector, url)
    await idle_check.start()
    return Target(client=client, url=url, card=card, inspector=inspector, description=description, idle=idle_check)


def _models_in(content: bytes) -> ModelList:
    try:
        return msgspec.json.decode(content, type=ModelList)
    except (msgspec.DecodeError, UnicodeDecodeError, RecursionError):
        return ModelList([])


def _card_of(client: Client, url: str, models: ModelList, model_name: str | None) -> ModelCard:
    cards = [card for card in models.data if card.engine in _INSPECTORS]
    require(bool(cards), f"{url} is not a built-in worker, vLLM or SGLang, so nothing shows that it is one idle worker")
    for card in cards:
        if model_name in (None, card.id, card.root):
            return card
    raise UsageError(client.printable(f"{url} does not serve {model_name}, but {', '.join(card.id for card in cards)}"))
