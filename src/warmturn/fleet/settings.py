"""Options that describe a fleet."""

import shlex
from dataclasses import dataclass

from warmturn.common.errors import UsageError, flag_name, require, require_not_negative, require_ports

MAX_LOCAL_WORKERS = 256


@dataclass(frozen=True, kw_only=True)
class FleetSettings:
    prefill_workers: int | None = None
    """Defaults to 1, or to 0 when only --direct-workers is given."""
    decode_workers: int | None = None
    """Defaults to 1, or to 0 when only --direct-workers is given."""
    direct_workers: int = 0
    """Workers that do both phases. pd-colo runs every worker as one of these."""
    host: str = "127.0.0.1"
    """The address that the workers and the router listen on."""
    router_port: int | None = None
    """Defaults to 8000. `benchmark-live` and `replay` pick a free port unless told."""
    prefill_port_base: int | None = None
    """The first prefill worker's port. Defaults to 30000, or to free ports in `benchmark-live`."""
    decode_port_base: int | None = None
    """The first decode worker's port. Defaults to 31000, or to free ports in `benchmark-live`."""
    direct_port_base: int | None = None
    """The first direct worker's port. Defaults to 32000, or to free ports in `benchmark-live`."""
    bootstrap_port_base: int | None = None
    """The first prefill worker's bootstrap port. Defaults to 8998, or to free ports in `benchmark-live`."""
    extra_server_args: str = ""
    """Split as a shell would, and appended to every worker's command."""

    def __post_init__(self) -> None:
        require_not_negative(self, "prefill_workers", "decode_workers", "direct_workers")
        require_ports(
            self,
            "router_port",
            "prefill_port_base",
            "decode_port_base",
            "direct_port_base",
            "bootstrap_port_base",
        )
        require(
            1 <= sum(self.worker_counts) <= MAX_LOCAL_WORKERS,
            f"a fleet has from 1 to {MAX_LOCAL_WORKERS} workers",
        )
        prefill, decode, direct = self.worker_counts
        for role, count in {"prefill": prefill, "bootstrap": prefill, "decode": decode, "direct": direct}.items():
            base = f"{role}_port_base"
            require(count > 0 or getattr(self, base) is None, f"{flag_name(base)} is for workers that this fleet lacks")
        self.extra_arguments()

    @property
    def worker_counts(self) -> tuple[int, int, int]:
        """Prefill, decode and direct."""
        only_direct = self.direct_workers > 0 and self.prefill_workers is None and self.decode_workers is None
        unsaid = 0 if only_direct else 1
        prefill, decode = (unsaid if count is None else count for count in (self.prefill_workers, self.decode_workers))
        return prefill, decode, self.direct_workers

    def extra_arguments(self) -> list[str]:
        try:
            return shlex.split(self.extra_server_args)
        except ValueError as error:
            raise UsageError(f"{flag_name('extra_server_args')}: {error}") from error
