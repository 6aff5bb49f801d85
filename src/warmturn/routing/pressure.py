"""How full the fleet is: pressure = working set / the lowest of the bounds' limits."""

from collections.abc import Sequence
from math import ceil, exp, inf

from warmturn.routing.bounds import LATE_S, Bound, Bounds
from warmturn.routing.cache_stretch import CacheStretch
from warmturn.routing.horizon import Horizon
from warmturn.routing.peer_gates import GateShare, PeerGates
from warmturn.routing.router import Router
from warmturn.routing.teams import Team
from warmturn.routing.turn import Turn
from warmturn.routing.working_set import WorkingSet, own_tokens

# Only streamed turns are timed. With none for a while lateness fades, or one burst would throttle the fleet for good.
_UNTIMED_S = 20.0
_FADE_S = 30.0
# Means follow about so many turns.
_MEMORY_TURNS_A_WORKER = 40
_LEAST_MEMORY_TURNS = 200
# A dip in the working set counts once it has lasted for about this share of the horizon.
_LASTING_SHARE = 1 / 3
# Only a cache that is about to bind is stretched, so that the limit does not run ahead of the evidence.
_STRETCHING_PRESSURE = 0.6
# The horizon is itself one of the pauses, and many others may be just as long.
_HORIZON_SLACK = 1.1
_UPDATE_S = 0.25


class Pressure:
    def __init__(self, router: Router) -> None:
        self.working_set = WorkingSet()
        self.horizon = Horizon()
        self.bounds = Bounds(router, self.working_set)
        self.peers = PeerGates()
        self.limits = dict.fromkeys(Bound, inf)
        self._limit = inf
        self._latency = router.latency
        self._stretch = CacheStretch()
        self._updated_s = -inf
        self._memory_turns = _LEAST_MEMORY_TURNS
        # Of this router's turns: the share that was late, and when the last was timed.
        self._own_late_share = 0.0
        self._timed_s = -inf
        # The working set's mean over time.
        self._lasting_tokens = 0.0

    # Readings. A pressure of 1 is full.

    @property
    def current(self) -> float:
        return self.working_set.tokens / self._limit

    @property
    def presumed(self) -> float:
        """The pressure with what other routers have probably let in since they last reported."""
        return (self.working_set.tokens + self.peers.presumed_tokens) / self._limit

    @property
    def lasting(self) -> float:
        """The presumed pressure without brief dips, since sessions that are silent for now will be back."""
        return (max(self.working_set.tokens, self._lasting_tokens) + self.peers.presumed_tokens) / self._limit

    @property
    def late_share(self) -> float:
        return self.peers.own_turn_share * self._own_late_share + self.peers.late_share

    @property
    def has_workers(self) -> bool:
        return self.bounds.worker_count > 0

    @property
    def binds(self) -> Bound:
        return min(self.limits, key=self.limits.__getitem__)

    def of(self, bound: Bound) -> float:
        return self.working_set.tokens / self.limits[bound]

    def demand(self, waiting_sessions: int) -> float:
        """The pressure if everyone who waits, here or at another router, were let in."""
        waiting_tokens = waiting_sessions * self.working_set.typical_tokens + self.peers.waiting_tokens
        return self.current + waiting_tokens / self._limit

    # Teams.

    def share_used(self, team: Team) -> float:
        return self.working_set.by_team.share_used(team, self._limit)

    def is_within_share(self, team: Team) -> bool:
        """Says whether other teams are present and this one has less than its share, so a full fleet is their doing."""
        return self.working_set.by_team.has_rivals(team) and self.share_used(team) < 1

    def is_over_share(self, team: Team) -> bool:
        """Says whether a team has more than its share, and is further past that than the fleet is past full."""
        return self.working_set.by_team.has_rivals(team) and self.share_used(team) > max(1, self.current)

    # Other routers.

    def own_share(self, waiting_sessions: int) -> GateShare:
        return GateShare(
            tokens_by_team=self.working_set.own_by_team(),
            running_tokens=self.working_set.own_running_tokens,
            waiting_tokens=waiting_sessions * self.working_set.typical_tokens,
            recent_turns=self.peers.own_recent_turns,
            late_share=self._own_late_share,
        )

    def set_peers(self, shares: Sequence[GateShare]) -> None:
        by_team = [each for share in shares for each in share.tokens_by_team]
        running_tokens = sum(share.running_tokens for share in shares)
        self.working_set.set_peers_part(by_team, running_tokens)
        self.peers.set_shares(shares)

    # Events.

    def note_start(self, turn: Turn, came_s: float, now_s: float, is_newcomer: bool) -> None:
        self.peers.note_own_turn()
        # The horizon would await a side call's follow-up, which never comes.
        if not turn.is_side_call:
            self._note_pause(turn, came_s, now_s)
        tokens = self.working_set.start(turn, will_grow=self.horizon.do_sessions_go_on)
        if is_newcomer:
            self._lasting_tokens += tokens
            self.peers.note_own_newcomer(tokens)
        self.bounds.sample(self._memory_turns)

    def note_end(self, turn: Turn, now_s: float) -> None:
        self.working_set.end(turn, now_s)
        if turn.queued_s is not None:
            is_late = turn.queued_s > LATE_S
            self._own_late_share += (is_late - self._own_late_share) / self._memory_turns
            self._timed_s = now_s
        self._stretch.note_end(turn, is_needed=self.of(Bound.CACHE) > _STRETCHING_PRESSURE)

    def update(self, now_s: float) -> None:
        self.working_set.expire(now_s - self.horizon.seconds)
        elapsed_s = now_s - self._updated_s
        if elapsed_s < _UPDATE_S:
            return
        self._updated_s = now_s
        self._advance_means(elapsed_s, now_s)
        self.bounds.survey_workers()
        fleet_memory_turns = max(_LEAST_MEMORY_TURNS, _MEMORY_TURNS_A_WORKER * self.bounds.worker_count)
        self._memory_turns = ceil(self.peers.own_turn_share * fleet_memory_turns)
        self._update_limits(now_s)

    def _note_pause(self, turn: Turn, came_s: float, now_s: float) -> None:
        answered_s = (turn.parent or turn.conversation).answered_s
        pause_s = None if answered_s is None else came_s - answered_s
        cold_prefill_s = self._latency.prefill_s(turn.conversation.opening_tokens, own_tokens(turn))
        # This turn stands for the other routers' turns too, which take the same workers' time.
        self.horizon.note_turn(pause_s, cold_prefill_s / self.peers.own_turn_share, now_s, self.bounds.worker_count)
        if pause_s is not None:
            self._stretch.note_follow_up(turn, is_within_horizon=pause_s < _HORIZON_SLACK * self.horizon.seconds)

    def _advance_means(self, elapsed_s: float, now_s: float) -> None:
        self.peers.advance(elapsed_s)
        untimed_s = min(elapsed_s, now_s - self._timed_s - _UNTIMED_S)
        if untimed_s > 0:
            self._own_late_share *= exp(-untimed_s / _FADE_S)
        memory_s = _LASTING_SHARE * self.horizon.seconds
        kept = exp(-elapsed_s / memory_s) if memory_s > 0 else 0.0
        self._lasting_tokens = kept * self._lasting_tokens + (1 - kept) * self.working_set.tokens

    def _update_limits(self, now_s: float) -> None:
        compute_limit = self.bounds.compute_limit(self.late_share)
        if not self.horizon.do_sessions_go_on:
            compute_limit = max(compute_limit, self.bounds.backlog_limit(now_s))
        self.limits = {
            Bound.CACHE: self.bounds.cache_limit(self.late_share, self._stretch.factor),
            Bound.DEVICE: self.bounds.device_limit(),
            Bound.COMPUTE: compute_limit,
        }
        self._limit = min(self.limits.values())
