"""How full the fleet is. Each thing that can bind sets a limit on the working set, and pressure is the share used.

- The *cache* must hold the working set, on all its tiers.
- The *device* must hold the turns in flight, with room for their peaks.
- *Compute* binds when many turns queue for their first token.

The last two limits are found by feedback: the recent working set, scaled by how far the fleet was from a mark.
Single requests bring no later work, so for them compute binds only while the workers have prefills in hand.

With several routers, each counts the others' tokens too, so all see the pressure of the whole fleet.
"""

from collections.abc import Sequence
from enum import StrEnum
from math import ceil, exp, inf, sqrt

from msgspec import Struct

from warmturn.routing.cache_stretch import CacheStretch
from warmturn.routing.horizon import Horizon
from warmturn.routing.model import State, WorkerSpec
from warmturn.routing.router import Router
from warmturn.routing.teams import Team
from warmturn.routing.turn import Turn
from warmturn.routing.working_set import WorkingSet, own_tokens

# The share of the devices that turns in flight may take on average.
DEVICE_MARK = 0.64
# A turn is late if it queued for longer than this, and so many may be.
LATE_S = 2.0
LATE_MARK = 0.12
_LEAST_LATE_SHARE = 1e-6
# Queues grow much faster than load, so a fleet past that mark need shed only a little.
_LATE_POWER = 1 / 4
# With no turn timed for a while, lateness fades, or one burst would throttle all that is not streamed for good.
_UNTIMED_S = 20.0
_FADE_S = 30.0
# Fewer would leave workers idle, whatever made turns late.
_LEAST_TURNS_A_WORKER = 2
# Enough to keep a worker busy until the gate decides again. More would only move the line into the workers.
BACKLOG_S = 1.0
# How much more than its cache a fleet may take while no turn is late, and the lateness at which that is gone.
_CALM_SLACK = 0.1
_CALM_LATE_SHARE = 0.06
# The means follow about so many turns.
_MEMORY_A_WORKER = 40
_LEAST_MEMORY = 200
# The other workers are kept for turns that have their cache.
_LONG_PREFILL_SHARE = 0.5
# A dip in the working set counts once it has lasted for about this share of the horizon.
_LASTING_SHARE = 1 / 3
# Only a cache that is about to bind is stretched, so that the limit does not run ahead of the evidence.
_STRETCHING_PRESSURE = 0.6
# The horizon is itself one of the pauses, and many others may be just as long.
_HORIZON_SLACK = 1.1
_SURVEY_S = 0.25
# A router's share of the turns is taken over about this long.
_SHARE_MEMORY_S = 60.0


class Bound(StrEnum):
    CACHE = "cache"
    DEVICE = "device"
    COMPUTE = "compute"


class GateShare(Struct, frozen=True, kw_only=True):
    """One router's part in how full the fleet is."""

    tokens_by_team: list[tuple[Team, int]]
    running_tokens: int
    # Of the sessions that it holds or that have a place in its lines.
    waiting_tokens: float
    recent_turns: float
    late_share: float


class Pressure:
    def __init__(self, router: Router) -> None:
        self.working_set = WorkingSet()
        self.horizon = Horizon()
        self.limits = dict.fromkeys(Bound, inf)
        self._own_late_share = 0.0
        self._router = router
        self._limit = inf
        self._stretch = CacheStretch()
        self._surveyed_s = self._timed_s = -inf
        # Of the workers that are up.
        self._worker_count = 0
        self._device_tokens = 0
        self._prefilling_names: list[str] = []
        # Means over recent turns. They are for one worker, so that the limits follow a change of workers at once.
        self._turns = 0
        self._memory = _LEAST_MEMORY
        self._mean_tokens = 0.0
        self._mean_device_share = 0.0
        # The working set's mean over time.
        self._lasting_tokens = 0.0
        self._recent_turns = 0.0
        # Of the other routers: how many they are, and the sums over them, with lateness weighted by their turns.
        self.peers_waiting_tokens = 0.0
        self._peer_count = 0
        self._peers_late_share = 0.0
        # This router's share of the fleet's turns.
        self._own_share = 1.0
        # They see the same room, so until they next report, each is taken to have let in as much as this one.
        self._presumed_tokens = 0

    @property
    def late_share(self) -> float:
        return self._own_share * self._own_late_share + self._peers_late_share

    @property
    def current(self) -> float:
        """1 is full."""
        return self.working_set.tokens / self._limit

    @property
    def presumed(self) -> float:
        return (self.working_set.tokens + self._presumed_tokens) / self._limit

    @property
    def lasting(self) -> float:
        """A dip does not count, since those who are silent for now will be back."""
        return (max(self.working_set.tokens, self._lasting_tokens) + self._presumed_tokens) / self._limit

    @property
    def has_workers(self) -> bool:
        return self._worker_count > 0

    @property
    def binds(self) -> Bound:
        return min(self.limits, key=self.limits.__getitem__)

    def of(self, bound: Bound) -> float:
        return self.working_set.tokens / self.limits[bound]

    def with_more(self, sessions: int) -> float:
        return self.current + (sessions * self.working_set.typical_tokens + self.peers_waiting_tokens) / self._limit

    def own_share(self, waiting_sessions: int) -> GateShare:
        return GateShare(
            tokens_by_team=self.working_set.own_by_team(),
            running_tokens=self.working_set.own_running_tokens,
            waiting_tokens=waiting_sessions * self.working_set.typical_tokens,
            recent_turns=self._recent_turns,
            late_share=self._own_late_share,
        )

    def set_peers(self, shares: Sequence[GateShare]) -> None:
        by_team = [each for share in shares for each in share.tokens_by_team]
        self.working_set.set_peers_part(by_team, sum(share.running_tokens for share in shares))
        self.peers_waiting_tokens = sum(share.waiting_tokens for share in shares)
        self._peer_count = len(shares)
        self._presumed_tokens = 0
        # With one turn more each, routers that have had none have equal shares.
        all_turns = self._recent_turns + 1 + sum(share.recent_turns + 1 for share in shares)
        self._own_share = (self._recent_turns + 1) / all_turns
        self._peers_late_share = sum((share.recent_turns + 1) * share.late_share for share in shares) / all_turns

    def share_used(self, team: Team) -> float:
        return self.working_set.by_team.share_used(team, self._limit)

    def is_within_share(self, team: Team) -> bool:
        """Only beside other teams. If the fleet is full, it is then another's doing."""
        return self.working_set.by_team.has_rivals(team) and self.share_used(team) < 1

    def is_over_share(self, team: Team) -> bool:
        """It has more than is due to it, and is further past that than the others are."""
        return self.working_set.by_team.has_rivals(team) and self.share_used(team) > max(1, self.current)

    def free_lanes(self, now_s: float) -> int:
        """How many more long prefills may begin now."""
        if not self._prefilling_names:
            return 1
        loads = [load for name in self._prefilling_names if (load := self._router.loads.get(name))]
        stalled = sum(load.prefills_end_s - now_s > LATE_S for load in loads)
        idle = sum(not load.requests for load in loads)
        return max(ceil(_LONG_PREFILL_SHARE * len(loads)) - stalled, idle)

    def note_start(self, turn: Turn, came_s: float, now_s: float, is_newcomer: bool) -> None:
        answered_s = (turn.parent or turn.conversation).answered_s
        pause_s = None if answered_s is None else came_s - answered_s
        cold_prefill_s = self._router.latency.prefill_s(turn.conversation.opening_tokens, own_tokens(turn))
        self._recent_turns += 1
        # It stands for the other routers' turns too, which take the same workers' time.
        self.horizon.note_turn(pause_s, cold_prefill_s / self._own_share, now_s, self._worker_count)
        if pause_s is not None:
            self._stretch.note_follow_up(turn, is_within_horizon=pause_s < _HORIZON_SLACK * self.horizon.seconds)
        working_set = self.working_set
        tokens = working_set.start(turn, will_grow=self.horizon.do_sessions_go_on)
        if is_newcomer:
            self._lasting_tokens += tokens
            self._presumed_tokens += self._peer_count * tokens
        if self.has_workers:
            self._turns = min(self._turns + 1, self._memory)
            device_share = working_set.running_tokens / (self._device_tokens or inf)
            self._mean_device_share += (device_share - self._mean_device_share) / self._turns
            self._mean_tokens += (working_set.tokens / self._worker_count - self._mean_tokens) / self._turns

    def note_end(self, turn: Turn, now_s: float) -> None:
        self.working_set.end(turn, now_s)
        if turn.queued_s is not None:
            self._own_late_share += ((turn.queued_s > LATE_S) - self._own_late_share) / self._memory
            self._timed_s = now_s
        self._stretch.note_end(turn, is_needed=self.of(Bound.CACHE) > _STRETCHING_PRESSURE)

    def update(self, now_s: float) -> None:
        horizon_s = self.horizon.seconds
        self.working_set.expire(now_s - horizon_s)
        elapsed_s = now_s - self._surveyed_s
        if elapsed_s < _SURVEY_S:
            return
        self._surveyed_s = now_s
        untimed_s = min(elapsed_s, now_s - self._timed_s - _UNTIMED_S)
        if untimed_s > 0:
            self._own_late_share *= exp(-untimed_s / _FADE_S)
        self._recent_turns *= exp(-elapsed_s / _SHARE_MEMORY_S)
        kept = exp(-elapsed_s / (_LASTING_SHARE * horizon_s)) if horizon_s > 0 else 0.0
        self._lasting_tokens = kept * self._lasting_tokens + (1 - kept) * self.working_set.tokens
        self._survey(now_s)

    def _survey(self, now_s: float) -> None:
        workers = self._router.workers
        up = [spec for name, spec in workers.specs.items() if workers.states[name] is State.UP]
        answering = [spec for spec in up if not workers.only_prefills(spec)]
        self._prefilling_names = [spec.name for spec in up if workers.only_prefills(spec)]
        self._prefilling_names = self._prefilling_names or [spec.name for spec in answering]
        self._worker_count = len(up)
        self._memory = ceil(self._own_share * max(_LEAST_MEMORY, _MEMORY_A_WORKER * len(up)))
        # Where a decode worker keeps no cache, its size is not known, and histories are with the prefill workers.
        keep_caches = all(spec.capacity_tokens for spec in answering)
        self._device_tokens = sum(spec.capacity_tokens for spec in answering) if keep_caches else 0
        self.limits[Bound.CACHE] = self._cache_limit(answering if keep_caches else up)
        self.limits[Bound.DEVICE] = self._device_limit()
        self.limits[Bound.COMPUTE] = self._compute_limit()
        if not self.horizon.do_sessions_go_on:
            self.limits[Bound.COMPUTE] = max(self.limits[Bound.COMPUTE], self._backlog_limit(now_s))
        self._limit = min(self.limits.values())

    def _cache_limit(self, specs: list[WorkerSpec]) -> float:
        # A conversation is on one worker, so each has on average half of one in room that nothing fits.
        unused_tokens = self.working_set.typical_tokens / 2
        sizes = (spec.any_tier_capacity_tokens for spec in specs)
        slack = _CALM_SLACK * max(0.0, 1 - self.late_share / _CALM_LATE_SHARE)
        return (1 + slack) * self._stretch.factor * sum(max(size - unused_tokens, size / 2) for size in sizes) or inf

    def _device_limit(self) -> float:
        if not self._mean_device_share or not self._device_tokens:
            return inf
        # Turns in flight grow faster than the working set, since each then runs for longer.
        scale = sqrt(DEVICE_MARK / self._mean_device_share)
        return max(scale * self._mean_tokens * self._worker_count, self._device_tokens)

    def _compute_limit(self) -> float:
        if self.late_share < _LEAST_LATE_SHARE or not self.has_workers:
            return inf
        headroom = LATE_MARK / self.late_share
        scale = max(headroom, headroom**_LATE_POWER)
        least_tokens = _LEAST_TURNS_A_WORKER * self.working_set.typical_tokens
        return max(scale * self._mean_tokens, least_tokens, 1.0) * self._worker_count

    def _backlog_limit(self, now_s: float) -> float:
        """What is in flight, and as much more as gives each worker its backlog."""
        latency = self._router.latency
        typical_tokens = self.working_set.typical_tokens
        if not self._prefilling_names:
            return inf
        loads = [self._router.loads[name] for name in self._prefilling_names]
        spares_s = [BACKLOG_S - max(0.0, load.prefills_end_s - now_s) for load in loads]
        # One worker's long prefill takes nothing from the others.
        spare_s = sum(max(0.0, each) for each in spares_s) or sum(spares_s)
        spare_tokens = spare_s * typical_tokens / latency.prefill_s(0, round(typical_tokens))
        return self.working_set.tokens + spare_tokens
