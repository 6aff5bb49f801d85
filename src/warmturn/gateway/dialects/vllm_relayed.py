"""vLLM with NIXL, or vllm-ascend with its Mooncake connector: the prefill worker's reply is the other leg's ticket.

Any vLLM worker can prefill for itself. Only those with a connector take a hand-off, and none pulls or drops.
"""

import math

import msgspec

from warmturn.gateway.dialects.base import (
    PARAMS_FIELD,
    USUAL_CAPACITY_TOKENS,
    Asleep,
    Dialect,
    Fetch,
    Legs,
    RemoteWorker,
    ServerAddress,
    WorkerCall,
    admission_from_load,
    decoded,
    event_source,
    one_token,
    port_in,
    rank_name,
    ticket_in,
    without,
)
from warmturn.routing import capabilities
from warmturn.routing.model import KvFormat, WorkerSpec
from warmturn.wire.bodies import Buffers, encode_fields
from warmturn.wire.info import KvEventSource, ModelCard
from warmturn.wire.kv import Admission
from warmturn.wire.prometheus import MetricsPage, count_in, vllm_capacity_tokens, vllm_disk_tokens, vllm_host_tokens

HOLD: dict[str, object] = {"do_remote_decode": True, "do_remote_prefill": False}

_SLEEP_METRIC = "vllm:engine_sleep_state"
_STOP_FIELDS = ("stop", "stop_token_ids", "stop_sequences")


class _Publisher(msgspec.Struct):
    endpoint: str
    replay_endpoint: str | None = None
    topic: str = ""

    def source(self, url: str) -> KvEventSource | None:
        port = port_in(self.endpoint)
        return event_source(url, port, port_in(self.replay_endpoint), self.topic) if port else None


class _Version(msgspec.Struct):
    version: str


class VllmRelayed(Dialect):
    # NIXL relays the prefill worker's own count. The Mooncake connectors do not.
    counts_transfers_as_hits = True
    # Unless its `kv_load_failure_policy` is `recompute`, which is not the default.
    fails_with_its_lender = True

    async def describe(self, name: str, address: ServerAddress, card: ModelCard, fetch: Fetch) -> list[RemoteWorker]:
        page = MetricsPage(await fetch(f"{address.url}/metrics") or b"")
        if any(
            sample.value == 0 for sample in page.samples(_SLEEP_METRIC) if sample.labels.get("sleep_state") == "awake"
        ):
            raise Asleep(f"{address.url} says that it is asleep")
        ranks = {sample.labels.get("engine"): sample.labels for sample in page.samples("vllm:cache_config_info")}
        started = page.total("process_start_time_seconds")
        counted = page.total("vllm:prompt_tokens_total", "vllm:generation_tokens_total")
        stated = [vllm_capacity_tokens(labels, len(ranks)) for labels in ranks.values()] or [0]
        capacities = [tokens or USUAL_CAPACITY_TOKENS for tokens in stated]
        publishers = decoded(await fetch(f"{address.url}/kv_event_sources"), dict[int, _Publisher]) or {}
        told = decoded(await fetch(f"{address.url}/version"), _Version)
        kv_format = self._kv_format(card, told.version if told else None, next(iter(ranks.values()), {}))
        return [
            RemoteWorker(
                spec=WorkerSpec(
                    rank_name(name, rank, len(capacities)),
                    address.role,
                    capacity,
                    capabilities.VLLM,
                    host_capacity_tokens=vllm_host_tokens(page, rank, len(capacities)),
                    disk_capacity_tokens=vllm_disk_tokens(page, rank, len(capacities)),
                    kv_format=kv_format,
                ),
                url=address.url,
                card=card,
                dialect=self,
                rank=rank if len(capacities) > 1 else None,
                engine_id=str(started) if started else None,
                counted_tokens=int(counted) if counted is not None and math.isfinite(counted) else None,
                events=publishers[rank].source(address.url) if rank in publishers else None,
            )
            for rank, capacity in enumerate(capacities)
        ]

    async def admission(self, worker: RemoteWorker, conversation: str, tokens: int, fetch: Fetch) -> Admission | None:
        page = MetricsPage(await fetch(f"{worker.url}/metrics") or b"")
        rank = str(worker.rank or 0)
        used_share = page.total("vllm:kv_cache_usage_perc", engine=rank)
        if used_share is None or not 0 <= used_share <= 1:
            return None
        waiting = page.total("vllm:num_requests_waiting", engine=rank) or 0
        # Those that wait for KV are among the deferred.
        deferred = page.total("vllm:num_requests_waiting_by_reason", engine=rank, reason="deferred") or 0
        available_tokens = round((1 - used_share) * worker.spec.capacity_tokens)
        return admission_from_load(tokens, available_tokens, int(max(0, waiting - deferred)), int(deferred))

    def prefill_body(self, legs: Legs) -> Buffers:
        # Mooncake keeps its blocks only for a request that ends by length.
        body = without(one_token(legs), _STOP_FIELDS) | {"ignore_eos": True}
        return encode_fields(body | {PARAMS_FIELD: self._hold(legs)})

    def handoff_body(self, legs: Legs, prefill_reply: bytes) -> Buffers:
        return legs.body.encoded({PARAMS_FIELD: self._ticket(legs, prefill_reply)})

    def release(self, legs: Legs, unused_reply: bytes | None, other_reader: RemoteWorker | None) -> WorkerCall | None:
        """vLLM has no call for it, so another reader comes for one token.

        A prefill that was cut short holds nothing, and a reader that got the ticket frees the hold however it ends.
        """
        if unused_reply is None or other_reader is None:
            return None
        # vLLM refuses a budget for thinking that is above the one token, except on a prefill leg.
        body = without(one_token(legs), ("thinking",)) | {PARAMS_FIELD: self._ticket(legs, unused_reply)}
        return WorkerCall(other_reader, legs.api.path, encode_fields(body))

    def _kv_format(self, card: ModelCard, release: str | None, cache: dict[str, str]) -> KvFormat:
        """`cache` has the labels of `vllm:cache_config_info`. The model's path stands in for its weights."""
        return KvFormat(
            engine="vllm",
            connector="vLLM's own",
            engine_release=release,
            weights=card.root,
            data_type=cache.get("cache_dtype"),
            block_size=count_in(cache, "block_size"),
        )

    def _hold(self, legs: Legs) -> object:
        return HOLD

    def _ticket(self, legs: Legs, prefill_reply: bytes) -> object:
        return ticket_in(prefill_reply)
