"""The load that a fleet is bought for: that of so many users, or of a trace's busiest hour."""

from bisect import bisect_left
from statistics import fmean

from warmturn.common.errors import require
from warmturn.plan_formats.purchase import LONGEST_PAUSE_AT_WORK_S, Demand
from warmturn.sim.capacity import LoadTest, rounded_rate
from warmturn.trace.model import Trace

_HOUR_S = 3600


def demand_of(test: LoadTest, users: int | None) -> Demand:
    turns_per_session = test.mix.turns_per_session
    rate = _rate_of_users(test, users) if users else _busiest_hour_turns(test.trace) / turns_per_session
    rate = rounded_rate(rate)
    turns_per_hour = rate * turns_per_session
    return Demand(
        users=users,
        sessions_per_hour=rate,
        turns_per_hour=turns_per_hour,
        prompt_tokens_per_hour=turns_per_hour * fmean(request.input_length for request in test.trace.requests),
        output_tokens_per_hour=turns_per_hour * fmean(request.output_length for request in test.trace.requests),
    )


def _rate_of_users(test: LoadTest, users: int) -> float:
    """Returns sessions an hour, if all users are at work and each runs one session after another."""
    require(
        bool(test.trace.follow_ups()),
        "--users needs a trace of sessions, and this one has single requests: plan for its --busiest-hour",
    )
    return test.mix_with_pauses_cut(LONGEST_PAUSE_AT_WORK_S).sessions_per_hour(users)


def _busiest_hour_turns(trace: Trace) -> float:
    """A trace of less than an hour is taken to go on as it began."""
    times_s = sorted(request.arrival_s for request in trace.requests)
    span_s = times_s[-1] - times_s[0]
    require(
        trace.has_common_clock and span_s > 0,
        "this trace does not say when its sessions began, so it has no busiest hour: give --users",
    )
    if span_s < _HOUR_S:
        return (len(times_s) - 1) * _HOUR_S / span_s
    return max(bisect_left(times_s, start_s + _HOUR_S) - index for index, start_s in enumerate(times_s))
