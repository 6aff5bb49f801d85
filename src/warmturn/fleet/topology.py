"""Which workers a fleet has under a mechanism, and where each listens."""

from collections import Counter
from collections.abc import Callable, Iterator
from contextlib import ExitStack
from dataclasses import dataclass
from itertools import count, islice, repeat

from warmturn.common.errors import flag_name, given_or, require
from warmturn.common.network import free_port, is_this_machine, listen, reachable_host, url_of
from warmturn.fleet.gpus import assign_gpus, gpus_in_environment
from warmturn.fleet.model import Fleet, role_under, roles_on
from warmturn.fleet.settings import FleetSettings
from warmturn.gateway.settings import USUAL_PORT, GatewaySettings
from warmturn.routing.config import Mechanism
from warmturn.routing.model import Role

_BOOTSTRAP_PORT_BASE = 8998
_PORT_BASES = {Role.PREFILL: 30000, Role.DECODE: 31000, Role.DIRECT: 32000}

# From the flag that set a port, its host and the port, to the port to use there. 0 asks for any.
_Claim = Callable[[str, str, int], int]


@dataclass(frozen=True, kw_only=True)
class PlacedWorker:
    """One worker, with its place on its host."""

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
    workers: list[PlacedWorker]
    router_host: str
    router_port: int

    def router_url(self, scheme: str = "http") -> str:
        return url_of(reachable_host(self.router_host), self.router_port, scheme)

    def with_role(self, role: Role) -> list[PlacedWorker]:
        return [worker for worker in self.workers if worker.role is role]

    def gateway_settings(self) -> GatewaySettings:
        prefill, decode, direct = map(self.with_role, Role)
        engine = self.fleet.model.engine
        # The others say where their hand-offs are to be found.
        is_stock_vllm = engine == "vllm" and not self.fleet.has_plugin
        names_ports = is_stock_vllm and self.fleet.transfer_backend == "mooncake"
        return GatewaySettings(
            prefill_url=tuple(worker.url for worker in prefill),
            decode_url=tuple(worker.url for worker in decode),
            direct_url=tuple(worker.url for worker in direct),
            bootstrap_port=tuple(worker.bootstrap_port or 0 for worker in prefill if names_ports),
            host_tier_port=tuple(worker.bootstrap_port for worker in direct if worker.bootstrap_port and is_stock_vllm),
            engine=None if engine == "builtin" else engine,
            host=self.router_host,
            port=self.router_port,
        )


def topology_of(fleet: Fleet, mechanism: Mechanism) -> Topology:
    """As the fleet is printed, and as one that is running is found."""
    taken: set[tuple[str, int]] = set()

    def claim(flag: str, host: str, port: int) -> int:
        require(port > 0, f"{flag} 0 is picked at launch, so it cannot be printed or found: give the port")
        require((host, port) not in taken, f"port {port} on {host} is wanted twice: give another {flag}")
        taken.add((host, port))
        return port

    return _lay_out(fleet, mechanism, claim, pick_free_ports=False, visible_gpus=None)


def reserved_topology(fleet: Fleet, mechanism: Mechanism, pick_free_ports: bool, all_direct: bool = False) -> Topology:
    """For a launch on this machine. A busy port is an error now, and not a stranger's server later."""
    with ExitStack() as reserved:
        is_alone = len(fleet.hosts) == 1 and fleet.router_host == fleet.hosts[0].host

        def claim(flag: str, host: str, port: int) -> int:
            if not (is_alone or is_this_machine(host)):
                return port
            reserved.enter_context(listen(host, port, f"--host or {flag}"))
            return port or free_port(host)

        return _lay_out(fleet, mechanism, claim, pick_free_ports, gpus_in_environment(), all_direct)


def _lay_out(
    fleet: Fleet,
    mechanism: Mechanism,
    claim: _Claim,
    pick_free_ports: bool,
    visible_gpus: list[str] | None,
    all_direct: bool = False,
) -> Topology:
    def ports(address: str, host: FleetSettings, field: str, default_base: int) -> Iterator[int]:
        base = given_or(getattr(host, field), 0 if pick_free_ports else default_base)
        for port in count(base) if base else repeat(0):
            require(port < 65536, f"port {port} is past 65535: give a lower {flag_name(field)}")
            yield claim(flag_name(field), address, port)

    workers = []
    placed_counts = Counter[Role]()
    for host in fleet.hosts:
        http_ports = {role: ports(host.host, host, f"{role}_port_base", _PORT_BASES[role]) for role in Role}
        side_ports = ports(host.host, host, "bootstrap_port_base", _BOOTSTRAP_PORT_BASE)
        is_limited = visible_gpus is not None and is_this_machine(host.host)
        gpus = assign_gpus(host, fleet.model, visible_gpus if is_limited else None)
        # A worker keeps the port, TP size and GPUs of the role that its flags name, whatever role it runs in.
        named_roles = roles_on(host)
        roles = [Role.DIRECT if all_direct else role_under(mechanism, role) for role in named_roles]
        # These come first, so that KV events do not move them.
        bootstrap_ports = [_bootstrap_port(side_ports, fleet, mechanism, host, role) for role in roles]
        for index, (named_role, role) in enumerate(zip(named_roles, roles, strict=True)):
            require(
                host.gpu_count(role, 1) <= host.gpu_count(named_role, 1),
                f"--direct-extra-server-args asks for data-parallel ranks, and the {named_role} workers that run as "
                "direct ones have no GPUs for them: give that flag in --extra-server-args",
            )
            worker = PlacedWorker(
                name=role.worker_name(placed_counts[role]),
                role=role,
                host=host,
                index=index,
                port=next(http_ports[named_role]),
                bootstrap_port=bootstrap_ports[index],
                event_ports=_event_ports(side_ports, host, role) if has_event_ports(fleet) else None,
                tp_size=host.tp_size(named_role),
                gpu_ids=gpus[index],
            )
            workers.append(worker)
            placed_counts[role] += 1
    router_port = next(ports(fleet.router_host, fleet.hosts[0], "router_port", USUAL_PORT))
    return Topology(fleet, mechanism, workers, fleet.router_host, router_port)


def _bootstrap_port(
    free_ports: Iterator[int], fleet: Fleet, mechanism: Mechanism, host: FleetSettings, role: Role
) -> int | None:
    if not has_side_channel(fleet, mechanism, role):
        return None
    # Each of vLLM's data-parallel ranks adds its number to it.
    port_count = host.data_parallelism(role).rank_count if fleet.model.engine == "vllm" else 1
    ports = list(islice(free_ports, port_count))
    return ports[0]


def _event_ports(free_ports: Iterator[int], host: FleetSettings, role: Role) -> tuple[int, int]:
    """Each data-parallel rank adds its number to both."""
    rank_count = host.data_parallelism(role).rank_count
    ports = list(islice(free_ports, 2 * rank_count))
    return ports[0], ports[rank_count]


def has_event_ports(fleet: Fleet) -> bool:
    return fleet.engine.kv_events and fleet.model.engine == "sglang"


def has_side_channel(fleet: Fleet, mechanism: Mechanism, role: Role) -> bool:
    if fleet.has_plugin:
        # Where nothing moves, the plug-in still keeps the host tier above a disk tier.
        return mechanism is not Mechanism.PD_COLO or fleet.engine.disk_bytes > 0
    if role is Role.PREFILL:
        return True
    if fleet.model.engine != "vllm":
        return False
    if role is Role.DECODE:
        return fleet.transfer_backend == "nixl"
    return bool(fleet.model.host_cache_bytes) and mechanism is Mechanism.KVCACHE_CENTRIC
