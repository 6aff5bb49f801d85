"""All that differs between the releases of vLLM that the plug-in runs on. Each difference is told by what is there."""

from importlib import import_module
from typing import Any

from vllm.config import kv_transfer
from vllm.v1 import kv_cache_interface

from warmturn.wire.kv import Backend

# Until 0.34, a layer's spec also says which of its blocks are kept. From 0.35, its group's manager does.
_FULL_ATTENTION_SPEC = getattr(kv_cache_interface, "FullAttentionSpec", None)


def layer_specs(group: Any) -> dict[str, Any]:
    if _FULL_ATTENTION_SPEC is None:
        return dict(group.kv_cache_specs)
    shared = group.kv_cache_spec
    own = getattr(shared, "kv_cache_specs", {})
    return {name: own.get(name, shared) for name in group.layer_names}


def block_tokens_of(group: Any) -> int:
    return int((group.kv_cache_spec if _FULL_ATTENTION_SPEC else group).block_size)


def retention_of(group: Any) -> tuple[str, Any]:
    """The name of the manager that decides which of a group's blocks are kept, and what has that manager's settings."""
    if _FULL_ATTENTION_SPEC is None:
        return group.manager_cls.__name__, group.manager_config.params
    shared = group.kv_cache_spec
    spec = next(iter(getattr(shared, "kv_cache_specs", {}).values()), shared)
    registry = import_module("vllm.v1.kv_cache_spec_registry").KVCacheSpecRegistry
    return registry.get_manager_class(spec).__name__, spec


def is_plain_attention(spec: Any) -> bool:
    """Other subclasses pack their pages in ways that we do not know."""
    if _FULL_ATTENTION_SPEC is None:
        return type(spec) in (kv_cache_interface.AttentionSpec, kv_cache_interface.MLAAttentionSpec)
    local = kv_cache_interface.SlidingWindowSpec, kv_cache_interface.ChunkedLocalAttentionSpec
    return type(spec) in (_FULL_ATTENTION_SPEC, kv_cache_interface.MLAAttentionSpec, *local)


def cache_access(backend: Backend) -> Any:
    """Asked from 0.34, whose cache is by default mapped by the driver. CUDA IPC could not export that."""
    access = kv_transfer.KVCacheAccess
    if backend in ("nixl", "mooncake"):
        return access.REGISTERS
    return access.IN_PROCESS if backend == "tcp" else access.LEGACY_IPC


def skips_cache(request: Any) -> bool:
    """As one does that asks for its prompt's log-probabilities. From 0.34, that is a limit on its hit."""
    if hasattr(request, "prefix_cache_hit_limit"):
        return request.prefix_cache_hit_limit is not None
    return bool(request.skip_reading_prefix_cache)
