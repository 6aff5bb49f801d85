"""The layouts that a GPU budget allows on an engine. Whatever the user has fixed stays so."""

from collections.abc import Iterator
from dataclasses import replace
from itertools import product
from typing import Any

import msgspec

from warmturn.common.errors import changed_flags, given_or, require
from warmturn.fleet.model import Fleet
from warmturn.fleet.settings import MAX_LOCAL_WORKERS, ROLES, FleetSettings
from warmturn.planner.nodes import gpus_per_node
from warmturn.planner.spreads import Spread, gpus_in, may_spread_experts, spread_options, spreads_of
from warmturn.routing.config import Mechanism
from warmturn.routing.model import Role
from warmturn.routing.policies.catalogue import POLICIES
from warmturn.sim.ranking import FleetLayout

# Enough for every share of prefill workers below.
_NODES_OF_A_SHAPE = 8
# Shares of the budget that prefill workers may take, in each mechanism that has them.
_PREFILL_SHARES = {
    Mechanism.KVCACHE_CENTRIC: (1 / 8, 2 / 8),
    Mechanism.PD_DISAGGREGATION: tuple(eighths / 8 for eighths in range(1, 8)),
}
# The others are published for replicas.
_POLICIES_WITH_PREFILLERS = ("cost", "sticky")


def layouts_of(fleet: Fleet, length_scale: float) -> Iterator[FleetLayout]:
    require(len(fleet.hosts) == 1, "plan lays out one pool of GPUs: give --gpu-budget in place of several [[hosts]]")
    host, given_policy = fleet.hosts[0], fleet.routing.policy
    for flag in () if host.names_workers else changed_flags(host):
        require(not flag.endswith("-gpu-ids"), f"{flag} needs the counts of workers, which plan would otherwise choose")
        is_for_split = flag.startswith(("--prefill-", "--decode-"))
        require(
            not is_for_split or fleet.routing.mechanisms() != [Mechanism.PD_COLO], f"{flag} has no use under pd-colo"
        )
    if fleet.routing.policy_weights:
        given_policy = fleet.routing.policy_name
    chooses_experts = not host.names_workers and may_spread_experts(fleet)
    for mechanism in fleet.routing.mechanisms() or Mechanism:
        for counts, spreads in dict.fromkeys(_splits(fleet, host, mechanism)):
            has_prefillers = counts[0] > 0 and mechanism is not Mechanism.PD_COLO
            policies = _POLICIES_WITH_PREFILLERS if has_prefillers else tuple(POLICIES)
            if max(counts[0], counts[1] + counts[2]) == 1 and (has_prefillers or sum(counts) == 1):
                policies = (fleet.routing.policy_name,)
            # Where nothing can move, the two mechanisms are one.
            moves = fleet.capabilities(Role.DIRECT).pulls
            if mechanism is Mechanism.KVCACHE_CENTRIC and not (has_prefillers or moves or fleet.routing.mechanism):
                continue
            named: dict[str, Any] = {f"{role}_workers": count for role, count in zip(ROLES, counts, strict=True)}
            for role, spread in zip(ROLES, spreads, strict=True):
                named |= {f"{role}_tp_size": spread.tp_size, f"{role}_dp_size": spread.dp_size}
            has_choice_of_route = has_prefillers and mechanism is Mechanism.KVCACHE_CENTRIC
            tries_threshold = has_choice_of_route and fleet.routing.kvcache_direct_max_uncached_tokens is None
            expert_choices = _expert_choices(fleet, counts, spreads) if chooses_experts else (False,)
            for has_expert_parallel, policy in product(expert_choices, [given_policy] if given_policy else policies):
                layout = FleetLayout(
                    mechanism=mechanism.value, policy=policy, has_expert_parallel=has_expert_parallel, **named
                )
                if policy == "cost" or not tries_threshold:
                    yield layout
                if tries_threshold:
                    threshold = _threshold(counts, length_scale)
                    yield msgspec.structs.replace(layout, kvcache_direct_max_uncached_tokens=threshold)


def shapes_of(fleet: Fleet, length_scale: float) -> Iterator[FleetLayout]:
    """Layouts that stand for their proportions, with one policy."""
    budget = _NODES_OF_A_SHAPE * max(gpus_per_node(fleet), *map(fleet.hosts[0].gpu_count, ROLES))
    hosts = tuple(replace(host, gpu_budget=budget) for host in fleet.hosts)
    routing = replace(fleet.routing, policy=fleet.routing.policy_name)
    for layout in layouts_of(replace(fleet, hosts=hosts, routing=routing), length_scale):
        if layout.policy != "cost" or layout.kvcache_direct_max_uncached_tokens is None:
            yield layout


def fleet_of(base: Fleet, layout: FleetLayout) -> Fleet:
    """As it would be launched."""
    mechanism = Mechanism(layout.mechanism)
    options: dict[str, Any] = {}
    for role in filter(layout.workers, ROLES):
        options |= spread_options(base, layout, role)
    host = base.hosts[0].with_workers(*map(layout.workers, ROLES), **options)
    model, engine = base.model, base.engine
    if not layout.prefill_workers and not base.has_our_connector:
        model, engine = replace(model, transfer_backend=None), replace(engine, ib_device=None, force_rdma=False)
    chosen: dict[str, Any] = {"policy": layout.policy}
    if threshold := layout.kvcache_direct_max_uncached_tokens:
        most_in_flight = given_or(base.routing.kvcache_seed_max_inflight_decode, -1)
        chosen |= {"kvcache_direct_max_uncached_tokens": threshold, "kvcache_seed_max_inflight_decode": most_in_flight}
    routing = replace(base.routing, **chosen).for_mechanisms([mechanism])
    return Fleet(hosts=(host,), model=model, engine=engine, routing=routing)


def _threshold(counts: tuple[int, ...], length_scale: float) -> int:
    """The fewer the prefill workers, the larger a prefill must be to go to one."""
    return max(1, round(length_scale * (32_768 if 6 * counts[0] <= sum(counts) else 8192)))


def _expert_choices(fleet: Fleet, counts: tuple[int, ...], spreads: tuple[Spread, ...]) -> tuple[bool, ...]:
    """Whether to add expert parallelism. Data-parallel ranks always have it, and a given TP size alone never."""
    if any(spread.dp_size > 1 for spread in spreads):
        return (True,)
    is_open = any(
        count and gpus_in(fleet, role, spread) > 1 and getattr(fleet.hosts[0], f"{role}_tp_size") is None
        for role, count, spread in zip(ROLES, counts, spreads, strict=True)
    )
    return (True, False) if is_open else (False,)


def _splits(
    fleet: Fleet, host: FleetSettings, mechanism: Mechanism
) -> Iterator[tuple[tuple[int, ...], tuple[Spread, ...]]]:
    """Counts and spreads of prefill, decode and direct workers."""
    if host.names_workers:
        yield host.worker_counts, tuple(Spread(host.tp_size(role)) for role in ROLES)
        return
    budget = host.gpu_budget
    most_gpus = 1 if fleet.model.is_ours else min(budget, gpus_per_node(fleet))
    spreads = {role: spreads_of(fleet, role, most_gpus) for role in ROLES}
    if mechanism is not Mechanism.PD_DISAGGREGATION:
        for direct in spreads["direct"]:
            if count := min(budget // gpus_in(fleet, "direct", direct), MAX_LOCAL_WORKERS):
                yield (0, 0, count), (Spread(), Spread(), direct)
    for share, prefill, decode in product(_PREFILL_SHARES.get(mechanism, ()), spreads["prefill"], spreads["decode"]):
        prefill_gpus = gpus_in(fleet, "prefill", prefill)
        prefillers = max(1, round(share * budget / prefill_gpus))
        decoders = (budget - prefillers * prefill_gpus) // gpus_in(fleet, "decode", decode)
        if decoders > 0 and prefillers + decoders <= MAX_LOCAL_WORKERS:
            yield (prefillers, decoders, 0), (prefill, decode, Spread())
