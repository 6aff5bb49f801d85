"""All that a cost profile says of a worker, but for its speeds."""

from dataclasses import dataclass
from typing import Any

import msgspec

from warmturn.common.errors import UsageError, require
from warmturn.cost.dtypes import DataTypes
from warmturn.cost.estimate import Estimate, ServerConfig
from warmturn.cost.hardware import achieved, cpu
from warmturn.cost.lookup import find_card
from warmturn.probes.facts import EVERY_ASPECT, first_difference
from warmturn.probes.served_model import (
    ServedModel,
    find_served_model,
    kv_element_bytes,
    require_own_model,
    settle_kv_type,
)
from warmturn.probes.target import Target
from warmturn.wire.info import StepTimes

# Workers that were started alike still find a little more or less free memory.
_LEAST_CAPACITY_SHARE = 0.9


@dataclass(frozen=True, kw_only=True)
class WorkerSetup:
    model_path: str
    types: DataTypes
    tp_size: int
    max_step_tokens: int
    context_tokens: int
    capacity_tokens: int
    kv_bytes_per_token: int
    kv_copies: int
    state_bytes: int
    # The fit starts from whichever is nearest to the points.
    estimates: list[StepTimes]


def setup_of(targets: list[Target], given_model_path: str | None) -> WorkerSetup:
    """Takes workers that are alike, and whose TP size, chunk size and data type are known."""
    capacity_tokens = _common_capacity_tokens(targets)
    target = targets[0]
    facts = target.facts
    assert facts.tp_size and facts.max_step_tokens
    if not facts.context_tokens:
        raise UsageError(f"{target.url}/v1/models has no max_model_len: name the worker itself, not a proxy")
    if own := target.profile:
        require_own_model(target, given_model_path)
        model_path = own.model
        types = _types_of(target, is_checkpoint_quantised=False)
        kv_bytes_per_token = own.kv_bytes_per_token
        kv_copies = 1
        state_bytes = own.state_bytes
        estimates = [own.estimated_step_times]
    else:
        served = find_served_model(target, given_model_path)
        settle_kv_type(target, served)
        model_path = served.path
        types = _types_of(target, is_checkpoint_quantised=served.weight_bits != 16)
        server = ServerConfig(types=types, tp_size=facts.tp_size)
        # A GPU's and a CPU's, since their times have other proportions.
        devices = (achieved(find_card(None)), cpu(1))
        guesses = [Estimate.of(_with_known_width(served), served.path, device, server) for device in devices]
        kv_bytes_per_token, kv_copies, state_bytes = guesses[0].cache_sizes()
        estimates = [guess.step_times() for guess in guesses]
    return WorkerSetup(
        model_path=model_path,
        types=types,
        tp_size=facts.tp_size,
        max_step_tokens=facts.max_step_tokens,
        context_tokens=facts.context_tokens,
        capacity_tokens=capacity_tokens,
        kv_bytes_per_token=kv_bytes_per_token,
        kv_copies=kv_copies,
        state_bytes=state_bytes,
        estimates=estimates,
    )


def _with_known_width(served: ServedModel) -> dict[str, Any]:
    """The fit only starts from the estimate, so a width that the cost model does not know may count as 8 bits."""
    if served.weight_bits in (4, 8, 16):
        return served.config
    return served.config | {"quantization_config": {"quant_method": "unknown", "bits": 8}}


def _types_of(target: Target, is_checkpoint_quantised: bool) -> DataTypes:
    facts = target.facts
    is_quantised_on_load = facts.quantization != "none" and not is_checkpoint_quantised
    has_own_kv_type = kv_element_bytes(target) != facts.dtype_bytes
    named = {
        "dtype": facts.dtype,
        "quantization": facts.quantization if is_quantised_on_load else None,
        "kv_cache_dtype": facts.kv_cache_dtype if has_own_kv_type else "auto",
    }
    try:
        return msgspec.convert(named, DataTypes)
    except msgspec.ValidationError as error:
        raise UsageError(f"{target.url} runs in a type that the cost model does not know: {error}") from error


def _common_capacity_tokens(targets: list[Target]) -> int:
    """Refuses workers that are not alike."""
    first = targets[0]
    for other in targets[1:]:
        difference = first_difference(first.facts, other.facts, EVERY_ASPECT)
        require(not difference, f"--url: {first.url} and {other.url} differ in their {difference}")
    capacities = [target.facts.capacity_tokens or 0 for target in targets]
    require(
        min(capacities) >= _LEAST_CAPACITY_SHARE * max(capacities),
        f"--url: the workers differ in their cache size: {min(capacities)} tokens against {max(capacities)}",
    )
    return min(capacities)
