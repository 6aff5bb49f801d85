"""Each worker priced in seconds: what the turn waits, what it makes others wait, and what it does to memory.

Terms that are no time in themselves count in losses. A loss is the time to compute a typical prompt afresh, which is
what an evicted session costs. So the same weights hold on any hardware, and at any scale of lengths.
"""

from collections.abc import Sequence
from dataclasses import dataclass

from msgspec.structs import replace

from warmturn.routing.policies.base import Candidate, Policy, Situation
from warmturn.routing.policies.simple import least

# A cache evicts nothing that is live until it is nearly full, and far past that one session more changes little.
_PRESSURE_POWER, _MOST_FULLNESS = 16, 1.1
# A stale copy does no harm until live sessions fill about this share of the fleet.
_CROWDED_FULLNESS, _CROWDING_POWER = 0.7, 8


@dataclass
class Cost(Policy):
    # Times the turn's own seconds: in the queue, and pulling, which holds up other pulls too.
    queue: float = 1.2
    pull: float = 4.0
    # Times a pull's seconds and its share of a loss. On a slow link, the pull alone makes a turn late.
    long_pull: float = 30.0
    # Times its prefill's seconds, for each request that this stalls.
    stall: float = 2.5
    # In losses: for a cache full of live sessions, and more steeply for one that is about to evict them.
    balance: float = 0.7
    pressure: float = 0.4
    # For a device that the running requests would overflow, and for leaving home.
    overflow: float = 4.0
    move: float = 0.12
    # Times the seconds to compute a copy that is left behind, where it cannot be dropped and pushes others out.
    stale: float = 2.0

    def pick(self, candidates: Sequence[Candidate], situation: Situation) -> Candidate:
        leaving_s = self.move * situation.speeds.loss_s
        if not situation.can_drop:
            left_tokens = next((each.cached_tokens for each in candidates if each.is_familiar), 0)
            leaving_s += (
                self.stale * _crowding(candidates) * situation.speeds.prefill_s(0, left_tokens) * bool(left_tokens)
            )
        priced = _alike_in_cache(candidates) if situation.starts_session else candidates
        return least(
            candidates, [self._price_s(each, situation) + leaving_s * (not each.is_familiar) for each in priced]
        )

    def pick_prefiller(self, candidates: Sequence[Candidate], situation: Situation) -> Candidate:
        return least(candidates, [self._prefill_there_s(each, situation) for each in candidates])

    def skips_prefiller(self, worker: Candidate, situation: Situation) -> bool:
        return self._prefill_there_s(worker, situation, _running_requests(worker)) <= self._prefill_elsewhere_s(
            worker, situation
        )

    def _price_s(self, worker: Candidate, situation: Situation) -> float:
        fullness = (worker.live_tokens + situation.prompt_tokens) / (worker.total_capacity_tokens or float("inf"))
        losses = self.balance * fullness + self.pressure * min(fullness, _MOST_FULLNESS) ** _PRESSURE_POWER
        running_tokens = worker.context_tokens - worker.awaited_tokens
        if running_tokens and 0 < worker.capacity_tokens < running_tokens + situation.prompt_tokens:
            losses += self.overflow
        prefill_s = self._prefill_there_s(worker, situation, _running_requests(worker))
        if situation.prefiller:
            prefill_s = min(prefill_s, self._prefill_elsewhere_s(worker, situation))
        return prefill_s + losses * situation.speeds.loss_s

    def _prefill_elsewhere_s(self, worker: Candidate, situation: Situation) -> float:
        assert situation.prefiller is not None
        # The worker computes the last tokens itself, so it has its own queue to wait for too.
        handoff_s = self.pull * situation.speeds.pull_s(worker.uncached_tokens) + situation.speeds.prefill_s(0, 1)
        return self._prefill_there_s(situation.prefiller, situation) + handoff_s + self.queue * worker.queued_prefill_s

    def _prefill_there_s(self, worker: Candidate, situation: Situation, stalled_requests: int = 0) -> float:
        speeds, pulled = situation.speeds, worker.pullable_tokens
        prefill_s = speeds.prefill_s(worker.cached_tokens + pulled, worker.uncached_tokens - pulled)
        pull_s = speeds.pull_s(pulled)
        fetch_s = (self.pull + self.long_pull * pull_s / speeds.loss_s) * pull_s + speeds.restore_s(worker.host_tokens)
        return self.queue * worker.queued_prefill_s + fetch_s + prefill_s * (1 + self.stall * stalled_requests)


def _crowding(candidates: Sequence[Candidate]) -> float:
    """From 0 to 1. Where the capacity is not known, it is taken to be scarce."""
    room_tokens = _CROWDED_FULLNESS * sum(each.total_capacity_tokens for each in candidates)
    return min(1.0, sum(each.live_tokens for each in candidates) / room_tokens) ** _CROWDING_POWER if room_tokens else 1


def _running_requests(worker: Candidate) -> int:
    return worker.requests - worker.awaited_requests


def _alike_in_cache(candidates: Sequence[Candidate]) -> list[Candidate]:
    """What a new session shares is mostly its system prompt. Chasing that would pile everyone on one worker."""
    best = max(candidates, key=lambda each: each.cached_tokens)
    cached = {"cached_tokens": best.cached_tokens, "uncached_tokens": best.uncached_tokens}
    return [replace(each, host_tokens=0, pullable_tokens=0, **cached) for each in candidates]
