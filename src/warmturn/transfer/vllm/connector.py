"""The class that vLLM loads. It only passes vLLM's hooks on, to the scheduler's side or to a rank's."""

import logging
from typing import Any

import msgspec
from vllm.distributed import get_tensor_model_parallel_rank
from vllm.distributed.kv_events import BlockRemoved, BlockStored
from vllm.distributed.kv_transfer.kv_connector.v1.base import (
    KVConnectorBase_V1,
    KVConnectorRole,
    KVConnectorTransferResults,
    SupportsHMA,
)
from vllm.utils.network_utils import get_ip
from vllm.v1.core.kv_cache_utils import make_block_hash_with_group_id, maybe_convert_block_hash
from vllm.v1.metrics.cache_hit_source import CacheHitSource
from vllm.v1.request import RequestStatus

from warmturn.common.network import ALL_ADDRESSES, is_this_machine, listen, reachable_host
from warmturn.engine.prefix_cache import Removed, Stored
from warmturn.transfer.protocol.greeting import Terms
from warmturn.transfer.rank import Rank
from warmturn.transfer.vllm import releases
from warmturn.transfer.vllm.config import fingerprint_of, groups_of, require_supported, writes_late
from warmturn.transfer.vllm.groups import CacheGroups
from warmturn.transfer.vllm.layouts import LayerCache, memory_of
from warmturn.transfer.vllm.metrics import Figures, PrometheusFigures
from warmturn.transfer.vllm.rank_side import RankSide
from warmturn.transfer.vllm.scheduler_side import SchedulerParts, SchedulerSide
from warmturn.transfer.vllm.settings import PluginSettings
from warmturn.transfer.vllm.steps import Orders, Progress
from warmturn.transfer.vllm.waking import waker
from warmturn.wire.transfer import RankCard


class WarmturnConnector(KVConnectorBase_V1, SupportsHMA):
    _cache_hit_source = CacheHitSource.P2P
    # So that a load which ends during a step is not reported a step later.
    supports_transfer_polling = True
    _scheduler: SchedulerSide
    _rank: RankSide

    def __init__(self, vllm_config: Any, role: Any, kv_cache_config: Any) -> None:
        super().__init__(vllm_config, role, kv_cache_config)
        require_supported(vllm_config, kv_cache_config)
        logging.getLogger("warmturn").handlers = logging.getLogger("vllm").handlers
        self._settings = _settings_of(vllm_config.kv_transfer_config)
        self._port = self._settings.port + vllm_config.parallel_config.data_parallel_index
        self._groups = groups_of(kv_cache_config)
        self._terms = Terms(fingerprint_of(vllm_config, self._groups), timeout_s=self._settings.timeout_s)
        self._figures: dict[str, int] = {}
        if role == KVConnectorRole.SCHEDULER:
            self._wake = waker()

    @classmethod
    def get_required_kvcache_layout(cls, vllm_config: Any) -> str | None:
        """Head before token, so that a rank's heads are few and long copies."""
        return None if vllm_config.model_config is None or vllm_config.model_config.use_mla else "LBHNC"

    @classmethod
    def kv_cache_access(cls, kv_transfer_config: Any) -> Any:
        return releases.cache_access(_settings_of(kv_transfer_config).backend)

    @classmethod
    def supports_sleep_mode(cls, kv_transfer_config: Any) -> bool:
        return False

    @classmethod
    def build_kv_connector_stats(cls, data: dict[str, int] | None = None) -> Figures:
        return Figures(data or {})

    @classmethod
    def build_prom_metrics(cls, vllm_config: Any, *arguments: Any) -> PrometheusFigures:
        return PrometheusFigures(_settings_of(vllm_config.kv_transfer_config).port, vllm_config, *arguments)

    def shutdown(self) -> None:
        # An instance has one side, or none if its start failed.
        if side := vars(self).get("_scheduler") or vars(self).get("_rank"):
            side.close()

    # In the scheduler.

    def bind_gpu_block_pool(self, gpu_block_pool: Any) -> None:
        self._pool = gpu_block_pool

    def set_xfer_handshake_metadata_pp_aware(self, metadata: dict[tuple[int, int], list[RankCard]]) -> None:
        listening = listen(self._settings.host, self._port)
        cards = [metadata[rank] for rank in sorted(metadata)]
        scheduler = SchedulerParts(
            groups=self._groups,
            pool=self._pool,
            wake=self._wake,
            skips_cache=releases.skips_cache,
            writes_late=writes_late(self._vllm_config),
            cache_block=self._cache_block,
            get_ip=get_ip,
        )
        self._scheduler = SchedulerSide(self._terms, listening, cards, scheduler)

    def _cache_block(self, block: Any, block_hash: bytes, group_id: int, end_token: int) -> None:
        """vLLM's public way to do this needs a request, with its tokens."""
        self._pool._insert_block_hash(make_block_hash_with_group_id(block_hash, group_id), block, end_token)

    def on_new_request(self, request: Any) -> None:
        self._scheduler.note_arrival(request)

    def get_num_new_matched_tokens(self, request: Any, num_computed_tokens: int) -> tuple[int | None, bool]:
        tokens = self._scheduler.offered_tokens(request, num_computed_tokens)
        return tokens, bool(tokens)

    def update_state_after_alloc(self, request: Any, blocks: Any, num_external_tokens: int) -> None:
        block_ids = blocks.get_block_ids() if num_external_tokens else []
        self._scheduler.allocated(request.request_id, block_ids, num_external_tokens)

    def build_connector_meta(self, scheduler_output: Any) -> Orders:
        return self._scheduler.orders()

    def update_connector_output(self, connector_output: Any) -> None:
        progress = connector_output.kv_connector_worker_meta or Progress()
        self._scheduler.note_step(progress, connector_output.finished_recving or set())

    def request_finished_all_groups(
        self, request: Any, block_ids: tuple[list[int], ...]
    ) -> tuple[bool, dict[str, Any] | None]:
        has_answered = request.status in (RequestStatus.FINISHED_LENGTH_CAPPED, RequestStatus.FINISHED_STOPPED)
        return False, self._scheduler.note_end(request, block_ids, has_answered)

    def request_finished(self, request: Any, block_ids: list[int]) -> tuple[bool, dict[str, Any] | None]:
        """Called beside a connector that does not know the hybrid cache manager."""
        return self.request_finished_all_groups(request, (block_ids,))

    def has_pending_push_work(self) -> bool:
        scheduler = self._scheduler
        has_work = scheduler.lender.has_work or scheduler.host.has_work or scheduler.taker.has_work
        # One more step carries the last figures out.
        return has_work or self._figures != scheduler.figures()

    def take_events(self) -> list[Any]:
        device = self._scheduler.device
        host = self._scheduler.host
        changes = [*device.changes, *host.changes]
        events = [_event_of(change, device.hash_bytes, self._groups.unit_tokens) for change in changes]
        device.changes.clear()
        host.changes.clear()
        return events

    def reset_cache(self) -> bool:
        return self._scheduler.host.clear()

    def get_kv_connector_stats(self) -> Figures | None:
        if self.role != KVConnectorRole.SCHEDULER or self._figures == self._scheduler.figures():
            return None
        self._figures = self._scheduler.figures()
        return Figures(self._figures)

    # In each rank.

    def register_kv_caches(self, kv_caches: dict[str, Any]) -> None:
        config = self._vllm_config
        settings = self._settings
        tp_rank = get_tensor_model_parallel_rank()
        layers = _layers_of(config, self._kv_cache_config, self._groups, kv_caches)
        tp_size = config.parallel_config.tensor_parallel_size
        memory = memory_of(layers, self._kv_cache_config.num_blocks, tp_size, tp_rank)
        # A worker's ranks may be on other machines than its scheduler.
        host = settings.host if is_this_machine(settings.host) else get_ip()
        named_host = get_ip() if host in ALL_ADDRESSES else host
        rank = Rank(memory, settings.backend, index=tp_rank, host=named_host, rdma_devices=settings.rdma_devices)
        lender = reachable_host(settings.host), self._port
        host_bytes = -(-settings.host_cache_bytes // config.parallel_config.world_size)
        self._rank = RankSide(self._terms, rank, listen(host, 0), lender, host_bytes)

    def get_handshake_metadata(self) -> list[RankCard]:
        return self._rank.cards

    def start_load_kv(self, forward_context: Any, **options: Any) -> None:
        self._rank.start(self._get_connector_metadata())

    def wait_for_save(self) -> None:
        """It waits for nothing. Saves run beside the steps, and are reported with their progress."""
        self._rank.finish(self._get_connector_metadata())

    def get_transfer_results(self, finished_req_ids: set[str]) -> Any:
        ended, failed = self._rank.ended_loads()
        return KVConnectorTransferResults(finished_recving=ended, failed_recving=failed)

    def build_connector_worker_meta(self) -> Progress | None:
        return self._rank.progress()

    def wait_for_layer_load(self, layer_name: str) -> None:
        """Loads run beside the steps, and their requests wait outside."""

    def save_kv_layer(self, *arguments: Any, **options: Any) -> None:
        """Peers read from the pool itself."""


def _settings_of(kv_transfer_config: Any) -> PluginSettings:
    return msgspec.convert(kv_transfer_config.kv_connector_extra_config, PluginSettings)


def _event_of(change: Stored | Removed, hash_bytes: int, block_tokens: int) -> Any:
    def named(key: Any) -> Any:
        return key and maybe_convert_block_hash(key[:hash_bytes])

    # A key is there once for each of its pages.
    keys = dict.fromkeys(change.keys.tolist())
    common = {"block_hashes": list(map(named, keys)), "medium": change.tier.value}
    if isinstance(change, Removed):
        return BlockRemoved(**common)
    unknown: dict[str, Any] = {"token_ids": [], "lora_id": None, "lora_name": None}
    parent = named(change.parent_key)
    return BlockStored(
        parent_block_hash=parent, block_size=block_tokens, session_id=change.session_id, **common, **unknown
    )


def _layers_of(config: Any, kv_cache_config: Any, groups: CacheGroups, tensors: dict[str, Any]) -> list[LayerCache]:
    modules = config.compilation_config.static_forward_context
    layers = [
        (name, spec, group)
        for group_id, group in groups.by_id.items()
        for name, spec in releases.layer_specs(kv_cache_config.kv_cache_groups[group_id]).items()
    ]
    shapes = {(spec.num_kv_heads, spec.head_size) for _, spec, _ in layers if hasattr(spec, "head_size")}
    # A draft model's layers, or layers of several shapes, have head counts that vLLM does not show.
    are_alike = len(shapes) == 1 and not config.speculative_config
    model_heads = config.model_config.get_total_num_kv_heads() if are_alike else None
    return [
        LayerCache(
            name=name,
            tensor=tensors[name],
            spec=spec,
            group=group,
            is_plain_attention=releases.is_plain_attention(spec),
            backend=modules[name].get_attn_backend().get_name(),
            model_heads=model_heads,
        )
        for name, spec, group in layers
        if name in tensors
    ]
