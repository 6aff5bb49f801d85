"""A load that is steady from its first moment, made of a trace's sessions.

Agent sessions last hours, so a run that starts empty spends most of its time filling up. Here sessions arrive as a
Poisson process that began long ago. Those already under way go on from the turn that they have reached.
"""

import random
from collections import defaultdict
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from dataclasses import replace as replace_fields
from itertools import count
from typing import NamedTuple

from msgspec.structs import replace

from warmturn.common.errors import require
from warmturn.trace.model import Trace, TraceRequest
from warmturn.trace.reshape import keep_requests
from warmturn.trace.settings import MAX_GENERATED_REQUESTS

MAX_STEADY_TURNS = 5 * MAX_GENERATED_REQUESTS

# To judge how far a session has come.
_USUAL_TOKEN_S = 0.012

# From a request and the time at which its predecessor was answered, to its own. Both count from its family's start.
DueTime = Callable[[TraceRequest, float], float]


@dataclass(frozen=True)
class UnderWay:
    """A session as it is found at some moment. Times count from its start."""

    round_number: int
    # Among the trace's families.
    index: int
    reached_s: float
    length_s: float
    # The turns with which it goes on, earliest first. It has none during its last answer.
    openings: list[tuple[TraceRequest, float]]


class _Arrival(NamedTuple):
    round_number: int
    # Among the trace's families.
    family_index: int
    # From time zero.
    distance_s: float
    # A random number from 0 to 1.
    draw: float


class SessionMix:
    """A trace's families, from which sessions are drawn again and again, in shuffled rounds."""

    def __init__(self, trace: Trace, due_s: DueTime) -> None:
        self._trace = trace
        self._families = [_from_zero(family) for family in trace.families()]
        # For each family, when its turns are due: with answers at a usual speed, and with answers that take no time.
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
        """Returns a steady load. A seed gives the same sessions, in the same order, at any rate."""
        sessions_per_s = sessions_per_hour / 3600
        longest_s = max(self._lengths_s)
        require(
            sessions_per_s * (end_s * self.turns_per_session + longest_s) <= MAX_STEADY_TURNS,
            f"this rate and duration make over {MAX_STEADY_TURNS} turns: lower --session-rate or --steady-s",
        )
        rounds: defaultdict[int, list[TraceRequest]] = defaultdict(list)
        under_way: dict[str, str] = {}
        for number, index, start_s, _ in self._arrivals("+", sessions_per_s, end_s, seed):
            rounds[number] += self._part(index, start_s, 0.0, end_s)
        # Those that arrived before time zero, and are still under way.
        for number, index, age_s, draw in self._arrivals("-", sessions_per_s, longest_s, seed):
            # Their caches are cold, so they join one by one.
            reached_s = age_s + draw * resume_within_s
            if reached_s > self._lengths_s[index]:
                continue
            part = list(self._part(index, -age_s, reached_s, end_s))
            rounds[-number] += part
            root = name_in_round(self._families[index][0].session_id, -number)
            for request in part:
                if request.after is None:
                    under_way[name_in_round(request.request_id, -number)] = root
        requests: list[TraceRequest] = []
        for number, parts in rounds.items():
            requests += self._renamed(number, parts)
        require(bool(requests), "no session arrives in so short a time: raise --session-rate or --steady-s")
        return replace_fields(self._trace, requests=requests, has_common_clock=True, under_way=under_way)

    def shuffled_rounds(self, seed: int) -> Iterator[tuple[int, int]]:
        """Yields the round and the index of one family after another, without end."""
        generator = random.Random(f"+{seed}")
        for number in count(1):
            for index in generator.sample(range(len(self._families)), len(self._families)):
                yield number, index

    def under_way(self, agents: int, seed: int) -> Iterator[UnderWay]:
        """Yields what agents that run one session after another are found doing. A longer session is likelier.

        All sessions are laid end to end, and the agents stand at even distances along them.
        """
        generator = random.Random(f"-{seed}")
        lengths_s = [self._whole_length_s(index) for index in range(len(self._families))]
        distance_s = sum(lengths_s) / agents
        reached_s = generator.random() * distance_s
        for index in generator.sample(range(len(lengths_s)), len(lengths_s)):
            number = 0
            while agents and reached_s < lengths_s[index]:
                agents -= 1
                number -= 1
                yield UnderWay(number, index, reached_s, lengths_s[index], self._openings(index, reached_s))
                reached_s += distance_s
            reached_s -= lengths_s[index]

    def sessions_per_hour(self, agents: int) -> float:
        """Returns about how many sessions a closed loop starts, if nobody waits."""
        mean_s = sum(map(self._whole_length_s, range(len(self._families)))) / len(self._families)
        return 3600 * agents / max(mean_s, 1.0)

    def _whole_length_s(self, index: int) -> float:
        """Returns a family's time to the end of its last answer."""
        usual_s = self._usual_s[index]
        family = self._families[index]
        return max(usual_s[request.request_id] + _USUAL_TOKEN_S * request.output_length for request in family)

    def _openings(self, index: int, reached_s: float) -> list[tuple[TraceRequest, float]]:
        """Returns the turns that are due from `reached_s` on, and follow no other such turn."""
        usual_s = self._usual_s[index]
        openings = []
        for request in self._families[index]:
            is_next = request.after is None or usual_s[request.after] < reached_s
            if is_next and usual_s[request.request_id] >= reached_s:
                openings.append((request, usual_s[request.request_id]))
        return sorted(openings, key=lambda opening: opening[1])

    def _arrivals(self, side: str, sessions_per_s: float, span_s: float, seed: int) -> Iterator[_Arrival]:
        """Yields a Poisson process on one side of time zero, `+` or `-`."""
        generator = random.Random(f"{side}{seed}")
        distance_s = 0.0
        for number in count(1):
            for index in generator.sample(range(len(self._families)), len(self._families)):
                distance_s += generator.expovariate(1) / sessions_per_s
                if distance_s >= span_s:
                    return
                yield _Arrival(number, index, distance_s, generator.random())

    def _part(self, index: int, start_s: float, reached_s: float, end_s: float) -> Iterator[TraceRequest]:
        """Yields the turns of a family that starts then, from `reached_s` into it, that may be due before the end."""
        usual_s = self._usual_s[index]
        earliest_s = self._earliest_s[index]
        # For each turn that is taken, how much later than at the earliest it is due.
        lags_s: dict[str | None, float] = {}
        for request in self._families[index]:
            name = request.request_id
            after = request.after
            if after is not None and usual_s[after] >= reached_s:
                if after in lags_s and start_s + lags_s[after] + earliest_s[name] < end_s:
                    lags_s[name] = lags_s[after]
                    yield replace(request, arrival_s=max(0.0, request.arrival_s + start_s))
            elif reached_s <= usual_s[name] < end_s - start_s:
                lags_s[name] = usual_s[name] - earliest_s[name]
                yield replace(request, arrival_s=usual_s[name] + start_s, after=None, think_s=None, continues=False)

    def _renamed(self, number: int, parts: list[TraceRequest]) -> Iterator[TraceRequest]:
        """A round shares prefixes within itself as the trace does, and none with another."""
        placed = {request.request_id: request for request in parts}
        for sharing in keep_requests(self._trace, placed).requests:
            request = placed[sharing.request_id]
            yield replace(
                request,
                request_id=name_in_round(request.request_id, number),
                session_id=name_in_round(request.session_id, number),
                after=request.after and name_in_round(request.after, number),
                shares_with=sharing.shares_with and name_in_round(sharing.shares_with, number),
                shared_tokens=sharing.shared_tokens,
            )


def name_in_round(name: str, round_number: int) -> str:
    """Sessions that began before the run are in rounds below 0."""
    return f"{name}@{round_number:+}"


def name_in_trace(request_id: str) -> str:
    """Returns a request's id without its round."""
    return request_id.rpartition("@")[0]


def _from_zero(family: list[TraceRequest]) -> list[TraceRequest]:
    first_s = min(request.arrival_s for request in family)
    return [replace(request, arrival_s=request.arrival_s - first_s) for request in family]


def _times_s(family: list[TraceRequest], due_s: DueTime, token_s: float) -> dict[str, float]:
    times_s: dict[str, float] = {}
    answered_s: dict[str | None, float] = {None: 0.0}
    for request in family:
        times_s[request.request_id] = due_s(request, answered_s[request.after])
        answered_s[request.request_id] = times_s[request.request_id] + token_s * request.output_length
    return times_s
