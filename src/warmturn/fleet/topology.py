"""Which workers a fleet has under a mechanism, and where each listens."""

import os
from collections import Counter
from collections.abc import Callable, Iterator
from contextlib import ExitStack
from dataclasses import dataclass
from itertools import count, islice, repeat

from warmturn.common.errors import given_or, require
from warmturn.common.network import free_port, is_this_machine, listen, reachable_host, url_of
from warmturn.fleet.gpus import assign_gpus
from warmturn.fleet.launchers.command import size_given
from warmturn.fleet.model import Fleet, roles_on
from warmturn.fleet.settings import FleetSettings
from warmturn.gateway.settings import USUAL_PORT, GatewaySettings
from warmturn.routing.config import Mechanism
from warmturn.routing.model import Role

_BOOTSTRAP_PORT_BASE = 8998
_PORT_BASES = {Role.PREFILL: 30000, Role.DECODE: 31000, Role.DIRECT: 32000}
_SGLANG_ATTENTION_DP_FLAGS = ("--attn-dp-size", "--attention-data-parallel-size")

# From a host and a port to the port to use there. 0 asks for any.
_Claim = Callable[[str, int], int]


@dataclass(frozen=True, kw_only=True)
class Seat:
    name: str
    role: Role
    host: FleetSettings
    # Among the workers of its host.
    index: int
    port: int
    # Where peers find it: a hand-off's side channel, our plug-in, or on a direct vLLM worker its host tier.
    bootstrap_port: int | None
    # For KV events and their replay, where the engine cannot pick its own.
    event_ports: tuple[int, int] | None
    tp_size: int
    gpu_ids: list[str]

    @property
    def address(self) -> str:
        return reachable_host(self.host.host)

    @property
    def url(self) -> str:
        return url_of(self.address, self.port)


@dataclass(frozen=True)
class Topology:
    fleet: Fleet
    mechanism: Mechanism
    seats: list[Seat]
    router_host: str
    router_port: int

    def router_url(self, scheme: str = "http") -> str:
        return url_of(reachable_host(self.router_host), self.router_port, scheme)

    def gateway_settings(self) -> GatewaySettings:
        prefill, decode, direct = ([seat for seat in self.seats if seat.role is role] for role in Role)
        engine = self.fleet.model.engine
        # The others say where their hand-offs are to be found.
        is_stock_vllm = engine == "vllm" and not self.fleet.has_plugin
        names_ports = is_stock_vllm and self.fleet.transfer_backend == "mooncake"
        return GatewaySettings(
            prefill_url=tuple(seat.url for seat in prefill),
            decode_url=tuple(seat.url for seat in decode),
            direct_url=tuple(seat.url for seat in direct),
            bootstrap_port=tuple(seat.bootstrap_port or 0 for seat in prefill if names_ports),
            host_tier_port=tuple(seat.bootstrap_port for seat in direct if seat.bootstrap_port and is_stock_vllm),
            engine=None if engine == "builtin" else engine,
            host=self.router_host,
            port=self.router_port,
        )


def number(fleet: Fleet, mechanism: Mechanism) -> Topology:
    """As the fleet is printed, and as one that is running is found."""
    taken: set[tuple[str, int]] = set()

    def claim(host: str, port: int) -> int:
        require(port > 0, "a port of 0 is picked at launch, so it cannot be printed or found: give the port")
        require((host, port) not in taken, f"port {port} on {host} is wanted twice: move a port base")
        taken.add((host, port))
        return port

    return _lay_out(fleet, mechanism, claim, pick_free_ports=False, visible_gpus=None)


def reserve(fleet: Fleet, mechanism: Mechanism, pick_free_ports: bool, all_direct: bool = False) -> Topology:
    """For a launch on this machine. A busy port is an error now, and not a stranger's server later."""
    with ExitStack() as reserved:
        is_alone = len(fleet.hosts) == 1 and fleet.router_host == fleet.hosts[0].host

        def claim(host: str, port: int) -> int:
            if not (is_alone or is_this_machine(host)):
                return port
            reserved.enter_context(listen(host, port))
            return port or free_port(host)

        limit = os.environ.get("CUDA_VISIBLE_DEVICES")
        visible = None if limit is None else [each.strip() for each in limit.split(",") if each.strip()]
        return _lay_out(fleet, mechanism, claim, pick_free_ports, visible, all_direct)


def _lay_out(
    fleet: Fleet,
    mechanism: Mechanism,
    claim: _Claim,
    pick_free_ports: bool,
    visible_gpus: list[str] | None,
    all_direct: bool = False,
) -> Topology:
    def ports(host: str, given_base: int | None, usual_base: int) -> Iterator[int]:
        base = given_or(given_base, 0 if pick_free_ports else usual_base)
        for port in count(base) if base else repeat(0):
            require(port < 65536, f"port {port} is past 65535: choose a lower port base")
            yield claim(host, port)

    seats, numbers = [], Counter[Role]()
    for host in fleet.hosts:
        own = {role: ports(host.host, getattr(host, f"{role}_port_base"), _PORT_BASES[role]) for role in Role}
        side = ports(host.host, host.bootstrap_port_base, _BOOTSTRAP_PORT_BASE)
        gpus = assign_gpus(
            host, fleet.model, visible_gpus if visible_gpus is not None and is_this_machine(host.host) else None
        )
        roles = [Role.DIRECT if all_direct or mechanism is Mechanism.PD_COLO else role for role in roles_on(host)]
        bootstrap_ports = [
            _bootstrap_port(side, fleet, host, role) if has_side_channel(fleet, mechanism, role) else None
            for role in roles
        ]
        for index, (named_as, role) in enumerate(zip(roles_on(host), roles, strict=True)):
            seat = Seat(
                name=role.worker_name(numbers[role]),
                role=role,
                host=host,
                index=index,
                port=next(own[named_as]),
                bootstrap_port=bootstrap_ports[index],
                event_ports=_event_ports(side, host, role) if has_event_ports(fleet) else None,
                tp_size=host.tp_size(named_as),
                gpu_ids=gpus[index],
            )
            seats.append(seat)
            numbers[role] += 1
    router_host = fleet.router_host
    return Topology(
        fleet, mechanism, seats, router_host, next(ports(router_host, fleet.hosts[0].router_port, USUAL_PORT))
    )


def _bootstrap_port(side: Iterator[int], fleet: Fleet, host: FleetSettings, role: Role) -> int:
    """Each of vLLM's data-parallel ranks adds its number to it."""
    first, *_ = islice(side, host.dp_size(role) if fleet.model.engine == "vllm" else 1)
    return first


def _event_ports(side: Iterator[int], host: FleetSettings, role: Role) -> tuple[int, int]:
    """Each data-parallel rank adds its number to both."""
    rank_count = max(host.dp_size(role), size_given(host.extra_arguments(role), _SGLANG_ATTENTION_DP_FLAGS))
    ports = list(islice(side, 2 * rank_count))
    return ports[0], ports[rank_count]


def has_event_ports(fleet: Fleet) -> bool:
    return fleet.engine.kv_events and fleet.model.engine == "sglang"


def has_side_channel(fleet: Fleet, mechanism: Mechanism, role: Role) -> bool:
    if fleet.has_plugin:
        # Where nothing moves, the plug-in still keeps the host tier above a disk tier.
        return mechanism is not Mechanism.PD_COLO or fleet.engine.disk_bytes > 0
    if role is Role.PREFILL or fleet.model.engine != "vllm":
        return role is Role.PREFILL
    if role is Role.DECODE:
        return fleet.transfer_backend == "nixl"
    return bool(fleet.model.host_cache_bytes) and mechanism is Mechanism.KVCACHE_CENTRIC
