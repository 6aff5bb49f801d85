"""What passes between the scheduler's half of the plug-in and the ranks' half, with each of vLLM's steps."""

from collections import Counter
from collections.abc import Callable
from dataclasses import dataclass, field
from typing import Self, TypeAlias

from warmturn.engine.work import TierMove
from warmturn.transfer.plan.tables import Tables
from warmturn.transfer.protocol.lease import Ticket
from warmturn.wire.kv import Tier

# By the name of their group.
Moves: TypeAlias = dict[str, TierMove]


@dataclass(frozen=True)
class RequestLoad:
    request_id: str
    ticket: Ticket
    tables: Tables
    first_token: int


@dataclass(frozen=True)
class Landing:
    """Blocks that are set aside for a session which is being taken, from the first token that has to be read."""

    tier: Tier
    tables: Tables
    first_token: int
    # Told whether they have arrived. They are then cached, or else freed.
    end: Callable[[bool], None]


@dataclass(frozen=True)
class SessionLoad:
    """A load that belongs to no request."""

    ticket: Ticket
    tables: Tables
    first_token: int
    tier: Tier


@dataclass
class Orders:
    loads: list[RequestLoad] = field(default_factory=list)
    # Each rank reports this number once it has computed all that was scheduled up to this step.
    barrier: int | None = None
    # Between the tiers: by request those to the device, and by number those to the host.
    restores: dict[str, Moves] = field(default_factory=dict)
    saves: dict[int, Moves] = field(default_factory=dict)
    takes: dict[int, SessionLoad] = field(default_factory=dict)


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
    # Ranks, by the take that they have ended, and why any failed.
    taken: Counter[int] = field(default_factory=Counter)
    failed_takes: dict[int, str] = field(default_factory=dict)

    def aggregate(self, other: Self) -> Self:
        self.passed += other.passed
        self.failed_requests |= other.failed_requests
        self.loaded_bytes += other.loaded_bytes
        self.saved += other.saved
        self.failed_saves |= other.failed_saves
        self.taken += other.taken
        self.failed_takes |= other.failed_takes
        return self
