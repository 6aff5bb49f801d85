"""Policies by name."""

import inspect
import pkgutil
import re
from collections.abc import Mapping
from copy import deepcopy
from dataclasses import Field, fields, is_dataclass, replace
from typing import Any, TypeAlias

from warmturn.common.errors import UsageError, require
from warmturn.routing.policies.base import Policy
from warmturn.routing.policies.cost import Cost
from warmturn.routing.policies.published import CacheAware, DynamoKv, LeastTtft, LMetric
from warmturn.routing.policies.simple import KvAware, RoundRobin, Sticky

POLICIES: dict[str, type[Policy]] = {
    "default": RoundRobin,
    "sticky": Sticky,
    "kv-aware": KvAware,
    "cost": Cost,
    "cache-aware": CacheAware,
    "lmetric": LMetric,
    "dynamo-kv": DynamoKv,
    "least-ttft": LeastTtft,
}


OwnPolicy: TypeAlias = type[Policy] | Policy

# The policies that a program has passed in, which need not be importable.
ENLISTED: dict[str, OwnPolicy] = {}


def enlist(policy: OwnPolicy) -> str:
    """Registers a program's own policy, and returns its name for the settings. Instances get different names."""
    if isinstance(policy, type):
        name = policy.__qualname__
    else:
        name = repr(policy) if is_dataclass(policy) else f"{type(policy).__qualname__} at {id(policy):#x}"
    name = f"{policy.__module__}:{name}"
    ENLISTED[name] = policy
    return name


def make_policy(name: str, weights: Mapping[str, float]) -> Policy:
    kind = POLICIES.get(name) or ENLISTED.get(name) or _imported(name)
    known: dict[str, Field[Any]] = {field.name: field for field in fields(kind)} if is_dataclass(kind) else {}
    for weight in weights:
        spelt = ", ".join(each.replace("_", "-") for each in known) or "none"
        require(
            weight in known,
            f"--policy-weights: {name} has no {weight.replace('_', '-')}; it takes {spelt}",
            field="policy_weights",
        )
    typed = {weight: _as_type_of(known[weight], number) for weight, number in weights.items()}
    policy = _instance_of(kind, name, typed) if isinstance(kind, type) else _copy_of(kind, typed)
    # A router would start with such a policy, and then fail every turn.
    lacks_pick = getattr(policy.pick, "__func__", None) is Policy.pick
    require(not lacks_pick, f"--policy {name} has no `pick` method: give it one")
    return policy


def _instance_of(kind: type[Policy], name: str, weights: Mapping[str, float]) -> Policy:
    try:
        inspect.signature(kind).bind(**weights)
    except TypeError as error:
        advice = "Give each a default, or set a dataclass's fields with --policy-weights"
        raise UsageError(f"--policy {name} cannot be made with its arguments: {error}. {advice}") from error
    return kind(**weights)


def _copy_of(original: Policy, weights: Mapping[str, float]) -> Policy:
    """Each router's legs get copies, so that no state passes between them or from run to run."""
    copy: Any = deepcopy(original)
    policy: Policy = replace(copy, **weights) if weights else copy
    return policy


def _as_type_of(field: Field[Any], number: float) -> float:
    # An annotation may be a type or its text.
    kinds = set(re.findall(r"\w+", str(field.type)))
    if "float" in kinds or not kinds & {"int", "bool"}:
        return number
    spelt = field.name.replace("_", "-")
    require(
        number == int(number), f"--policy-weights: {spelt} is a whole number, not {number:g}", field="policy_weights"
    )
    return int(number) if "int" in kinds else bool(number)


def _imported(name: str) -> type[Policy]:
    require(":" in name, f"--policy takes one of {', '.join(POLICIES)}, or module:Class, not {name!r}", field="policy")
    try:
        kind = pkgutil.resolve_name(name)
    except (ImportError, AttributeError, ValueError) as error:
        raise UsageError(f"--policy {name}: {error}. Is its folder in PYTHONPATH?", field="policy") from error
    if not isinstance(kind, type) or not issubclass(kind, Policy):
        raise UsageError(f"--policy {name} is no subclass of warmturn.api.Policy", field="policy")
    return kind
