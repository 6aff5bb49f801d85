"""A load that is steady from its first moment, made of a trace's sessions.

Agent sessions last hours, so a run that starts empty spends most of its time filling up. Here sessions arrive as a
Poisson process that began long ago. Those already under way go on from the turn that they have reached.
"""

import random
from collections import defaultdict
from collections.abc import Callable, Iterator
from dataclasses import replace as replace_fields
from itertools import count

from msgspec.structs import replace

from warmturn.common.errors import require
from warmturn.trace.model import Request, Trace
from warmturn.trace.reshape import keep_requests
from warmturn.trace.settings import MAX_GENERATED_REQUESTS

# To judge how far a session has come.
_USUAL_TOKEN_S = 0.012

# From a request and the time at which its predecessor was answered, to its own. Both count from its family's start.
DueTime = Callable[[Request, float], float]


class SessionMix:
    def __init__(self, trace: Trace, due_s: DueTime) -> None:
        self._trace = trace
        self._families = [_from_zero(family) for family in trace.families()]
        self._usual_s = [_times_s(family, due_s, _USUAL_TOKEN_S) for family in self._families]
        self._earliest_s = [_times_s(family, due_s, 0.0) for family in self._families]
        self._lengths_s = [max(times_s.values()) for times_s in self._usual_s]

    @property
    def turns_per_session(self) -> float:
        return len(self._trace.requests) / len(self._families)

    @property
    def mean_length_s(self) -> float:
        return sum(self._lengths_s) / len(self._families)

    def steady(self, sessions_per_hour: float, end_s: float, resume_within_s: float, seed: int) -> Trace:
        """Sessions are drawn in shuffled rounds. A seed gives the same ones, in the same order, at any rate."""
        sessions_per_s, longest_s = sessions_per_hour / 3600, max(self._lengths_s)
        require(
            sessions_per_s * (end_s * self.turns_per_session + longest_s) <= 5 * MAX_GENERATED_REQUESTS,
            f"this rate and duration make over {5 * MAX_GENERATED_REQUESTS} turns: lower one",
        )
        rounds: defaultdict[str, list[Request]] = defaultdict(list)
        for name, index, start_s, _ in self._arrivals("+", sessions_per_s, end_s, seed):
            rounds[name] += self._part(index, start_s, 0.0, end_s)
        for name, index, age_s, draw in self._arrivals("-", sessions_per_s, longest_s, seed):
            # Their caches are cold, so they join one by one.
            if (reached_s := age_s + draw * resume_within_s) <= self._lengths_s[index]:
                rounds[name] += self._part(index, -age_s, reached_s, end_s)
        requests = [each for name, parts in rounds.items() for each in self._renamed(name, parts)]
        require(bool(requests), "no session arrives in so short a time: raise --session-rate or --steady-s")
        return replace_fields(self._trace, requests=requests, has_common_clock=True)

    def _arrivals(
        self, side: str, sessions_per_s: float, span_s: float, seed: int
    ) -> Iterator[tuple[str, int, float, float]]:
        """Each with its round's name, its family, its distance from time zero, and a number from 0 to 1."""
        generator, time_s = random.Random(f"{side}{seed}"), 0.0
        for number in count(1):
            for index in generator.sample(range(len(self._families)), len(self._families)):
                if (time_s := time_s + generator.expovariate(1) / sessions_per_s) >= span_s:
                    return
                yield f"{side}{number}", index, time_s, generator.random()

    def _part(self, index: int, start_s: float, reached_s: float, end_s: float) -> Iterator[Request]:
        """Of a family that starts then, the turns from `reached_s` into it that could be due before the end."""
        usual_s, earliest_s = self._usual_s[index], self._earliest_s[index]
        # For each turn that is taken, how much later than at the earliest it is due.
        lags_s: dict[str | None, float] = {}
        for request in self._families[index]:
            name, after = request.request_id, request.after
            if after is not None and usual_s[after] >= reached_s:
                if after in lags_s and start_s + lags_s[after] + earliest_s[name] < end_s:
                    lags_s[name] = lags_s[after]
                    yield replace(request, arrival_s=max(0.0, request.arrival_s + start_s))
            elif reached_s <= usual_s[name] < end_s - start_s:
                lags_s[name] = usual_s[name] - earliest_s[name]
                yield replace(request, arrival_s=usual_s[name] + start_s, after=None, think_s=None, continues=False)

    def _renamed(self, suffix: str, parts: list[Request]) -> Iterator[Request]:
        """A round shares prefixes within itself as the trace does, and none with another."""
        placed = {request.request_id: request for request in parts}
        for sharing in keep_requests(self._trace, placed).requests:
            request = placed[sharing.request_id]
            yield replace(
                request,
                request_id=f"{request.request_id}@{suffix}",
                session_id=f"{request.session_id}@{suffix}",
                after=request.after and f"{request.after}@{suffix}",
                shares_with=sharing.shares_with and f"{sharing.shares_with}@{suffix}",
                shared_tokens=sharing.shared_tokens,
            )


def name_in_trace(request_id: str) -> str:
    """Without its round."""
    return request_id.rpartition("@")[0]


def _from_zero(family: list[Request]) -> list[Request]:
    first_s = min(request.arrival_s for request in family)
    return [replace(request, arrival_s=request.arrival_s - first_s) for request in family]


def _times_s(family: list[Request], due_s: DueTime, token_s: float) -> dict[str, float]:
    times_s: dict[str, float] = {}
    answered_s: dict[str | None, float] = {None: 0.0}
    for request in family:
        times_s[request.request_id] = due_s(request, answered_s[request.after])
        answered_s[request.request_id] = times_s[request.request_id] + token_s * request.output_length
    return times_s
