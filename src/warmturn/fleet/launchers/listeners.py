"""Keeping an engine's libraries on the network that the engine itself is to use."""

import os

from warmturn.common.network import LOOPBACK, is_ip_address, is_loopback
from warmturn.fleet.launchers.command import Environment
from warmturn.fleet.model import Fleet
from warmturn.fleet.topology import PlacedWorker

# Left alone, Gloo and NCCL take the machine's outward interface, and NIXL's UCX takes all of them.
_INTERFACE_VARIABLES = ("GLOO_SOCKET_IFNAME", "NCCL_SOCKET_IFNAME", "UCX_NET_DEVICES")


def ip_address_of(worker: PlacedWorker) -> str | None:
    """None for a name that only its own machine can resolve."""
    if is_ip_address(worker.address):
        return worker.address
    return LOOPBACK if is_loopback(worker.address) else None


def interface_variables(worker: PlacedWorker) -> Environment:
    if not is_loopback(worker.host.host):
        return {}
    return {name: "lo" for name in _INTERFACE_VARIABLES if name not in os.environ}


def mooncake_variables(fleet: Fleet) -> Environment:
    """Whatever protocol it is asked for, Mooncake takes RDMA wherever it finds a card, unless MC_FORCE_TCP is set."""
    if fleet.engine.force_rdma:
        return {"MC_FORCE_TCP": None}
    is_over_tcp = fleet.transfer_backend == "mooncake" and not fleet.engine.ib_device
    return {"MC_FORCE_TCP": "1"} if is_over_tcp else {}
