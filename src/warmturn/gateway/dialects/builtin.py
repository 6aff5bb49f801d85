"""The built-in worker: vLLM's relayed hand-off, with pull and drop in the same field."""

import msgspec

from warmturn.gateway.dialects.base import (
    PARAMS_FIELD,
    Address,
    Call,
    Dialect,
    Fetch,
    Legs,
    Upstream,
    one_token,
    ticket_in,
)
from warmturn.routing.model import WorkerSpec
from warmturn.wire.info import ModelCard
from warmturn.wire.kv import HoldName, KvTransferParams


class Builtin(Dialect):
    async def describe(self, name: str, address: Address, card: ModelCard, fetch: Fetch) -> list[Upstream]:
        assert card.warmturn is not None
        spec = WorkerSpec(name, address.role, card.warmturn.capacity_tokens)
        return [Upstream(spec=spec, url=address.url, card=card, dialect=self, engine_id=card.warmturn_engine_id)]

    def direct_body(self, legs: Legs) -> bytes:
        return msgspec.json.encode(legs.fields | {PARAMS_FIELD: _pull(legs)}) if legs.source else legs.content

    def prefill_body(self, legs: Legs) -> bytes:
        params = msgspec.structs.replace(_pull(legs), do_remote_decode=True, transfer_id=legs.transfer_id)
        return msgspec.json.encode(one_token(legs) | {PARAMS_FIELD: params})

    def handoff_body(self, legs: Legs, prefill_reply: bytes) -> bytes:
        return msgspec.json.encode(legs.fields | {PARAMS_FIELD: ticket_in(prefill_reply)})

    def release(self, legs: Legs, unused_reply: bytes | None, other_reader: Upstream | None) -> Call | None:
        assert legs.prefiller is not None
        return Call(legs.prefiller, "/kv/release", msgspec.json.encode(HoldName(legs.transfer_id)))


def _pull(legs: Legs) -> KvTransferParams:
    source_url = legs.source.url if legs.source else None
    return KvTransferParams(remote_bootstrap_addr=source_url, drop_source=legs.route.drop_source)
