"""SGLang: both legs get the same body at once, and meet in a room on the prefill worker's bootstrap port.

Its prefill and decode workers take no plain request, and none pulls or drops.
"""

import msgspec
from yarl import URL

from warmturn.common.errors import UsageError, require
from warmturn.gateway.dialects.base import (
    USUAL_CAPACITY_TOKENS,
    Address,
    Call,
    Dialect,
    Fetch,
    Legs,
    Upstream,
    rank_name,
    without,
)
from warmturn.routing.model import Role, WorkerSpec
from warmturn.wire.info import ModelCard

_ROLES = {"prefill": Role.PREFILL, "decode": Role.DECODE}
# Hexadecimal digits of the transfer id that make a room number, which must stay below 2 ** 63.
_ROOM_DIGITS = 15


class _ServerInfo(msgspec.Struct):
    dp_size: int = 1
    max_total_num_tokens: int = USUAL_CAPACITY_TOKENS
    disaggregation_mode: str | None = None
    disaggregation_bootstrap_port: int = 8998
    disaggregation_decode_enable_radix_cache: bool = False
    # Drawn anew at each start, unless it is given.
    random_seed: int | None = None


class Sglang(Dialect):
    is_concurrent = True

    async def describe(self, name: str, address: Address, card: ModelCard, fetch: Fetch) -> list[Upstream]:
        try:
            info = msgspec.json.decode(await fetch(f"{address.url}/server_info") or b"", type=_ServerInfo)
        except msgspec.DecodeError as error:
            raise UsageError(f"{address.url}/server_info cannot be read: {error}") from error
        role = _ROLES.get(info.disaggregation_mode or "", Role.DIRECT)
        require(
            role is address.role, f"{address.url} was started as a {role} worker, and is named as a {address.role} one"
        )
        keeps_cache = role is not Role.DECODE or info.disaggregation_decode_enable_radix_cache
        bootstrap = URL(address.url).with_port(address.bootstrap_port or info.disaggregation_bootstrap_port)
        return [
            Upstream(
                spec=WorkerSpec(
                    rank_name(name, rank, info.dp_size),
                    role,
                    info.max_total_num_tokens if keeps_cache else 0,
                    serves_alone=role is Role.DIRECT,
                    takes_handoff=role is Role.DECODE,
                    pulls=False,
                ),
                url=address.url,
                card=card,
                dialect=self,
                rank=rank if info.dp_size > 1 else None,
                bootstrap_url=str(bootstrap),
                engine_id=None if info.random_seed is None else str(info.random_seed),
            )
            for rank in range(info.dp_size)
        ]

    def direct_body(self, legs: Legs) -> bytes:
        return legs.content if legs.worker.rank is None else msgspec.json.encode(legs.fields | _rank_of(legs.worker))

    def prefill_body(self, legs: Legs) -> bytes:
        """It limits itself to one token. Whole, so that its failure is a status."""
        assert legs.prefiller is not None
        body = without(legs.fields, ("stream", "stream_options"))
        return msgspec.json.encode(body | _room(legs) | _rank_of(legs.prefiller))

    def handoff_body(self, legs: Legs, prefill_reply: bytes) -> bytes:
        assert legs.prefiller is not None
        hint = {} if legs.prefiller.rank is None else {"disagg_prefill_dp_rank": legs.prefiller.rank}
        return msgspec.json.encode({**legs.fields, **_room(legs), **_rank_of(legs.worker), **hint})

    def release(self, legs: Legs, unused_reply: bytes | None, other_reader: Upstream | None) -> Call | None:
        """Closing a leg's connection aborts it."""
        return None


def _room(legs: Legs) -> dict[str, object]:
    assert legs.prefiller is not None
    bootstrap, room = URL(legs.prefiller.bootstrap_url or ""), int(legs.transfer_id[-_ROOM_DIGITS:], 16)
    return {"bootstrap_host": bootstrap.host, "bootstrap_port": bootstrap.port, "bootstrap_room": room}


def _rank_of(worker: Upstream) -> dict[str, object]:
    return {} if worker.rank is None else {"routed_dp_rank": worker.rank}
