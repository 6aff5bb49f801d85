"""One worker as it would be launched, in the terms of a simulation: its types, speeds and room."""

import math
from dataclasses import replace

import msgspec

from warmturn.common.errors import require
from warmturn.common.units import format_bytes
from warmturn.cost.configs import find_config
from warmturn.cost.dtypes import DataTypes, element_bytes_of
from warmturn.cost.estimate import USABLE_MEMORY_SHARE
from warmturn.cost.lookup import find_card, find_profile, is_calibration
from warmturn.cost.profile import CostProfile
from warmturn.cost.quantization import kv_cache_dtype_in
from warmturn.engine.limits import EngineLimits
from warmturn.fleet.model import Fleet
from warmturn.modelling.server_arguments import ServerArguments
from warmturn.modelling.server_config import ranks_counted_apart, server_of
from warmturn.routing.config import Mechanism
from warmturn.routing.model import Role, WorkerSpec
from warmturn.sim.fleet import WorkerModel
from warmturn.worker.settings import BLOCK_TOKENS, WorkerSettings

# vLLM's share, by default 0.92, also holds activations and CUDA graphs.
VLLM_OVERHEAD_SHARE = 0.07
_MAX_PAGES = 2**26
# Both engines allow more on a large card, and a plan pins this.
_ENGINE_RUNNING_REQUESTS = 512
# A NIC of 25 Gbit/s. On loopback our TCP is faster.
_TCP_BYTES_PER_S = 3e9
# One NVMe drive on PCIe 4.
_DEFAULT_DISK_GB_PER_S = 6.0


def model_worker(
    fleet: Fleet, mechanism: Mechanism, spec: WorkerSpec, arguments: ServerArguments, tp_size: int, block_tokens: int
) -> WorkerModel:
    """Of `spec`, only the name and the role are used."""
    require(
        arguments.tp_size in (None, tp_size),
        f"--extra-server-args sets a TP size other than the fleet's {tp_size}: give --{spec.role}-tp-size instead",
    )
    profile = _profile(fleet, arguments, tp_size)
    limits = _limits(fleet, arguments, profile, block_tokens)
    if (dp_size := profile.step_times.dp_size) > 1:
        # The ranks' caches are simulated as one, and a request has to fit in one rank's.
        context_tokens = min(profile.context_tokens, limits.capacity_tokens // dp_size)
        profile = msgspec.structs.replace(profile, context_tokens=max(1, context_tokens))
    # As it ships, an SGLang decode worker has no prefix cache.
    is_plain_split = fleet.model.engine == "sglang" and mechanism is Mechanism.PD_DISAGGREGATION
    lacks_cache = (
        is_plain_split and spec.role is Role.DECODE and not (arguments.has_decode_cache or limits.host_page_count)
    )
    return WorkerModel(
        _with_cache(fleet, spec, limits),
        limits,
        profile,
        pulls_whole_prompts=lacks_cache,
        disk_bytes_per_s=1e9 * (fleet.engine.disk_gb_per_s or _DEFAULT_DISK_GB_PER_S),
    )


def _profile(fleet: Fleet, arguments: ServerArguments, tp_size: int) -> CostProfile:
    model = fleet.model
    kv_dtype = _kv_cache_dtype(fleet, arguments)
    require(
        kv_dtype == "auto" or element_bytes_of(kv_dtype) is not None,
        f"the cost model knows 16- and 8-bit KV, not --kv-cache-dtype {kv_dtype}: give auto or fp8",
    )
    types = DataTypes(
        dtype=arguments.dtype or model.dtype, quantization=arguments.quantization, kv_cache_dtype=kv_dtype
    )
    server = replace(server_of(model.engine, arguments, types, tp_size), memory_share=_profiled_share(fleet, arguments))
    profile = find_profile(model.hardware, model.model_path, server, model.link_gb_per_s)
    _require_same_mode(fleet, arguments, profile)
    profile = msgspec.structs.replace(profile, types=types)
    if arguments.context_tokens:
        profile = msgspec.structs.replace(profile, context_tokens=arguments.context_tokens)
    if _moves_over_tcp(fleet) and not (model.link_gb_per_s or profile.is_link_measured):
        profile = msgspec.structs.replace(profile, link_bytes_per_s=_TCP_BYTES_PER_S)
    return profile


def _kv_cache_dtype(fleet: Fleet, arguments: ServerArguments) -> str:
    """Left at `auto`, an engine takes the type that the checkpoint declares."""
    flag = arguments.kv_cache_dtype or fleet.engine.kv_cache_dtype
    config = None if fleet.model.is_ours else find_config(fleet.model.model_path)
    return kv_cache_dtype_in(config, flag, fleet.model.engine)


def _require_same_mode(fleet: Fleet, arguments: ServerArguments, profile: CostProfile) -> None:
    """Without CUDA graphs a step can take several times as long, and only a calibration knows by how much."""
    if arguments.is_eager:
        require(
            profile.is_eager,
            "--enforce-eager needs a calibration of such a server as --hardware, made with VLLM_SERVER_DEV_MODE=1",
        )
    elif fleet.model.engine == "vllm":
        require(
            not profile.is_eager,
            f"{fleet.model.hardware} was measured with --enforce-eager: add that to --extra-server-args",
        )


def _moves_over_tcp(fleet: Fleet) -> bool:
    return fleet.transfer_backend in ("tcp", "mooncake") and not fleet.engine.ib_device


def _limits(fleet: Fleet, arguments: ServerArguments, profile: CostProfile, block_tokens: int) -> EngineLimits:
    model = fleet.model
    dp_size = profile.step_times.dp_size
    if profile.block_tokens:
        block_tokens = profile.block_tokens
    elif profile.state_bytes and model.is_ours:
        # Our own checkpoints are spaced in blocks, so those stay as they are live.
        block_tokens = BLOCK_TOKENS
    ranks = ranks_counted_apart(model.engine, dp_size)
    step_tokens = ranks * (arguments.max_step_tokens or profile.max_step_tokens)
    default_requests = WorkerSettings.max_running_requests if model.is_ours else _ENGINE_RUNNING_REQUESTS
    page_bytes = block_tokens * profile.kv_bytes_per_token * profile.kv_copies
    limits = EngineLimits(
        page_count=_cache_bytes(fleet, arguments, profile) // page_bytes,
        block_tokens=block_tokens,
        max_step_tokens=step_tokens,
        max_chunk_tokens=max(1, step_tokens // dp_size),
        max_running_requests=ranks * (arguments.max_running_requests or default_requests),
        mixes_prefills_with_decodes=model.engine != "sglang" or arguments.has_mixed_chunks,
        state_pages=math.ceil(profile.state_bytes / page_bytes),
        host_page_count=ranks * _host_bytes(fleet, arguments, profile.gpu_count) // page_bytes,
        disk_page_count=ranks * fleet.engine.disk_bytes // page_bytes,
        prefill_order=arguments.prefill_order,
        evicts_left_branches_first=fleet.model.is_ours,
    )
    if arguments.max_cache_tokens:
        limits = limits.capped_at(arguments.max_cache_tokens * dp_size)
    require(
        limits.capacity_tokens > 0,
        "the KV cache cannot hold one request: raise --kv-cache-bytes, the share of memory or the TP size",
    )
    require(
        max(limits.page_count, limits.host_page_count) <= _MAX_PAGES,
        f"a simulated cache has at most {_MAX_PAGES} pages, and {fleet.model.hardware or 'this one'} would have more: "
        "lower --kv-cache-bytes or --host-cache-bytes",
    )
    require(
        not fleet.engine.disk_bytes or 0 < limits.disk_page_count <= _MAX_PAGES,
        f"--disk-cache-bytes: a simulated tier holds from 1 to {_MAX_PAGES} pages of {format_bytes(page_bytes)}: "
        "give a size within that",
    )
    return limits


def _given_share(fleet: Fleet, arguments: ServerArguments) -> float | None:
    """Returns the share of each card that the user's flags leave for weights and cache."""
    if arguments.memory_share is None or fleet.model.engine == "sglang":
        return arguments.memory_share
    return arguments.memory_share - VLLM_OVERHEAD_SHARE


def _profiled_share(fleet: Fleet, arguments: ServerArguments) -> float:
    """A larger share makes room for larger weights. A smaller one may be overruled by a size of cache."""
    return max(USABLE_MEMORY_SHARE, _given_share(fleet, arguments) or 0)


def _cache_bytes(fleet: Fleet, arguments: ServerArguments, profile: CostProfile) -> int:
    model = fleet.model
    if arguments.cache_bytes_per_rank:
        asked_bytes = arguments.cache_bytes_per_rank * profile.gpu_count
    else:
        # Each data-parallel rank is launched with the whole of --kv-cache-bytes.
        asked_bytes = model.cache_bytes(0) * profile.step_times.dp_size
    if asked_bytes and not is_calibration(model.hardware):
        most_bytes = _cache_bytes_at(1.0, fleet, arguments, profile)
        require(
            asked_bytes <= most_bytes,
            f"a KV cache of {format_bytes(asked_bytes)} is more than {profile.gpu_count} {profile.hardware} has beside "
            f"the weights, which is {format_bytes(most_bytes)}: lower --kv-cache-bytes",
        )
    if asked_bytes and model.engine != "sglang":
        return asked_bytes
    share = _given_share(fleet, arguments)
    share_bytes = profile.cache_bytes if share is None else _cache_bytes_at(share, fleet, arguments, profile)
    # SGLang takes its share of the card, and a size can only cap that.
    return min(asked_bytes or share_bytes, share_bytes)


def _cache_bytes_at(memory_share: float, fleet: Fleet, arguments: ServerArguments, profile: CostProfile) -> int:
    """Returns the cache's size when weights and cache together take this share of each card."""
    hardware = fleet.model.hardware
    require(
        not is_calibration(hardware),
        f"{hardware} holds the cache that it measured, and not the card's size: "
        "give --kv-cache-bytes in place of a share of memory",
    )
    memory_bytes = profile.gpu_count * find_card(hardware).memory_bytes
    return profile.cache_bytes + round((memory_share - _profiled_share(fleet, arguments)) * memory_bytes)


def _host_bytes(fleet: Fleet, arguments: ServerArguments, gpu_count: int) -> int:
    host_bytes = arguments.host_cache_bytes or fleet.model.host_bytes
    if fleet.model.engine == "sglang":
        # It takes whole GB for each rank.
        return host_bytes - host_bytes % (gpu_count * 10**9)
    return host_bytes


def _with_cache(fleet: Fleet, spec: WorkerSpec, limits: EngineLimits) -> WorkerSpec:
    return replace(
        spec,
        capacity_tokens=limits.capacity_tokens,
        host_capacity_tokens=limits.host_page_count * limits.block_tokens,
        disk_capacity_tokens=limits.disk_page_count * limits.block_tokens,
        capabilities=fleet.capabilities(spec.role),
    )
