"""Options that describe a fleet."""

import re
import shlex
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any, Literal

from warmturn.common.errors import (
    UsageError,
    flag_name,
    given_or,
    require,
    require_not_negative,
    require_ports,
    require_positive,
)
from warmturn.common.flags import naming_flag, refuse_all_but, refuse_given
from warmturn.common.network import LOOPBACK
from warmturn.common.units import parse_bytes
from warmturn.fleet.engine_flags import DataParallelism, data_parallelism_in, flags_in

MAX_LOCAL_WORKERS = 256
# `Role`'s values, in its order. Importing that would bring NumPy into `--help`.
ROLES = ("prefill", "decode", "direct")

SglangPolicy = Literal["random", "round_robin", "cache_aware", "power_of_two", "manual"]


@dataclass(frozen=True, kw_only=True)
class EngineSettings:
    """What every worker is started with, beyond the model's options. All but the first two are for vLLM and SGLang."""

    engine_command: str | None = None
    """How to start an engine that lives in another environment: its `vllm`, or the Python that has SGLang. Defaults to
    the one installed here."""
    kv_events: bool = False
    """Have workers publish what they evict, for the router to follow. vLLM's and SGLang's events hold token ids."""
    kv_plugin: bool = False
    """Move vLLM's KV with our plug-in, so that sessions can change workers. A --transfer-backend of auto, tcp or
    cuda-ipc implies it."""
    disk_cache_bytes: str | None = None
    """A last tier of KV cache on a local disk, for each vLLM worker, such as 4TB. It implies --kv-plugin."""
    disk_cache_path: str = "outputs/disk-cache"
    """The folder of the disk tier."""
    disk_gb_per_s: float | None = None
    """In simulations, each worker's bandwidth to the disk tier. Defaults to 6."""
    kv_cache_dtype: str = "auto"
    """The KV cache's type on vLLM and SGLang, such as fp8."""
    tool_call_parser: str | None = None
    """The parser of tool calls, in either engine's spelling, or `none`. Defaults to the model family's."""
    reasoning_parser: str | None = None
    """The parser of reasoning, in either engine's spelling, or `none`. Defaults to the model family's."""
    trust_remote_code: bool = False
    """Let the engine run code from the model's repository."""
    force_rdma: bool = False
    """Use RDMA even where the environment sets MC_FORCE_TCP. It needs --ib-device."""
    ib_device: str | None = None
    """Move KV with Mooncake over these RDMA devices, such as mlx5_0,mlx5_1."""

    def __post_init__(self) -> None:
        require(not self.force_rdma or bool(self.ib_device), "--force-rdma needs --ib-device", field="force_rdma")
        require(
            self.engine_command is None or bool(self.program()),
            "--engine-command is empty: give a command, or leave it out",
            field="engine_command",
        )
        with naming_flag("disk_cache_bytes"):
            has_disk_tier = self.disk_bytes > 0
        require(
            has_disk_tier or self.disk_cache_bytes is None,
            "--disk-cache-bytes must be above 0",
            field="disk_cache_bytes",
        )
        require(
            self.disk_cache_path.isprintable() and bool(self.disk_cache_path.strip()),
            f"--disk-cache-path takes a folder, not {self.disk_cache_path!r}",
            field="disk_cache_path",
        )
        if not has_disk_tier:
            refuse_given(self, ["disk_cache_path"], "needs --disk-cache-bytes")
        require_positive(self, "disk_gb_per_s")

    @property
    def disk_bytes(self) -> int:
        return 0 if self.disk_cache_bytes is None else parse_bytes(self.disk_cache_bytes)

    def program(self) -> list[str]:
        words = _split(self, "engine_command")
        return [str(Path(word).expanduser()) if word.startswith("~/") else word for word in words]


@dataclass(frozen=True, kw_only=True)
class FleetSettings:
    """The workers of one host."""

    prefill_workers: int | None = None
    """How many workers compute prompts and hand them off. Defaults to 1, or to 0 when only --direct-workers is
    given."""
    decode_workers: int | None = None
    """How many workers take hand-offs and generate. Defaults to 1, or to 0 when only --direct-workers is given."""
    direct_workers: int = 0
    """How many workers do both phases, as a plain vLLM server does. Under pd-colo every worker does."""
    prefill_tp_size: int | None = None
    """The tensor-parallel size of each prefill worker, on vLLM and SGLang. Defaults to 1."""
    decode_tp_size: int | None = None
    """The tensor-parallel size of each decode worker, on vLLM and SGLang. Defaults to 1."""
    direct_tp_size: int | None = None
    """The tensor-parallel size of each direct worker, on vLLM and SGLang. Defaults to 1."""
    gpu_budget: int = 8
    """The most GPUs that the workers may take."""
    prefill_gpu_ids: str | None = None
    """The prefill workers' GPUs, one for each rank, such as 0,1. Defaults to the first that are free."""
    decode_gpu_ids: str | None = None
    """The decode workers' GPUs, one for each rank, such as 0,1. Defaults to the first that are free."""
    direct_gpu_ids: str | None = None
    """The direct workers' GPUs, one for each rank, such as 0,1. Defaults to the first that are free."""
    host: str = LOOPBACK
    """The address that the workers listen on."""
    router_host: str | None = None
    """The address that the router listens on. Set this alone to serve other machines. Defaults to --host."""
    router_port: int | None = None
    """The router's port. Defaults to 8000, or to a free one in `benchmark-live` and `replay`."""
    prefill_port_base: int | None = None
    """The first prefill worker's port. Defaults to 30000, or to free ports in `benchmark-live`."""
    decode_port_base: int | None = None
    """The first decode worker's port. Defaults to 31000, or to free ports in `benchmark-live`."""
    direct_port_base: int | None = None
    """The first direct worker's port. Defaults to 32000, or to free ports in `benchmark-live`."""
    bootstrap_port_base: int | None = None
    """The first port on which workers find each other. Defaults to 8998, or to free ports in `benchmark-live`."""
    extra_server_args: str = ""
    """The engine's own flags for every worker, such as "--max-model-len 65536". They are split as a shell would."""
    prefill_extra_server_args: str = ""
    """More of the engine's own flags, for prefill workers only."""
    decode_extra_server_args: str = ""
    """More of the engine's own flags, for decode workers only."""
    direct_extra_server_args: str = ""
    """More of the engine's own flags, for direct workers only. Under pd-colo that is every worker."""

    def __post_init__(self) -> None:
        require_not_negative(self, *(f"{role}_workers" for role in ROLES))
        require_positive(self, "gpu_budget", *(f"{role}_tp_size" for role in ROLES))
        require_ports(self, "router_port", "bootstrap_port_base", *(f"{role}_port_base" for role in ROLES))
        _require_host("host", self.host)
        _require_host("router_host", given_or(self.router_host, self.host))
        require(
            1 <= sum(self.worker_counts) <= MAX_LOCAL_WORKERS,
            f"a fleet has from 1 to {MAX_LOCAL_WORKERS} workers on a host: "
            "give so many in --prefill-workers, --decode-workers and --direct-workers together",
            field=f"{max(ROLES, key=self.worker_count)}_workers",
        )
        for role in ROLES:
            self._check_role(role)

    def _check_role(self, role: str) -> None:
        count = self.worker_count(role)
        if not count and not self.is_open:
            refuse_given(self, role_fields(role), missing_role_reason(role))
        for field in ("extra_server_args", f"{role}_extra_server_args"):
            self._check_extra_arguments(field, role)
        gpu_count = count * self.gpu_count(role)
        if (ids := self.gpu_ids(role)) is not None:
            require(
                len(ids) == gpu_count,
                f"--{role}-gpu-ids names {len(ids)} GPU(s), and {count} worker(s) of TP size {self.tp_size(role)} "
                f"take {gpu_count}: name one for each rank",
                field=f"{role}_gpu_ids",
            )

    def _check_extra_arguments(self, field: str, role: str) -> None:
        words = _split(self, field)
        for flag, _ in flags_in(words):
            require(
                flag not in ("--host", "--port"),
                f"{flag_name(field)} may not set {flag.removeprefix('--')}, or the router would not find the worker: "
                f"give --host or --{role}-port-base instead",
                field=field,
            )
        with naming_flag(field):
            data_parallelism_in(words)

    @property
    def names_workers(self) -> bool:
        return self.prefill_workers is not None or self.decode_workers is not None or self.direct_workers > 0

    @property
    def is_open(self) -> bool:
        """Whether its workers are left for `plan` to choose."""
        return False

    @property
    def worker_counts(self) -> tuple[int, int, int]:
        """Prefill, decode and direct."""
        only_direct = self.direct_workers > 0 and self.prefill_workers is None and self.decode_workers is None
        default = 0 if only_direct else 1
        return given_or(self.prefill_workers, default), given_or(self.decode_workers, default), self.direct_workers

    def worker_count(self, role: str) -> int:
        return self.worker_counts[ROLES.index(role)]

    def with_workers(self, prefill: int, decode: int, direct: int, /, **changes: Any) -> "FleetSettings":
        """Without the options of roles that it then lacks."""
        options: dict[str, Any] = {}
        for role, count in zip(ROLES, (prefill, decode, direct), strict=True):
            options[f"{role}_workers"] = count
            if not count:
                options |= {name: getattr(FleetSettings, name) for name in role_fields(role)}
        return replace(self, **options | changes)

    def given_tp_size(self, role: str) -> int | None:
        size: int | None = getattr(self, f"{role}_tp_size")
        return size

    def tp_size(self, role: str) -> int:
        return self.given_tp_size(role) or 1

    def data_parallelism(self, role: str) -> DataParallelism:
        return data_parallelism_in(self.extra_arguments(role))

    def gpu_count(self, role: str, tp_size: int | None = None) -> int:
        """Of one worker."""
        return (tp_size or self.tp_size(role)) * self.data_parallelism(role).tp_group_count

    def gpu_ids(self, role: str) -> list[str] | None:
        if (written := getattr(self, f"{role}_gpu_ids")) is None:
            return None
        ids = re.findall(r"[^\s,;]+", written)
        require(
            all(re.fullmatch(r"[0-9]{1,4}", each) for each in ids),
            f"--{role}-gpu-ids takes numbers with commas between, not {written!r}",
            field=f"{role}_gpu_ids",
        )
        return [str(int(each)) for each in ids]

    def extra_arguments(self, role: str) -> list[str]:
        return _split(self, "extra_server_args") + _split(self, f"{role}_extra_server_args")


@dataclass(frozen=True, kw_only=True)
class SearchedFleetSettings(FleetSettings):
    @property
    def is_open(self) -> bool:
        return not self.names_workers


@dataclass(frozen=True, kw_only=True)
class PrintSettings:
    router: Literal["warmturn", "sglang"] = "warmturn"
    """Whose router to print."""
    prefill_policy: SglangPolicy | Literal["bucket"] | None = None
    """The policy of SGLang's router for prefill workers. Defaults to round_robin."""
    decode_policy: SglangPolicy | None = None
    """The policy of SGLang's router for decode or direct workers. Defaults to manual."""

    def __post_init__(self) -> None:
        if self.router != "sglang":
            refuse_all_but(self, ["router"], "needs --router sglang")


def role_fields(role: str) -> list[str]:
    """Those of a host that do nothing unless it has a worker of this role."""
    names = [f"{role}_tp_size", f"{role}_gpu_ids", f"{role}_port_base"]
    # Under pd-colo, workers of any role get the direct ones' arguments.
    if role != "direct":
        names.append(f"{role}_extra_server_args")
    return names


def missing_role_reason(role: str) -> str:
    return f"is for workers that this fleet lacks: give --{role}-workers, or leave it out"


def _require_host(field: str, host: str) -> None:
    flag = flag_name(field)
    is_host = re.fullmatch(r"[\w.:%-]{1,253}", host) is not None
    require(is_host, f"{flag} takes a name or an address, not {host!r}", field=field)
    require(
        host.count(":") != 1,
        f"{flag} takes no port, and {host!r} has one: give ports with --router-port and the port bases",
        field=field,
    )


def _split(settings: object, field: str) -> list[str]:
    try:
        return shlex.split(getattr(settings, field) or "")
    except ValueError as error:
        raise UsageError(f"{flag_name(field)}: {error}: quote it as you would in a shell", field=field) from error
