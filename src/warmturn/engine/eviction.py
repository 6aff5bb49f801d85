"""The order in which cached things are given up."""

import heapq
from collections.abc import Hashable
from dataclasses import dataclass
from itertools import count
from typing import Generic, TypeVar

Entry = TypeVar("Entry", bound=Hashable)


@dataclass(frozen=True, slots=True)
class Retention:
    """Lower priorities go first. Within one, what is marked goes first, and then the least recently used."""

    priority: int = 0
    goes_first: bool = False


class EvictionQueue(Generic[Entry]):
    """A heap whose entries can be withdrawn."""

    def __init__(self) -> None:
        self._heap: list[tuple[int, bool, int, int, Entry]] = []
        self._tickets: dict[Entry, int] = {}
        self._numbers = count()

    def add(self, entry: Entry, retention: Retention, used_at: int) -> None:
        ticket = self._tickets[entry] = next(self._numbers)
        heapq.heappush(self._heap, (retention.priority, not retention.goes_first, used_at, ticket, entry))
        if len(self._heap) > 2 * len(self._tickets) + 64:
            self._heap = sorted(each for each in self._heap if self._tickets.get(each[4]) == each[3])

    def discard(self, entry: Entry) -> None:
        self._tickets.pop(entry, None)

    def first(self) -> Entry:
        while self._tickets.get(self._heap[0][4]) != self._heap[0][3]:
            heapq.heappop(self._heap)
        return self._heap[0][4]
