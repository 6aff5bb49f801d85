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
    """A heap whose entries can be withdrawn, or added again with another rank.

    Each addition has a number. An item of the heap is stale, and is skipped, unless that is its entry's latest.
    """

    def __init__(self) -> None:
        self._heap: list[tuple[int, bool, int, int, Entry]] = []
        self._latest_numbers: dict[Entry, int] = {}
        self._numbers = count()

    def add(self, entry: Entry, retention: Retention, used_at: int) -> None:
        number = next(self._numbers)
        self._latest_numbers[entry] = number
        heapq.heappush(self._heap, (retention.priority, not retention.goes_first, used_at, number, entry))
        if len(self._heap) > 2 * len(self._latest_numbers) + 64:
            self._remove_stale_items()

    def discard(self, entry: Entry) -> None:
        self._latest_numbers.pop(entry, None)

    def first(self) -> Entry:
        while True:
            _, _, _, number, entry = self._heap[0]
            if self._latest_numbers.get(entry) == number:
                return entry
            heapq.heappop(self._heap)

    def _remove_stale_items(self) -> None:
        # A sorted list is a heap.
        self._heap = sorted(
            (priority, stays, used_at, number, entry)
            for priority, stays, used_at, number, entry in self._heap
            if self._latest_numbers.get(entry) == number
        )
