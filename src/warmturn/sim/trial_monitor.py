"""Judging a trial of `plan` as it goes, so that one which is lost ends early."""

from collections import Counter, deque

from warmturn.measure.records import Record
from warmturn.measure.settings import TargetSettings
from warmturn.measure.summary import is_good
from warmturn.measure.workload import Workload
from warmturn.sim.fleet import FleetModel
from warmturn.sim.simulation import Simulation

# This share of a trial's sessions may wait at the gate. Without this limit, a gate could raise capacity by refusing.
MOST_WAITED_SHARE = 0.05
# A long prefill may wait so long for a lane, as it would in a worker's queue. That costs attainment, and sheds no load.
_LONGEST_QUEUE_S = 15.0
# With fewer turns, the other figures of a trial that is lost by its waits would be noise.
_LEAST_JUDGED_TURNS = 300


def is_held_back(record: Record) -> bool:
    if record.is_newcomer or record.retries or record.gave_up:
        return record.has_waited
    return (record.waited_s or 0) > _LONGEST_QUEUE_S


class _TrialLostError(Exception):
    """Nothing that follows could make the trial pass."""


class TrialMonitor:
    def __init__(
        self, fleet: FleetModel, workload: Workload, targets: TargetSettings, attainment: float, collapse_turns: int
    ) -> None:
        self.simulation = Simulation(fleet, workload, self._add)
        self.simulation.on_wait = self._note_bound
        self.records: list[Record] = []
        self.missed: list[Record] = []
        self.has_collapsed = False
        self.is_lost = False
        self._schedule = self.simulation.schedule
        self._targets = targets
        self._most_misses = (1 - attainment) * len(workload.trace.requests)
        self._most_recent_misses = (1 - attainment / 2) * collapse_turns
        self._most_waiters = MOST_WAITED_SHARE * len(self._schedule.templates)
        self._collapse_turns = collapse_turns
        # The places in `records` of the misses among the last `collapse_turns`.
        self._recent_misses: deque[int] = deque()
        # Sessions, each with its sub-agents.
        self._sessions: set[str] = set()
        self._waiters: set[str] = set()
        self._bounds = Counter[str]()

    def run(self) -> None:
        try:
            self.simulation.run()
        except _TrialLostError:
            self.is_lost = True

    @property
    def recent_attainment(self) -> float:
        return 1 - len(self._recent_misses) / min(self._collapse_turns, len(self.records))

    @property
    def waited_share(self) -> float:
        """The share of the measured sessions that waited, with those given up or left out before that time."""
        given_up = {family.template.root_session for family in self._schedule.given_up}
        left_out = self._schedule.sessions_left_out
        sessions = len(self._sessions | given_up) + left_out
        if self.is_lost:
            # Many of those that were let in have had no time to show.
            sessions = max(sessions, sum(template.is_under_way for template in self._schedule.templates))
        return (len(self._waiters | given_up) + left_out) / max(sessions, 1)

    @property
    def gate_bound(self) -> str | None:
        """What the gate named most often as it held a turn."""
        return self._bounds.most_common(1)[0][0] if self._bounds else None

    def _note_bound(self) -> None:
        gate = self.simulation.gateway.gate
        assert gate is not None
        self._bounds[gate.report(self.simulation.events.now_s).binds.value] += 1

    def _add(self, record: Record) -> None:
        self.records.append(record)
        self._sessions.add(record.root_session_id)
        if is_held_back(record):
            self._waiters.add(record.root_session_id)
        if not is_good(record, self._targets):
            self._note_miss(record)
        waiters = len(self._waiters) + self._schedule.sessions_left_out
        if waiters > self._most_waiters and len(self.records) >= _LEAST_JUDGED_TURNS:
            raise _TrialLostError

    def _note_miss(self, record: Record) -> None:
        self.missed.append(record)
        self._recent_misses.append(len(self.records))
        while self._recent_misses[0] <= len(self.records) - self._collapse_turns:
            self._recent_misses.popleft()
        self.has_collapsed = len(self._recent_misses) > self._most_recent_misses
        if self.has_collapsed or len(self.missed) > self._most_misses:
            raise _TrialLostError
