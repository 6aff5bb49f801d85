"""Which turns go now, which wait, and which are refused. Like the router, it has no I/O and no clock.

A driver reports each turn's life in this order, and routes it only once it goes:

    Router.identify → arrive → [decide] → Router.reserve … Router.release → leave → Router.finish

The rules:

- A *newcomer* is a session that has not been let in yet. It goes at once while the fleet has room, and otherwise takes
  a place in its team's line. `pressure` says how full the fleet is.
- A newcomer that has been held for `HOLD_S` is refused with a time to retry, and keeps its place meanwhile.
- A session that has been let in is *working*. Its turns pass the lines, and only `pausing` can hold them.
"""

from collections import OrderedDict, defaultdict, deque
from collections.abc import Iterator, Sequence
from enum import Enum, auto

from msgspec import Struct

from warmturn.routing.bounds import Bound
from warmturn.routing.conversation import Conversation
from warmturn.routing.pausing import Pausing
from warmturn.routing.peer_gates import GateShare
from warmturn.routing.pressure import Pressure
from warmturn.routing.router import Router
from warmturn.routing.teams import EVERYONE, Team
from warmturn.routing.turn import Turn
from warmturn.routing.waiting_line import LONGEST_ABSENCE_S, MAX_RETRY_AFTER_S, Place, WaitingLine

# Under the minute after which proxies usually cut a silent request.
HOLD_S = 45.0
MAX_ADMITTED = 100_000
_TICK_S = 0.25
# A line forms only past one of these, so that a brief peak makes nobody wait.
_CLOSING_PRESSURE = 1.05
_CLOSING_PAUSE_S = 15.0
# Under this, newcomers may pass one that was refused, has not come back, and is no longer awaited.
_PASSING_PRESSURE = 0.8
# A team past its share gets room only under this, since a full fleet is slow for the others too.
_BORROWING_PRESSURE = 0.9


class Patience(Enum):
    """What becomes of a turn that may not go at once."""

    WAITS = auto()
    # The driver has little room to hold it. A newcomer is refused, and keeps its place.
    RETRIES = auto()
    # The client will not wait. It is refused, and gets no place.
    LEAVES = auto()


class Verdict(Struct, frozen=True, gc=False):
    turn: Turn
    # For how long this request was held.
    waited_s: float = 0.0
    # None if the turn goes. Otherwise it is refused, and may be sent again after this long.
    retry_after_s: int | None = None


class GateReport(Struct, frozen=True, kw_only=True):
    waiting: int
    paused: int
    refused_total: int
    paused_total: int
    binds: Bound
    # 1 is full.
    pressures: dict[Bound, float]
    # How many fleets like this one would serve everyone who is working, paused or waiting, at any router.
    demand: float


class Gate:
    def __init__(self, router: Router) -> None:
        # When `decide` is to be called. None while nothing is held.
        self.next_decision_s: float | None = None
        self._pressure = Pressure(router)
        self._pausing = Pausing(router, self._pressure)
        # One for each team, by its name.
        self._lines: defaultdict[str, WaitingLine] = defaultdict(WaitingLine)
        # The newcomers that are here, the longest held first.
        self._held: dict[Turn, Place] = {}
        # The names of the sessions that have been let in, the least recently heard first.
        self._admitted: OrderedDict[str, None] = OrderedDict()
        self._refused_total = 0

    def arrive(
        self,
        turn: Turn,
        now_s: float,
        parent_session: str | None = None,
        patience: Patience = Patience.WAITS,
        team: Team = EVERYONE,
    ) -> Verdict | None:
        """Returns the verdict on a new turn, or None if the turn is held until `decide` gives one."""
        turn.team = team
        self._pressure.update(now_s)
        if self._is_working(turn, parent_session):
            verdict = self._receive_working(turn, now_s, patience)
        else:
            verdict = self._receive_newcomer(turn, now_s, patience)
        if verdict is None and self.next_decision_s is None:
            self.next_decision_s = now_s + _TICK_S
        return verdict

    def decide(self, now_s: float) -> list[Verdict]:
        """Returns the verdicts on the held turns that now go or are refused."""
        self._pressure.update(now_s)
        self._expire_places(now_s)
        verdicts = [*self._resume_paused(now_s), *self._admit_from_lines(now_s), *self._refuse_overdue(now_s)]
        self.next_decision_s = now_s + _TICK_S if self._held or self._pausing else None
        return verdicts

    def leave(self, turn: Turn, now_s: float) -> None:
        """Call it once for every turn that has arrived, whether that went, was refused or is still held."""
        if place := self._held.pop(turn, None):
            self._line_of(turn).step_out(place, turn, now_s, away_s=0, is_awaited=False)
        self._pausing.remove(turn, now_s)
        self._pressure.note_end(turn, now_s)

    def report(self, now_s: float) -> GateReport:
        pressure = self._pressure
        pressure.update(now_s)
        self._expire_places(now_s)
        waiting = self._count_waiting()
        return GateReport(
            waiting=waiting,
            paused=len(self._pausing),
            refused_total=self._refused_total,
            paused_total=self._pausing.total,
            binds=pressure.binds,
            pressures={bound: pressure.of(bound) for bound in Bound},
            demand=pressure.demand(waiting + len(self._pausing)),
        )

    def held_turns(self) -> Iterator[tuple[Turn, float, bool]]:
        """Yields each held turn, the time at which it came, and whether it is paused or a newcomer."""
        for turn, place in self._held.items():
            yield turn, place.turns[turn], False
        for turn, pause in self._pausing.in_order():
            yield turn, pause.came_s, True

    # Other routers.

    def own_share(self, now_s: float) -> GateShare:
        self._pressure.update(now_s)
        self._expire_places(now_s)
        return self._pressure.own_share(self._count_waiting() + len(self._pausing))

    def set_peers(self, shares: Sequence[GateShare]) -> None:
        self._pressure.set_peers(shares)

    def note_adopted(self, conversation: Conversation) -> None:
        """Another router has served this conversation, and counts its tokens from now on."""
        self._pressure.working_set.discount(conversation)
        if conversation.session.name:
            self._admit(conversation.session.name)

    # Sessions that are working.

    def _is_working(self, turn: Turn, parent_session: str | None) -> bool:
        session = turn.conversation.session
        if session.name in self._admitted or parent_session in self._admitted:
            return True
        # A session with no id is known by its history, and one from before the router's start by its worker's word.
        return session.worker is not None or turn.parent is not None

    def _receive_working(self, turn: Turn, now_s: float, patience: Patience) -> Verdict | None:
        pause = self._pausing.pause_for(turn, now_s)
        if pause is None:
            return self._let_go(turn, now_s, now_s)
        if patience is Patience.LEAVES:
            return self._turn_away(turn)
        self._pausing.add(turn, pause)
        return None

    def _resume_paused(self, now_s: float) -> Iterator[Verdict]:
        free_lanes = self._pressure.bounds.free_lanes(now_s) if self._pausing else 0
        for turn, pause in self._pausing.in_order():
            if pause.goes_on(now_s, has_room=self._pressure.current < 1, has_lane=free_lanes > 0):
                continue
            free_lanes -= pause.needs_lane
            self._pausing.remove(turn, now_s)
            yield self._let_go(turn, pause.came_s, now_s)

    # Newcomers.

    def _receive_newcomer(self, turn: Turn, now_s: float, patience: Patience) -> Verdict | None:
        self._expire_places(now_s)
        key = turn.conversation.session.name or turn.prompt_id
        line = self._line_of(turn)
        place = line.get(key)
        if self._is_next(turn, place, patience, now_s):
            if place:
                line.remove(place, now_s)
            return self._let_go(turn, now_s, now_s, is_newcomer=True)
        place = None if patience is Patience.LEAVES else line.join(key, turn, now_s)
        if place is None:
            return self._turn_away(turn)
        self._held[turn] = place
        if patience is Patience.RETRIES:
            # The driver may be just as full at the retry. Keeping room for each such client would idle the fleet.
            return self._refuse(turn, now_s, is_awaited=False)
        return None

    def _is_next(self, turn: Turn, place: Place | None, patience: Patience, now_s: float) -> bool:
        """Says whether a newcomer that has just come may go at once. `place` is one that it has kept in the line."""
        front = self._line_of(turn).front
        if not any(self._lines.values()) and self._is_open(now_s):
            return True
        if front is None:
            return self._pressure.is_within_share(turn.team)
        if place is front:
            return not front.turns and self._has_room_for(turn.team)
        return patience is not Patience.WAITS and not self._held and self._has_room(_PASSING_PRESSURE)

    def _is_open(self, now_s: float) -> bool:
        if self._pressure.peers.waiting_tokens:
            # Otherwise newcomers here would pass those who wait at another router.
            return self._has_room()
        return self._pressure.presumed < _CLOSING_PRESSURE and self._pausing.longest_s(now_s) < _CLOSING_PAUSE_S

    def _has_room(self, under: float = 1.0) -> bool:
        return self._pressure.has_workers and not self._pausing and self._pressure.lasting < under

    def _has_room_for(self, team: Team) -> bool:
        if self._pressure.is_within_share(team):
            return self._pressure.has_workers
        return self._has_room(_BORROWING_PRESSURE if self._pressure.is_over_share(team) else 1.0)

    def _admit_from_lines(self, now_s: float) -> Iterator[Verdict]:
        """Each room goes to the team that has least of its share."""
        teams = {turn.team.name: turn.team for turn in self._held}.values()
        present = {team: deque(self._lines[team.name].present(now_s)) for team in teams if self._has_room_for(team)}
        while present:
            team = min(present, key=self._pressure.share_used)
            line = self._lines[team.name]
            place = present[team].popleft() if present[team] else None
            has_room = self._has_room_for(team) if place is line.front else self._has_room(_PASSING_PRESSURE)
            if place is None or not has_room:
                del present[team]
                continue
            line.remove(place, now_s)
            for turn, came_s in place.turns.items():
                del self._held[turn]
                yield self._let_go(turn, came_s, now_s, is_newcomer=True)

    def _line_of(self, turn: Turn) -> WaitingLine:
        return self._lines[turn.team.name]

    def _count_waiting(self) -> int:
        return sum(map(len, self._lines.values()))

    def _expire_places(self, now_s: float) -> None:
        for line in self._lines.values():
            line.expire(now_s)

    def _refuse_overdue(self, now_s: float) -> Iterator[Verdict]:
        # With room, the line waits only for a client that is away. To refuse the rest would send them away too.
        hold_s = HOLD_S + LONGEST_ABSENCE_S if self._has_room() else HOLD_S
        while self._held:
            turn, place = next(iter(self._held.items()))
            if now_s - place.turns[turn] < hold_s:
                return
            # Room that only single requests take is soon free again, so none is kept idle for one of them.
            yield self._refuse(turn, now_s, is_awaited=self._pressure.horizon.do_sessions_go_on)

    # Verdicts.

    def _let_go(self, turn: Turn, came_s: float, now_s: float, is_newcomer: bool = False) -> Verdict:
        session = turn.conversation.session.name
        # With no worker up, the turn goes only to get its error, so its session has not been let in.
        if session and self._pressure.has_workers:
            self._admit(session)
        self._pressure.note_start(turn, came_s, now_s, is_newcomer)
        return Verdict(turn, now_s - came_s)

    def _admit(self, session: str) -> None:
        self._admitted[session] = None
        self._admitted.move_to_end(session)
        if len(self._admitted) > MAX_ADMITTED:
            self._admitted.popitem(last=False)

    def _refuse(self, turn: Turn, now_s: float, is_awaited: bool) -> Verdict:
        """Refuses a held newcomer, which keeps its place in the line."""
        place = self._held.pop(turn)
        waited_s = now_s - place.turns[turn]
        line = self._line_of(turn)
        retry_after_s = line.retry_after_s(place, now_s)
        line.step_out(place, turn, now_s, retry_after_s, is_awaited)
        self._refused_total += 1
        return Verdict(turn, waited_s, retry_after_s)

    def _turn_away(self, turn: Turn) -> Verdict:
        """Refuses a turn that gets no place in a line."""
        self._refused_total += 1
        return Verdict(turn, 0.0, MAX_RETRY_AFTER_S)
