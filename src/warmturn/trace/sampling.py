"""Choosing whole sessions, each with its sub-agents."""

import logging
import math
import random
from collections.abc import Callable
from dataclasses import dataclass, replace

from warmturn.common.errors import flag_name, require
from warmturn.trace.model import Trace, TraceRequest
from warmturn.trace.reshape import keep_requests, start_families_at
from warmturn.trace.settings import USUAL_WINDOW_S, SampleSettings

log = logging.getLogger(__name__)

_SMALL_APPEND_PRESETS = {
    "min_initial_input_tokens": 2048,
    "max_append_input_tokens": 2048,
    "min_overlap_ratio": 0.75,
}


@dataclass(frozen=True)
class _Features:
    """What the filters look at, in the main session of a family."""

    start_s: float
    turns: int
    initial_input_tokens: int
    append_input_tokens: int
    output_tokens: int
    overlap_ratio: float


def sample_sessions(
    trace: Trace, settings: SampleSettings, seed: int, least_sessions: int = 0, least_requests: int = 0
) -> Trace:
    """Without a sample rate, take sessions until there are `least_sessions` and `least_requests`."""
    # Agents' own sessions lie weeks apart. A window would hold nearly none, and at their recorded times those of a
    # sample would never overlap. So they are taken from any time, and lose their common clock.
    is_from_any_time = settings.target_duration_s is None and trace.origin.sharing == "inferred"
    if settings.target_duration_s is None and not is_from_any_time:
        settings = replace(settings, target_duration_s=USUAL_WINDOW_S)
        _note_usual_window(trace, settings.start_time_s)
    families = _eligible(trace, settings)
    random.Random(seed).shuffle(families)
    rate = settings.session_sample_rate
    if rate is not None:
        families = families[: math.ceil(rate * len(families))]
    kept: set[str] = set()
    taken = 0
    for family in families:
        if rate is None and taken >= least_sessions and len(kept) >= least_requests:
            break
        if len(kept) + len(family) <= (settings.max_requests or math.inf):
            kept.update(request.request_id for request in family)
            taken += 1
    require(
        taken > 0, f"the sample is empty: every session has more than --max-requests {settings.max_requests}: raise it"
    )
    sample = keep_requests(trace, kept)
    if is_from_any_time:
        return replace(start_families_at(sample, [0.0] * taken), has_common_clock=False)
    return sample


def _note_usual_window(trace: Trace, start_s: float) -> None:
    starts_s = [family[0].arrival_s for family in trace.families()] if trace.has_common_clock else []
    if late_count := sum(time_s >= start_s + USUAL_WINDOW_S for time_s in starts_s):
        log.info(
            "%d of %d sessions start too late to be sampled: --target-duration-s is %g by default",
            late_count,
            len(starts_s),
            USUAL_WINDOW_S,
        )


def _eligible(trace: Trace, settings: SampleSettings) -> list[list[TraceRequest]]:
    if settings.sample_profile == "small-append":
        unset = {name: value for name, value in _SMALL_APPEND_PRESETS.items() if getattr(settings, name) is None}
        settings = replace(settings, **unset)  # type: ignore[arg-type]
    filters: dict[str, Callable[[_Features, float], bool]] = {
        "start_time_s": lambda session, bound: session.start_s >= bound,
        "target_duration_s": lambda session, bound: session.start_s < settings.start_time_s + bound,
        "min_turns": lambda session, bound: session.turns >= bound,
        "min_initial_input_tokens": lambda session, bound: session.initial_input_tokens >= bound,
        "max_initial_input_tokens": lambda session, bound: session.initial_input_tokens <= bound,
        "max_append_input_tokens": lambda session, bound: session.append_input_tokens <= bound,
        "max_output_tokens": lambda session, bound: session.output_tokens <= bound,
        "min_overlap_ratio": lambda session, bound: session.overlap_ratio >= bound,
    }
    remaining = [(family, _features(family, trace.has_common_clock)) for family in trace.families()]
    for name, passes in filters.items():
        if (bound := getattr(settings, name)) is not None:
            before = len(remaining)
            remaining = [(family, features) for family, features in remaining if passes(features, bound)]
            require(
                bool(remaining),
                f"the sample is empty: {flag_name(name)} {bound:g} excludes the last {before} session(s): loosen it",
            )
    return [family for family, _ in remaining]


def _features(family: list[TraceRequest], has_common_clock: bool) -> _Features:
    first = family[0]
    turns = {request.request_id: request for request in family if request.session_id == first.session_id}
    steps = [(turns[request.after], request) for request in turns.values() if request.after in turns and request.after]
    appends = [new.input_length - old.input_length - old.output_length for old, new in steps]
    return _Features(
        start_s=first.arrival_s if has_common_clock else 0.0,
        turns=len(turns),
        initial_input_tokens=first.input_length,
        append_input_tokens=max(appends, default=0),
        output_tokens=max(request.output_length for request in turns.values()),
        overlap_ratio=min((_covered_tokens(old, new) / new.input_length for old, new in steps), default=1.0),
    )


def _covered_tokens(old: TraceRequest, new: TraceRequest) -> int:
    if new.continues:
        return min(old.input_length + old.output_length, new.input_length)
    return min(new.shared_tokens, old.input_length)
