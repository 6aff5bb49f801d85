"""A quick estimate of the load that a fleet could take, to prune a search and to start it near its answer."""

from dataclasses import replace
from statistics import fmean

from warmturn.cost.steps import decode_share_seconds, prefill_seconds
from warmturn.measure.workload import pacing_of
from warmturn.routing.config import Mechanism
from warmturn.routing.model import Role
from warmturn.sim.capacity import LoadTest
from warmturn.sim.fleet import FleetModel, WorkerModel
from warmturn.trace.steady import SessionMix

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
        pacing = pacing_of(test.trace, test.load)
        pacing = replace(pacing, max_think_s=min(pacing.max_think_s, _LONGEST_CACHED_PAUSE_S))
        self._mix = SessionMix(test.trace, pacing.due_s)

    def sessions_per_hour(self, fleet: FleetModel) -> float:
        """Every worker always busy, and nothing computed twice unless the caches are too small for the sessions."""
        turns = [turn for turn in self._turns if turn[0] + turn[2] <= fleet.context_tokens]
        if not turns:
            return 0.0
        prefillers = [each for each in fleet.workers if each.spec.role is Role.PREFILL]
        answerers = [each for each in fleet.workers if each.spec.role is not Role.PREFILL]
        is_split = fleet.routing.only_mechanism() is Mechanism.PD_DISAGGREGATION
        per_session = self._mix.turns_per_session * len(turns) / len(self._turns)
        decode_s = fmean(_decode_s(answerers[0], prompt, output) for prompt, _, output in turns)

        def busy_rate(with_cache: bool) -> float:
            times = (prefillers or answerers)[0].profile.step_times
            prefill_s = fmean(
                prefill_seconds(times, cached * with_cache, prompt - cached * with_cache) for prompt, cached, _ in turns
            )
            turns_per_s = len(fleet.workers) / (prefill_s + decode_s)
            if is_split:
                turns_per_s = min(turns_per_s, len(prefillers) / prefill_s)
            return 3600 * min(turns_per_s, len(answerers) / max(decode_s, 1e-9)) / per_session

        # A prefill worker that cannot pull has to keep every session too.
        keepers = [answerers, prefillers] if is_split and not prefillers[0].spec.capabilities.pulls else [answerers]
        room = min(sum(each.spec.any_tier_capacity_tokens for each in group) for group in keepers)
        cached_rate = 3600 * room / (fmean(turn[0] for turn in turns) * max(self._mix.mean_length_s, 1.0))
        return min(busy_rate(True), max(cached_rate, busy_rate(False)))


def _decode_s(worker: WorkerModel, prompt_tokens: int, output_tokens: int) -> float:
    batch = max(1, min(_FULL_BATCH, worker.spec.capacity_tokens // prompt_tokens))
    return decode_share_seconds(worker.profile.step_times, batch, prompt_tokens, output_tokens)
