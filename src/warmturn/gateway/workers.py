"""The workers behind a router, and what they say they are."""

import asyncio
from dataclasses import dataclass

import aiohttp
import msgspec

from warmturn.common.errors import UsageError, require
from warmturn.gateway.settings import GatewaySettings
from warmturn.routing.model import Role, WorkerSpec
from warmturn.wire.info import ModelCard, ModelList

_INTRODUCTION_TIMEOUT = aiohttp.ClientTimeout(total=600, sock_connect=5)


@dataclass(frozen=True)
class Upstream:
    spec: WorkerSpec
    url: str
    card: ModelCard


async def meet_workers(settings: GatewaySettings, http: aiohttp.ClientSession) -> dict[str, Upstream]:
    urls = {
        Role.PREFILL: settings.prefill_url,
        Role.DECODE: settings.decode_url,
        Role.DIRECT: settings.direct_url,
    }
    require(any(urls.values()), "name at least one worker with --direct-url, --decode-url or --prefill-url")
    met = await asyncio.gather(
        *(
            _meet(role.worker_name(index), role, url.rstrip("/"), settings, http)
            for role in Role
            for index, url in enumerate(urls[role])
        )
    )
    models = sorted({upstream.card.id for upstream in met})
    require(len(models) == 1, f"the workers serve different models: {', '.join(models)}")
    return {upstream.spec.name: upstream for upstream in met}


async def _meet(name: str, role: Role, url: str, settings: GatewaySettings, http: aiohttp.ClientSession) -> Upstream:
    try:
        async with http.get(f"{url}/v1/models", timeout=_INTRODUCTION_TIMEOUT, raise_for_status=True) as reply:
            card = msgspec.json.decode(await reply.read(), type=ModelList).data[0]
    except (aiohttp.ClientError, TimeoutError, msgspec.DecodeError, IndexError) as error:
        raise UsageError(f"no worker answers at {url}: {str(error) or 'timed out'}") from error
    if card.warmturn is None:
        raise UsageError(f"{url} is not a warmturn worker, which is the only kind that this router speaks to")
    engine = card.warmturn.engine
    require(settings.engine in (None, engine), f"{url} is a {engine} worker, and --engine says {settings.engine}")
    return Upstream(WorkerSpec(name, role, card.warmturn.capacity_tokens), url, card)
