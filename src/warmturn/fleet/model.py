"""A whole fleet, whether flags or a file described it, and what rules one out before anything is launched."""

from dataclasses import asdict, dataclass, field, replace
from typing import Any

from warmturn.common.errors import UsageError, require
from warmturn.common.flags import refuse_all_but, refuse_given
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
        self._check_flags_of_other_engines()
        self._check_transfer_flags()
        self.routing.require_honoured_by(self.model.engine)
        require(
            self.hosts[0].host not in ALL_ADDRESSES or is_loopback(reachable_host(self.router_host)),
            "with a --router-host, --host must be the address that the router reaches the workers at",
            field="router_host",
        )
        # A simulated worker of any engine may have several ranks, and shares no card.
        model = ModelSettings(engine="vllm") if self.is_simulated else self.model
        for host in self.hosts:
            if not host.is_open:
                assign_gpus(host, model)

    def _check_flags_of_other_engines(self) -> None:
        name = self.model.engine
        if name != "vllm":
            only_on_vllm = ["kv_plugin", "disk_cache_bytes", "disk_cache_path", "disk_gb_per_s"]
            refuse_given(self.engine, only_on_vllm, f"is for vllm, not {name}: give --engine vllm, or leave it out")
        if self.model.is_ours:
            allowed = ["engine_command", "kv_events"]
            if self.is_simulated:
                allowed.append("kv_cache_dtype")
            reason = f"is for vllm and sglang, not {name}: give one as --engine, or leave it out"
            refuse_all_but(self.engine, allowed, reason)

    def _check_transfer_flags(self) -> None:
        backend = self.model.transfer_backend
        require(
            not self.engine.ib_device or backend in (None, "auto", "mooncake"),
            f"--ib-device selects Mooncake, and --transfer-backend says {backend}: leave one of them out",
            field="ib_device",
        )
        require(
            backend != "cuda-ipc" or self.model.device != "cpu",
            "--transfer-backend cuda-ipc is not for KV on cpu: use auto or tcp",
            field="transfer_backend",
        )
        if not self.has_our_connector and Role.PREFILL not in self.roles:
            reason = "is for hand-offs, and this fleet has no prefill worker: give --prefill-workers, or leave it out"
            refuse_given(self.model, ["transfer_backend"], reason)
            refuse_given(self.engine, ["ib_device"], reason)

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
        """Why these workers cannot run the mechanism, and what to change. None if they can."""
        roles = self.roles
        if need := unmet_need(mechanism, roles):
            flag = "--decode-workers" if Role.PREFILL in roles else "--prefill-workers"
            return f"{need}: give {flag}"
        if mechanism is Mechanism.PD_COLO:
            return None
        subject = f"{mechanism} on {self.model.engine}"
        able = self.capabilities(Role.DECODE)
        if not able.any_role_takes_handoff and Role.PREFILL in roles and Role.DECODE not in roles:
            return f"{subject} needs a decode worker, since direct ones take no hand-off: give --decode-workers"
        if not able.any_role_serves_alone and Role.DECODE in roles and Role.PREFILL not in roles:
            return f"{subject} needs a prefill worker, since its decode workers cannot prefill: give --prefill-workers"
        tp_sizes = {host.tp_size(role) for host in self.hosts for role in roles_on(host)}
        if self.has_plugin and len(tp_sizes) > 1 and _has_state(self.model.model_path):
            return (
                f"{self.model.model_path} has recurrent layers, whose state our plug-in cannot move between TP sizes: "
                "give the same --prefill-tp-size, --decode-tp-size and --direct-tp-size"
            )
        return None

    def require_mechanism(self, mechanism: Mechanism) -> None:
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
        if len(hosts) == 1:
            return shared | hosts[0]
        return shared | {"hosts": hosts}


def _has_state(model_path: str) -> bool:
    """False where that is not known, since an engine runs models that we cannot read."""
    try:
        architecture = known_architecture(find_config(model_path))
    except UsageError:
        return False
    return architecture is not None and architecture.has_state


def roles_on(host: FleetSettings) -> list[Role]:
    """Of each of its workers, as the flags name them."""
    return [role for role in Role for _ in range(host.worker_count(role))]


def role_under(mechanism: Mechanism, named_role: Role) -> Role:
    """pd-colo runs the same workers, each as a direct one."""
    return Role.DIRECT if mechanism is Mechanism.PD_COLO else named_role
