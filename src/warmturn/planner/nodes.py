"""Fitting a planned fleet into the machines that hold its GPUs."""

from collections import Counter
from dataclasses import replace

from warmturn.common.errors import require
from warmturn.common.network import ALL_ADDRESSES, is_loopback
from warmturn.cost.lookup import find_card, is_calibration
from warmturn.fleet.file import MAX_HOSTS
from warmturn.fleet.model import Fleet
from warmturn.fleet.settings import ROLES
from warmturn.plan_formats.layout import FleetLayout
from warmturn.planner.parallelism import worker_gpus

# A calibration does not know its machine.
_DEFAULT_NODE_GPUS = 8


def gpus_per_node(fleet: Fleet) -> int:
    if is_calibration(fleet.model.hardware):
        return max(_DEFAULT_NODE_GPUS, *map(fleet.hosts[0].gpu_count, ROLES))
    return find_card(fleet.model.hardware).gpus_per_node


def require_within_node(fleet: Fleet) -> None:
    """A launcher starts each worker on one machine."""
    host = fleet.hosts[0]
    node_gpus = gpus_per_node(fleet)
    for role in ROLES:
        require(
            not host.worker_count(role) or host.gpu_count(role) <= node_gpus,
            f"a worker of {host.gpu_count(role)} GPUs does not fit in a node of {node_gpus}: lower --{role}-tp-size",
        )


def gpus_of(fleet: Fleet, layout: FleetLayout) -> int:
    return sum(layout.workers(role) * worker_gpus(fleet, layout, role) for role in ROLES)


def packed_into_nodes(fleet: Fleet, layout: FleetLayout) -> list[Counter[str]]:
    """Each node's workers by role. The largest are placed first, each in the first node with room."""
    sizes = {role: worker_gpus(fleet, layout, role) for role in ROLES}
    node_gpus = gpus_per_node(fleet)
    require(
        gpus_of(fleet, layout) <= MAX_HOSTS * node_gpus,
        f"this load takes more than the {MAX_HOSTS} hosts that a fleet may have: lower --users",
    )
    nodes: list[Counter[str]] = []
    for role in sorted(ROLES, key=lambda each: -sizes[each]):
        unplaced = layout.workers(role)
        index = 0
        while unplaced:
            if index == len(nodes):
                nodes.append(Counter())
            free_gpus = node_gpus - sum(sizes[each] * count for each, count in nodes[index].items())
            nodes[index][role] = min(unplaced, free_gpus // sizes[role])
            unplaced -= nodes[index][role]
            index += 1
    return nodes


def placed_on_hosts(fleet: Fleet, layout: FleetLayout) -> Fleet:
    """Spreads a layout's workers over as many copies of the fleet's one host as they need."""
    host = fleet.hosts[0]
    nodes = packed_into_nodes(fleet, layout)
    is_placed = any(host.gpu_ids(role) for role in ROLES)
    if len(nodes) == 1 or is_placed or fleet.model.engine == "timed" or fleet.model.device == "cpu":
        budget = max(host.gpu_budget, gpus_of(fleet, layout))
        return replace(fleet, hosts=(host.with_workers(*map(layout.workers, ROLES), gpu_budget=budget),))
    # Names under .invalid never resolve, so a file that was not filled in reaches nobody.
    addresses = [f"node-{number}.invalid" for number in range(1, len(nodes) + 1)]
    if not is_loopback(host.host) and host.host not in ALL_ADDRESSES:
        addresses[0] = host.host
    hosts = tuple(
        host.with_workers(*(node[role] for role in ROLES), host=address, gpu_budget=gpus_per_node(fleet))
        for address, node in zip(addresses, nodes, strict=True)
    )
    return replace(fleet, hosts=hosts)
