"""A quick estimate of the load that a fleet could take, to prune a search and to start it near its answer."""

from functools import cache
from statistics import fmean

from warmturn.cost.steps import decode_share_seconds, prefill_seconds
from warmturn.routing.config import Mechanism
from warmturn.routing.model import Role
from warmturn.sim.capacity import LoadTest
from warmturn.sim.fleet import FleetModel
from warmturn.wire.info import StepTimes

_SAMPLED_TURNS = 2000
_FULL_BATCH = 32
# A session that pauses for longer needs no room in a cache meanwhile.
_LONGEST_CACHED_PAUSE_S = 300.0


class Estimator:
    def __init__(self, test: LoadTest) -> None:
        reusable, requests = test.trace.reusable_tokens(), test.trace.requests
        sample = requests[:: max(1, len(requests) // _SAMPLED_TURNS)]
        self._turns = [
            (each.input_length, min(reusable[each.request_id], each.input_length - 1), each.output_length)
            for each in sample
        ]
        self._mix = test.mix_with_pauses_cut(_LONGEST_CACHED_PAUSE_S)
        # Hundreds of layouts are made of a few kinds of worker.
        self._fitting = cache(self._turns_within)
        self._prefill_s = cache(self._mean_prefill_s)
        self._decode_s = cache(self._mean_decode_s)

    def sessions_per_hour(self, fleet: FleetModel) -> float:
        """Every worker always busy, and nothing computed twice unless the caches are too small for the sessions."""
        context_tokens = fleet.context_tokens
        turns = self._fitting(context_tokens)
        if not turns:
            return 0.0
        prefillers = [each for each in fleet.workers if each.spec.role is Role.PREFILL]
        answerers = [each for each in fleet.workers if each.spec.role is not Role.PREFILL]
        is_split = fleet.routing.only_mechanism() is Mechanism.PD_DISAGGREGATION
        per_session = self._mix.turns_per_session * len(turns) / len(self._turns)
        decode_s = self._decode_s(answerers[0].profile.step_times, context_tokens, answerers[0].spec.capacity_tokens)

        def busy_rate(with_cache: bool) -> float:
            prefill_s = self._prefill_s((prefillers or answerers)[0].profile.step_times, context_tokens, with_cache)
            turns_per_s = len(fleet.workers) / (prefill_s + decode_s)
            if is_split:
                turns_per_s = min(turns_per_s, len(prefillers) / prefill_s)
            return 3600 * min(turns_per_s, len(answerers) / max(decode_s, 1e-9)) / per_session

        # A prefill worker that cannot pull has to keep every session too.
        keepers = [answerers, prefillers] if is_split and not prefillers[0].spec.capabilities.pulls else [answerers]
        room = min(sum(each.spec.any_tier_capacity_tokens for each in group) for group in keepers)
        cached_rate = 3600 * room / (fmean(turn[0] for turn in turns) * max(self._mix.mean_length_s, 1.0))
        return min(busy_rate(True), max(cached_rate, busy_rate(False)))

    def _turns_within(self, context_tokens: int) -> list[tuple[int, int, int]]:
        return [turn for turn in self._turns if turn[0] + turn[2] <= context_tokens]

    def _mean_prefill_s(self, times: StepTimes, context_tokens: int, with_cache: bool) -> float:
        return fmean(
            prefill_seconds(times, cached * with_cache, prompt - cached * with_cache)
            for prompt, cached, _ in self._fitting(context_tokens)
        )

    def _mean_decode_s(self, times: StepTimes, context_tokens: int, capacity_tokens: int) -> float:
        return fmean(
            decode_share_seconds(times, max(1, min(_FULL_BATCH, capacity_tokens // prompt)), prompt, output)
            for prompt, _, output in self._fitting(context_tokens)
        )
