"""Holds admitted sessions' turns, when keeping newcomers out is not enough.

Only a cold turn, which no worker has much of, is held: it would evict another's cache, and has none to lose. It waits
for *room* if the fleet is well past full and suffers from it, and for a *lane* if its prefill is long and many workers
are stalled by others. A team that has more than its share of a full fleet waits for room with its warm turns too.
"""

from collections import OrderedDict

from msgspec import Struct

from warmturn.routing.bounds import LATE_S
from warmturn.routing.pressure import Pressure
from warmturn.routing.router import Router
from warmturn.routing.turn import Turn
from warmturn.routing.working_set import own_tokens

PAUSING_PRESSURE = 1.2
PAUSING_LATE_SHARE = 0.2
# Above the pressure at which newcomers stop, so that a team gives way only to another that has come.
YIELDING_PRESSURE = 1.1
# A pause and its prefill together. Agents hang up after five minutes of silence.
LONGEST_PAUSE_S = 260.0
# For the last of that a turn needs only a lane, so that those paused together do not all stall the fleet together.
_LANE_WAIT_S = 70.0
# A conversation that has been paused then needs no room for this long, so that the pauses go round.
SLICE_S = 120.0
# Pausing a turn under this share of the typical one would free next to nothing.
_SMALL_SHARE = 0.25


class Pause(Struct, frozen=True, gc=False):
    came_s: float
    ends_s: float
    needs_room: bool
    needs_lane: bool

    def goes_on(self, now_s: float, has_room: bool, has_lane: bool) -> bool:
        if self.needs_room and not has_room and now_s < self.ends_s - _LANE_WAIT_S:
            return True
        return self.needs_lane and not has_lane and now_s < self.ends_s


class Pausing:
    def __init__(self, router: Router, pressure: Pressure) -> None:
        self.total = 0
        self._router = router
        self._pressure = pressure
        # In the order in which they came.
        self._paused: dict[Turn, Pause] = {}
        # When each conversation's slice ends, the earliest first.
        self._slices: OrderedDict[str, float] = OrderedDict()

    def __len__(self) -> int:
        return len(self._paused)

    def pause_for(self, turn: Turn, now_s: float) -> Pause | None:
        """Returns the pause that a turn must sit out, or None if it may go."""
        cold_prefill_s = self._router.latency.prefill_s(0, turn.prompt.tokens)
        must_yield = self._must_yield(turn, now_s)
        needs_room = must_yield or self._needs_room(turn, now_s)
        needs_lane = cold_prefill_s > LATE_S
        may_wait = needs_room or (needs_lane and self._pressure.bounds.free_lanes(now_s) <= 0)
        if must_yield or (may_wait and self._is_cold(turn)):
            return Pause(now_s, now_s + LONGEST_PAUSE_S - cold_prefill_s, needs_room, needs_lane)
        return None

    def add(self, turn: Turn, pause: Pause) -> None:
        self._paused[turn] = pause
        self.total += 1
        if pause.needs_room:
            # Otherwise every later turn would be paused for the same excess.
            self._pressure.working_set.discount(turn.conversation)

    def remove(self, turn: Turn, now_s: float) -> None:
        """A client that hangs up gets its slice too, or its retry would begin the wait anew."""
        if self._paused.pop(turn, None) is None:
            return
        self._slices[turn.conversation.name] = now_s + SLICE_S
        self._slices.move_to_end(turn.conversation.name)
        while next(iter(self._slices.values())) < now_s:
            self._slices.popitem(last=False)

    def longest_s(self, now_s: float) -> float:
        """Returns for how long the oldest of the paused turns has waited."""
        return next((now_s - pause.came_s for pause in self._paused.values()), 0.0)

    def in_order(self) -> list[tuple[Turn, Pause]]:
        """Returns the paused turns as they came, but with teams that are over their shares last."""
        return sorted(self._paused.items(), key=lambda paused: self._pressure.is_over_share(paused[0].team))

    def _must_yield(self, turn: Turn, now_s: float) -> bool:
        pressure = self._pressure
        if pressure.current <= YIELDING_PRESSURE:
            return False
        return pressure.is_over_share(turn.team) and not self._has_slice(turn, now_s)

    def _needs_room(self, turn: Turn, now_s: float) -> bool:
        pressure = self._pressure
        if pressure.current <= PAUSING_PRESSURE or pressure.is_within_share(turn.team):
            return False
        if not self._paused and pressure.late_share <= PAUSING_LATE_SHARE:
            return False
        is_small = own_tokens(turn) < _SMALL_SHARE * pressure.working_set.typical_tokens
        return not is_small and not self._has_slice(turn, now_s)

    def _has_slice(self, turn: Turn, now_s: float) -> bool:
        return self._slices.get(turn.conversation.name, 0.0) > now_s

    def _is_cold(self, turn: Turn) -> bool:
        return self._router.caches.look_up(turn.prompt, turn.conversation).is_cold(turn.prompt)
