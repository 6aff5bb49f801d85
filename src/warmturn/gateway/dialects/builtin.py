"""The built-in worker: vLLM's relayed hand-off, with pull and drop in the same field."""

from urllib.parse import urlencode

import msgspec

from warmturn.gateway.dialects.base import (
    PARAMS_FIELD,
    Call,
    Dialect,
    Fetch,
    Legs,
    ServerAddress,
    Upstream,
    decoded,
    event_source,
    one_token,
    port_in,
    ticket_in,
)
from warmturn.routing.model import Route, WorkerSpec
from warmturn.wire.bodies import split_fields
from warmturn.wire.info import ModelCard, ServerInfo
from warmturn.wire.kv import Admission, HoldName, KvTransferParams, SessionList


class Builtin(Dialect):
    async def describe(self, name: str, address: ServerAddress, card: ModelCard, fetch: Fetch) -> list[Upstream]:
        profile = card.warmturn
        assert profile is not None
        spec = WorkerSpec(
            name, address.role, profile.capacity_tokens, host_capacity_tokens=profile.host_capacity_tokens
        )
        info = decoded(await fetch(f"{address.url}/server_info"), ServerInfo)
        told, events = info and info.kv_events, None
        if told and (port := port_in(told.endpoint)):
            events = event_source(address.url, port, port_in(told.replay_endpoint), told.topic)
        engine_id = card.warmturn_engine_id
        return [Upstream(spec=spec, url=address.url, card=card, dialect=self, engine_id=engine_id, events=events)]

    async def admission(self, worker: Upstream, route: Route, fetch: Fetch) -> Admission | None:
        query = urlencode({"session_id": route.session_id, "tokens": route.prompt.tokens})
        return decoded(await fetch(f"{worker.url}/kv/admission?{query}"), Admission)

    async def resident_sessions(self, worker: Upstream, fetch: Fetch) -> dict[str, int]:
        listed = decoded(await fetch(f"{worker.url}/kv/sessions"), SessionList)
        return listed.resident_tokens if listed else {}

    def direct_body(self, legs: Legs) -> bytes:
        return msgspec.json.encode(legs.fields | {PARAMS_FIELD: _pull(legs)}) if legs.source else legs.content

    def prefill_body(self, legs: Legs) -> bytes:
        params = msgspec.structs.replace(
            _pull(legs),
            do_remote_decode=True,
            transfer_id=legs.transfer_id,
            eviction_priority=legs.route.prefill_priority or 0,
            evict_first=legs.route.prefill_evicts_first,
        )
        return msgspec.json.encode(one_token(legs) | {PARAMS_FIELD: params})

    def handoff_body(self, legs: Legs, prefill_reply: bytes) -> bytes:
        ticket = ticket_in(prefill_reply)
        params = ticket if legs.route.is_kept else {**split_fields(bytes(ticket)), "evict_first": True}
        return msgspec.json.encode(legs.fields | {PARAMS_FIELD: params})

    def release(self, legs: Legs, unused_reply: bytes | None, other_reader: Upstream | None) -> Call | None:
        assert legs.prefiller is not None
        return Call(legs.prefiller, "/kv/release", msgspec.json.encode(HoldName(legs.transfer_id)))


def _pull(legs: Legs) -> KvTransferParams:
    source_url = legs.source.url if legs.source else None
    return KvTransferParams(remote_bootstrap_addr=source_url, drop_source=legs.route.drop_source)
