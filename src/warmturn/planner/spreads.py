"""The ways in which `plan` spreads one worker over its GPUs, and each engine's flags for them."""

import shlex
from typing import Any, NamedTuple

from warmturn.cost.architecture.parts import Architecture
from warmturn.cost.architecture.reader import architecture_of
from warmturn.cost.configs import find_config
from warmturn.cost.lookup import is_calibration
from warmturn.cost.profile import USUAL_STEP_TOKENS
from warmturn.fleet.model import Fleet
from warmturn.fleet.settings import ROLES
from warmturn.modelling.server_arguments import stated_arguments
from warmturn.sim.ranking import FleetLayout

_TP_SIZES = (1, 2, 4, 8, 16, 32, 64)
_OF_DATA_PARALLELISM = {"dp_size", "attention_dp_size", "has_dp_attention", "tp_size"}
_OF_EXPERT_PARALLELISM = {"has_expert_parallel", "ep_size"}


class Spread(NamedTuple):
    """Each data-parallel rank has `tp_size` GPUs."""

    tp_size: int = 1
    dp_size: int = 1


def spreads_of(fleet: Fleet, role: str, most_gpus: int) -> list[Spread]:
    """Where ranks would each keep the same cache, as under MLA, attention is also tried data-parallel."""
    if given := getattr(fleet.hosts[0], f"{role}_tp_size"):
        return [Spread(given)]
    sizes = [size for size in _TP_SIZES if size <= most_gpus]
    plain = [Spread(size) for size in sizes]
    model = _model_with_experts(fleet)
    if model is None or _states_any(fleet, role, _OF_DATA_PARALLELISM):
        return plain
    widest = max(size for size in sizes if model.kv_bytes_per_token(1, size) == model.kv_bytes_per_token(1))
    return [Spread(widest, size // widest) for size in sizes if size > widest] + plain


def may_spread_experts(fleet: Fleet) -> bool:
    """The model has some, and the user has not said how."""
    is_stated = any(_states_any(fleet, role, _OF_EXPERT_PARALLELISM) for role in ROLES)
    return not is_stated and _model_with_experts(fleet) is not None


def spread_options(fleet: Fleet, layout: FleetLayout, role: str) -> dict[str, Any]:
    """The fields of a host that start this role's workers so."""
    host = fleet.hosts[0]
    tp_size, dp_size = layout.tp_size(role), layout.dp_size(role)
    has_expert_parallel = layout.has_expert_parallel and worker_gpus(fleet, layout, role) > 1
    if fleet.model.engine == "sglang":
        # Its TP size counts the GPUs of all data-parallel ranks.
        tp_size *= dp_size
        dp_flags, expert_flags = ["--attn-dp-size", str(dp_size)], ["--ep-size", str(tp_size)]
        # It divides a step's tokens among them too, where vLLM gives each rank the whole.
        if not _states_any(fleet, role, {"max_step_tokens"}):
            dp_flags += ["--chunked-prefill-size", str(dp_size * USUAL_STEP_TOKENS)]
    else:
        dp_flags, expert_flags = ["--data-parallel-size", str(dp_size)], ["--enable-expert-parallel"]
    options: dict[str, Any] = {f"{role}_tp_size": tp_size} if tp_size > 1 else {}
    if added := dp_flags * (dp_size > 1) + expert_flags * has_expert_parallel:
        field = f"{role}_extra_server_args"
        options[field] = f"{getattr(host, field)} {shlex.join(added)}".strip()
    return options


def worker_gpus(fleet: Fleet, layout: FleetLayout, role: str) -> int:
    return gpus_in(fleet, role, Spread(layout.tp_size(role), layout.dp_size(role)))


def gpus_in(fleet: Fleet, role: str, spread: Spread) -> int:
    """Where the search adds no data-parallel ranks, the user's arguments may."""
    if spread.dp_size > 1:
        return spread.tp_size * spread.dp_size
    return fleet.hosts[0].gpu_count(role, spread.tp_size)


def _model_with_experts(fleet: Fleet) -> Architecture | None:
    """Built-in workers have one rank, and a calibration holds only for the server that it measured."""
    model = fleet.model
    if model.is_ours or is_calibration(model.hardware) or not (config := find_config(model.model_path)):
        return None
    architecture = architecture_of(config, model.model_path)
    return architecture if architecture.expert_parameters else None


def _states_any(fleet: Fleet, role: str, fields: set[str]) -> bool:
    return not fields.isdisjoint(stated_arguments(fleet.hosts[0].extra_arguments(role), fleet.model.engine))
