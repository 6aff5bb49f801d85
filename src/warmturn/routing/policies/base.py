"""What a policy is shown, and what it answers. docs/python.md describes each name."""

from collections.abc import Sequence

from msgspec import Struct

from warmturn.routing.latency_model import LatencyModel
from warmturn.routing.load import WorkerLoad
from warmturn.routing.model import Outcome, WorkerSpec


class PrefixHit(Struct, frozen=True, kw_only=True, gc=False, cache_hash=True):
    """How a worker would come by a prompt's tokens."""

    # In any tier, or being computed for an earlier turn, and the rest.
    cached_tokens: int
    uncached_tokens: int
    # Of the cached ones, those that it has to bring back from each lower tier, and those that are not computed yet.
    host_tokens: int = 0
    disk_tokens: int = 0
    pending_tokens: int = 0
    # Of the uncached ones, those that it would pull from a peer, and whether from that one's host tier.
    pullable_tokens: int = 0
    pulls_from_host: bool = False


class Candidate(Struct, frozen=True, eq=False, gc=False):
    """A worker, as the router believes that this turn would find it. One is made for each worker and turn."""

    spec: WorkerSpec
    load: WorkerLoad
    hit: PrefixHit
    # The conversation used this worker for this leg last time, or for a new one its session did.
    is_familiar: bool
    now_s: float

    @property
    def name(self) -> str:
        return self.spec.name

    @property
    def capacity_tokens(self) -> int:
        return self.spec.capacity_tokens

    @property
    def total_capacity_tokens(self) -> int:
        return self.spec.total_capacity_tokens

    @property
    def cached_tokens(self) -> int:
        return self.hit.cached_tokens

    @property
    def uncached_tokens(self) -> int:
        return self.hit.uncached_tokens

    @property
    def host_tokens(self) -> int:
        return self.hit.host_tokens

    @property
    def disk_tokens(self) -> int:
        return self.hit.disk_tokens

    @property
    def pending_tokens(self) -> int:
        return self.hit.pending_tokens

    @property
    def pullable_tokens(self) -> int:
        return self.hit.pullable_tokens

    @property
    def pulls_from_host(self) -> bool:
        return self.hit.pulls_from_host

    @property
    def requests(self) -> int:
        return self.load.requests

    @property
    def context_tokens(self) -> int:
        return self.load.context_tokens

    @property
    def awaited_requests(self) -> int:
        return self.load.awaited_requests

    @property
    def awaited_tokens(self) -> int:
        return self.load.awaited_tokens

    @property
    def queued_prefill_tokens(self) -> int:
        return self.load.queued_prefill_tokens

    @property
    def queued_prefill_s(self) -> float:
        return max(0.0, self.load.prefills_end_s - self.now_s)

    @property
    def sessions(self) -> int:
        return self.load.conversations

    @property
    def live_tokens(self) -> int:
        return self.load.live_tokens

    @property
    def failures(self) -> int:
        return self.load.failures


class Situation(Struct, frozen=True, kw_only=True, gc=False):
    """The turn that is being placed."""

    prompt_tokens: int
    # Of a conversation's first prompt, what most others began with too.
    opening_tokens: int
    session: str | None
    conversation: str
    starts_session: bool
    starts_conversation: bool
    speeds: LatencyModel
    # Whether a worker could pull the conversation from its home, and whether that would then drop it.
    can_pull: bool
    can_drop: bool
    # Whether `skips_prefill_worker` will be asked, and what `pick_prefill_worker` chose.
    can_skip_prefill_worker: bool
    prefill_worker: Candidate | None = None


class TurnEnd(Struct, frozen=True, kw_only=True, gc=False):
    """How an attempt at a turn ended."""

    session: str | None
    conversation: str
    worker: str
    prefill_worker: str | None
    outcome: Outcome
    prompt_tokens: int
    cached_tokens: int | None
    output_tokens: int | None
    ttft_s: float | None
    latency_s: float


class Policy:
    """`pick` is the one method that a policy must have."""

    # A conversation's old home drops it after a move.
    drops = True

    def pick(self, candidates: Sequence[Candidate], situation: Situation) -> Candidate:
        raise NotImplementedError

    def pick_prefill_worker(self, candidates: Sequence[Candidate], situation: Situation) -> Candidate | None:
        """Asked before `pick`. With None, a second instance's `pick` chooses, and only if the turn needs one."""
        return None

    def skips_prefill_worker(self, worker: Candidate, situation: Situation) -> bool:
        """Whether the picked worker computes the prompt itself. Unless this is overridden, a threshold decides."""
        raise NotImplementedError

    def on_turn_end(self, ended: TurnEnd) -> None:
        pass


def decides_skipping(policy: Policy) -> bool:
    return type(policy).skips_prefill_worker is not Policy.skips_prefill_worker
