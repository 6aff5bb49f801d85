"""The newcomers that wait, in the order in which they first came. One that is refused keeps its place for a while."""

import heapq
import math
from collections import OrderedDict
from collections.abc import Hashable
from dataclasses import dataclass, field
from itertools import takewhile

from warmturn.routing.turn import Turn

MAX_PLACES = 20_000
MAX_RETRY_AFTER_S = 60
_LEAST_RETRY_AFTER_S = 5
# Clients add jitter to what they are told, and Claude Code's own back-off reaches 40 s.
_JITTER = 1.25
_LONGEST_BACK_OFF_S = 40.0
_GRACE_S = 5.0
LONGEST_ABSENCE_S = _JITTER * MAX_RETRY_AFTER_S + _GRACE_S
_FIRST_SECONDS_A_PLACE = 2.0
# The line's pace follows about so many of those that have left its front.
_PACE_MEMORY = 16


@dataclass(slots=True, eq=False)
class Place:
    key: Hashable
    number: int
    # A session may open with several requests at once. Each is here with the time at which it came.
    turns: dict[Turn, float] = field(default_factory=dict)
    # While none is here: until when those behind wait for it, and until when it is kept.
    awaited_until_s: float = 0.0
    kept_until_s: float = 0.0


class WaitingLine:
    def __init__(self) -> None:
        self._places: OrderedDict[Hashable, Place] = OrderedDict()
        self._next_number = 0
        self._expiries: list[tuple[float, int]] = []
        self._away: dict[int, Place] = {}
        # When the front last moved, and the recent seconds and places of its moves.
        self._moved_s = 0.0
        self._recent_s = _FIRST_SECONDS_A_PLACE
        self._recent_places = 1.0

    def __len__(self) -> int:
        return len(self._places)

    @property
    def front(self) -> Place | None:
        return next(iter(self._places.values()), None)

    def get(self, key: Hashable) -> Place | None:
        return self._places.get(key)

    def present(self, now_s: float) -> list[Place]:
        """Returns the places that have a turn here, up to the first whose client is away and still awaited."""
        unblocked = takewhile(lambda place: place.turns or place.awaited_until_s <= now_s, self._places.values())
        return [place for place in unblocked if place.turns]

    def join(self, key: Hashable, turn: Turn, now_s: float) -> Place | None:
        """Returns the place that a turn takes or comes back to, or None if the line is full."""
        place = self._places.get(key)
        if place is None:
            if len(self._places) >= MAX_PLACES:
                return None
            if not self._places:
                self._moved_s = now_s
            place = Place(key, self._next_number)
            self._places[key] = place
            self._next_number += 1
        self._away.pop(place.number, None)
        place.turns[turn] = now_s
        return place

    def step_out(self, place: Place, turn: Turn, now_s: float, away_s: float, is_awaited: bool) -> None:
        """Takes a turn out, and keeps its place for a client that is expected back in `away_s`."""
        del place.turns[turn]
        place.awaited_until_s = now_s + away_s + _GRACE_S if is_awaited else now_s
        kept_s = max(_JITTER * away_s, _LONGEST_BACK_OFF_S) + _GRACE_S
        place.kept_until_s = max(place.kept_until_s, now_s + kept_s)
        if not place.turns:
            self._away[place.number] = place
            heapq.heappush(self._expiries, (place.kept_until_s, place.number))

    def remove(self, place: Place, now_s: float) -> None:
        was_front = place is self.front
        del self._places[place.key]
        self._away.pop(place.number, None)
        if was_front:
            self._note_move(self._front_number() - place.number, now_s)

    def expire(self, now_s: float) -> None:
        while self._expiries and self._expiries[0][0] <= now_s:
            _, number = heapq.heappop(self._expiries)
            place = self._away.get(number)
            if place and place.kept_until_s <= now_s:
                self.remove(place, now_s)

    def retry_after_s(self, place: Place, now_s: float) -> int:
        """Returns half of a place's expected wait, so that its client is back before it reaches the front."""
        seconds_a_place = (self._recent_s + now_s - self._moved_s) / self._recent_places
        expected_s = (place.number - self._front_number() + 1) * seconds_a_place
        return min(max(_LEAST_RETRY_AFTER_S, math.floor(expected_s / 2)), MAX_RETRY_AFTER_S)

    def _front_number(self) -> int:
        front = self.front
        return front.number if front else self._next_number

    def _note_move(self, places: int, now_s: float) -> None:
        kept = 1 - 1 / _PACE_MEMORY
        self._recent_s = kept * self._recent_s + now_s - self._moved_s
        self._recent_places = kept * self._recent_places + places
        self._moved_s = now_s
