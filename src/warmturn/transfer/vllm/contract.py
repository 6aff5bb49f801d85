"""Each private part of vLLM that the plug-in relies on. A release that lacks one is refused before it is imported."""

import inspect
from collections.abc import Iterator
from importlib import import_module, metadata

from warmturn.common.errors import require

OLDEST_RELEASE = "0.33"
NEWEST_TESTED_RELEASE = "0.36"

_CONNECTOR = "vllm.distributed.kv_transfer.kv_connector.v1"
# By module, then by name in it: the members that we call, read or override.
RELIED_ON: dict[str, dict[str, tuple[str, ...]]] = {
    "vllm.distributed.kv_events": {"BlockStored": ("session_id",)},
    f"{_CONNECTOR}.base": {
        "KVConnectorBase_V1": (
            "_cache_hit_source",
            "_get_connector_metadata",
            "bind_gpu_block_pool",
            "build_connector_worker_meta",
            "build_prom_metrics",
            "get_handshake_metadata",
            "get_required_kvcache_layout",
            "get_transfer_results",
            "has_pending_push_work",
            "on_new_request",
            "reset_cache",
            "set_xfer_handshake_metadata_pp_aware",
            "supports_sleep_mode",
            "take_events",
        ),
        "SupportsHMA": ("request_finished_all_groups",),
        "KVConnectorTransferResults": ("finished_recving", "failed_recving"),
    },
    f"{_CONNECTOR}.metrics": {
        "KVConnectorPromMetrics": ("_counter_cls", "_gauge_cls", "_labelnames", "per_engine_labelvalues"),
        "KVConnectorStats": ("aggregate", "reduce", "is_empty"),
    },
    f"{_CONNECTOR}.multi_connector": {"MultiConnector": ("_connectors", "_requests_to_connector")},
    f"{_CONNECTOR}.simple_cpu_offload_connector": {"SimpleCPUOffloadConnector": ("worker_handler",)},
    "vllm.v1.simple_kv_offload.worker": {"SimpleCPUOffloadWorker": ("disk_mode", "disk_path", "use_page_cache")},
    "vllm.v1.core.block_pool": {
        "BlockPool": (
            "_insert_block_hash",
            "evict_blocks",
            "free_blocks",
            "get_cached_block",
            "get_new_blocks",
            "get_num_free_blocks",
            "num_gpu_blocks",
            "touch",
        ),
    },
    "vllm.v1.core.kv_cache_utils": {
        "KVCacheBlock": ("block_id", "ref_cnt"),
        "make_block_hash_with_group_id": (),
        "maybe_convert_block_hash": (),
    },
    "vllm.v1.core.single_type_kv_cache_manager": dict.fromkeys(
        ("ChunkedLocalAttentionManager", "FullAttentionManager", "MambaManager", "SlidingWindowManager"), ()
    ),
    "vllm.v1.engine": {"EngineCoreRequestType": ("WAKEUP",)},
    "vllm.v1.engine.core": {"EngineCoreProc": ("input_queue",)},
    "vllm.v1.kv_cache_interface": {
        "AttentionSpec": ("kv_quant_mode", "max_tp_shards", "num_head_slots"),
        "KVCacheConfig": ("hash_block_size", "prefix_cacheable_group_ids"),
        "MLAAttentionSpec": (),
        "MambaSpec": ("dtypes", "shapes"),
    },
    "vllm.v1.metrics.cache_hit_source": {"CacheHitSource": ("P2P",)},
    "vllm.v1.request": {"Request": ("block_hashes", "num_in_flight_tokens", "session_id")},
}


def require_known_release() -> None:
    missing = list(missing_parts())
    require(
        not missing,
        f"our plug-in runs on vLLM {OLDEST_RELEASE} to {NEWEST_TESTED_RELEASE}, and not on "
        f"{metadata.version('vllm')}, which has no {', '.join(missing)}",
    )


def missing_parts() -> Iterator[str]:
    for module_name, names in RELIED_ON.items():
        try:
            module = import_module(module_name)
        except ModuleNotFoundError:
            yield module_name
            continue
        for name, members in names.items():
            if not hasattr(module, name):
                yield name
                continue
            yield from (f"{name}.{member}" for member in members if not _has_member(getattr(module, name), member))


def _has_member(owner: type, member: str) -> bool:
    """Of the class, or of its instances."""
    if hasattr(owner, member) or member in inspect.get_annotations(owner):
        return True
    return f"self.{member}" in inspect.getsource(owner)
