"""Flags that no process would see under the mechanisms that are to run. Only a fleet file may hold such."""

from collections.abc import Sequence

from warmturn.common.flags import refuse_given
from warmturn.fleet.model import Fleet, role_under
from warmturn.fleet.topology import has_event_ports, has_side_channel
from warmturn.routing.config import Mechanism
from warmturn.routing.model import Role


def refuse_unused_flags(fleet: Fleet, mechanisms: Sequence[Mechanism]) -> None:
    reason = f"has no use in this fleet under {' or '.join(mechanisms)}: leave it out"
    running = {(mechanism, role_under(mechanism, role)) for mechanism in mechanisms for role in fleet.roles}
    roles = {role for _, role in running}
    fleet.routing.require_effect(has_prefill_workers=Role.PREFILL in roles)

    moves_kv = set(mechanisms) != {Mechanism.PD_COLO}
    if not moves_kv:
        refuse_given(fleet.model, ["transfer_backend"], reason)
        refuse_given(fleet.engine, ["ib_device"], reason)
    if not moves_kv and not fleet.engine.disk_bytes:
        refuse_given(fleet.engine, ["kv_plugin"], reason)

    unused = [f"{role}_extra_server_args" for role in Role if role not in roles]
    has_side_channels = any(has_side_channel(fleet, mechanism, role) for mechanism, role in running)
    if not has_side_channels and not has_event_ports(fleet):
        unused.append("bootstrap_port_base")
    for host in fleet.hosts:
        refuse_given(host, unused, reason)
