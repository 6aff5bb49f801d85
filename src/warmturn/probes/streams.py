"""What the streams of one batch say of the worker's steps."""

import statistics
from bisect import bisect_left, bisect_right
from collections.abc import Sequence
from typing import NamedTuple

from warmturn.measure.exchange import Exchange

# An answer can overtake the other streams' tokens of its own step, and an engine then still has to free its blocks.
_SETTLING_STEPS = 1.5


class _StreamPosition(NamedTuple):
    """How many of a stream's tokens had come at some time."""

    time_s: float
    tokens: int


class BatchStreams:
    """The streams of a batch, in the time in which all of them run.

    A first token is late by what the front end spends on the other prompts, so a stream's own TPOT is too low.
    """

    def __init__(self, exchanges: Sequence[Exchange]) -> None:
        start_s = max(stream.first_token_s or 0 for stream in exchanges)
        end_s = min(stream.last_token_s or 0 for stream in exchanges)
        self._streams: list[list[_StreamPosition]] = []
        for stream in exchanges:
            marks = [mark for mark in _marks_of(stream) if start_s < mark.time_s <= end_s]
            if len(marks) > 1:
                self._streams.append(marks)

    @property
    def step_s(self) -> float | None:
        """The time of one decode step, or None if the streams never ran together."""
        steps_s = []
        for first, *_, last in self._streams:
            if last.tokens > first.tokens:
                steps_s.append((last.time_s - first.time_s) / (last.tokens - first.tokens))
        return statistics.median(steps_s) if steps_s else None

    def mixed_step_s(self, newcomer: Exchange, usual_step_s: float) -> float | None:
        """Returns the time of the step that served a newcomer: a usual one, and all that the streams lost to it."""
        steps_s = []
        for marks in self._streams:
            times_s = [mark.time_s for mark in marks]
            before = bisect_right(times_s, newcomer.sent_s) - 1
            after = bisect_left(times_s, newcomer.ended_s + _SETTLING_STEPS * usual_step_s)
            if before >= 0 and after < len(marks):
                usual_steps = marks[after].tokens - marks[before].tokens - 1
                steps_s.append(times_s[after] - times_s[before] - usual_steps * usual_step_s)
        # On a host whose speed drifts they can seem to have gained time, and one such point would spoil a fit.
        return max(statistics.median(steps_s), usual_step_s) if steps_s else None


def first_token_delay_s(stream: Exchange) -> float:
    """Returns how much later a lone stream's first token came than the pace of its second half says."""
    marks = _marks_of(stream)
    middle = marks[len(marks) // 2]
    last = marks[-1]
    if last.tokens <= middle.tokens:
        return 0.0
    step_s = (last.time_s - middle.time_s) / (last.tokens - middle.tokens)
    due_s = last.time_s - (last.tokens - 1) * step_s
    return marks[0].time_s - due_s


def _marks_of(stream: Exchange) -> list[_StreamPosition]:
    """Chunks that came at one time make one mark. Where chunks do not count their tokens, each has an equal share."""
    are_counted = all(tokens for _, tokens in stream.chunks)
    share = (stream.output_tokens or len(stream.chunks)) / max(len(stream.chunks), 1)
    tokens_by_time = {}
    for number, (time_s, tokens) in enumerate(stream.chunks, start=1):
        tokens_by_time[time_s] = tokens if are_counted else round(share * number)
    return [_StreamPosition(time_s, tokens) for time_s, tokens in tokens_by_time.items()]
