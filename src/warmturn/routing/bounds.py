"""What can bind a fleet. Each sets a limit, in tokens, on the working set.

- The *cache* must hold the working set, on all its tiers.
- The *device* must hold the turns in flight, with room for their peaks.
- *Compute* binds when many turns queue for their first token.

The last two limits are found by feedback: the recent working set, scaled by how far the fleet was from a mark.
Single requests bring no later work, so for them compute binds only while the workers have prefills in hand.
"""

from enum import StrEnum
from math import ceil, inf, sqrt

from warmturn.routing.model import State, WorkerSpec
from warmturn.routing.router import Router
from warmturn.routing.working_set import WorkingSet

# The share of the devices that turns in flight may take on average.
DEVICE_MARK = 0.64
# A turn is late if it queued for longer than this, and this share of turns may be.
LATE_S = 2.0
LATE_MARK = 0.12
_LEAST_LATE_SHARE = 1e-6
# Queues grow much faster than load, so a fleet past that mark need shed only a little.
_LATE_POWER = 1 / 4
# The compute limit leaves each worker so many typical turns. Fewer would idle it, whatever made turns late.
_LEAST_TURNS_A_WORKER = 2
# Enough to keep a worker busy until the gate decides again. More would only move the line into the workers.
BACKLOG_S = 1.0
# How much more than its cache a fleet may take while no turn is late, and the lateness at which that is gone.
_CALM_SLACK = 0.1
_CALM_LATE_SHARE = 0.06
# Long prefills may take this share of the workers. The others are kept for turns that have their cache.
_LONG_PREFILL_SHARE = 0.5


class Bound(StrEnum):
    CACHE = "cache"
    DEVICE = "device"
    COMPUTE = "compute"


class Bounds:
    def __init__(self, router: Router, working_set: WorkingSet) -> None:
        self._router = router
        self._working_set = working_set
        # Of the workers that were up at the last survey.
        self.worker_count = 0
        self._device_tokens = 0
        self._cache_sizes: list[int] = []
        self._prefilling_names: list[str] = []
        # Means over recent turns. They are for one worker, so that the limits follow a change of workers at once.
        self._sampled_turns = 0
        self._mean_tokens = 0.0
        self._mean_device_share = 0.0

    def survey_workers(self) -> None:
        workers = self._router.workers
        up = [spec for name, spec in workers.specs.items() if workers.states[name] is State.UP]
        answering = [spec for spec in up if not workers.only_prefills(spec)]
        only_prefilling = [spec for spec in up if workers.only_prefills(spec)]
        self.worker_count = len(up)
        self._prefilling_names = [spec.name for spec in only_prefilling or answering]
        if all(spec.capacity_tokens for spec in answering):
            self._device_tokens = sum(spec.capacity_tokens for spec in answering)
            self._cache_sizes = _largest_tiers(answering)
        else:
            # A decode worker that keeps no cache states no size, and histories are with the prefill workers.
            self._device_tokens = 0
            self._cache_sizes = _largest_tiers(up)

    def sample(self, memory_turns: int) -> None:
        """Updates the means as a turn starts. They follow about the last `memory_turns` turns."""
        if not self.worker_count:
            return
        self._sampled_turns = min(self._sampled_turns + 1, memory_turns)
        device_share = self._working_set.running_tokens / (self._device_tokens or inf)
        tokens_a_worker = self._working_set.tokens / self.worker_count
        self._mean_device_share += (device_share - self._mean_device_share) / self._sampled_turns
        self._mean_tokens += (tokens_a_worker - self._mean_tokens) / self._sampled_turns

    def cache_limit(self, late_share: float, stretch: float) -> float:
        # A conversation cannot be split over workers, so each worker wastes on average the room of half of one.
        unused_tokens = self._working_set.typical_tokens / 2
        usable_tokens = sum(max(size - unused_tokens, size / 2) for size in self._cache_sizes)
        slack = _CALM_SLACK * max(0.0, 1 - late_share / _CALM_LATE_SHARE)
        # Workers that state no size set no limit.
        return (1 + slack) * stretch * usable_tokens or inf

    def device_limit(self) -> float:
        if not self._mean_device_share or not self._device_tokens:
            return inf
        # Turns in flight grow faster than the working set, since each then runs for longer.
        scale = sqrt(DEVICE_MARK / self._mean_device_share)
        return max(scale * self._mean_tokens * self.worker_count, self._device_tokens)

    def compute_limit(self, late_share: float) -> float:
        if late_share < _LEAST_LATE_SHARE or not self.worker_count:
            return inf
        headroom = LATE_MARK / late_share
        scale = max(headroom, headroom**_LATE_POWER)
        least_tokens = _LEAST_TURNS_A_WORKER * self._working_set.typical_tokens
        return max(scale * self._mean_tokens, least_tokens, 1.0) * self.worker_count

    def backlog_limit(self, now_s: float) -> float:
        """Returns the working set, plus the tokens that would give each worker `BACKLOG_S` of queued prefills."""
        if not self._prefilling_names:
            return inf
        loads = [self._router.loads[name] for name in self._prefilling_names]
        spares_s = [BACKLOG_S - max(0.0, load.prefills_end_s - now_s) for load in loads]
        # One worker's long prefill takes nothing from the others.
        spare_s = sum(max(0.0, each) for each in spares_s) or sum(spares_s)
        typical_tokens = self._working_set.typical_tokens
        spare_tokens = spare_s * typical_tokens / self._router.latency.prefill_s(0, round(typical_tokens))
        return self._working_set.tokens + spare_tokens

    def free_lanes(self, now_s: float) -> int:
        """Returns how many more long prefills may begin now. A lane is a worker that one of them may stall."""
        if not self._prefilling_names:
            return 1
        loads = [load for name in self._prefilling_names if (load := self._router.loads.get(name))]
        stalled = sum(load.prefills_end_s - now_s > LATE_S for load in loads)
        idle = sum(not load.requests for load in loads)
        return max(ceil(_LONG_PREFILL_SHARE * len(loads)) - stalled, idle)


def _largest_tiers(specs: list[WorkerSpec]) -> list[int]:
    return [spec.any_tier_capacity_tokens for spec in specs]
