"""Pins that wait for a reader. Each ends by itself if the reader never comes."""

from collections.abc import Callable
from typing import Generic, TypeVar

Pinned = TypeVar("Pinned")

HOLD_S = 30.0

_MAX_EARLY_CALLS = 4096


class Holds(Generic[Pinned]):
    def __init__(self, duration_s: float, unpin: Callable[[Pinned], None]) -> None:
        self._duration_s = duration_s
        self._unpin = unpin
        # All holds last equally long, so the order of insertion is the order of deadlines.
        self._holds: dict[str, tuple[Pinned, float]] = {}
        # Names that were called for before they were granted. Nobody will call for them again.
        self._called_early: dict[str, None] = {}

    def __len__(self) -> int:
        return len(self._holds)

    def __contains__(self, hold_id: str) -> bool:
        return hold_id in self._holds

    @property
    def next_deadline_s(self) -> float | None:
        if not self._holds:
            return None
        _, deadline_s = next(iter(self._holds.values()))
        return deadline_s

    def grant(self, hold_id: str, pinned: Pinned, now_s: float) -> None:
        """Takes over a pin, until its reader calls for it or the hold expires."""
        if hold_id in self._called_early:
            del self._called_early[hold_id]
            self._unpin(pinned)
            return
        if hold_id in self._holds:
            self.release(hold_id)
        self._holds[hold_id] = pinned, now_s + self._duration_s

    def take(self, hold_id: str) -> Pinned | None:
        """Ends a hold, and hands its pin to the caller."""
        if hold_id in self._holds:
            pinned, _ = self._holds.pop(hold_id)
            return pinned
        self._called_early[hold_id] = None
        if len(self._called_early) > _MAX_EARLY_CALLS:
            del self._called_early[next(iter(self._called_early))]
        return None

    def release(self, hold_id: str) -> bool:
        """Ends a hold with its pin. Returns whether there was one."""
        pinned = self.take(hold_id)
        if pinned is None:
            return False
        self._unpin(pinned)
        return True

    def expire(self, now_s: float) -> None:
        while self._holds:
            hold_id, (_, deadline_s) = next(iter(self._holds.items()))
            if deadline_s > now_s:
                break
            self.release(hold_id)
