"""The layouts that a GPU budget allows on an engine. Whatever the user has fixed stays so."""

from collections.abc import Iterator
from dataclasses import replace
from itertools import product
from typing import Any, NamedTuple

import msgspec

from warmturn.common.errors import given_or, require
from warmturn.common.flags import refuse_given
from warmturn.fleet.model import Fleet
from warmturn.fleet.settings import MAX_LOCAL_WORKERS, ROLES, role_fields
from warmturn.plan_formats.layout import FleetLayout
from warmturn.planner.nodes import gpus_per_node
from warmturn.planner.parallelism import (
    Parallelism,
    gpus_in,
    may_spread_experts,
    parallelism_choices,
    parallelism_options,
)
from warmturn.routing.config import Mechanism
from warmturn.routing.model import Role
from warmturn.routing.policies.catalogue import POLICIES

# Enough for every share of prefill workers below.
_NODES_OF_A_SHAPE = 8
# Shares of the budget that prefill workers may take, in each mechanism that has them.
_PREFILL_SHARES = {
    Mechanism.KVCACHE_CENTRIC: (1 / 8, 2 / 8),
    Mechanism.PD_DISAGGREGATION: tuple(eighths / 8 for eighths in range(1, 8)),
}
# The other policies are published only for replicas.
_POLICIES_WITH_PREFILLERS = ("cost", "sticky")
_NO_LIMIT = -1


class _RoleWorkers(NamedTuple):
    number: int = 0
    parallelism: Parallelism = Parallelism()


class _Split(NamedTuple):
    """A budget's GPUs among the roles, in the order of `ROLES`."""

    prefill: _RoleWorkers = _RoleWorkers()
    decode: _RoleWorkers = _RoleWorkers()
    direct: _RoleWorkers = _RoleWorkers()

    @property
    def worker_count(self) -> int:
        return sum(workers.number for workers in self)


def layouts_of(fleet: Fleet, length_scale: float) -> Iterator[FleetLayout]:
    require(len(fleet.hosts) == 1, "plan lays out one pool of GPUs: give --gpu-budget in place of several [[hosts]]")
    if not fleet.hosts[0].names_workers:
        _check_flags_without_counts(fleet)
    for mechanism in fleet.routing.mechanisms() or Mechanism:
        # Several shares of prefill workers can round to the same split.
        for split in dict.fromkeys(_splits(fleet, mechanism)):
            yield from _layouts_of_split(fleet, mechanism, split, length_scale)


def _check_flags_without_counts(fleet: Fleet) -> None:
    host = fleet.hosts[0]
    gpu_ids = [f"{role}_gpu_ids" for role in ROLES]
    refuse_given(host, gpu_ids, "needs the counts of workers, which plan would otherwise choose: give them too")
    if fleet.routing.mechanisms() == [Mechanism.PD_COLO]:
        of_split_fleets = role_fields("prefill") + role_fields("decode")
        refuse_given(host, of_split_fleets, "has no use under pd-colo: give its --direct- counterpart")


def _layouts_of_split(fleet: Fleet, mechanism: Mechanism, split: _Split, length_scale: float) -> Iterator[FleetLayout]:
    has_prefill_workers = split.prefill.number > 0 and mechanism is not Mechanism.PD_COLO
    is_kvcache_centric = mechanism is Mechanism.KVCACHE_CENTRIC
    can_move_kv = has_prefill_workers or fleet.capabilities(Role.DIRECT).pulls
    # Where nothing can move, it is pd-colo again.
    if is_kvcache_centric and not can_move_kv and not fleet.routing.mechanism:
        return
    sizes: dict[str, Any] = {}
    for role, workers in zip(ROLES, split, strict=True):
        sizes[f"{role}_workers"] = workers.number
        sizes[f"{role}_tp_size"] = workers.parallelism.tp_size
        sizes[f"{role}_dp_size"] = workers.parallelism.dp_size
    tries_threshold = (
        is_kvcache_centric and has_prefill_workers and fleet.routing.kvcache_direct_max_uncached_tokens is None
    )
    policies = _policies(fleet, split, has_prefill_workers)
    for has_expert_parallel, policy in product(_expert_choices(fleet, split), policies):
        layout = FleetLayout(mechanism=mechanism.value, policy=policy, has_expert_parallel=has_expert_parallel, **sizes)
        # `cost` needs no threshold, so it is tried both ways.
        if policy == "cost" or not tries_threshold:
            yield layout
        if tries_threshold:
            yield msgspec.structs.replace(layout, kvcache_direct_max_uncached_tokens=_threshold(split, length_scale))


def _policies(fleet: Fleet, split: _Split, has_prefill_workers: bool) -> tuple[str, ...]:
    routing = fleet.routing
    # With one worker for each leg of a turn, a policy has nothing to choose.
    has_choice = split.worker_count > (2 if has_prefill_workers else 1)
    if routing.policy or routing.policy_weights or not has_choice:
        return (routing.policy_name,)
    return _POLICIES_WITH_PREFILLERS if has_prefill_workers else tuple(POLICIES)


def shapes_of(fleet: Fleet, length_scale: float) -> Iterator[FleetLayout]:
    """Layouts that stand for their proportions, with one policy."""
    budget = _NODES_OF_A_SHAPE * max(gpus_per_node(fleet), *map(fleet.hosts[0].gpu_count, ROLES))
    hosts = tuple(replace(host, gpu_budget=budget) for host in fleet.hosts)
    routing = replace(fleet.routing, policy=fleet.routing.policy_name)
    for layout in layouts_of(replace(fleet, hosts=hosts, routing=routing), length_scale):
        if layout.policy != "cost" or layout.kvcache_direct_max_uncached_tokens is None:
            yield layout


def fleet_of(base: Fleet, layout: FleetLayout) -> Fleet:
    """Returns the fleet with this layout, as it would be launched."""
    mechanism = Mechanism(layout.mechanism)
    options: dict[str, Any] = {}
    for role in filter(layout.workers, ROLES):
        options |= parallelism_options(base, layout, role)
    if not layout.direct_workers and mechanism is not Mechanism.PD_COLO:
        options["direct_extra_server_args"] = ""
    host = base.hosts[0].with_workers(*map(layout.workers, ROLES), **options)
    model = base.model
    engine = base.engine
    # Without a hand-off, these would be refused.
    if not layout.prefill_workers and not base.has_our_connector:
        model = replace(model, transfer_backend=None)
        engine = replace(engine, ib_device=None, force_rdma=False)
    routing = replace(base.routing, policy=layout.policy)
    if layout.kvcache_direct_max_uncached_tokens:
        routing = replace(
            routing,
            kvcache_direct_max_uncached_tokens=layout.kvcache_direct_max_uncached_tokens,
            kvcache_seed_max_inflight_decode=given_or(routing.kvcache_seed_max_inflight_decode, _NO_LIMIT),
        )
    return Fleet(hosts=(host,), model=model, engine=engine, routing=routing.for_mechanisms([mechanism]))


def _threshold(split: _Split, length_scale: float) -> int:
    """The fewer the prefill workers, the larger a prefill must be to go to one."""
    are_few = 6 * split.prefill.number <= split.worker_count
    tokens = 32_768 if are_few else 8192
    return max(1, round(length_scale * tokens))


def _expert_choices(fleet: Fleet, split: _Split) -> tuple[bool, ...]:
    """Whether to add expert parallelism. Data-parallel ranks always have it, and a given TP size alone never."""
    host = fleet.hosts[0]
    if host.names_workers or not may_spread_experts(fleet):
        return (False,)
    if any(workers.parallelism.dp_size > 1 for workers in split):
        return (True,)
    for role, workers in zip(ROLES, split, strict=True):
        if workers.number and gpus_in(fleet, role, workers.parallelism) > 1 and host.given_tp_size(role) is None:
            return (True, False)
    return (False,)


def _splits(fleet: Fleet, mechanism: Mechanism) -> Iterator[_Split]:
    host = fleet.hosts[0]
    if host.names_workers:
        yield _Split(*(_RoleWorkers(host.worker_count(role), Parallelism(host.tp_size(role))) for role in ROLES))
        return
    budget = host.gpu_budget
    most_gpus = 1 if fleet.model.is_ours else min(budget, gpus_per_node(fleet))
    choices = {role: parallelism_choices(fleet, role, most_gpus) for role in ROLES}
    if mechanism is not Mechanism.PD_DISAGGREGATION:
        for direct in choices["direct"]:
            if count := min(budget // gpus_in(fleet, "direct", direct), MAX_LOCAL_WORKERS):
                yield _Split(direct=_RoleWorkers(count, direct))
    for share, prefill, decode in product(_PREFILL_SHARES.get(mechanism, ()), choices["prefill"], choices["decode"]):
        prefill_gpus = gpus_in(fleet, "prefill", prefill)
        prefill_count = max(1, round(share * budget / prefill_gpus))
        decode_count = (budget - prefill_count * prefill_gpus) // gpus_in(fleet, "decode", decode)
        if decode_count > 0 and prefill_count + decode_count <= MAX_LOCAL_WORKERS:
            yield _Split(prefill=_RoleWorkers(prefill_count, prefill), decode=_RoleWorkers(decode_count, decode))
