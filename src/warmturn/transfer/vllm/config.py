"""What the plug-in takes from vLLM's configuration, and what it refuses there."""

import math
import os
import zlib
from typing import Any

from warmturn.common.errors import require
from warmturn.transfer.vllm import releases
from warmturn.transfer.vllm.groups import CacheGroups, group_of
from warmturn.transfer.vllm.weights import weights_digest
from warmturn.wire.layouts import Blocks

_FULL_MANAGERS = ("FullAttentionManager", "SinkFullAttentionManager", "RSWAManager")
_NO_HYBRID_MANAGER = "give vLLM --disable-hybrid-kv-cache-manager"


def require_supported(config: Any, kv_cache_config: Any) -> None:
    parallel = config.parallel_config
    require(config.cache_config.enable_prefix_caching, "our plug-in works on the prefix cache, which is turned off")
    require(
        "xxhash" not in config.cache_config.prefix_caching_hash_algo or "PYTHONHASHSEED" in os.environ,
        "with xxhash, vLLM's workers name blocks alike only if they share a PYTHONHASHSEED",
    )
    require(
        parallel.decode_context_parallel_size == parallel.prefill_context_parallel_size == 1,
        "our plug-in does not move KV under context parallelism",
    )
    require(
        not any(group.host_resident for group in kv_cache_config.kv_cache_groups),
        "our plug-in does not move KV under HiSparse, which keeps it outside the GPU's cache",
    )


def groups_of(kv_cache_config: Any) -> CacheGroups:
    groups = kv_cache_config.kv_cache_groups
    by_id = {group_id: _group(group_id, groups[group_id]) for group_id in kv_cache_config.prefix_cacheable_group_ids}
    unit_tokens = math.lcm(*map(releases.block_tokens_of, groups))
    return CacheGroups(by_id, kv_cache_config.hash_block_size, unit_tokens)


def writes_late(config: Any) -> bool:
    """A draft model runs after its step has answered. And only a consumer's blocks outlast a step that has them."""
    return bool(config.speculative_config) or not config.kv_transfer_config.is_kv_consumer


def fingerprint_of(config: Any, groups: CacheGroups) -> str:
    """A model's path differs between hosts, and one name can be given to different weights."""
    model = config.model_config
    cache = config.cache_config
    is_dummy = config.load_config.load_format == "dummy"
    seed = os.environ.get("PYTHONHASHSEED")
    traits = {
        "model": model.served_model_name,
        "revision": model.revision,
        "dummy": is_dummy,
        "weights": not is_dummy and weights_digest(model.model, model.revision, config.load_config.download_dir),
        "dtype": model.dtype,
        "quantization": model.quantization,
        "kv": cache.cache_dtype,
        "rope": getattr(model.hf_text_config, "rope_parameters", None),
        "blocks": groups,
        "key_tokens": groups.key_tokens,
        "hash": cache.prefix_caching_hash_algo,
        # Plus one, since a trait of zero is left out.
        "seed": None if seed is None else zlib.crc32(seed.encode()) + 1,
    }
    return " ".join(f"{name}={value}" for name, value in traits.items() if value)


def _group(group_id: int, group: Any) -> Blocks:
    manager, settings = releases.retention_of(group)
    block_tokens = releases.block_tokens_of(group)
    if manager == "MambaManager":
        return group_of(group_id, block_tokens, window_tokens=block_tokens)
    if manager == "ChunkedLocalAttentionManager":
        return group_of(group_id, block_tokens, chunk_tokens=settings.attention_chunk_size)
    if manager == "SlidingWindowManager":
        # vLLM would set blocks aside for a pull that its prefix cache does not keep at the source.
        require(
            not settings.extra_retained_tokens,
            f"our plug-in does not move sliding windows under a draft of several modules: {_NO_HYBRID_MANAGER}",
        )
        # The token that is being computed is the window's last.
        return group_of(group_id, block_tokens, window_tokens=settings.sliding_window - 1)
    require(
        manager in _FULL_MANAGERS,
        f"our plug-in does not know which blocks vLLM's {manager} keeps: {_NO_HYBRID_MANAGER}",
    )
    return group_of(group_id, block_tokens)
