"""The ways in which `plan` spreads one worker over its GPUs, and each engine's flags for them."""

import shlex
from typing import Any, NamedTuple

from warmturn.cost.architecture.parts import Architecture
from warmturn.cost.architecture.reader import architecture_of
from warmturn.cost.configs import find_config
from warmturn.cost.lookup import is_calibration
from warmturn.cost.profile import USUAL_STEP_TOKENS
from warmturn.fleet.engine_flags import SGLANG_ATTENTION_DP_SIZE, VLLM_DP_SIZE
from warmturn.fleet.model import Fleet
from warmturn.fleet.settings import ROLES, FleetSettings
from warmturn.modelling.server_arguments import stated_arguments
from warmturn.plan_formats.layout import FleetLayout

_TP_SIZES = (1, 2, 4, 8, 16, 32, 64)
_OF_DATA_PARALLELISM = {"data_parallelism", "tp_size"}
_OF_EXPERT_PARALLELISM = {"has_expert_parallel", "ep_size"}


class Parallelism(NamedTuple):
    """Each data-parallel rank has `tp_size` GPUs."""

    tp_size: int = 1
    dp_size: int = 1


def parallelism_choices(fleet: Fleet, role: str, most_gpus: int) -> list[Parallelism]:
    """Where ranks would each keep the same cache, as under MLA, attention is also tried data-parallel."""
    if given := fleet.hosts[0].given_tp_size(role):
        return [Parallelism(given)]
    sizes = [size for size in _TP_SIZES if size <= most_gpus]
    plain = [Parallelism(size) for size in sizes]
    model = _model_with_experts(fleet)
    if model is None or _states_any(fleet, role, _OF_DATA_PARALLELISM):
        return plain
    # The largest TP size at which no two ranks keep the same KV.
    widest = max(size for size in sizes if model.kv_bytes_per_token(1, size) == model.kv_bytes_per_token(1))
    return [Parallelism(widest, size // widest) for size in sizes if size > widest] + plain


def may_spread_experts(fleet: Fleet) -> bool:
    """Says whether the model has experts, and the user has not said how to spread them."""
    is_stated = any(_states_any(fleet, role, _OF_EXPERT_PARALLELISM) for role in ROLES)
    return not is_stated and _model_with_experts(fleet) is not None


def parallelism_options(fleet: Fleet, layout: FleetLayout, role: str) -> dict[str, Any]:
    """The fields of a host that start this role's workers so."""
    tp_size = layout.tp_size(role)
    dp_size = layout.dp_size(role)
    has_expert_parallel = layout.has_expert_parallel and worker_gpus(fleet, layout, role) > 1
    added = []
    if fleet.model.engine == "sglang":
        # Its TP size counts the GPUs of all data-parallel ranks.
        tp_size *= dp_size
        if dp_size > 1:
            added += [SGLANG_ATTENTION_DP_SIZE[0], str(dp_size)]
            # It divides a step's tokens among them too, where vLLM gives each rank the whole.
            if not _states_any(fleet, role, {"max_step_tokens"}):
                added += ["--chunked-prefill-size", str(dp_size * USUAL_STEP_TOKENS)]
        if has_expert_parallel:
            added += ["--ep-size", str(tp_size)]
    else:
        if dp_size > 1:
            added += [VLLM_DP_SIZE[0], str(dp_size)]
        if has_expert_parallel:
            added.append("--enable-expert-parallel")
    options: dict[str, Any] = appended_arguments(fleet.hosts[0], role, added)
    if tp_size > 1:
        options[f"{role}_tp_size"] = tp_size
    return options


def appended_arguments(host: FleetSettings, role: str, words: list[str]) -> dict[str, str]:
    """The field of a host that gives this role's workers these words too."""
    field = f"{role}_extra_server_args"
    return {field: f"{getattr(host, field)} {shlex.join(words)}".strip()} if words else {}


def worker_gpus(fleet: Fleet, layout: FleetLayout, role: str) -> int:
    return gpus_in(fleet, role, Parallelism(layout.tp_size(role), layout.dp_size(role)))


def gpus_in(fleet: Fleet, role: str, parallelism: Parallelism) -> int:
    """Where the search adds no data-parallel ranks, the user's arguments may."""
    if parallelism.dp_size > 1:
        return parallelism.tp_size * parallelism.dp_size
    return fleet.hosts[0].gpu_count(role, parallelism.tp_size)


def _model_with_experts(fleet: Fleet) -> Architecture | None:
    """Built-in workers have one rank, and a calibration holds only for the server that it measured."""
    model = fleet.model
    if model.is_ours or is_calibration(model.hardware) or not (config := find_config(model.model_path)):
        return None
    architecture = architecture_of(config, model.model_path)
    return architecture if architecture.expert_parameters else None


def _states_any(fleet: Fleet, role: str, fields: set[str]) -> bool:
    return not fields.isdisjoint(stated_arguments(fleet.hosts[0].extra_arguments(role), fleet.model.engine))
