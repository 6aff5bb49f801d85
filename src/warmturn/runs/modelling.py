"""From a fleet as it would be launched to the same fleet as it is simulated."""

from dataclasses import asdict, replace
from pathlib import Path
from statistics import fmean
from typing import Any

import msgspec

from warmturn.common.errors import changed_flags, require
from warmturn.common.files import require_other_files
from warmturn.cost.estimate import Precision
from warmturn.cost.lookup import bundled_device, find_profile, is_calibration, load_calibration
from warmturn.cost.profile import CostProfile
from warmturn.engine.limits import EngineLimits
from warmturn.fleet.model import Fleet, roles_on
from warmturn.fleet.settings import FleetSettings
from warmturn.routing.model import Role, WorkerSpec
from warmturn.routing.settings import Mechanism
from warmturn.runs.server_arguments import read_server_arguments
from warmturn.sim.fleet import FleetModel, WorkerModel
from warmturn.trace.model import Trace
from warmturn.worker.page_layout import ELEMENT_BYTES
from warmturn.worker.settings import BLOCK_TOKENS, DEFAULT_MODEL, ModelSettings, SimulatedModelSettings, WorkerSettings

# Longer blocks simulate faster, and the few tokens more that they recompute are lost in such prompts.
_LONG_PROMPT_TOKENS, _LONG_BLOCK_TOKENS = 8192, 64
_MAX_PAGES = 2**26
_AGENT_MODEL, _ITS_HARDWARE = "Qwen/Qwen3-Coder-30B-A3B-Instruct", "h200"


def require_other_than_fleet(fleet: Fleet, fleet_file: Path | None, *outputs: Path | None) -> None:
    calibration = Path(fleet.model.hardware or "") if is_calibration(fleet.model.hardware) else None
    for output in filter(None, outputs):
        require_other_files(output, fleet_file, calibration)


def settle_model(fleet: Fleet) -> Fleet:
    """With the model that is to be simulated, where none was named."""
    model, calibration = fleet.model, fleet.model.hardware if is_calibration(fleet.model.hardware) else None
    settled: dict[str, Any] = asdict(model)
    if calibration and model.model_path in (SimulatedModelSettings.model_path, DEFAULT_MODEL):
        settled["model_path"] = load_calibration(calibration).model
    elif model.model_path == SimulatedModelSettings.model_path:
        settled |= {"model_path": _AGENT_MODEL, "hardware": model.hardware or _ITS_HARDWARE}
    return replace(fleet, model=ModelSettings(**settled))


def block_tokens_for(trace: Trace) -> int:
    is_long = fmean(request.input_length for request in trace.requests) > _LONG_PROMPT_TOKENS
    return _LONG_BLOCK_TOKENS if is_long else BLOCK_TOKENS


def model_fleet(fleet: Fleet, mechanism: Mechanism, block_tokens: int, length_scale: float = 1.0) -> FleetModel:
    fleet.require_able(mechanism)
    require(fleet.model.speed_up is None, "--speed-up is for timed workers; a simulation has no clock to outrun")
    workers: list[WorkerModel] = []
    for host in fleet.hosts:
        for named_as in roles_on(host):
            role = Role.DIRECT if mechanism is Mechanism.PD_COLO else named_as
            name = role.worker_name(sum(each.spec.role is role for each in workers))
            profile, limits = _worker(fleet, host, role, host.tp_size(named_as), block_tokens)
            workers.append(WorkerModel(_spec(fleet, name, role, limits), limits, profile))
    return FleetModel(tuple(workers), fleet.routing.resolved(mechanism, length_scale), fleet.engine.kv_events)


def flags_without_effect(fleet: Fleet) -> list[str]:
    """They may well belong to the fleet, but no simulated figure depends on them."""
    groups = (fleet.model, fleet.engine, *fleet.hosts)
    idle = ("-port", "-ids", "-host", "-parser", "-name", "-device", "-command", "-weights", "-code", "-rdma")
    named = [flag for group in groups for flag in changed_flags(group) if any(part in flag for part in idle)]
    named += ["--dtype"] * (fleet.model.dtype != "auto" and is_calibration(fleet.model.hardware))
    # On vLLM some backends turn our plug-in on, and with it the verbs.
    named += ["--transfer-backend"] * bool(
        fleet.model.transfer_backend and (fleet.engine.kv_plugin or not fleet.has_plugin)
    )
    extra = [host.extra_arguments(role) for host in fleet.hosts for role in Role]
    unread = [flag for words in extra for flag in read_server_arguments(words, fleet.model.engine).passed_over]
    return sorted({*(flag for flag in named if flag != "--host-cache-bytes"), *unread})


def _worker(
    fleet: Fleet, host: FleetSettings, role: Role, tp_size: int, block_tokens: int
) -> tuple[CostProfile, EngineLimits]:
    model, kv_dtype = fleet.model, fleet.engine.kv_cache_dtype
    told = read_server_arguments(host.extra_arguments(role), model.engine)
    activations = ELEMENT_BYTES.get(model.dtype, 2)
    kv_element_bytes = (
        1 if kv_dtype.startswith(("fp8", "int8")) else ELEMENT_BYTES.get(kv_dtype, activations * (kv_dtype == "auto"))
    )
    require(kv_element_bytes > 0, f"the cost model knows 16- and 8-bit KV, not --kv-cache-dtype {kv_dtype}")
    precision = Precision(activations, 1 if told.quantization else activations, kv_element_bytes)
    profile = find_profile(model.hardware, model.model_path, precision, tp_size, model.link_gb_per_s)
    profile = msgspec.structs.replace(profile, context_tokens=told.context_tokens or profile.context_tokens)
    # Checkpoints are spaced in blocks, so those stay as they are live.
    block_tokens = profile.block_tokens or (BLOCK_TOKENS if profile.state_bytes else block_tokens)
    page_bytes = block_tokens * profile.kv_bytes_per_token * profile.kv_copies
    require(
        is_calibration(model.hardware) or model.cache_bytes(0) <= tp_size * bundled_device(model.hardware).memory_bytes,
        f"--kv-cache-bytes {model.kv_cache_bytes} is more than {tp_size} {profile.hardware} has",
    )
    page_count = model.cache_bytes(profile.cache_bytes) // page_bytes
    limits = EngineLimits(
        page_count=page_count,
        block_tokens=block_tokens,
        max_step_tokens=told.max_step_tokens or profile.max_step_tokens,
        max_running_requests=told.max_running_requests or WorkerSettings.max_running_requests,
        state_pages=-(-profile.state_bytes // page_bytes),
        host_page_count=model.host_bytes // page_bytes,
        prefill_order=told.prefill_order,
    ).capped_at(told.max_cache_tokens)
    require(limits.capacity_tokens > 0, "the KV cache cannot hold one request: raise --kv-cache-bytes or the TP size")
    require(
        max(limits.page_count, limits.host_page_count) <= _MAX_PAGES,
        f"a simulated cache has at most {_MAX_PAGES} pages, and {model.hardware or 'this one'} would have more",
    )
    return profile, limits


def _spec(fleet: Fleet, name: str, role: Role, limits: EngineLimits) -> WorkerSpec:
    """With the verbs that the engine's dialect declares."""
    host_tokens = limits.host_page_count * limits.block_tokens
    spec = WorkerSpec(
        name, role, limits.capacity_tokens, host_capacity_tokens=host_tokens, evicts_on_hint=fleet.model.is_ours
    )
    if fleet.has_our_connector:
        return spec
    is_vllm = fleet.model.engine == "vllm"
    return replace(
        spec,
        serves_alone=is_vllm or role is Role.DIRECT,
        takes_handoff=role is Role.DECODE,
        pulls=is_vllm and role is Role.DIRECT and bool(host_tokens),
        drops=False,
    )
