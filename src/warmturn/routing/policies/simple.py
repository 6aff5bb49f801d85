"""Policies that count requests and tokens."""

from collections.abc import Sequence
from dataclasses import dataclass

from warmturn.routing.policies.base import Candidate, Policy, Situation


def by_load(worker: Candidate) -> tuple[int, int]:
    """A sort key. A failed turn counts as a conversation, or a broken worker, which keeps none, would win every tie."""
    load = worker.load
    return load.requests, load.conversations + load.failures


@dataclass
class RoundRobin(Policy):
    def __post_init__(self) -> None:
        self._picks = 0

    def pick(self, candidates: Sequence[Candidate], situation: Situation) -> Candidate:
        self._picks += 1
        return candidates[(self._picks - 1) % len(candidates)]


@dataclass
class Sticky(Policy):
    # A new session goes where the fewest requests are. This many of those count as much as a cache full of sessions.
    memory_weight: float = 0.0

    def pick(self, candidates: Sequence[Candidate], situation: Situation) -> Candidate:
        return next((each for each in candidates if each.is_familiar), None) or min(candidates, key=self._load)

    def _load(self, worker: Candidate) -> tuple[float, int]:
        fullness = worker.live_tokens / max(worker.total_capacity_tokens, 1)
        return worker.requests + self.memory_weight * fullness, worker.sessions + worker.failures


@dataclass
class KvAware(Policy):
    """The least work between a turn and its answer, counted in prefill tokens."""

    # What a token weighs beside one to prefill: in the running batch, and in a lower tier.
    context_weight: float = 0.05
    host_weight: float = 0.05

    def pick(self, candidates: Sequence[Candidate], situation: Situation) -> Candidate:
        most_cached = max(each.cached_tokens for each in candidates)
        if situation.starts_conversation and most_cached <= situation.opening_tokens:
            # Chasing a system prompt would pile everyone on one worker.
            return min(candidates, key=lambda worker: (by_load(worker), worker.uncached_tokens))
        # A conversation's worker loses only to one that could start from nothing and still be sooner.
        at_home = next((each.cached_tokens for each in candidates if each.is_familiar), situation.opening_tokens)
        work_tokens = [
            each.uncached_tokens
            + (0 if each.is_familiar or each.cached_tokens > at_home else each.cached_tokens)
            + max(0, each.queued_prefill_tokens - each.pending_tokens)
            + self.context_weight * each.context_tokens
            + self.host_weight * (each.host_tokens + each.disk_tokens)
            for each in candidates
        ]
        return least(candidates, work_tokens)


def least(candidates: Sequence[Candidate], scores: Sequence[float]) -> Candidate:
    """Returns the worker with the lowest score. A tie goes to the conversation's own, or to the least loaded."""
    best = min(scores)
    if scores.count(best) == 1:
        return candidates[scores.index(best)]
    tied = [each for each, score in zip(candidates, scores, strict=True) if score == best]
    return next((each for each in tied if each.is_familiar), None) or min(tied, key=by_load)
