"""Virtual time: a queue of events, and the buses that copies wait for."""

import heapq
from collections.abc import Callable
from itertools import count
from typing import Any


class EventQueue:
    def __init__(self) -> None:
        self.now_s = 0.0
        self._events: list[tuple[float, int, Callable[..., None], tuple[Any, ...]]] = []
        # Events at one time happen in the order in which they were set, so a run repeats exactly.
        self._order = count()

    def at(self, time_s: float, action: Callable[..., None], *arguments: Any) -> None:
        heapq.heappush(self._events, (time_s, next(self._order), action, arguments))

    def run(self) -> None:
        while self._events:
            self.now_s, _, action, arguments = heapq.heappop(self._events)
            action(*arguments)


class Bus:
    """One direction of a link or a bus. It carries one copy at a time, in the order of their coming."""

    def __init__(self, bytes_per_s: float) -> None:
        self.bytes_per_s = bytes_per_s
        self.free_at_s = 0.0


def reserve_buses(byte_count: int, ready_s: float, *buses: Bus) -> float:
    """Books the buses for a copy that passes through them all, and returns when it ends."""
    if not byte_count:
        return ready_s
    start_s = max(ready_s, *(bus.free_at_s for bus in buses))
    for bus in buses:
        bus.free_at_s = start_s + byte_count / bus.bytes_per_s
    return max(bus.free_at_s for bus in buses)
