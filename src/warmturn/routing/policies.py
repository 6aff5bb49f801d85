"""Choosing one worker among those that could do a leg."""

from collections.abc import Callable, Sequence
from operator import attrgetter
from typing import Protocol

from msgspec import Struct

from warmturn.routing.settings import PolicyName


class Candidate(Struct, frozen=True, gc=False):
    name: str
    # Of this prompt, by the router's belief.
    cached_tokens: int
    uncached_tokens: int
    # The session used this worker for this leg last time.
    is_familiar: bool
    requests: int
    # Still to be computed before this worker's first tokens are all out.
    queued_prefill_tokens: int
    # The prompts of its requests in flight, which every decode step reads.
    context_tokens: int
    sessions: int
    # Of the cached tokens, those that it has to bring back from its host tier.
    host_tokens: int = 0


class Policy(Protocol):
    """The router keeps one for prefill legs and one for the workers that answer."""

    def pick(self, candidates: Sequence[Candidate], starts_session: bool) -> Candidate: ...


class RoundRobin:
    def __init__(self) -> None:
        self._picks = 0

    def pick(self, candidates: Sequence[Candidate], starts_session: bool) -> Candidate:
        self._picks += 1
        return candidates[(self._picks - 1) % len(candidates)]


class Sticky:
    def pick(self, candidates: Sequence[Candidate], starts_session: bool) -> Candidate:
        return next((each for each in candidates if each.is_familiar), None) or min(candidates, key=_load)


class KvAware:
    """The least work between a turn and its answer, counted in prefill tokens."""

    # A token of context in the running batch weighs this much beside a token to prefill.
    CONTEXT_WEIGHT = 0.05
    HOST_WEIGHT = 0.05

    def pick(self, candidates: Sequence[Candidate], starts_session: bool) -> Candidate:
        if starts_session:
            # All that a new session can share is its system prompt. Chasing that would pile everyone on one worker.
            return min(candidates, key=_load_then_work)
        # For the same reason a session's worker loses only to one that could start from nothing and still be sooner.
        at_home = next((each.cached_tokens for each in candidates if each.is_familiar), -1)
        weight = self.CONTEXT_WEIGHT
        work_tokens = [
            each.uncached_tokens
            + (0 if each.is_familiar or each.cached_tokens > at_home else each.cached_tokens)
            + each.queued_prefill_tokens
            + weight * each.context_tokens
            + self.HOST_WEIGHT * each.host_tokens
            for each in candidates
        ]
        least = min(work_tokens)
        tied = [each for each, tokens in zip(candidates, work_tokens, strict=True) if tokens == least]
        return Sticky().pick(tied, starts_session)


_load = attrgetter("requests", "sessions")
_load_then_work = attrgetter("requests", "sessions", "uncached_tokens")

POLICIES: dict[PolicyName, Callable[[], Policy]] = {
    "default": RoundRobin,
    "sticky": Sticky,
    "kv-aware": KvAware,
}
