"""What passes between the scheduler's half of the plug-in and the ranks' half, with each of vLLM's steps."""

from collections import Counter
from dataclasses import dataclass, field
from typing import Self, TypeAlias

from warmturn.engine.work import Move
from warmturn.transfer.plan.tables import Tables
from warmturn.transfer.protocol.lease import Ticket

# By the name of their group.
Moves: TypeAlias = dict[str, Move]


@dataclass(frozen=True)
class Load:
    request_id: str
    ticket: Ticket
    tables: Tables
    first_token: int


@dataclass
class Orders:
    loads: list[Load] = field(default_factory=list)
    # Each rank reports this number once it has computed all that was scheduled up to this step.
    barrier: int | None = None
    # Between the tiers: by request those to the device, and by number those to the host.
    restores: dict[str, Moves] = field(default_factory=dict)
    saves: dict[int, Moves] = field(default_factory=dict)


@dataclass
class Progress:
    # Ranks, by the barrier that they have passed.
    passed: Counter[int] = field(default_factory=Counter)
    failed_requests: set[str] = field(default_factory=set)
    # By the figure that they count for.
    loaded_bytes: Counter[str] = field(default_factory=Counter)
    # Ranks, by the save that they have ended.
    saved: Counter[int] = field(default_factory=Counter)
    failed_saves: set[int] = field(default_factory=set)

    def aggregate(self, other: Self) -> Self:
        self.passed += other.passed
        self.failed_requests |= other.failed_requests
        self.loaded_bytes += other.loaded_bytes
        self.saved += other.saved
        self.failed_saves |= other.failed_saves
        return self
