"""Each worker's load. It is the sum over the turns in flight, so it cannot drift."""

from collections.abc import Hashable
from dataclasses import dataclass, field

from msgspec import Struct


@dataclass(slots=True)
class WorkerLoad:
    requests: int = 0
    queued_prefill_tokens: int = 0
    context_tokens: int = 0
    # Of those tokens and requests, the ones that are still with a prefill worker.
    awaited_tokens: int = 0
    awaited_requests: int = 0
    # What those prefills were expected to take, and when the first of them got its turn.
    prefill_s: float = field(default=0.0, compare=False)
    prefilling_since_s: float = field(default=0.0, compare=False)

    def queued_prefill_s(self, now_s: float) -> float:
        return max(0.0, self.prefill_s - (now_s - self.prefilling_since_s)) if self.queued_prefill_tokens else 0.0


class Charge(Struct, frozen=True):
    """What one leg of a turn in flight adds to a worker's load."""

    worker: str
    prefill_tokens: int
    context_tokens: int
    prefill_s: float = 0.0
    is_awaited: bool = False


class Loads(dict[str, WorkerLoad]):
    def __init__(self) -> None:
        self._charges: dict[Hashable, list[Charge]] = {}

    def charge(self, turn: Hashable, charges: list[Charge], now_s: float) -> None:
        """Replace what a turn adds."""
        for sign, changed in ((-1, self._charges.pop(turn, [])), (1, charges)):
            for charge in changed:
                load = self[charge.worker]
                if charge.prefill_tokens and (sign < 0 or not load.queued_prefill_tokens):
                    load.prefilling_since_s = now_s
                load.prefill_s = load.prefill_s * bool(load.queued_prefill_tokens) + sign * charge.prefill_s
                load.requests += sign
                load.queued_prefill_tokens += sign * charge.prefill_tokens
                load.context_tokens += sign * charge.context_tokens
                load.awaited_requests += sign * charge.is_awaited
                load.awaited_tokens += sign * charge.context_tokens * charge.is_awaited
        if charges:
            self._charges[turn] = charges
