"""The layouts that a GPU budget allows on an engine. Whatever the user has fixed stays so."""

from collections.abc import Iterator
from dataclasses import replace
from itertools import product
from typing import Any

import msgspec

from warmturn.common.errors import changed_flags, given_or, require
from warmturn.fleet.model import Fleet
from warmturn.fleet.settings import MAX_LOCAL_WORKERS, ROLES, FleetSettings
from warmturn.routing.config import Mechanism
from warmturn.routing.model import Role
from warmturn.routing.policies.catalogue import POLICIES
from warmturn.runs.nodes import gpus_per_node
from warmturn.sim.ranking import Layout

_TP_SIZES = (1, 2, 4, 8, 16, 32, 64)
# Enough for every share of prefill workers below.
_NODES_OF_A_SHAPE = 8
# Shares of the budget that prefill workers may take, in each mechanism that has them.
_PREFILL_SHARES = {
    Mechanism.KVCACHE_CENTRIC: (1 / 8, 2 / 8),
    Mechanism.PD_DISAGGREGATION: tuple(eighths / 8 for eighths in range(1, 8)),
}
# The others are published for replicas.
_POLICIES_WITH_PREFILLERS = ("cost", "sticky")


def layouts_of(fleet: Fleet, length_scale: float) -> Iterator[Layout]:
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
    for mechanism in fleet.routing.mechanisms() or Mechanism:
        for counts, tp_sizes in dict.fromkeys(_splits(fleet, host, mechanism)):
            has_prefillers = counts[0] > 0 and mechanism is not Mechanism.PD_COLO
            policies = _POLICIES_WITH_PREFILLERS if has_prefillers else tuple(POLICIES)
            if max(counts[0], counts[1] + counts[2]) == 1 and (has_prefillers or sum(counts) == 1):
                policies = (fleet.routing.policy_name,)
            # Where nothing can move, the two mechanisms are one.
            moves = fleet.capabilities(Role.DIRECT).pulls
            if mechanism is Mechanism.KVCACHE_CENTRIC and not (has_prefillers or moves or fleet.routing.mechanism):
                continue
            named: dict[str, Any] = {f"{role}_workers": count for role, count in zip(ROLES, counts, strict=True)}
            named |= {f"{role}_tp_size": size for role, size in zip(ROLES, tp_sizes, strict=True)}
            has_choice_of_route = has_prefillers and mechanism is Mechanism.KVCACHE_CENTRIC
            tries_threshold = has_choice_of_route and fleet.routing.kvcache_direct_max_uncached_tokens is None
            for policy in [given_policy] if given_policy else policies:
                layout = Layout(mechanism=mechanism.value, policy=policy, **named)
                if policy == "cost" or not tries_threshold:
                    yield layout
                if tries_threshold:
                    threshold = _threshold(counts, length_scale)
                    yield msgspec.structs.replace(layout, kvcache_direct_max_uncached_tokens=threshold)


def shapes_of(fleet: Fleet, length_scale: float) -> Iterator[Layout]:
    """Layouts that stand for their proportions, with one policy."""
    budget = _NODES_OF_A_SHAPE * max(gpus_per_node(fleet), *map(fleet.hosts[0].gpu_count, ROLES))
    hosts = tuple(replace(host, gpu_budget=budget) for host in fleet.hosts)
    routing = replace(fleet.routing, policy=fleet.routing.policy_name)
    for layout in layouts_of(replace(fleet, hosts=hosts, routing=routing), length_scale):
        if layout.policy != "cost" or layout.kvcache_direct_max_uncached_tokens is None:
            yield layout


def fleet_of(base: Fleet, layout: Layout) -> Fleet:
    """As it would be launched."""
    mechanism = Mechanism(layout.mechanism)
    tp_sizes: dict[str, Any] = {f"{role}_tp_size": size for role in ROLES if (size := layout.tp_size(role)) > 1}
    host = base.hosts[0].with_workers(*map(layout.workers, ROLES), **tp_sizes)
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


def _splits(
    fleet: Fleet, host: FleetSettings, mechanism: Mechanism
) -> Iterator[tuple[tuple[int, ...], tuple[int, ...]]]:
    """Counts and TP sizes of prefill, decode and direct workers."""
    if host.names_workers:
        yield host.worker_counts, tuple(map(host.tp_size, ROLES))
        return
    budget = host.gpu_budget
    most_ranks = 1 if fleet.model.is_ours else min(budget, gpus_per_node(fleet))
    usual = [size for size in _TP_SIZES if size <= most_ranks]
    sizes = {role: [given] if (given := getattr(host, f"{role}_tp_size")) else usual for role in ROLES}
    if mechanism is not Mechanism.PD_DISAGGREGATION:
        counts = {size: min(budget // host.gpu_count("direct", size), MAX_LOCAL_WORKERS) for size in sizes["direct"]}
        yield from (((0, 0, count), (1, 1, size)) for size, count in counts.items() if count)
    for share, prefill_tp, decode_tp in product(_PREFILL_SHARES.get(mechanism, ()), sizes["prefill"], sizes["decode"]):
        prefill_gpus = host.gpu_count("prefill", prefill_tp)
        prefillers = max(1, round(share * budget / prefill_gpus))
        decoders = (budget - prefillers * prefill_gpus) // host.gpu_count("decode", decode_tp)
        if decoders > 0 and prefillers + decoders <= MAX_LOCAL_WORKERS:
            yield (prefillers, decoders, 0), (prefill_tp, decode_tp, 1)
