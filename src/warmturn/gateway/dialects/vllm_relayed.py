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
    event_source,
    one_token,
    port_in,
    rank_name,
    ticket_in,
    without,
)
from warmturn.routing import capabilities
from warmturn.routing.model import KvFormat, WorkerSpec
from warmturn.wire.bodies import Buffers, decode_or_none, encode_fields
from warmturn.wire.info import EngineVersion, KvEventSource, ModelCard
from warmturn.wire.kv import Admission
from warmturn.wire.prometheus import MetricsPage, count_label, vllm_capacity_tokens, vllm_disk_tokens, vllm_host_tokens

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


class VllmRelayed(Dialect):
    # NIXL relays the prefill worker's own count. The Mooncake connectors do not.
    counts_transfers_as_hits = True
    # Unless its `kv_load_failure_policy` is `recompute`, which is not the default.
    fails_with_its_lender = True

    async def describe(self, name: str, address: ServerAddress, card: ModelCard, fetch: Fetch) -> list[RemoteWorker]:
        page = MetricsPage(await fetch(f"{address.url}/metrics") or b"")
        if _is_asleep(page):
            raise Asleep(f"{address.url} says that it is asleep")
        caches = _cache_configs(page)
        rank_count = len(caches)
        publishers = decode_or_none(await fetch(f"{address.url}/kv_event_sources"), dict[int, _Publisher]) or {}
        server = decode_or_none(await fetch(f"{address.url}/version"), EngineVersion)
        release = server.version if server else None
        # vLLM has no id that changes with each start, so the time of its start stands in for one.
        started_unix = page.total("process_start_time_seconds")
        counted_tokens = _counted_tokens(page)
        workers = []
        for rank, cache in enumerate(caches):
            spec = WorkerSpec(
                rank_name(name, rank, rank_count),
                address.role,
                vllm_capacity_tokens(cache, rank_count) or USUAL_CAPACITY_TOKENS,
                capabilities.VLLM,
                host_capacity_tokens=vllm_host_tokens(page, rank, rank_count),
                disk_capacity_tokens=vllm_disk_tokens(page, rank, rank_count),
                kv_format=self._kv_format(card, release, cache),
            )
            worker = RemoteWorker(
                spec=spec,
                url=address.url,
                card=card,
                dialect=self,
                rank=rank if rank_count > 1 else None,
                engine_id=str(started_unix) if started_unix else None,
                counted_tokens=counted_tokens,
                events=publishers[rank].source(address.url) if rank in publishers else None,
            )
            workers.append(worker)
        return workers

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
            block_size=count_label(cache, "block_size"),
        )

    def _hold(self, legs: Legs) -> object:
        return HOLD

    def _ticket(self, legs: Legs, prefill_reply: bytes) -> object:
        return ticket_in(prefill_reply)


def _is_asleep(page: MetricsPage) -> bool:
    awake = (sample for sample in page.samples(_SLEEP_METRIC) if sample.labels.get("sleep_state") == "awake")
    return any(sample.value == 0 for sample in awake)


def _cache_configs(page: MetricsPage) -> list[dict[str, str]]:
    """One for each data-parallel rank. A server that reports none is taken to have one rank."""
    by_rank = {sample.labels.get("engine"): sample.labels for sample in page.samples("vllm:cache_config_info")}
    return list(by_rank.values()) or [{}]


def _counted_tokens(page: MetricsPage) -> int | None:
    total = page.total("vllm:prompt_tokens_total", "vllm:generation_tokens_total")
    if total is None or not math.isfinite(total):
        return None
    return int(total)
