"""What `plan` finds for a budget of GPUs, as it is written to a file."""

from typing import Any, Literal

from msgspec import Struct, field

from warmturn.plan_formats.layout import FleetLayout
from warmturn.sim.capacity import Trial

FORMAT_VERSION = 1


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
    day_trials: list[Trial] = field(default_factory=list)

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
