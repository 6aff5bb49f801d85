"""What the router is told, and what it answers."""

from collections.abc import Iterable
from dataclasses import dataclass
from enum import StrEnum

from warmturn.common.chains import KeyChain
from warmturn.routing.settings import Mechanism


class Role(StrEnum):
    PREFILL = "prefill"
    DECODE = "decode"
    DIRECT = "direct"

    def worker_name(self, index: int) -> str:
        return f"{self}-{index}"


class RouteKind(StrEnum):
    # The worker appends. Nothing moves.
    DIRECT = "direct"
    # A prefill worker pulls what exists, computes the rest and holds it; the worker pulls what it lacks.
    PREFILL = "prefill"
    # The worker pulls from another. If that was the session's home, it then drops its copy.
    MOVE = "move"


@dataclass(frozen=True)
class WorkerSpec:
    name: str
    role: Role
    capacity_tokens: int


@dataclass(frozen=True, slots=True)
class Prompt:
    """A prompt as a chain of keys over equal parts of it. These are the router's own, not a worker's."""

    keys: KeyChain
    tokens: int

    def tokens_in(self, key_count: int) -> int:
        return self.tokens * key_count // max(len(self.keys), 1)


@dataclass(frozen=True, slots=True, eq=False)
class Route:
    kind: RouteKind
    reason: str
    prompt: Prompt
    session_id: str | None
    turn: int
    # The worker that generates the answer.
    worker: str
    prefill_worker: str | None = None
    # Whom the first leg pulls from, and whether that worker then drops the session.
    source: str | None = None
    drop_source: bool = False


def unmet_need(mechanism: Mechanism, roles: Iterable[Role]) -> str | None:
    """Why workers in these roles cannot run the mechanism, if they cannot."""
    present = set(roles)
    if not present:
        return "a fleet needs at least one worker"
    if mechanism is not Mechanism.PD_COLO and present == {Role.PREFILL}:
        return f"{mechanism} needs a decode or direct worker"
    if mechanism is Mechanism.PD_DISAGGREGATION and Role.PREFILL not in present:
        return f"{mechanism} needs a prefill worker"
    return None
