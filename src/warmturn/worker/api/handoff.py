"""`kv_transfer_params` on the way in and on the way out."""

from dataclasses import dataclass

import aiohttp
import msgspec
from aiohttp import web
from yarl import URL

from warmturn.transfer.errors import TransferError
from warmturn.wire.kv import KvTransferParams, LegReport, RankAddress, RequestReport, SessionTurn
from warmturn.worker.generation import Generation, PullOrder
from warmturn.worker.service import Worker

# The long limit covers the other leg's queue and prefill.
_HOLD_TIMEOUT = aiohttp.ClientTimeout(total=600, sock_connect=5)
_QUERY_TIMEOUT = aiohttp.ClientTimeout(total=5)


async def find_source(params: KvTransferParams, session: SessionTurn | None, http: aiohttp.ClientSession) -> PullOrder:
    """Where to pull from. In the `transfer_id` form this waits for the other leg, holding no page meanwhile."""
    hold_id = (params.remote_request_id or params.transfer_id) if params.do_remote_prefill else None
    drop = session if params.drop_source else None
    if params.remote_host and params.remote_port:
        return PullOrder((params.remote_host, params.remote_port), hold_id, drop)
    query = {"transfer_id": hold_id} if hold_id else {}
    timeout = _HOLD_TIMEOUT if hold_id else _QUERY_TIMEOUT
    try:
        url = URL(params.remote_bootstrap_addr or "") / "query"
        async with http.get(url, params=query, timeout=timeout, raise_for_status=True, allow_redirects=False) as reply:
            ranks = msgspec.json.decode(await reply.read(), type=dict[str, RankAddress])
        listener = URL(ranks["0"].worker_addr["0"]["0"])
    except (aiohttp.ClientError, TimeoutError, msgspec.DecodeError, ValueError, KeyError) as error:
        raise TransferError(f"no address from the source: {str(error) or type(error).__name__}") from error
    return PullOrder((listener.host or "", listener.port or 0), hold_id, drop)


def own_host(request: web.Request) -> str:
    """The address that this caller reached us at, which is right even when we listen on all of them."""
    return str(request.get_extra_info("sockname", ("127.0.0.1",))[0])


@dataclass(frozen=True)
class CacheAccount:
    """What an answer says about the cache, in every API."""

    cached_tokens: int
    # For the top level of the answer, or of its finishing event.
    fields: dict[str, object]


def account_for(
    worker: Worker, generation: Generation, leg: LegReport, asked: KvTransferParams, host: str
) -> CacheAccount:
    job = generation.job
    legs = [leg]
    # Tokens that a prefill worker has just computed are no cache hit, although they arrived here ready.
    cached_tokens = leg.reused_tokens
    if asked.do_remote_prefill and asked.remote_leg:
        legs.insert(0, asked.remote_leg)
        cached_tokens = min(cached_tokens, asked.remote_leg.reused_tokens)
    elif asked.do_remote_prefill:
        cached_tokens = leg.cached_tokens
    fields: dict[str, object] = {"warmturn": RequestReport(generation.request.output_tokens, legs)}
    if job.hold_id:
        fields["kv_transfer_params"] = KvTransferParams(
            do_remote_prefill=True,
            remote_request_id=job.hold_id,
            remote_host=host,
            remote_port=worker.exchange.port,
            remote_engine_id=worker.model.engine_id,
            remote_num_tokens=len(job.prompt_ids),
            remote_leg=leg,
        )
    return CacheAccount(cached_tokens, fields)
