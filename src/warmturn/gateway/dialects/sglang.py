"""SGLang: both legs get the same body at once, and meet in a room on the prefill worker's bootstrap port.

Its prefill and decode workers take no plain request, and none pulls or drops.
"""

import secrets
from dataclasses import replace

import msgspec
from yarl import URL

from warmturn.common.errors import UsageError, require
from warmturn.gateway.dialects.base import (
    USUAL_CAPACITY_TOKENS,
    Dialect,
    Fetch,
    Legs,
    RemoteWorker,
    ServerAddress,
    Unreachable,
    WorkerCall,
    admission_from_load,
    event_source,
    rank_name,
    without,
)
from warmturn.routing import capabilities
from warmturn.routing.model import KvFormat, Role, WorkerSpec
from warmturn.wire.apis import CHAT, COMPLETIONS
from warmturn.wire.bodies import Buffers, count_in, decode_body, decode_or_none, encode_fields
from warmturn.wire.errors import ApiError
from warmturn.wire.info import KvEventSource, ModelCard
from warmturn.wire.kv import Admission
from warmturn.wire.prometheus import MetricsPage, sglang_host_tokens
from warmturn.wire.sglang import LOADS_PATH, RankCounts, RankLoads

_ROLES = {"prefill": Role.PREFILL, "decode": Role.DECODE}
# Hexadecimal digits of the transfer id that make a room number, which must stay below 2 ** 63.
_ROOM_DIGITS = 15
# Each takes two connections, and counts toward no limit.
_MAX_SAMPLES = 16


class _Events(msgspec.Struct):
    endpoint_port_base: int
    replay_endpoint_port_base: int | None = None
    topic: str = ""

    def of_rank(self, url: str, rank: int) -> KvEventSource:
        replay_base = self.replay_endpoint_port_base
        return event_source(url, self.endpoint_port_base + rank, replay_base and replay_base + rank, self.topic)


class _SglangServer(RankCounts):
    max_total_num_tokens: int = USUAL_CAPACITY_TOKENS
    disaggregation_mode: str | None = None
    disaggregation_bootstrap_port: int = 8998
    disaggregation_decode_enable_radix_cache: bool = False
    enable_hierarchical_cache: bool = False
    # Drawn anew at each start, unless it is given.
    random_seed: int | None = None
    radix_eviction_policy: str = "lru"
    kv_events: _Events | None = None
    version: str | None = None
    model_path: str | None = None
    revision: str | None = None
    dtype: str | None = None
    kv_cache_dtype: str | None = None
    page_size: int | None = None

    @property
    def kv_format(self) -> KvFormat:
        """SGLang would decode from the KV of other weights without a word. Their path stands in for them."""
        return KvFormat(
            engine="sglang",
            engine_release=self.version,
            weights=self.model_path and f"{self.model_path}@{self.revision or 'main'}",
            data_type=self.dtype and f"{self.dtype}, KV {self.kv_cache_dtype}",
            block_size=self.page_size,
        )


class Sglang(Dialect):
    is_concurrent = True
    shows_billing_line = True
    takes_any_model_name = True
    salts_embeddings = False
    flush_path = "/flush_cache"

    async def describe(self, name: str, address: ServerAddress, card: ModelCard, fetch: Fetch) -> list[RemoteWorker]:
        if (content := await fetch(f"{address.url}/server_info")) is None:
            raise Unreachable(f"{address.url}/server_info answers with an error")
        try:
            info = msgspec.json.decode(content, type=_SglangServer)
        except msgspec.DecodeError as error:
            raise UsageError(f"{address.url}/server_info cannot be read: {error}") from error
        role = _ROLES.get(info.disaggregation_mode or "", Role.DIRECT)
        require(
            role is address.role, f"{address.url} was started as a {role} worker, and is named as a {address.role} one"
        )
        rank_count = info.rank_count
        keeps_cache = role is not Role.DECODE or info.disaggregation_decode_enable_radix_cache
        capacity_tokens = info.max_total_num_tokens if keeps_cache else 0
        own_capabilities = replace(capabilities.SGLANG, evicts_by_priority=info.radix_eviction_policy == "priority")
        bootstrap = URL(address.url).with_port(address.bootstrap_port or info.disaggregation_bootstrap_port)
        has_host_tier = keeps_cache and info.enable_hierarchical_cache
        metrics = await fetch(f"{address.url}/metrics") if has_host_tier else None
        page = MetricsPage(metrics or b"")
        return [
            RemoteWorker(
                spec=WorkerSpec(
                    rank_name(name, rank, rank_count),
                    role,
                    capacity_tokens,
                    own_capabilities,
                    host_capacity_tokens=sglang_host_tokens(page, rank),
                    kv_format=info.kv_format,
                ),
                url=address.url,
                card=card,
                dialect=self,
                rank=rank if rank_count > 1 else None,
                bootstrap_url=str(bootstrap),
                engine_id=None if info.random_seed is None else str(info.random_seed),
                events=info.kv_events.of_rank(address.url, rank) if info.kv_events else None,
            )
            for rank in range(rank_count)
        ]

    async def admission(self, worker: RemoteWorker, conversation: str, tokens: int, fetch: Fetch) -> Admission | None:
        reply = decode_or_none(await fetch(worker.url + LOADS_PATH), RankLoads)
        if reply is None:
            return None
        for load in reply.loads:
            if (load.dp_rank or 0) == (worker.rank or 0):
                available_tokens = load.max_total_num_tokens - load.num_used_tokens
                return admission_from_load(
                    tokens, available_tokens, load.waiting_requests, load.transfer_queue_requests
                )
        return None

    def direct_body(self, legs: Legs) -> Buffers:
        return legs.body.encoded(_addressed_to(legs.worker, legs))

    def handoffs(self, legs: Legs) -> list[Legs]:
        """One for each of `n` samples. They would otherwise share a bootstrap room, which SGLang 1.0 refuses."""
        count = count_in(legs.body.fields, "n") or 1
        if count == 1 or legs.api not in (CHAT, COMPLETIONS):
            return [legs]
        if count > _MAX_SAMPLES:
            raise ApiError(f"n may be at most {_MAX_SAMPLES} where SGLang hands off", param="n")
        return [msgspec.structs.replace(legs, sample=each, transfer_id=secrets.token_hex(16)) for each in range(count)]

    def prefill_body(self, legs: Legs) -> Buffers:
        """A prefill worker stops after one token by itself. Unstreamed, so that a failure shows in the status."""
        assert legs.prefill_worker is not None
        body = without(legs.body.fields, ("stream", "stream_options", "request_id"))
        if legs.route.prefill_priority is not None:
            body["priority"] = legs.route.prefill_priority
        return encode_fields(body | _room(legs) | _one_sample(legs) | _addressed_to(legs.prefill_worker, legs))

    def handoff_body(self, legs: Legs, prefill_reply: bytes) -> Buffers:
        assert legs.prefill_worker is not None
        hint = {} if legs.prefill_worker.rank is None else {"disagg_prefill_dp_rank": legs.prefill_worker.rank}
        return legs.body.encoded({**_room(legs), **_one_sample(legs), **_addressed_to(legs.worker, legs), **hint})

    def release(self, legs: Legs, unused_reply: bytes | None, other_reader: RemoteWorker | None) -> WorkerCall | None:
        """Closing a leg's connection aborts it."""
        return None


def _room(legs: Legs) -> dict[str, object]:
    assert legs.prefill_worker is not None
    bootstrap = URL(legs.prefill_worker.bootstrap_url or "")
    room = int(legs.transfer_id[-_ROOM_DIGITS:], 16)
    return {"bootstrap_host": bootstrap.host, "bootstrap_port": bootstrap.port, "bootstrap_room": room}


def _one_sample(legs: Legs) -> dict[str, object]:
    if legs.sample is None:
        return {}
    seed = decode_body(legs.body.fields.get("seed", b"null"), object)
    # With one seed they would all be alike.
    return {"n": 1, "seed": seed ^ legs.sample} if isinstance(seed, int) else {"n": 1}


def _addressed_to(worker: RemoteWorker, legs: Legs) -> dict[str, object]:
    fields: dict[str, object] = {}
    if worker.events:
        # Its events name a conversation only if the body does.
        fields["session_id"] = legs.route.conversation.session_id
    if worker.rank is not None:
        fields["routed_dp_rank"] = worker.rank
    return fields
