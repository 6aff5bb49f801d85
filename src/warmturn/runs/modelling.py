"""From a fleet as it would be launched to the same fleet as it is simulated."""

import argparse
from dataclasses import replace
from statistics import fmean
from typing import NoReturn, get_args

import msgspec

from warmturn.common.errors import UsageError, changed_flags, require
from warmturn.cost.estimate import Precision
from warmturn.cost.lookup import find_profile, is_calibration
from warmturn.cost.profile import CostProfile
from warmturn.engine.limits import EngineLimits
from warmturn.fleet.model import Fleet, roles_on
from warmturn.fleet.settings import FleetSettings
from warmturn.routing.model import Role, WorkerSpec
from warmturn.routing.settings import Mechanism
from warmturn.sim.fleet import FleetModel, WorkerModel
from warmturn.trace.model import Trace
from warmturn.wire.kv import PrefillOrder
from warmturn.worker.page_layout import ELEMENT_BYTES
from warmturn.worker.settings import BLOCK_TOKENS, DEFAULT_MODEL, WorkerSettings

# Longer blocks simulate faster, and the few tokens more that they recompute are lost in such prompts.
_LONG_PROMPT_TOKENS, _LONG_BLOCK_TOKENS = 8192, 64
_MAX_PAGES = 2**26
_UNMODELLED = {
    "expert parallelism": ("--enable-expert-parallel", "-ep", "--ep", "--expert-parallel", "--moe-a2a", "--enable-ep"),
    "speculative decoding": ("--speculative", "--num-speculative", "-sc"),
    "pipeline parallelism": ("--pipeline-parallel", "--pp-size", "-pp"),
    "data parallelism within a server": ("--data-parallel", "--dp", "-dp", "--enable-dp"),
    "context parallelism": ("--decode-context-parallel", "--prefill-context-parallel", "-dcp", "-pcp"),
}


class _ServerArguments(argparse.ArgumentParser):
    """Those of a worker's extra arguments that the simulation has a use for, in each engine's spelling."""

    def __init__(self) -> None:
        super().__init__(add_help=False, allow_abbrev=False)
        self.add_argument("--max-step-tokens", "--max-num-batched-tokens", "--chunked-prefill-size", type=_count)
        self.add_argument("--max-running-requests", "--max-num-seqs", type=_count)
        self.add_argument("--max-model-len", "--context-length", type=_count)
        self.add_argument("--max-cache-tokens", "--max-total-tokens", type=_count)
        self.add_argument("--prefill-order", choices=get_args(PrefillOrder), default="arrival")
        self.add_argument("--quantization", choices=["fp8"])

    def error(self, message: str) -> NoReturn:
        raise UsageError(f"the cost model cannot follow --extra-server-args: {message}")


def _count(text: str) -> int:
    require(
        text.isdecimal() and 0 < len(text) < 13 and int(text) > 0, f"--extra-server-args: {text!r} is no count above 0"
    )
    return int(text)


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
    extra = [host.extra_arguments(role) for host in fleet.hosts for role in Role]
    unread = [
        word for words in extra for word in _ServerArguments().parse_known_args(words)[1] if word.startswith("--")
    ]
    return sorted({*(flag for flag in named if flag != "--host-cache-bytes"), *unread})


def _worker(
    fleet: Fleet, host: FleetSettings, role: Role, tp_size: int, block_tokens: int
) -> tuple[CostProfile, EngineLimits]:
    model, words = fleet.model, host.extra_arguments(role)
    for feature, starts in _UNMODELLED.items():
        for word in (word for word in words if word.replace("_", "-").startswith(starts)):
            raise UsageError(f"the cost model does not know {feature}, which {word.partition('=')[0]} turns on")
    told, kv_dtype = _ServerArguments().parse_known_args(words)[0], fleet.engine.kv_cache_dtype
    activations = ELEMENT_BYTES.get(model.dtype, 2)
    kv_bytes = (
        1 if kv_dtype.startswith(("fp8", "int8")) else ELEMENT_BYTES.get(kv_dtype, activations * (kv_dtype == "auto"))
    )
    require(kv_bytes > 0, f"the cost model knows 16- and 8-bit KV, not --kv-cache-dtype {kv_dtype}")
    model_path = None if is_calibration(model.hardware) and model.model_path == DEFAULT_MODEL else model.model_path
    precision = Precision(activations, 1 if told.quantization else activations, kv_bytes)
    profile = find_profile(model.hardware, model_path, precision, tp_size, model.link_gb_per_s)
    profile = msgspec.structs.replace(profile, context_tokens=told.max_model_len or profile.context_tokens)
    block_tokens = profile.block_tokens or block_tokens
    page_bytes = block_tokens * profile.kv_bytes_per_token * profile.kv_copies
    page_count = model.cache_bytes(profile.cache_bytes) // page_bytes
    limits = EngineLimits(
        page_count=min(page_count, told.max_cache_tokens // block_tokens) if told.max_cache_tokens else page_count,
        block_tokens=block_tokens,
        max_step_tokens=told.max_step_tokens or profile.max_step_tokens,
        max_running_requests=told.max_running_requests or WorkerSettings.max_running_requests,
        state_pages=-(-profile.state_bytes // page_bytes),
        host_page_count=model.host_bytes // page_bytes,
        prefill_order=told.prefill_order,
    )
    require(limits.capacity_tokens > 0, "the KV cache cannot hold one request: raise --kv-cache-bytes or the TP size")
    require(
        max(limits.page_count, limits.host_page_count) <= _MAX_PAGES,
        f"a simulated cache has at most {_MAX_PAGES} pages",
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
