"""Each worker priced in seconds: what the turn waits, what it makes others wait, and what it does to memory.

Terms that are no time in themselves count in losses. A loss is the time to compute a typical prompt afresh, which is
what an evicted session costs. So the same weights hold on any hardware, and at any scale of lengths.
"""

from collections.abc import Sequence
from dataclasses import dataclass
from math import inf
from operator import attrgetter

from msgspec import Struct

from warmturn.routing.policies.base import Candidate, Policy, Situation
from warmturn.routing.policies.simple import least
from warmturn.routing.speeds import Speeds

# A cache evicts nothing that is live until it is nearly full, and far past that one session more changes little.
_PRESSURE_POWER, _MOST_FULLNESS = 16, 1.1
# A stale copy does no harm until live sessions fill about this share of the fleet.
_CROWDED_FULLNESS, _CROWDING_POWER = 0.7, 8

# A prompt's tokens on one worker: cached, uncached, to be pulled, and to be restored from the host.
_Need = tuple[int, int, int, int]


class _Work(Struct, frozen=True, gc=False):
    """What meeting a need costs: to fetch and then compute the rest, or to take it all from a prefill worker."""

    fetch_s: float
    prefill_s: float
    handoff_s: float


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
        needs = _alike_in_cache(candidates) if situation.starts_session else _needs(candidates)
        works = self._works(needs, situation.speeds)
        prefills_s = self._direct_s(candidates, works, self.stall)
        if situation.prefiller:
            prefills_s = list(map(min, prefills_s, self._elsewhere_s(candidates, works, situation)))
        loss_s, tokens = situation.speeds.loss_s, situation.prompt_tokens
        prices_s = [
            prefill_s + self._losses(each, tokens) * loss_s + (0.0 if each.is_familiar else leaving_s)
            for each, prefill_s in zip(candidates, prefills_s, strict=True)
        ]
        return least(candidates, prices_s)

    def pick_prefiller(self, candidates: Sequence[Candidate], situation: Situation) -> Candidate:
        return least(candidates, self._on_prefillers_s(candidates, situation.speeds))

    def skips_prefiller(self, worker: Candidate, situation: Situation) -> bool:
        works = self._works(_needs([worker]), situation.speeds)
        return self._direct_s([worker], works, self.stall)[0] <= self._elsewhere_s([worker], works, situation)[0]

    def _losses(self, worker: Candidate, prompt_tokens: int) -> float:
        fullness = (worker.live_tokens + prompt_tokens) / (worker.total_capacity_tokens or inf)
        pressed = fullness if fullness < _MOST_FULLNESS else _MOST_FULLNESS
        losses = self.balance * fullness + self.pressure * pressed**_PRESSURE_POWER
        running_tokens = worker.context_tokens - worker.awaited_tokens
        if running_tokens and 0 < worker.capacity_tokens < running_tokens + prompt_tokens:
            losses += self.overflow
        return losses

    def _direct_s(self, workers: Sequence[Candidate], works: list[_Work], stall: float) -> list[float]:
        return [
            self.queue * each.queued_prefill_s
            + work.fetch_s
            + work.prefill_s * (1 + stall * (each.requests - each.awaited_requests))
            for each, work in zip(workers, works, strict=True)
        ]

    def _on_prefillers_s(self, prefillers: Sequence[Candidate], speeds: Speeds) -> list[float]:
        return self._direct_s(prefillers, self._works(_needs(prefillers), speeds), stall=0.0)

    def _elsewhere_s(self, workers: Sequence[Candidate], works: list[_Work], situation: Situation) -> list[float]:
        assert situation.prefiller is not None
        (remote_s,) = self._on_prefillers_s([situation.prefiller], situation.speeds)
        # The worker computes the last tokens itself, so it has its own queue to wait for too.
        return [
            remote_s + work.handoff_s + self.queue * each.queued_prefill_s
            for each, work in zip(workers, works, strict=True)
        ]

    def _works(self, needs: list[_Need], speeds: Speeds) -> list[_Work]:
        """In a large fleet nearly all workers have the same need, so each is priced once."""
        priced = {need: self._work(need, speeds) for need in set(needs)}
        return [priced[need] for need in needs]

    def _work(self, need: _Need, speeds: Speeds) -> _Work:
        cached, uncached, pulled, restored = need
        pull_s = speeds.pull_s(pulled)
        return _Work(
            fetch_s=(self.pull + self.long_pull * pull_s / speeds.loss_s) * pull_s + speeds.restore_s(restored),
            prefill_s=speeds.prefill_s(cached + pulled, uncached - pulled),
            handoff_s=self.pull * speeds.pull_s(uncached) + speeds.prefill_s(0, 1),
        )


def _crowding(candidates: Sequence[Candidate]) -> float:
    """From 0 to 1. Where the capacity is not known, it is taken to be scarce."""
    room_tokens = _CROWDED_FULLNESS * sum(each.total_capacity_tokens for each in candidates)
    return min(1.0, sum(each.live_tokens for each in candidates) / room_tokens) ** _CROWDING_POWER if room_tokens else 1


def _needs(candidates: Sequence[Candidate]) -> list[_Need]:
    return [(each.cached_tokens, each.uncached_tokens, each.pullable_tokens, each.host_tokens) for each in candidates]


def _alike_in_cache(candidates: Sequence[Candidate]) -> list[_Need]:
    """What a new session shares is mostly its system prompt. Chasing that would pile everyone on one worker."""
    best = max(candidates, key=attrgetter("cached_tokens"))
    return [(best.cached_tokens, best.uncached_tokens, 0, 0)] * len(candidates)
