"""A quick estimate of the load that a fleet could take, to prune a search and to start it near its answer."""

from functools import cache
from statistics import fmean
from typing import NamedTuple

from warmturn.cost.steps import decode_share_seconds, prefill_seconds
from warmturn.routing.config import Mechanism
from warmturn.routing.model import Role
from warmturn.sim.capacity import LoadTest
from warmturn.sim.fleet import FleetModel
from warmturn.wire.info import StepTimes

# Fleets sustain about this share of the estimate.
USUAL_SHARE = 0.75

_SAMPLED_TURNS = 2000
_FULL_BATCH = 32
# A session that pauses for longer needs no room in a cache meanwhile.
_LONGEST_CACHED_PAUSE_S = 300.0


class _TurnLengths(NamedTuple):
    prompt_tokens: int
    # With an unbounded cache.
    cached_tokens: int
    output_tokens: int


class Estimator:
    def __init__(self, test: LoadTest) -> None:
        requests = test.trace.requests
        reusable_tokens = test.trace.reusable_tokens()
        self._turns = []
        for request in requests[:: max(1, len(requests) // _SAMPLED_TURNS)]:
            cached_tokens = min(reusable_tokens[request.request_id], request.input_length - 1)
            self._turns.append(_TurnLengths(request.input_length, cached_tokens, request.output_length))
        self._mix = test.mix_with_pauses_cut(_LONGEST_CACHED_PAUSE_S)
        # Hundreds of layouts are made of a few kinds of worker.
        self._fitting = cache(self._turns_within)
        self._prefill_s = cache(self._mean_prefill_s)
        self._decode_s = cache(self._mean_decode_s)

    def sessions_per_hour(self, fleet: FleetModel) -> float:
        """Supposes that workers are always busy, and compute nothing twice unless their caches are too small."""
        context_tokens = fleet.context_tokens
        turns = self._fitting(context_tokens)
        if not turns:
            return 0.0
        prefillers = [worker for worker in fleet.workers if worker.spec.role is Role.PREFILL]
        answerers = [worker for worker in fleet.workers if worker.spec.role is not Role.PREFILL]
        is_disaggregated = fleet.routing.only_mechanism() is Mechanism.PD_DISAGGREGATION
        turns_per_session = self._mix.turns_per_session * len(turns) / len(self._turns)
        prefill_times = (prefillers or answerers)[0].profile.step_times
        decode_s = self._decode_s(answerers[0].profile.step_times, context_tokens, answerers[0].spec.capacity_tokens)

        def compute_bound_rate(with_cache: bool) -> float:
            prefill_s = self._prefill_s(prefill_times, context_tokens, with_cache)
            turns_per_s = len(fleet.workers) / (prefill_s + decode_s)
            turns_per_s = min(turns_per_s, len(answerers) / max(decode_s, 1e-9))
            if is_disaggregated:
                turns_per_s = min(turns_per_s, len(prefillers) / prefill_s)
            return 3600 * turns_per_s / turns_per_session

        room_tokens = sum(worker.spec.any_tier_capacity_tokens for worker in answerers)
        if is_disaggregated and not prefillers[0].spec.capabilities.pulls:
            # A prefill worker that cannot pull has to keep every session too.
            room_tokens = min(room_tokens, sum(worker.spec.any_tier_capacity_tokens for worker in prefillers))
        # A session takes up its prompt's room for as long as it lasts.
        session_token_s = fmean(turn.prompt_tokens for turn in turns) * max(self._mix.mean_length_s, 1.0)
        memory_bound_rate = 3600 * room_tokens / session_token_s
        # Where the sessions do not fit, a fleet can still serve them by computing every prompt afresh.
        uncached_rate = compute_bound_rate(with_cache=False)
        return min(compute_bound_rate(with_cache=True), max(memory_bound_rate, uncached_rate))

    def _turns_within(self, context_tokens: int) -> list[_TurnLengths]:
        return [turn for turn in self._turns if turn.prompt_tokens + turn.output_tokens <= context_tokens]

    def _mean_prefill_s(self, times: StepTimes, context_tokens: int, with_cache: bool) -> float:
        times_s = []
        for turn in self._fitting(context_tokens):
            cached_tokens = turn.cached_tokens if with_cache else 0
            times_s.append(prefill_seconds(times, cached_tokens, turn.prompt_tokens - cached_tokens))
        return fmean(times_s)

    def _mean_decode_s(self, times: StepTimes, context_tokens: int, capacity_tokens: int) -> float:
        times_s = []
        for turn in self._fitting(context_tokens):
            batch = max(1, min(_FULL_BATCH, capacity_tokens // turn.prompt_tokens))
            times_s.append(decode_share_seconds(times, batch, turn.prompt_tokens, turn.output_tokens))
        return fmean(times_s)
