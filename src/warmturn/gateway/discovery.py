"""What each server is, and whether it can do what the router's flags ask."""

import asyncio
import re
from dataclasses import replace
from typing import NamedTuple

import aiohttp

from warmturn.common.errors import require
from warmturn.gateway.dialects.base import Dialect, Fetch, RemoteWorker, ServerAddress, Unreachable
from warmturn.gateway.dialects.builtin import Builtin
from warmturn.gateway.dialects.sglang import Sglang
from warmturn.gateway.dialects.vllm_host_tier import VllmHostTier
from warmturn.gateway.dialects.vllm_mooncake import VllmMooncake
from warmturn.gateway.dialects.vllm_plugin import VllmPlugin, plugin_ports
from warmturn.gateway.dialects.vllm_relayed import VllmRelayed
from warmturn.routing.config import Mechanism
from warmturn.routing.model import Role
from warmturn.routing.settings import RoutingSettings
from warmturn.wire.bodies import decode_or_none
from warmturn.wire.info import EngineVersion, ModelCard, ModelList


class _SaltSupport(NamedTuple):
    """The servers of one engine that are known to follow `cache_salt` on every API."""

    version_path: str
    since: tuple[int, int]
    frontend: str | None = None


# By the model card's `owned_by`.
_SALT_SUPPORT = {
    "vllm": _SaltSupport("/version", since=(0, 33)),
    "sglang": _SaltSupport("/server_info", since=(1, 0), frontend="python"),
}


def fetcher(server_url: str, http: aiohttp.ClientSession, timeout_s: float) -> Fetch:
    """Fetches each page only once, so that the parts of one description of a server agree."""
    pages: dict[str, bytes | None] = {}

    async def fetch(url: str) -> bytes | None:
        if url not in pages:
            pages[url] = await ask(url)
        return pages[url]

    async def ask(url: str) -> bytes | None:
        # A bootstrap port takes no key, and has no TLS to carry one.
        headers = {} if url.startswith(f"{server_url}/") else {"Authorization": ""}
        try:
            async with asyncio.timeout(timeout_s), http.get(url, headers=headers, allow_redirects=False) as reply:
                require(reply.status != 401, f"{server_url} answers 401: give the right --worker-api-key")
                return await reply.read() if reply.status == 200 else None
        except (aiohttp.ClientError, TimeoutError) as error:
            raise Unreachable(f"no worker answers at {url}: {str(error) or 'timed out'}") from error

    return fetch


async def discover(name: str, address: ServerAddress, engine: str | None, fetch: Fetch) -> list[RemoteWorker]:
    """A worker for each of the server's data-parallel ranks. `engine` is `--engine`."""
    listed = decode_or_none(await fetch(f"{address.url}/v1/models"), ModelList)
    if not (listed and listed.data):
        raise Unreachable(f"no worker answers at {address.url}: it lists no model")
    card = next((each for each in listed.data if not each.parent), listed.data[0])
    require(
        None in (engine, card.engine) or engine == card.engine,
        f"{address.url} is a {card.engine} worker, and --engine says {engine}",
    )
    dialect = await _dialect_of(card, card.engine or engine, address, fetch)
    other_cards = tuple(each for each in listed.data if each is not card)
    adapters = frozenset(each.id for each in other_cards if each.parent)
    return [
        replace(worker, spec=replace(worker.spec, adapters=adapters), other_cards=other_cards)
        for worker in await dialect.describe(name, address, card, fetch)
    ]


async def require_salting(worker: RemoteWorker, fetch: Fetch) -> None:
    """An engine ignores a field that it does not know, and teams would then share its cache with no sign of it."""
    require(
        worker.card.warmturn is not None or await _follows_salt(worker, fetch),
        f"--teams: {worker.url} is not known to keep teams' caches apart, as the Python servers of vLLM from 0.33 "
        "and SGLang from 1.0 do: use one of those, or give all teams one `cache-group`",
    )


def require_able(worker: RemoteWorker, routing: RoutingSettings) -> None:
    """Refuses a worker that cannot do what the routing flags ask of it."""
    spec = worker.spec
    routing.require_honoured_by(worker.card.engine)
    if routing.kvcache_prefill_priority_eviction and spec.role is Role.PREFILL:
        require(
            spec.capabilities.evicts_by_priority,
            f"--kvcache-prefill-priority-eviction: start {worker.url} with --radix-eviction-policy priority",
        )
    if routing.only_mechanism() is Mechanism.PD_COLO:
        require(
            spec.serves_alone,
            f"pd-colo needs workers that do both phases, and {worker.url} was started for {spec.role} only",
        )


async def _follows_salt(worker: RemoteWorker, fetch: Fetch) -> bool:
    support = _SALT_SUPPORT.get(worker.card.owned_by or "")
    if support is None:
        return False
    server = decode_or_none(await fetch(worker.url + support.version_path), EngineVersion)
    if server is None or server.frontend != support.frontend:
        return False
    release = re.match(r"(\d{1,4})\.(\d{1,4})", server.version)
    return release is not None and (int(release[1]), int(release[2])) >= support.since


async def _dialect_of(card: ModelCard, engine: str | None, address: ServerAddress, fetch: Fetch) -> Dialect:
    require(engine == "vllm" or not address.host_tier_port, f"--host-tier-port is for vLLM, which {address.url} is not")
    if card.warmturn:
        return Builtin()
    if engine == "sglang":
        return Sglang()
    require(engine == "vllm", f"{address.url} is not a built-in worker, vLLM or SGLang: name its dialect with --engine")
    if address.host_tier_port:
        return VllmHostTier()
    if address.bootstrap_port:
        return VllmMooncake()
    if ports := await plugin_ports(address, fetch):
        return VllmPlugin(ports)
    return VllmRelayed()
