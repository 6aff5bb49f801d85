"""Each worker priced in seconds: what the turn waits, what it makes others wait, and what it does to memory.

Terms that are no time in themselves count in losses. A loss is the time to compute a typical prompt afresh, which is
what an evicted session costs. So the same weights hold on any hardware, and at any scale of lengths.
"""

from collections.abc import Sequence
from dataclasses import dataclass

from warmturn.routing.policies.base import Candidate, Policy, Situation
from warmturn.routing.policies.published import LMetric
from warmturn.routing.policies.simple import KvAware, least


@dataclass
class Cost(Policy):
    # Times the turn's own seconds: in the queue, and pulling.
    queue: float = 1.0
    pull: float = 1.0
    # Times its prefill's seconds, for each request that this stalls.
    stall: float = 1.0
    # In losses: for a cache full of live sessions, for a device full of running ones, for overflowing that device,
    # and for leaving home.
    balance: float = 0.7
    crowding: float = 0.0
    overflow: float = 0.45
    move: float = 0.09

    def pick(self, candidates: Sequence[Candidate], situation: Situation) -> Candidate:
        # Copies that cannot be dropped push live sessions out, so then it has to move far less.
        if not situation.can_drop:
            return (LMetric() if situation.can_pull else KvAware()).pick(candidates, situation)
        return least(candidates, [self._price_s(each, situation) for each in candidates])

    def pick_prefiller(self, candidates: Sequence[Candidate], situation: Situation) -> Candidate:
        return least(candidates, [self._prefill_there_s(each, situation) for each in candidates])

    def skips_prefiller(self, worker: Candidate, situation: Situation) -> bool:
        return self._prefill_there_s(worker, situation, worker.requests) <= self._prefill_elsewhere_s(worker, situation)

    def _price_s(self, worker: Candidate, situation: Situation) -> float:
        losses = self.balance * worker.live_tokens / (worker.total_capacity_tokens or 1)
        losses += self.crowding * worker.context_tokens / (worker.capacity_tokens or 1)
        if worker.requests and worker.context_tokens + situation.prompt_tokens > worker.capacity_tokens:
            losses += self.overflow
        if not worker.is_familiar:
            losses += self.move
        prefill_s = self._prefill_there_s(worker, situation, worker.requests)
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
        fetch_s = self.pull * speeds.pull_s(pulled) + speeds.restore_s(worker.host_tokens)
        return self.queue * worker.queued_prefill_s + fetch_s + prefill_s * (1 + self.stall * stalled_requests)
