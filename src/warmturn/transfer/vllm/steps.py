"""What passes between the scheduler's half of the plug-in and the ranks' half, with each of vLLM's steps."""

from collections import Counter
from dataclasses import dataclass, field
from typing import Self

from warmturn.transfer.plan.tables import BlockTable
from warmturn.transfer.protocol.lease import Ticket

# vLLM keeps one block table for all layers, since the plug-in does not claim to know hybrid models.
GROUP = "attention"


@dataclass(frozen=True)
class Load:
    request_id: str
    ticket: Ticket
    table: BlockTable
    first_token: int


@dataclass
class Orders:
    loads: list[Load] = field(default_factory=list)
    # Each rank reports this number once it has computed all that was scheduled up to this step.
    barrier: int | None = None


@dataclass
class Progress:
    # Ranks, by the barrier that they have passed.
    passed: Counter[int] = field(default_factory=Counter)
    failed_requests: set[str] = field(default_factory=set)
    pulled_bytes: int = 0

    def aggregate(self, other: Self) -> Self:
        self.passed += other.passed
        self.failed_requests |= other.failed_requests
        self.pulled_bytes += other.pulled_bytes
        return self
