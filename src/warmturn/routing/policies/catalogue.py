"""Policies by name."""

import pkgutil
from collections.abc import Mapping
from dataclasses import fields, is_dataclass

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


# A program's own, which need not be importable.
_ENLISTED: dict[str, type[Policy]] = {}


def enlist(kind: type[Policy]) -> str:
    """Its name for the settings."""
    name = f"{kind.__module__}:{kind.__qualname__}"
    _ENLISTED[name] = kind
    return name


def make_policy(name: str, weights: Mapping[str, float]) -> Policy:
    kind = POLICIES.get(name) or _ENLISTED.get(name) or _imported(name)
    known: list[str] = [field.name for field in fields(kind)] if is_dataclass(kind) else []
    for weight in weights:
        spelt = ", ".join(each.replace("_", "-") for each in known) or "none"
        require(weight in known, f"--policy-weights: {name} has no {weight.replace('_', '-')}; it has {spelt}")
    return kind(**weights)


def _imported(name: str) -> type[Policy]:
    require(":" in name, f"--policy is one of {', '.join(POLICIES)}, or module:Class, not {name!r}")
    try:
        kind = pkgutil.resolve_name(name)
    except (ImportError, AttributeError, ValueError) as error:
        raise UsageError(f"--policy {name}: {error}. Is its folder in PYTHONPATH?") from error
    if not isinstance(kind, type) or not issubclass(kind, Policy):
        raise UsageError(f"--policy {name} is no subclass of warmturn.api.Policy")
    return kind
