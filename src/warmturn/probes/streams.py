"""What the streams of one batch say of the worker's steps."""

import statistics
from bisect import bisect_left, bisect_right
from collections.abc import Sequence

from warmturn.measure.exchange import Exchange

# An answer can overtake the other streams' tokens of its own step, and an engine then still has to free its blocks.
_SETTLING_STEPS = 1.5


class Streams:
    """Only the time in which all of them run counts.

    A first token is late by what the front end spends on the other prompts, so a stream's own TPOT is too low.
    """

    def __init__(self, exchanges: Sequence[Exchange]) -> None:
        start_s = max(each.first_token_s or 0 for each in exchanges)
        end_s = min(each.last_token_s or 0 for each in exchanges)
        courses = [[mark for mark in _course_of(each) if start_s < mark[0] <= end_s] for each in exchanges]
        self._courses = [course for course in courses if len(course) > 1]

    @property
    def step_s(self) -> float | None:
        """None if they never ran together."""
        ends = [(course[0], course[-1]) for course in self._courses]
        steps_s = [(last_s - first_s) / (last - first) for (first_s, first), (last_s, last) in ends if last > first]
        return statistics.median(steps_s) if steps_s else None

    def mixed_step_s(self, newcomer: Exchange, usual_step_s: float) -> float | None:
        """Of the step that served a newcomer: a usual one, and all that the streams lost to it for good."""
        steps_s = []
        for course in self._courses:
            times_s = [time_s for time_s, _ in course]
            before = bisect_right(times_s, newcomer.sent_s) - 1
            after = bisect_left(times_s, newcomer.ended_s + _SETTLING_STEPS * usual_step_s)
            if before >= 0 and after < len(course):
                usual_steps = course[after][1] - course[before][1] - 1
                steps_s.append(times_s[after] - times_s[before] - usual_steps * usual_step_s)
        # On a host whose speed drifts they can seem to have gained time, and one such point would spoil a fit.
        return max(statistics.median(steps_s), usual_step_s) if steps_s else None


def first_token_delay_s(stream: Exchange) -> float:
    """How much later a lone stream's first token came than the pace of its second half says."""
    course = _course_of(stream)
    (middle_s, middle), (last_s, last) = course[len(course) // 2], course[-1]
    if last <= middle:
        return 0.0
    due_s = last_s - (last - 1) * (last_s - middle_s) / (last - middle)
    return course[0][0] - due_s


def _course_of(stream: Exchange) -> list[tuple[float, int]]:
    """How many tokens had come at each time. Where chunks do not say, each has an equal share."""
    chunks = stream.chunks
    are_counted = all(tokens for _, tokens in chunks)
    share = (stream.output_tokens or len(chunks)) / max(len(chunks), 1)
    counts = (tokens if are_counted else round(share * (index + 1)) for index, (_, tokens) in enumerate(chunks))
    return list(dict(zip((time_s for time_s, _ in chunks), counts, strict=True)).items())
