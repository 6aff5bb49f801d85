"""Which model a worker serves, and how many bytes of KV it keeps for each token."""

from dataclasses import dataclass
from pathlib import Path
from typing import Any

from msgspec.structs import replace

from warmturn.common.errors import UsageError, require
from warmturn.common.units import format_bytes
from warmturn.cost.architecture.reader import known_architecture
from warmturn.cost.configs import bundled_configs, find_config
from warmturn.cost.quantization import kv_cache_dtype_in, quantization_of
from warmturn.probes.facts import WorkerFacts, hub_name_of, short_name_of
from warmturn.probes.target import Target

# A pool has padding and scales beside its keys and values.
_SIZE_TOLERANCE = 0.25
_ROUNDING_BYTES = 2**20


@dataclass(frozen=True)
class ServedModel:
    path: str
    config: dict[str, Any]

    @property
    def weight_bits(self) -> int | None:
        """16 for weights that are not quantised, and None for those of several widths."""
        quantization = quantization_of(self.config)
        return quantization.bits if quantization else 16


def find_served_model(target: Target, given_path: str | None) -> ServedModel:
    """`given_path` is --model-path, which stands in for a configuration that is not on this machine."""
    reported = _reported_model(target.facts)
    if given_path is None:
        if reported is None:
            raise UsageError(
                f"{target.url} serves {target.facts.model}, which is neither a folder here nor a bundled shape: "
                "give a copy of its config.json with --model-path"
            )
        return reported
    config = find_config(given_path)
    if config is None:
        raise UsageError(f"--model-path {given_path} is neither a folder, a config.json nor a bundled shape")
    given = ServedModel(given_path, config)
    is_same = _outline(given) == _outline(reported) if reported else _may_be(given_path, target.facts.model)
    require(is_same, f"{target.url} serves {target.facts.model}, and --model-path says {given_path}")
    return given


def require_own_model(target: Target, given_path: str | None) -> None:
    """Checks a built-in worker, which needs no configuration and names only the model that it serves."""
    served = target.facts.served_model_name
    is_same = given_path is None or given_path.lower() == served.lower()
    require(is_same, f"{target.url} serves {served}, and --model-path says {given_path}")


def kv_element_bytes(target: Target) -> int:
    facts = target.facts
    if facts.kv_element_bytes:
        return facts.kv_element_bytes
    require(
        facts.kv_cache_dtype in (None, "auto"),
        f"{target.url} has --kv-cache-dtype {facts.kv_cache_dtype}, and we know the size only of 32-, 16- and 8-bit KV",
    )
    require(facts.kv_cache_dtype is not None, f"{target.url} does not report its KV type: upgrade {facts.engine}")
    raise UsageError(
        f"{target.url} does not report its data type: start it with VLLM_SERVER_DEV_MODE=1, or give --dtype"
    )


def settle_kv_type(target: Target, model: ServedModel) -> None:
    """An engine reports `auto` even where the checkpoint has chosen the type of its cache."""
    if reported := target.facts.kv_cache_dtype:
        kv_cache_dtype = kv_cache_dtype_in(model.config, reported, target.facts.engine)
        target.facts = replace(target.facts, kv_cache_dtype=kv_cache_dtype)
    _require_reported_size(target, model)


def _require_reported_size(target: Target, model: ServedModel) -> None:
    """Where a worker says how large its cache is, that shows a wrong model or KV type."""
    facts = target.facts
    reported_bytes = target.description.rank_cache_bytes
    architecture = known_architecture(model.config)
    if not (reported_bytes and architecture and architecture.plain_kv_elements):
        return
    if not (facts.capacity_tokens and facts.tp_size):
        return
    token_bytes = architecture.kv_bytes_per_token(kv_element_bytes(target), facts.tp_size)
    expected_bytes = facts.capacity_tokens * token_bytes / facts.tp_size
    require(
        abs(reported_bytes - expected_bytes) <= _SIZE_TOLERANCE * expected_bytes + _ROUNDING_BYTES,
        f"{target.url} has {format_bytes(int(reported_bytes))} of cache on a rank, where {model.path} would take "
        f"{format_bytes(int(expected_bytes))}: give the right --model-path, or start it with a --kv-cache-dtype",
    )


def find_kv_bytes_per_token(target: Target, given_path: str | None, given_bytes: int | None) -> int:
    """`given_bytes` is --kv-bytes-per-token, which stands in only where the worker's figure cannot be worked out."""
    can_be_found = target.facts.kv_element_bytes and (given_path or _reported_model(target.facts))
    found_bytes = None
    if target.profile:
        require_own_model(target, given_path)
        found_bytes = target.profile.kv_bytes_per_token
    elif can_be_found or not given_bytes:
        model = find_served_model(target, given_path)
        architecture = known_architecture(model.config)
        if architecture and architecture.plain_kv_elements:
            settle_kv_type(target, model)
            found_bytes = architecture.plain_kv_elements * kv_element_bytes(target)
    require(
        None in (found_bytes, given_bytes) or found_bytes == given_bytes,
        f"{target.url} keeps {found_bytes} bytes a token, and --kv-bytes-per-token says {given_bytes}",
    )
    if kv_bytes := found_bytes or given_bytes:
        return kv_bytes
    raise UsageError(f"{target.facts.model} keeps more than plain keys and values: give --kv-bytes-per-token")


def _reported_model(facts: WorkerFacts) -> ServedModel | None:
    """A served name may be any alias, so it counts only where the path says nothing of the model."""
    paths = [facts.model]
    paths += [name for name in bundled_configs() if short_name_of(name) == short_name_of(facts.model)]
    if not _is_hub_name(facts.model):
        paths.append(facts.served_model_name)
    for path in paths:
        if config := _config_here(path):
            return ServedModel(path, config)
    return None


def _config_here(path: str) -> dict[str, Any] | None:
    """The path is another machine's, and may mean anything on this one."""
    try:
        return find_config(path)
    except (UsageError, OSError, ValueError):
        return None


def _may_be(given_path: str, served_path: str) -> bool:
    """Two names on the hub are two models. A folder can hold any."""
    if _is_hub_name(hub_name_of(given_path)) and _is_hub_name(served_path):
        return short_name_of(given_path) == short_name_of(served_path)
    return True


def _is_hub_name(path: str) -> bool:
    return path.count("/") == 1 and not path.startswith(("/", ".")) and not Path(path[:255]).exists()


def _outline(model: ServedModel) -> object:
    """Returns what decides a model's speed and size, however its configuration spells it."""
    architecture = known_architecture(model.config)
    if architecture is None:
        return model.config
    return architecture.mixers, architecture.mlps, architecture.head_parameters, model.weight_bits
