"""Options that describe a fleet."""

import re
import shlex
from dataclasses import dataclass, fields, replace
from pathlib import Path
from typing import Any, Literal

from warmturn.common.errors import (
    UsageError,
    changed_flags,
    flag_name,
    given_or,
    require,
    require_not_negative,
    require_ports,
    require_positive,
)
from warmturn.common.network import LOOPBACK
from warmturn.common.units import parse_bytes
from warmturn.fleet.launchers.command import size_given

MAX_LOCAL_WORKERS = 256
# `Role`'s values, in its order. Importing that would bring NumPy into `--help`.
ROLES = ("prefill", "decode", "direct")
_DP_FLAGS = ("--data-parallel-size", "--data_parallel_size", "--dp-size", "--dp", "-dp")

SglangPolicy = Literal["random", "round_robin", "cache_aware", "power_of_two", "manual"]


@dataclass(frozen=True, kw_only=True)
class EngineSettings:
    """What every worker is told, beyond the model's options. All but the first two are for vLLM and SGLang."""

    engine_command: str | None = None
    """How to start the engine, when it lives in another environment: its `vllm`, or the Python that has SGLang."""
    kv_events: bool = False
    """Have workers publish what they evict, for the router to follow. vLLM's and SGLang's events hold token ids."""
    kv_plugin: bool = False
    """Move vLLM's KV with our plug-in, which can also pull and drop. A backend of auto, tcp or cuda-ipc implies it."""
    disk_cache_bytes: str | None = None
    """A last tier of KV cache per vLLM worker, on a local disk, such as 4TB. It implies --kv-plugin."""
    disk_cache_path: str = "outputs/disk-cache"
    """A folder on that disk."""
    disk_gb_per_s: float | None = None
    """For simulations: each worker's bandwidth to that disk. Defaults to 6."""
    kv_cache_dtype: str = "auto"
    """Such as fp8."""
    tool_call_parser: str | None = None
    """In either engine's spelling, or `none`. Known model families have a default."""
    reasoning_parser: str | None = None
    """Likewise."""
    trust_remote_code: bool = False
    """Let the engine run code from the model's repository."""
    force_rdma: bool = False
    """Use Mooncake over RDMA, whatever the environment says. Needs --ib-device."""
    ib_device: str | None = None
    """The RDMA devices, such as mlx5_0,mlx5_1. Selects Mooncake over RDMA."""

    def __post_init__(self) -> None:
        require(not self.force_rdma or bool(self.ib_device), "--force-rdma needs --ib-device")
        require(self.engine_command is None or bool(self.program()), "--engine-command is empty")
        require(self.disk_cache_bytes is None or self.disk_bytes > 0, "--disk-cache-bytes must be above 0")
        require(
            self.disk_cache_path.isprintable() and bool(self.disk_cache_path.strip()),
            f"--disk-cache-path takes a folder, not {self.disk_cache_path!r}",
        )
        require(
            self.disk_bytes > 0 or self.disk_cache_path == EngineSettings.disk_cache_path,
            "--disk-cache-path needs --disk-cache-bytes",
        )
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
    """Defaults to 1, or to 0 when only --direct-workers is given."""
    decode_workers: int | None = None
    """Defaults to 1, or to 0 when only --direct-workers is given."""
    direct_workers: int = 0
    """Workers that do both phases. pd-colo runs every worker as one of these."""
    prefill_tp_size: int | None = None
    """Tensor-parallel size, on vLLM and SGLang. Defaults to 1."""
    decode_tp_size: int | None = None
    """Likewise."""
    direct_tp_size: int | None = None
    """Likewise."""
    gpu_budget: int = 8
    """The most GPUs that the workers may take."""
    prefill_gpu_ids: str | None = None
    """With commas between, one for each rank of each worker. Defaults to the first that are free."""
    decode_gpu_ids: str | None = None
    """Likewise."""
    direct_gpu_ids: str | None = None
    """Likewise."""
    host: str = LOOPBACK
    """The address that the workers listen on."""
    router_host: str | None = None
    """The router's. Defaults to --host."""
    router_port: int | None = None
    """Defaults to 8000. `benchmark-live` and `replay` pick a free port unless told."""
    prefill_port_base: int | None = None
    """The first prefill worker's port. Defaults to 30000, or to free ports in `benchmark-live`."""
    decode_port_base: int | None = None
    """The first decode worker's port. Defaults to 31000, or to free ports in `benchmark-live`."""
    direct_port_base: int | None = None
    """The first direct worker's port. Defaults to 32000, or to free ports in `benchmark-live`."""
    bootstrap_port_base: int | None = None
    """The first port on which workers find each other. Defaults to 8998, or to free ports in `benchmark-live`."""
    extra_server_args: str = ""
    """Split as a shell would, and appended to every worker's command."""
    prefill_extra_server_args: str = ""
    """Appended after those, for prefill workers."""
    decode_extra_server_args: str = ""
    """For decode workers."""
    direct_extra_server_args: str = ""
    """For direct workers, which under pd-colo is all of them."""

    def __post_init__(self) -> None:
        require_not_negative(self, *(f"{role}_workers" for role in ROLES))
        require_positive(self, "gpu_budget", *(f"{role}_tp_size" for role in ROLES))
        require_ports(self, "router_port", "bootstrap_port_base", *(f"{role}_port_base" for role in ROLES))
        _require_host("--host", self.host)
        _require_host("--router-host", given_or(self.router_host, self.host))
        require(1 <= sum(self.worker_counts) <= MAX_LOCAL_WORKERS, f"a fleet has from 1 to {MAX_LOCAL_WORKERS} workers")
        for role, count in zip(ROLES, self.worker_counts, strict=True):
            for flag in changed_flags(self):
                is_idle = flag.startswith(f"--{role}-") and flag not in (
                    f"--{role}-workers",
                    "--direct-extra-server-args",
                )
                require(count > 0 or not is_idle or self.is_open, f"{flag} is for workers that this fleet lacks")
            for word in {each.partition("=")[0] for each in self.extra_arguments(role)} & {"--host", "--port"}:
                raise UsageError(f"--extra-server-args may not set {word[2:]}, or the router would not find the worker")
            ids, ranks = self.gpu_ids(role), count * self.gpu_count(role)
            require(
                ids is None or len(ids) == ranks,
                f"--{role}-gpu-ids names {len(ids or ())} GPU(s), and {count} worker(s) of TP size "
                f"{self.tp_size(role)} take {ranks}",
            )

    @property
    def names_workers(self) -> bool:
        return self.prefill_workers is not None or self.decode_workers is not None or self.direct_workers > 0

    @property
    def is_open(self) -> bool:
        return False

    @property
    def worker_counts(self) -> tuple[int, int, int]:
        """Prefill, decode and direct."""
        only_direct = self.direct_workers > 0 and self.prefill_workers is None and self.decode_workers is None
        unsaid = 0 if only_direct else 1
        prefill, decode = (unsaid if count is None else count for count in (self.prefill_workers, self.decode_workers))
        return prefill, decode, self.direct_workers

    def with_workers(self, prefill: int, decode: int, direct: int, /, **changes: Any) -> "FleetSettings":
        """Without the options of roles that it then lacks."""
        counts = dict(zip(ROLES, (prefill, decode, direct), strict=True))
        absent = tuple(f"{role}_" for role in ROLES if not counts[role])
        unused = {field.name: field.default for field in fields(FleetSettings) if field.name.startswith(absent)}
        options: dict[str, Any] = unused | {f"{role}_workers": count for role, count in counts.items()} | changes
        return replace(self, **options)

    def tp_size(self, role: str) -> int:
        size: int = getattr(self, f"{role}_tp_size") or 1
        return size

    def dp_size(self, role: str) -> int:
        return size_given(self.extra_arguments(role), _DP_FLAGS)

    def gpu_count(self, role: str, tp_size: int | None = None) -> int:
        """Of one worker. The TP size is that of each data-parallel rank, except under SGLang's DP attention."""
        shares_gpus = "--enable-dp-attention" in self.extra_arguments(role)
        return (tp_size or self.tp_size(role)) * (1 if shares_gpus else self.dp_size(role))

    def gpu_ids(self, role: str) -> list[str] | None:
        if (written := getattr(self, f"{role}_gpu_ids")) is None:
            return None
        ids = re.findall(r"[^\s,;]+", written)
        require(
            all(re.fullmatch(r"[0-9]{1,4}", each) for each in ids),
            f"--{role}-gpu-ids takes numbers with commas between, not {written!r}",
        )
        return [str(int(each)) for each in ids]

    def extra_arguments(self, role: str) -> list[str]:
        return _split(self, "extra_server_args") + _split(self, f"{role}_extra_server_args")


@dataclass(frozen=True, kw_only=True)
class SearchedFleetSettings(FleetSettings):
    @property
    def is_open(self) -> bool:
        """Its workers are for `plan` to choose."""
        return not self.names_workers


@dataclass(frozen=True, kw_only=True)
class PrintSettings:
    router: Literal["warmturn", "sglang"] = "warmturn"
    """Whose router to print."""
    prefill_policy: SglangPolicy | Literal["bucket"] | None = None
    """Of SGLang's router. Defaults to round_robin."""
    decode_policy: SglangPolicy | None = None
    """Of SGLang's router, and its only policy in front of direct workers. Defaults to manual."""

    def __post_init__(self) -> None:
        for flag in set(changed_flags(self)) - {"--router"}:
            require(self.router == "sglang", f"{flag} needs --router sglang")


def _require_host(flag: str, host: str) -> None:
    require(re.fullmatch(r"[\w.:%-]{1,253}", host) is not None, f"{flag} takes a name or an address, not {host!r}")
    require(host.count(":") != 1, f"{flag} takes no port, and {host!r} has one")


def _split(settings: object, field: str) -> list[str]:
    try:
        return shlex.split(getattr(settings, field) or "")
    except ValueError as error:
        raise UsageError(f"{flag_name(field)}: {error}") from error
