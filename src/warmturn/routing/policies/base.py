"""What a policy is shown, and what it answers."""

from collections.abc import Sequence

from msgspec import Struct

from warmturn.routing.speeds import Speeds


class Candidate(Struct, frozen=True, gc=False):
    """A worker, as the router believes that this turn would find it."""

    name: str
    # Of this prompt, in either tier, and the rest.
    cached_tokens: int
    uncached_tokens: int
    # Of the cached ones, those that it has to bring back from its host tier.
    host_tokens: int
    # Of the uncached ones, those that it would pull from a peer.
    pullable_tokens: int
    # The session used this worker for this leg last time.
    is_familiar: bool
    requests: int
    # Still to be computed before this worker's first tokens are all out.
    queued_prefill_tokens: int
    queued_prefill_s: float
    # The prompts of its requests in flight, which every decode step reads.
    context_tokens: int
    # Of those tokens and requests, the ones that are still with a prefill worker.
    awaited_tokens: int
    awaited_requests: int
    sessions: int
    # The prompts of the other sessions whose home it is, and that are likely to come back.
    live_tokens: int
    # Of its device, and of its largest tier.
    capacity_tokens: int
    total_capacity_tokens: int


class Situation(Struct, frozen=True, gc=False):
    """The turn that is being placed."""

    prompt_tokens: int
    starts_session: bool
    speeds: Speeds
    # Whether a worker could pull the session from its home, and whether that would then drop it.
    can_pull: bool = False
    can_drop: bool = False
    # For a policy that prices: the prefill worker that would be used, if there is one.
    prefiller: Candidate | None = None


class Policy:
    """The router keeps one for prefill legs and one for the workers that answer."""

    # A session's old home drops it after a move.
    drops = True

    def pick(self, candidates: Sequence[Candidate], situation: Situation) -> Candidate:
        raise NotImplementedError
