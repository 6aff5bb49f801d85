"""Sessions in which each prompt is the one before, its answer, and an append of one fixed length."""

from dataclasses import replace as replace_fields

from msgspec.structs import replace

from warmturn.common.errors import require
from warmturn.trace.model import MAX_REQUEST_TOKENS, Origin, Trace, TraceRequest
from warmturn.trace.settings import FixedLengthSettings, SmallAppendSettings


def normalize_lengths(trace: Trace, lengths: FixedLengthSettings) -> Trace:
    """Times and sessions stay. Sessions share nothing with each other."""
    fixed: dict[str, TraceRequest] = {}
    for request in trace.requests:
        after = fixed[request.after] if request.after else None
        before = after if after and after.session_id == request.session_id else None
        input_length = lengths.initial_input_length
        if before:
            input_length = before.input_length + before.output_length + lengths.append_input_length
        require(
            max(input_length, lengths.output_length) <= MAX_REQUEST_TOKENS,
            f"turn {request.turn} would be over the limit of {MAX_REQUEST_TOKENS} tokens: "
            "lower --initial-input-length, --append-input-length or --output-length",
        )
        fixed[request.request_id] = replace(
            request,
            input_length=input_length,
            output_length=lengths.output_length,
            continues=before is not None,
            shares_with=before.request_id if before else None,
            shared_tokens=before.input_length if before else 0,
            cached_tokens=None,
        )
    origin = replace(trace.origin, sharing="exact", has_estimated_lengths=False)
    return replace_fields(trace, requests=list(fixed.values()), origin=origin)


def make_small_append_trace(settings: SmallAppendSettings, lengths: FixedLengthSettings) -> Trace:
    requests = [
        TraceRequest(
            request_id=f"session-{index}#{turn}",
            session_id=f"session-{index}",
            turn=turn,
            arrival_s=round(index * settings.session_stagger_s + (turn - 1) * settings.inter_turn_gap_s, 6),
            input_length=1,
            output_length=1,
            after=f"session-{index}#{turn - 1}" if turn > 1 else None,
            think_s=settings.inter_turn_gap_s if turn > 1 else None,
        )
        for index in range(settings.session_count)
        for turn in range(1, settings.turns_per_session + 1)
    ]
    requests.sort(key=lambda request: request.arrival_s)
    timed = Trace(requests, has_common_clock=True, prefers_think_time=True, origin=Origin("generated"))
    return normalize_lengths(timed, lengths)
