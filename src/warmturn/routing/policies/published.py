"""The published rules that we compare with, written from their descriptions. The defaults are their authors'."""

from collections.abc import Sequence
from dataclasses import dataclass

from warmturn.routing.policies.base import Candidate, Policy, Situation
from warmturn.routing.policies.simple import by_load, least


@dataclass
class CacheAware(Policy):
    """SGLang's router: the longest match, unless that is short or the loads are far apart."""

    least_match: float = 0.3
    load_gap: float = 64
    load_ratio: float = 1.5

    def pick(self, candidates: Sequence[Candidate], situation: Situation) -> Candidate:
        idlest = min(candidates, key=by_load)
        most = max(each.requests for each in candidates)
        if most - idlest.requests > self.load_gap and most > self.load_ratio * idlest.requests:
            return idlest
        warmest = least(candidates, [each.uncached_tokens for each in candidates])
        return warmest if warmest.cached_tokens > self.least_match * situation.prompt_tokens else idlest


@dataclass
class LMetric(Policy):
    """Prefill tokens times batch size. Where it can pull, a pulled token counts for what it takes."""

    def pick(self, candidates: Sequence[Candidate], situation: Situation) -> Candidate:
        speeds = situation.speeds
        tokens = max(situation.prompt_tokens, 1)
        saved_share = max(0.0, 1 - speeds.pull_s(tokens) / speeds.prefill_s(0, tokens))
        scores = [
            (each.queued_prefill_tokens + each.uncached_tokens - saved_share * each.pullable_tokens)
            * (each.requests + 1)
            for each in candidates
        ]
        return least(candidates, scores)


@dataclass
class DynamoKv(Policy):
    """Prefill tokens, the queued ones too, plus the context that is being decoded."""

    prefill_scale: float = 1.0
    host_credit: float = 0.75

    def pick(self, candidates: Sequence[Candidate], situation: Situation) -> Candidate:
        scores = [
            self.prefill_scale * (each.queued_prefill_tokens + each.uncached_tokens + self._restoring_tokens(each))
            + each.context_tokens
            for each in candidates
        ]
        return least(candidates, scores)

    def _restoring_tokens(self, worker: Candidate) -> float:
        return (1 - self.host_credit) * (worker.host_tokens + worker.disk_tokens)


@dataclass
class LeastTtft(Policy):
    """Mooncake's conductor: the turn's own queue, transfer and prefill. It copies a prefix, and drops none."""

    drops = False
    # A transfer counts this many times over, which stands for Mooncake's threshold on copying.
    pull_weight: float = 1.0

    def pick(self, candidates: Sequence[Candidate], situation: Situation) -> Candidate:
        speeds = situation.speeds
        scores = [
            each.queued_prefill_s
            + speeds.restore_s(each.host_tokens)
            + speeds.disk_read_s(each.disk_tokens)
            + self.pull_weight * speeds.pull_s(each.pullable_tokens, each.pulls_from_host)
            + speeds.prefill_s(each.cached_tokens + each.pullable_tokens, each.uncached_tokens - each.pullable_tokens)
            for each in candidates
        ]
        return least(candidates, scores)
