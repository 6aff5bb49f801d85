"""Each worker priced in seconds: what the turn waits, what it makes others wait, and what it does to memory.

Terms that are no time in themselves count in *typical prefills*: the time to compute a typical prompt afresh, which is
what an evicted conversation costs. So the same weights hold on any hardware, and at any scale of lengths.
"""

from collections.abc import Sequence
from dataclasses import dataclass
from math import inf
from operator import attrgetter

from msgspec import Struct

from warmturn.routing.latency_model import LatencyModel
from warmturn.routing.policies.base import Candidate, Policy, PrefixHit, Situation
from warmturn.routing.policies.simple import least

# A cache evicts nothing that is live until it is nearly full, and far past that one conversation more changes little.
_PRESSURE_POWER = 16.0
_MAX_FULLNESS = 1.1
# A stale copy does no harm until live conversations fill about this share of the fleet.
_CROWDED_FULLNESS = 0.7
_CROWDING_POWER = 8

_hit_of = attrgetter("hit")
_is_familiar = attrgetter("is_familiar")


class _PromptCost(Struct, frozen=True, gc=False):
    """What a prompt costs a worker: to fetch what exists and compute the rest, or to take it all in a hand-off."""

    fetch_s: float
    prefill_s: float
    handoff_s: float
    # The part of the worker's queue that computes this very prompt.
    own_queue_s: float


@dataclass
class Cost(Policy):
    # Weights on the turn's own seconds in the queue, and on those of its pull, which holds up other pulls too.
    queue: float = 1.2
    pull: float = 4.0
    # Adds long_pull * pull_s**2 / typical_prefill_s. On a slow link, the pull alone makes a turn late.
    long_pull: float = 30.0
    # The weight on its prefill's seconds, for each request that this stalls.
    stall: float = 2.5
    # In typical prefills: for a cache full of live conversations, and more steeply for one that is about to evict them.
    balance: float = 0.7
    pressure: float = 0.4
    # In typical prefills: for a device that the running requests would overflow, and for leaving home.
    overflow: float = 4.0
    move: float = 0.12
    # The weight on the seconds to compute a copy that is left behind, where it cannot be dropped and pushes others out.
    stale: float = 2.0

    def pick_prefill_worker(self, candidates: Sequence[Candidate], situation: Situation) -> Candidate | None:
        if not situation.can_skip_prefill_worker:
            return None
        costs = self._costs_by_hit(candidates, situation)
        return least(candidates, [self._on_prefill_worker_s(each, costs[each.hit]) for each in candidates])

    def pick(self, candidates: Sequence[Candidate], situation: Situation) -> Candidate:
        costs = self._costs_by_hit(candidates, situation, situation.opening_tokens)
        via_prefill_worker_s = self._via_prefill_worker_s(situation)
        leaving_s = self._leaving_s(candidates, situation)
        typical_s = situation.speeds.typical_prefill_s
        prompt_tokens = situation.prompt_tokens
        prices_s = []
        # Among 256 workers this loop is most of a decision, so its terms are spelt out and not called.
        for worker in candidates:
            spec = worker.spec
            load = worker.load
            cost = costs[worker.hit]

            price_s = cost.fetch_s + cost.prefill_s * (1.0 + self.stall * (load.requests - load.awaited_requests))
            if via_prefill_worker_s + cost.handoff_s < price_s:
                price_s = via_prefill_worker_s + cost.handoff_s
            if load.queued_prefill_tokens:
                # The queue counts even after a hand-off, since the worker computes the last tokens itself.
                price_s += self._queue_s(worker, cost)

            live_tokens = load.live_tokens + prompt_tokens
            fullness = live_tokens / (spec.total_capacity_tokens or inf)
            # What leaves memory for a disk is not computed again.
            any_tier_fullness = live_tokens / (spec.any_tier_capacity_tokens or inf)
            if any_tier_fullness > _MAX_FULLNESS:
                any_tier_fullness = _MAX_FULLNESS
            price_s += typical_s * (self.balance * fullness + self.pressure * any_tier_fullness**_PRESSURE_POWER)
            running_tokens = load.context_tokens - load.awaited_tokens
            if running_tokens + prompt_tokens > spec.capacity_tokens > 0 and running_tokens:
                price_s += typical_s * self.overflow

            prices_s.append(price_s if worker.is_familiar else price_s + leaving_s)
        return least(candidates, prices_s)

    def skips_prefill_worker(self, worker: Candidate, situation: Situation) -> bool:
        cost = self._cost_of(worker.hit, situation)
        running = worker.requests - worker.awaited_requests
        computing_s = cost.fetch_s + cost.prefill_s * (1.0 + self.stall * running)
        return computing_s <= self._via_prefill_worker_s(situation) + cost.handoff_s

    def _queue_s(self, worker: Candidate, cost: _PromptCost) -> float:
        """Waiting for a sibling to compute the same prompt is free: it is no quicker elsewhere, and done only once."""
        queue_s = worker.load.prefills_end_s - worker.now_s - cost.own_queue_s
        return self.queue * queue_s if queue_s > 0 else 0.0

    def _on_prefill_worker_s(self, worker: Candidate, cost: _PromptCost) -> float:
        return self._queue_s(worker, cost) + cost.fetch_s + cost.prefill_s

    def _via_prefill_worker_s(self, situation: Situation) -> float:
        if (worker := situation.prefill_worker) is None:
            return inf
        return self._on_prefill_worker_s(worker, self._cost_of(worker.hit, situation))

    def _leaving_s(self, candidates: Sequence[Candidate], situation: Situation) -> float:
        """Returns what is added to the price of every worker but the conversation's own."""
        left_tokens = next((each.cached_tokens for each in filter(_is_familiar, candidates)), 0)
        if situation.starts_conversation and left_tokens <= situation.opening_tokens:
            return 0.0
        leaving_s = self.move * situation.speeds.typical_prefill_s
        if left_tokens and not situation.can_drop:
            leaving_s += self.stale * _crowding(candidates) * situation.speeds.prefill_s(0, left_tokens)
        if not situation.can_pull and situation.prefill_worker is None:
            # A worker that is idle now will not stay so, and work that is done twice stalls whoever comes next.
            usual_requests = 1.0 + sum(each.load.requests for each in candidates) / len(candidates)
            leaving_s += self.stall * usual_requests * _recomputing_s(candidates, left_tokens, situation.speeds)
        return leaving_s

    def _costs_by_hit(
        self, candidates: Sequence[Candidate], situation: Situation, opening_tokens: int = 0
    ) -> dict[PrefixHit, _PromptCost]:
        """In a large fleet nearly all workers have the same hit, so each is priced once."""
        hits = set(map(_hit_of, candidates))
        # The opening counts as cached everywhere, if it is anywhere. Chasing it would pile everyone on one worker.
        opening_tokens = min(opening_tokens, max(hit.cached_tokens for hit in hits))
        return {hit: self._cost_of(_with_opening(hit, opening_tokens), situation) for hit in hits}

    def _cost_of(self, hit: PrefixHit, situation: Situation) -> _PromptCost:
        speeds = situation.speeds
        pull_s = speeds.pull_s(hit.pullable_tokens, hit.pulls_from_host)
        pull_weight = self.pull + self.long_pull * pull_s / speeds.typical_prefill_s
        ready_tokens = hit.cached_tokens - hit.pending_tokens
        return _PromptCost(
            fetch_s=pull_weight * pull_s + speeds.restore_s(hit.host_tokens) + speeds.disk_read_s(hit.disk_tokens),
            prefill_s=speeds.prefill_s(
                hit.cached_tokens + hit.pullable_tokens, hit.uncached_tokens - hit.pullable_tokens
            ),
            # A hand-off is the longer hit, so it also brings what the worker's disk has.
            handoff_s=self.pull * speeds.pull_s(hit.uncached_tokens + hit.disk_tokens) + speeds.prefill_s(0, 1),
            own_queue_s=speeds.prefill_s(ready_tokens, hit.pending_tokens) if hit.pending_tokens else 0.0,
        )


def _with_opening(hit: PrefixHit, opening_tokens: int) -> PrefixHit:
    if not opening_tokens:
        return hit
    cached_tokens = max(hit.cached_tokens, opening_tokens)
    gained_tokens = cached_tokens - hit.cached_tokens
    own_tokens = cached_tokens - opening_tokens
    return PrefixHit(
        cached_tokens=cached_tokens,
        uncached_tokens=hit.uncached_tokens - gained_tokens,
        host_tokens=min(hit.host_tokens, own_tokens),
        disk_tokens=min(hit.disk_tokens, own_tokens),
        pending_tokens=min(hit.pending_tokens, own_tokens),
        pullable_tokens=max(0, hit.pullable_tokens - gained_tokens),
        pulls_from_host=hit.pulls_from_host,
    )


def _recomputing_s(candidates: Sequence[Candidate], left_tokens: int, speeds: LatencyModel) -> float:
    """Returns the time to compute what only the conversation's own worker has."""
    elsewhere_tokens = max((each.hit.cached_tokens for each in candidates if not each.is_familiar), default=0)
    if elsewhere_tokens >= left_tokens:
        return 0.0
    return speeds.prefill_s(0, left_tokens) - speeds.prefill_s(0, elsewhere_tokens)


def _crowding(candidates: Sequence[Candidate]) -> float:
    """Returns how scarce the fleet's cache is, from 0 to 1. Where the capacity is not known, that is 1."""
    room_tokens = _CROWDED_FULLNESS * sum(each.spec.total_capacity_tokens for each in candidates)
    if not room_tokens:
        return 1.0
    return min(1.0, sum(each.load.live_tokens for each in candidates) / room_tokens) ** _CROWDING_POWER
