"""What each server is, and whether it can do what the router's flags ask."""

import asyncio
import re
from dataclasses import replace

import aiohttp
import msgspec

from warmturn.common.errors import require
from warmturn.gateway.dialects.base import Dialect, Fetch, RemoteWorker, ServerAddress, Unreachable, decoded
from warmturn.gateway.dialects.builtin import Builtin
from warmturn.gateway.dialects.sglang import Sglang
from warmturn.gateway.dialects.vllm_host_tier import VllmHostTier
from warmturn.gateway.dialects.vllm_mooncake import VllmMooncake
from warmturn.gateway.dialects.vllm_plugin import VllmPlugin, plugin_ports
from warmturn.gateway.dialects.vllm_relayed import VllmRelayed
from warmturn.routing.config import Mechanism
from warmturn.routing.model import Role
from warmturn.routing.settings import RoutingSettings
from warmturn.wire.info import ModelCard, ModelList


class _ToldRelease(msgspec.Struct):
    version: str = ""
    # SGLang's server in Rust has the same version, and is not known to pass the salt on.
    frontend: str | None = None


# By `owned_by`: where each says its release, and the first that is known to follow `cache_salt` on every API.
_SALTING_SINCE = {"vllm": ("/version", None, (0, 33)), "sglang": ("/server_info", "python", (1, 0))}


def fetcher(server_url: str, http: aiohttp.ClientSession, timeout_s: float) -> Fetch:
    """For one description. Each page is fetched once, so that the parts of it agree."""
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
    """`engine` is what the user says that it is."""
    listed = decoded(await fetch(f"{address.url}/v1/models"), ModelList)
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
    """To do what the routing flags ask of it."""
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
    if worker.card.owned_by not in _SALTING_SINCE:
        return False
    path, frontend, least = _SALTING_SINCE[worker.card.owned_by]
    told = decoded(await fetch(worker.url + path), _ToldRelease) or _ToldRelease()
    numbers = re.match(r"(\d{1,4})\.(\d{1,4})", told.version)
    return told.frontend == frontend and numbers is not None and tuple(map(int, numbers.groups())) >= least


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
    return VllmPlugin(ports) if (ports := await plugin_ports(address, fetch)) else VllmRelayed()
