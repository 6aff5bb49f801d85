"""A whole fleet, whether flags or a file described it, and what rules one out before anything is launched."""

from dataclasses import asdict, dataclass, field, replace
from typing import Any

from warmturn.common.errors import UsageError, changed_flags, require
from warmturn.common.masking import holds_secret, with_keys_masked
from warmturn.common.network import ALL_ADDRESSES, is_loopback, reachable_host
from warmturn.cost.architecture.reader import known_architecture
from warmturn.cost.configs import find_config
from warmturn.fleet.gpus import assign_gpus
from warmturn.fleet.settings import EngineSettings, FleetSettings
from warmturn.routing.capabilities import Capabilities, capabilities_of
from warmturn.routing.config import Mechanism
from warmturn.routing.model import Role, unmet_need, without_decode_prefill
from warmturn.routing.settings import RoutingSettings
from warmturn.worker.settings import ModelSettings

_FOR_ANY_ENGINE = ("--engine-command", "--kv-events")


@dataclass(frozen=True, kw_only=True)
class Fleet:
    hosts: tuple[FleetSettings, ...]
    model: ModelSettings
    engine: EngineSettings = field(default_factory=EngineSettings)
    routing: RoutingSettings = field(default_factory=RoutingSettings)
    # Then it may be what our own workers cannot: split among ranks, or with 8-bit KV.
    is_simulated: bool = False
    # Of real workers: the --hardware that their file was planned for.
    planned_hardware: str | None = None

    def __post_init__(self) -> None:
        model = self.model
        for flag in changed_flags(self.engine):
            require(model.engine == "vllm" or not flag.startswith("--disk-"), f"{flag} is for vllm, not {model.engine}")
            is_for_any = flag in _FOR_ANY_ENGINE or (self.is_simulated and flag == "--kv-cache-dtype")
            require(not model.is_ours or is_for_any, f"{flag} is for vllm and sglang, not {model.engine}")
        require(
            not self.engine.ib_device or model.transfer_backend in (None, "auto", "mooncake"),
            f"--ib-device selects Mooncake, and --transfer-backend says {model.transfer_backend}",
        )
        require(not self.engine.kv_plugin or model.engine == "vllm", "--kv-plugin is for vllm")
        require(
            model.transfer_backend != "cuda-ipc" or model.device != "cpu",
            "--transfer-backend cuda-ipc is not for KV on cpu: use auto or tcp",
        )
        self.routing.require_honoured_by(model.engine)
        require(
            self.hosts[0].host not in ALL_ADDRESSES or is_loopback(reachable_host(self.router_host)),
            "with a --router-host, --host must be the address that the router reaches the workers at",
        )
        for host in (host for host in self.hosts if not host.is_open):
            assign_gpus(host, ModelSettings(engine="vllm") if self.is_simulated else model)
        for flag in {"--transfer-backend", "--ib-device"} & {*changed_flags(model), *changed_flags(self.engine)}:
            hands_off = self.has_our_connector or Role.PREFILL in self.roles
            require(hands_off, f"{flag} is for hand-offs, and this fleet has no prefill worker")

    @property
    def router_host(self) -> str:
        return self.hosts[0].router_host or self.hosts[0].host

    @property
    def roles(self) -> list[Role]:
        return [role for host in self.hosts for role in roles_on(host)]

    @property
    def has_plugin(self) -> bool:
        is_implied = self.engine.disk_bytes > 0 or self.model.transfer_backend in ("auto", "tcp", "cuda-ipc")
        return self.model.engine == "vllm" and (self.engine.kv_plugin or is_implied)

    @property
    def has_our_connector(self) -> bool:
        return self.model.is_ours or self.has_plugin

    @property
    def transfer_backend(self) -> str:
        if self.engine.ib_device:
            return "mooncake"
        backend = self.model.transfer_backend or "auto"
        return "nixl" if backend == "auto" and not self.has_our_connector else backend

    def capabilities(self, role: Role) -> Capabilities:
        shares_host_tier = role is Role.DIRECT and bool(self.model.host_bytes)
        return capabilities_of(self.model.engine, self.has_plugin, shares_host_tier)

    def routed_by(self, flags: RoutingSettings) -> "Fleet":
        """Routing flags go over a file's settings."""
        kept = self.routing.for_mechanisms(flags.mechanisms()) if flags.mechanism else self.routing
        return replace(self, routing=replace(kept, **flags.given()))

    def to_launch(self) -> "Fleet":
        """Only timed workers are told of the hardware that a fleet was planned for."""
        if self.model.engine == "timed":
            return self
        model = replace(self.model, hardware=None, link_gb_per_s=None)
        engine = replace(self.engine, disk_gb_per_s=None)
        return replace(self, model=model, engine=engine, planned_hardware=self.model.hardware)

    def why_not(self, mechanism: Mechanism) -> str | None:
        roles, engine = self.roles, self.model.engine
        need = unmet_need(mechanism, roles)
        if need or mechanism is Mechanism.PD_COLO:
            return need
        able = self.capabilities(Role.DECODE)
        if not able.any_role_takes_handoff and Role.PREFILL in roles and Role.DECODE not in roles:
            return f"{mechanism} on {engine} needs a decode worker, since direct ones take no hand-off"
        if not able.any_role_serves_alone and Role.DECODE in roles and Role.PREFILL not in roles:
            return f"{mechanism} on {engine} needs a prefill worker, since its decode workers cannot prefill"
        tp_sizes = {host.tp_size(role) for host in self.hosts for role in roles_on(host)}
        if self.has_plugin and len(tp_sizes) > 1 and _has_state(self.model.model_path):
            return (
                f"{self.model.model_path} has recurrent layers, whose state our plug-in cannot move between TP sizes: "
                "give every worker the same"
            )
        return None

    def require_able(self, mechanism: Mechanism) -> None:
        if cause := self.why_not(mechanism):
            raise UsageError(cause)

    def caveat(self, mechanism: Mechanism) -> str | None:
        is_limited = (
            not self.capabilities(Role.DECODE).any_role_serves_alone
            and mechanism is Mechanism.KVCACHE_CENTRIC
            and Role.DECODE in self.roles
        )
        return f"SGLang's {without_decode_prefill(Role.DIRECT in self.roles)}." if is_limited else None

    @property
    def has_secret(self) -> bool:
        groups = (self.model, self.engine, self.routing, *self.hosts)
        return any(holds_secret(value) for group in groups for value in vars(group).values() if isinstance(value, str))

    def settings(self) -> dict[str, Any]:
        """For a run's summary."""
        hosts = [asdict(host, dict_factory=with_keys_masked) for host in self.hosts]
        shared = with_keys_masked((asdict(self.model) | asdict(self.engine)).items())
        return shared | (hosts[0] if len(hosts) == 1 else {"hosts": hosts})


def _has_state(model_path: str) -> bool:
    """False where that is not known, since an engine runs models that we cannot read."""
    try:
        architecture = known_architecture(find_config(model_path))
    except UsageError:
        return False
    return architecture is not None and architecture.has_state


def roles_on(host: FleetSettings) -> list[Role]:
    return [role for role, count in zip(Role, host.worker_counts, strict=True) for _ in range(count)]
