"""The built-in worker: vLLM's relayed hand-off, with pull and drop in the same field."""

from urllib.parse import urlencode

import msgspec

from warmturn.gateway.dialects.base import (
    PARAMS_FIELD,
    Dialect,
    Fetch,
    Legs,
    RemoteWorker,
    ServerAddress,
    WorkerCall,
    event_source,
    one_token,
    port_in,
    ticket_in,
)
from warmturn.routing import capabilities
from warmturn.routing.model import KvFormat, WorkerSpec
from warmturn.wire.bodies import Buffers, decode_or_none, encode_fields, split_fields
from warmturn.wire.info import ModelCard, ServerInfo
from warmturn.wire.kv import Admission, HoldName, KvTransferParams, SessionList, SessionTurn


class Builtin(Dialect):
    async def describe(self, name: str, address: ServerAddress, card: ModelCard, fetch: Fetch) -> list[RemoteWorker]:
        profile = card.warmturn
        assert profile is not None
        spec = WorkerSpec(
            name,
            address.role,
            profile.capacity_tokens,
            capabilities.BUILTIN,
            host_capacity_tokens=profile.host_capacity_tokens,
            kv_format=KvFormat(
                engine=profile.engine,
                weights=profile.fingerprint,
                data_type=profile.dtype,
                block_size=profile.block_tokens,
            ),
        )
        info = decode_or_none(await fetch(f"{address.url}/server_info"), ServerInfo)
        publisher = info.kv_events if info else None
        events = None
        if publisher and (port := port_in(publisher.endpoint)):
            events = event_source(address.url, port, port_in(publisher.replay_endpoint), publisher.topic)
            events = msgspec.structs.replace(events, password=publisher.password)
        engine_id = card.warmturn_engine_id
        return [RemoteWorker(spec=spec, url=address.url, card=card, dialect=self, engine_id=engine_id, events=events)]

    async def admission(self, worker: RemoteWorker, conversation: str, tokens: int, fetch: Fetch) -> Admission | None:
        query = urlencode({"session_id": conversation, "tokens": tokens})
        return decode_or_none(await fetch(f"{worker.url}/kv/admission?{query}"), Admission)

    async def resident_sessions(self, worker: RemoteWorker, fetch: Fetch) -> dict[str, int]:
        listed = decode_or_none(await fetch(f"{worker.url}/kv/sessions"), SessionList)
        return listed.resident_tokens if listed else {}

    def take(self, worker: RemoteWorker, source: RemoteWorker, conversation: SessionTurn) -> WorkerCall:
        params = KvTransferParams(take=conversation, remote_bootstrap_addr=source.url)
        return WorkerCall(worker, "/kv/take", [msgspec.json.encode(params)])

    def direct_body(self, legs: Legs) -> Buffers:
        if legs.source is None and not legs.route.retired:
            return legs.body.encoded()
        return legs.body.encoded({PARAMS_FIELD: msgspec.structs.replace(_pull(legs), retire=legs.route.retired)})

    def prefill_body(self, legs: Legs) -> Buffers:
        params = msgspec.structs.replace(
            _pull(legs),
            do_remote_decode=True,
            transfer_id=legs.transfer_id,
            eviction_priority=legs.route.prefill_priority or 0,
            evict_first=legs.route.prefill_evicts_first,
        )
        return encode_fields(one_token(legs) | {PARAMS_FIELD: params})

    def handoff_body(self, legs: Legs, prefill_reply: bytes) -> Buffers:
        params: dict[str, object] = {**split_fields(ticket_in(prefill_reply))}
        if not legs.route.is_kept:
            params["evict_first"] = True
        if legs.route.retired:
            params["retire"] = legs.route.retired
        return legs.body.encoded({PARAMS_FIELD: params})

    def release(self, legs: Legs, unused_reply: bytes | None, other_reader: RemoteWorker | None) -> WorkerCall | None:
        assert legs.prefill_worker is not None
        return WorkerCall(legs.prefill_worker, "/kv/release", [msgspec.json.encode(HoldName(legs.transfer_id))])


def _pull(legs: Legs) -> KvTransferParams:
    source_url = legs.source.url if legs.source else None
    return KvTransferParams(remote_bootstrap_addr=source_url, drop_source=legs.route.drop_source)
