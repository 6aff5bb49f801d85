"""Each worker's load. It is the sum over the turns in flight, so it cannot drift."""

from collections.abc import Hashable
from dataclasses import dataclass

from msgspec import Struct


@dataclass(slots=True)
class WorkerLoad:
    requests: int = 0
    queued_prefill_tokens: int = 0
    context_tokens: int = 0


class Charge(Struct, frozen=True):
    """What one leg of a turn in flight adds to a worker's load."""

    worker: str
    prefill_tokens: int
    context_tokens: int


class Loads(dict[str, WorkerLoad]):
    def __init__(self) -> None:
        self._charges: dict[Hashable, list[Charge]] = {}

    def charge(self, turn: Hashable, charges: list[Charge]) -> None:
        """Replace what a turn adds."""
        for sign, changed in ((-1, self._charges.pop(turn, [])), (1, charges)):
            for charge in changed:
                load = self[charge.worker]
                load.requests += sign
                load.queued_prefill_tokens += sign * charge.prefill_tokens
                load.context_tokens += sign * charge.context_tokens
        if charges:
            self._charges[turn] = charges
