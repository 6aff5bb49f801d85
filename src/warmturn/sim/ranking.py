"""What `plan` finds, as it is written to a file."""

import math
from collections import Counter
from typing import Any, Literal

from msgspec import Struct
from msgspec.structs import replace

from warmturn.sim.capacity import Trial

FORMAT_VERSION = 1


class FleetLayout(Struct, frozen=True, kw_only=True):
    mechanism: str
    policy: str
    prefill_workers: int
    decode_workers: int
    direct_workers: int
    prefill_tp_size: int = 1
    decode_tp_size: int = 1
    direct_tp_size: int = 1
    # What the search added to the servers' arguments. The TP size is then that of each data-parallel rank.
    prefill_dp_size: int = 1
    decode_dp_size: int = 1
    direct_dp_size: int = 1
    has_expert_parallel: bool = False
    # Where the search chose one.
    kvcache_direct_max_uncached_tokens: int | None = None

    def workers(self, role: str) -> int:
        count: int = getattr(self, f"{role}_workers")
        return count

    def tp_size(self, role: str) -> int:
        size: int = getattr(self, f"{role}_tp_size")
        return size

    def dp_size(self, role: str) -> int:
        size: int = getattr(self, f"{role}_dp_size")
        return size

    @property
    def answerers(self) -> int:
        """The workers that write answers."""
        return self.decode_workers + self.direct_workers

    def resized(self, answerers: int) -> "FleetLayout":
        """Returns the layout in the same proportions, rounded up."""
        return replace(
            self,
            prefill_workers=math.ceil(self.prefill_workers * answerers / self.answerers),
            decode_workers=math.ceil(self.decode_workers * answerers / self.answerers),
            direct_workers=math.ceil(self.direct_workers * answerers / self.answerers),
        )

    @property
    def in_words(self) -> str:
        name = f"{self.mechanism}, {self.policy}, {self.workers_in_words}"
        threshold = self.kvcache_direct_max_uncached_tokens
        return f"{name}, P past {threshold}" if threshold else name

    @property
    def workers_in_words(self) -> str:
        """Such as `2P TP2 + 4D`. Roles that come out alike are added up."""
        counts = Counter[str]()
        for role, short_name in (("prefill", "P"), ("decode", "D"), ("direct", " direct")):
            kind = " direct" if self.mechanism == "pd-colo" else short_name
            if self.dp_size(role) > 1:
                kind += f" DP{self.dp_size(role)}"
            if self.tp_size(role) > 1:
                kind += f" TP{self.tp_size(role)}"
            if self.has_expert_parallel and self.dp_size(role) * self.tp_size(role) > 1:
                kind += " EP"
            counts[kind] += self.workers(role)
        return " + ".join(f"{count}{kind}" for kind, count in counts.items() if count)


class Ranked(FleetLayout, frozen=True, kw_only=True):
    # What it held for a day. Without `day_trials`, its shorter runs' rate is scaled as the leaders' was.
    sessions_per_hour: float
    # In the runs that confirmed it, if it was a leader.
    by_seed: list[float]
    ties_with_winner: bool
    # What made most turns miss at the first load that it did not sustain.
    binds: str | None
    # If the gate held too many back at that load: what it found full.
    gate_bound: str | None = None
    # The short trials of its first seed.
    trials: list[Trial]
    # The day-long trials of its worst seed.
    day_trials: list[Trial] = []

    @property
    def layout(self) -> FleetLayout:
        return FleetLayout(**{name: getattr(self, name) for name in FleetLayout.__struct_fields__})


class DiskGain(Struct, frozen=True, kw_only=True):
    """The winner's sessions an hour with a disk tier and with none, by the same rule."""

    # For each worker.
    disk_cache_bytes: int
    disk_gb_per_s: float
    # The ranking is of fleets that have it.
    is_planned: bool
    with_disk: float
    without_disk: float


class Ranking(Struct, frozen=True, kw_only=True):
    format: Literal["warmturn-plan"] = "warmturn-plan"
    format_version: int = FORMAT_VERSION
    simulated: bool = True
    candidates: list[Ranked]
    # Layouts that the estimate ruled out.
    pruned: int
    # The share of the trace's turns that are longer than the winner's context. They count as missed.
    skipped_share: float
    # Turns that --leave-out-too-long took out beforehand, and pauses that --max-think-s cut.
    left_out: int = 0
    pauses_cut: int | None = None
    longest_pause_s: float | None = None
    # False for a trace of single requests.
    has_follow_ups: bool = True
    # Where the engine can have such a tier.
    disk_gain: DiskGain | None = None
    settings: dict[str, Any]
    versions: dict[str, str]
