"""Policies by name."""

from collections.abc import Mapping
from dataclasses import fields

from warmturn.common.errors import require
from warmturn.routing.policies.base import Policy
from warmturn.routing.policies.cost import Cost
from warmturn.routing.policies.published import CacheAware, DynamoKv, LeastTtft, LMetric
from warmturn.routing.policies.simple import KvAware, RoundRobin, Sticky

POLICIES = {
    "default": RoundRobin,
    "sticky": Sticky,
    "kv-aware": KvAware,
    "cost": Cost,
    "cache-aware": CacheAware,
    "lmetric": LMetric,
    "dynamo-kv": DynamoKv,
    "least-ttft": LeastTtft,
}


def make_policy(name: str, weights: Mapping[str, float]) -> Policy:
    known = [field.name for field in fields(POLICIES[name])]
    for weight in weights:
        spelt = ", ".join(each.replace("_", "-") for each in known) or "none"
        require(weight in known, f"--policy-weights: {name} has no {weight.replace('_', '-')}; it has {spelt}")
    policy: Policy = POLICIES[name](**weights)
    return policy
