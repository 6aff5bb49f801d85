"""Which workers a fleet has, and where each listens."""

from contextlib import ExitStack
from dataclasses import dataclass

from warmturn.common.errors import UsageError, require
from warmturn.common.network import listen, port_of, reachable_host, url_of
from warmturn.fleet.settings import FleetSettings
from warmturn.routing.model import Role, unmet_need
from warmturn.routing.settings import Mechanism

_ROUTER_PORT = 8000
_BOOTSTRAP_PORT_BASE = 8998
_PORT_BASES = {Role.PREFILL: 30000, Role.DECODE: 31000, Role.DIRECT: 32000}


@dataclass(frozen=True)
class Seat:
    name: str
    role: Role
    port: int
    bootstrap_port: int | None


@dataclass(frozen=True)
class Topology:
    host: str
    router_port: int
    seats: list[Seat]

    def url(self, port: int) -> str:
        return url_of(reachable_host(self.host), port)

    def worker_urls(self, role: Role) -> tuple[str, ...]:
        return tuple(self.url(seat.port) for seat in self.seats if seat.role is role)


def roles_of(fleet: FleetSettings) -> list[Role]:
    return [role for role, count in zip(Role, fleet.worker_counts, strict=True) for _ in range(count)]


def require_possible(mechanism: Mechanism, fleet: FleetSettings) -> None:
    if need := unmet_need(mechanism, roles_of(fleet)):
        raise UsageError(need)


def lay_out(fleet: FleetSettings, pick_free_ports: bool) -> Topology:
    """For a fleet that we are about to launch. A busy port is an error now, and not a stranger's server later."""
    with ExitStack() as reserved:

        def claim(port: int) -> int:
            require(port < 65536, f"port {port} is past 65535: choose a lower port base")
            return port_of(reserved.enter_context(listen(fleet.host, port)))

        topology = _number(fleet, pick_free_ports)
        seats = [
            Seat(
                seat.name,
                seat.role,
                claim(seat.port),
                None if seat.bootstrap_port is None else claim(seat.bootstrap_port),
            )
            for seat in topology.seats
        ]
        return Topology(fleet.host, claim(topology.router_port), seats)


def find_running(fleet: FleetSettings) -> Topology:
    """For workers that are already up on their usual ports, and a router of our own beside them."""
    with listen(fleet.host, fleet.router_port or 0) as listener:
        return Topology(fleet.host, port_of(listener), _number(fleet, pick_free_ports=False).seats)


def _number(fleet: FleetSettings, pick_free_ports: bool) -> Topology:
    def port(given_base: int | None, usual_base: int, index: int = 0) -> int:
        base = (0 if pick_free_ports else usual_base) if given_base is None else given_base
        return base + index if base else 0

    given = {
        Role.PREFILL: fleet.prefill_port_base,
        Role.DECODE: fleet.decode_port_base,
        Role.DIRECT: fleet.direct_port_base,
    }
    seats = [
        Seat(
            name=role.worker_name(index),
            role=role,
            port=port(given[role], _PORT_BASES[role], index),
            bootstrap_port=port(fleet.bootstrap_port_base, _BOOTSTRAP_PORT_BASE, index)
            if role is Role.PREFILL
            else None,
        )
        for role, count in zip(Role, fleet.worker_counts, strict=True)
        for index in range(count)
    ]
    return Topology(fleet.host, port(fleet.router_port, _ROUTER_PORT), seats)
