"""Options of `plan`."""

import math
from dataclasses import asdict, dataclass, replace
from pathlib import Path

from warmturn.common.errors import given_or, require, require_positive
from warmturn.common.flags import given_fields, refuse_all_but
from warmturn.fleet.settings import FleetSettings, SearchedFleetSettings
from warmturn.worker.settings import SimulatedModelSettings

_MAX_USERS = 1_000_000


@dataclass(frozen=True, kw_only=True)
class PlanSettings:
    trace: Path | None = None
    """A file or folder in any format that `profile` reads. Defaults to generated agent sessions."""
    output: Path | None = None
    """Write the figures to this JSON file, and a page beside it."""
    write_fleet: Path | None = None
    """Save the winner as a file for --fleet. With a secret in it, its mode is 600."""
    attainment: float = 0.9
    """The share of turns that must meet the targets."""
    screen_turns: int = 4000
    """Turns in each short run, by which every layout is screened."""
    confirm_turns: int = 12_000
    """Turns in each run by which the leaders are confirmed. The winner's working day has up to 30 times as many."""
    seeds: int = 3
    """The leaders are confirmed on so many seeds, and the winner's rate must hold on each."""
    jobs: int | None = None
    """How many processes simulate. Defaults to one for each core."""

    def __post_init__(self) -> None:
        require(
            0 < self.attainment < 1, f"--attainment takes a share between 0 and 1, such as 0.9, not {self.attainment:g}"
        )
        require_positive(self, "seeds", "jobs")
        require(
            min(self.screen_turns, self.confirm_turns) >= 50, "--screen-turns and --confirm-turns must be at least 50"
        )
        require(
            self.output is None or self.output.suffix != ".html",
            f"--output {self.output} is where the page goes: name a .json file",
        )

    @property
    def page(self) -> Path | None:
        return self.output and self.output.with_suffix(".html")


@dataclass(frozen=True, kw_only=True)
class PurchaseSettings:
    users: int | None = None
    """Find the fewest GPUs for so many people at work at once, each running one session after another."""
    busiest_hour: bool = False
    """Find the fewest GPUs for the trace's busiest hour. A price or a spare worker implies it, unless --users is
    given."""
    gpu_hour_price: tuple[float, ...] = ()
    """What one GPU costs for an hour. Give one for each --hardware, in their order."""
    spare_worker: bool = False
    """Add a worker of each role, so that the load is still served with any one down."""

    def __post_init__(self) -> None:
        require(self.users is None or 0 < self.users <= _MAX_USERS, f"--users must be from 1 to {_MAX_USERS}")
        require(not (self.users and self.busiest_hour), "--users excludes --busiest-hour: leave one of them out")
        for price in self.gpu_hour_price:
            require(0 < price < math.inf, f"--gpu-hour-price must be a number above 0, not {price:g}")

    @property
    def is_asked(self) -> bool:
        return bool(given_fields(self))


@dataclass(frozen=True, kw_only=True)
class PlanModelSettings(SimulatedModelSettings):
    hardware: tuple[str, ...] = ()  # type: ignore[assignment]
    """A card such as h100 or b200, a data sheet, or a file from `calibrate`. For a given load, several are compared.
    Defaults to h100, or to h200 for the default model."""

    def for_each_card(self) -> list[SimulatedModelSettings]:
        cards = self.hardware or (None,)
        require(len(set(cards)) == len(cards), "--hardware names one card twice: give each once")
        model = SimulatedModelSettings(**asdict(self))
        return [replace(model, hardware=card) for card in cards]


@dataclass(frozen=True, kw_only=True)
class PlanFleetSettings(SearchedFleetSettings):
    gpu_budget: int | None = None  # type: ignore[assignment]
    """Rank the layouts of so many GPUs. It excludes --users and --busiest-hour. Defaults to 8."""

    def searched(self, purchase: PurchaseSettings) -> SearchedFleetSettings:
        if self.gpu_budget is not None:
            refuse_all_but(purchase, [], "has plan find the number of GPUs, so it excludes --gpu-budget: leave one out")
        budget = given_or(self.gpu_budget, FleetSettings.gpu_budget)
        return replace(SearchedFleetSettings(**asdict(self)), gpu_budget=budget)
