"""Flags that no process would see under the mechanisms that are to run."""

from collections.abc import Sequence

from warmturn.common.errors import changed_flags, require
from warmturn.fleet.model import Fleet
from warmturn.fleet.topology import has_event_ports, has_side_channel
from warmturn.routing.config import Mechanism
from warmturn.routing.model import Role


def require_every_flag_used(fleet: Fleet, mechanisms: Sequence[Mechanism]) -> None:
    seated = {(each, Role.DIRECT if each is Mechanism.PD_COLO else role) for each in mechanisms for role in fleet.roles}
    roles = {role for _, role in seated}
    moves_kv = set(mechanisms) != {Mechanism.PD_COLO}
    is_used = {f"--{role}-extra-server-args": role in roles for role in Role} | {
        "--transfer-backend": moves_kv,
        "--ib-device": moves_kv,
        "--kv-plugin": moves_kv or fleet.engine.disk_bytes > 0,
        "--bootstrap-port-base": has_event_ports(fleet) or any(has_side_channel(fleet, *each) for each in seated),
    }
    fleet.routing.require_effect(has_prefill_workers=Role.PREFILL in roles)
    for settings in (fleet.model, fleet.engine, *fleet.hosts):
        for flag in changed_flags(settings):
            require(is_used.get(flag, True), f"{flag} has no use in this fleet under {' or '.join(mechanisms)}")
