"""What `plan` finds for a given load, as it is written to a file."""

from typing import Any, Literal

from msgspec import Struct

from warmturn.cost.trust import TrustRow
from warmturn.plan_formats.layout import FleetLayout
from warmturn.sim.capacity import Trial

FORMAT_VERSION = 1
PAID_HOURS_A_MONTH = 730
# 21 days of 8 hours.
WORKED_HOURS_A_MONTH = 168
LONGEST_MEASURED_PROMPT_TOKENS = 15_000
# Someone who leaves a session for longer has turned to another, or a night would count as a day's work.
LONGEST_PAUSE_AT_WORK_S = 900.0
# A fleet's size, and the load that it serves, are found to within this factor.
SIZING_PRECISION = 1.1


class Demand(Struct, frozen=True, kw_only=True):
    # None for the trace's own busiest hour.
    users: int | None
    sessions_per_hour: float
    turns_per_hour: float
    # Cached or not.
    prompt_tokens_per_hour: float
    output_tokens_per_hour: float


class FleetCost(Struct, frozen=True, kw_only=True):
    """What a fleet costs, in the currency of the price."""

    gpu_hour: float
    month: float
    user_month: float | None
    # Prompts, cached or not, and answers.
    million_tokens: float
    million_output_tokens: float | None

    @classmethod
    def of(cls, gpus: int, gpu_hour: float, demand: Demand) -> "FleetCost":
        month = gpus * gpu_hour * PAID_HOURS_A_MONTH
        prompt_millions = WORKED_HOURS_A_MONTH * demand.prompt_tokens_per_hour / 1e6
        output_millions = WORKED_HOURS_A_MONTH * demand.output_tokens_per_hour / 1e6
        return cls(
            gpu_hour=gpu_hour,
            month=month,
            user_month=month / demand.users if demand.users else None,
            million_tokens=month / (prompt_millions + output_millions),
            million_output_tokens=month / output_millions if output_millions else None,
        )


class Upgrade(Struct, frozen=True, kw_only=True):
    """A change to the best offer, and what it would serve then."""

    kind: Literal["workers", "host-tier", "disk-tier", "8-bit"]
    added_gpus: int = 0
    # The flag's value. Under vLLM each data-parallel rank has a tier of that size.
    tier_bytes: int = 0
    tiers_per_worker: int = 1
    # Those that ask for 8 bits.
    flags: str = ""
    # What the fleet would serve with it.
    sessions_per_hour: float = 0.0
    # In proportion to the workers, and not simulated.
    is_scaled: bool = False


class HeldDay(Struct, frozen=True, kw_only=True):
    """The long run that the answer passed."""

    # Without spare workers. For a very large load it is a part of the fleet, under that part of the load.
    layout: FleetLayout
    measured_s: float
    trial: Trial


class Offer(Struct, frozen=True, kw_only=True):
    """The fewest GPUs of one kind that serve the load."""

    hardware: str
    gpu: str
    # These three count the spare workers.
    gpus: int
    hosts: int
    layout: FleetLayout
    spare_gpus: int
    # The most that it serves without them, and what gives way first.
    sessions_per_hour: float
    binds: str | None
    # The layout of the short runs. It has no spare workers, and where the answer was scaled it has another size.
    simulated_layout: FleetLayout
    is_scaled: bool
    # The worst seed's trials, and how long the highest that passed was measured for.
    trials: list[Trial]
    measured_s: float
    # None for a trace of single requests.
    day: HeldDay | None
    cost: FleetCost | None
    # The share of the trace's turns that are longer than its context. They count as missed.
    skipped_share: float
    is_calibrated: bool
    # None where this card and engine were not checked against measured runs.
    expected_error: TrustRow | None
    # Only the first offer has any.
    upgrades: list[Upgrade] = []


class Purchase(Struct, frozen=True, kw_only=True):
    format: Literal["warmturn-purchase"] = "warmturn-purchase"
    format_version: int = FORMAT_VERSION
    simulated: bool = True
    demand: Demand
    # Cheapest first, or without prices the fewest GPUs.
    offers: list[Offer]
    # Why each other --hardware has none.
    ruled_out: dict[str, str]
    trace_sessions: int
    # The share of the turns whose prompt is longer than any that was measured.
    unmeasured_share: float
    # Turns that --leave-out-too-long took out beforehand.
    left_out: int
    settings: dict[str, Any]
    versions: dict[str, str]
