"""How a router is to decide. `RoutingSettings.config` makes this from the flags, and the core sees nothing else."""

from collections.abc import Callable
from dataclasses import dataclass
from enum import StrEnum
from typing import TYPE_CHECKING

if TYPE_CHECKING:
    from warmturn.routing.policies.base import Policy


class Mechanism(StrEnum):
    """Which routes a turn may take."""

    PD_DISAGGREGATION = "pd-disaggregation"
    PD_COLO = "pd-colo"
    KVCACHE_CENTRIC = "kvcache-centric"


@dataclass(frozen=True, kw_only=True)
class SeedingConfig:
    """A limit that is off is infinite."""

    min_turn: int
    max_output_tokens: float
    max_resident_tokens: float
    max_requests: float
    max_transfer_queue: float
    direct_max_transfer_queue: float
    prefill_keeps_backup: bool
    # Eviction priorities on the prefill worker, where it is given any.
    seeded_priority: int | None
    unseeded_priority: int | None


@dataclass(frozen=True, kw_only=True)
class RouterConfig:
    mechanism: Mechanism
    new_policy: Callable[[], "Policy"]
    # The policy decides whether a turn skips the prefill worker, and not the threshold.
    policy_skips_prefill: bool
    direct_max_uncached_tokens: int
    seeding: SeedingConfig
    has_gate: bool
    asks_for_admission: bool
    # The longest that backpressure holds a turn back. None where that is off.
    max_pause_s: float | None

    @property
    def asks_worker_first(self) -> bool:
        return self.asks_for_admission or self.max_pause_s is not None
