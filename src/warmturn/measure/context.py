"""Taking the turns that exceed a context out of a trace, before anything is made of it."""

from dataclasses import replace as replace_fields

from msgspec.structs import replace

from warmturn.common.errors import UsageError, require
from warmturn.measure.settings import LoadSettings
from warmturn.trace.model import Trace, TraceRequest
from warmturn.trace.reshape import keep_requests, scale_lengths


def too_long(trace: Trace, context_tokens: int) -> set[str]:
    """Returns the ids of the requests whose prompt and answer do not fit."""
    return {
        request.request_id
        for request in trace.requests
        if request.input_length + request.output_length > context_tokens
    }


def leave_out_too_long(trace: Trace, load: LoadSettings, context_tokens: int | None) -> Trace:
    """Does so only if `load` asks. Lengths count as --length-scale will make them, and are returned unscaled."""
    if not load.leave_out_too_long:
        return trace
    if context_tokens is None:
        raise UsageError("--leave-out-too-long needs the context's length, and this server does not state one")
    left_out = too_long(scale_lengths(trace, load.length_scale or 1.0), context_tokens)
    require(
        len(left_out) < len(trace.requests),
        f"every turn is longer than the context of {context_tokens} tokens: "
        "use a model with a longer one, or give a --length-scale",
    )
    if not left_out:
        return trace
    kept = {request.request_id: request for family in trace.families() for request in _relinked(family, left_out)}
    requests = [kept.get(request.request_id, request) for request in trace.requests]
    return keep_requests(replace_fields(trace, requests=requests), kept)


def _relinked(family: list[TraceRequest], left_out: set[str]) -> list[TraceRequest]:
    """A turn whose predecessor is left out follows the last one that stays, after all the pauses between them."""
    kept: list[TraceRequest] = []
    # For each request that is left out: the one before it that stays, and the pauses since that was answered.
    gaps: dict[str | None, tuple[str | None, float]] = {}
    for request in family:
        after, paused_s = gaps.get(request.after, (request.after, 0.0))
        paused_s += request.think_s or 0.0
        if request.request_id in left_out:
            gaps[request.request_id] = after, paused_s
        elif after == request.after:
            kept.append(request)
        elif after is not None:
            think_s = None if request.think_s is None else paused_s
            kept.append(replace(request, after=after, think_s=think_s, continues=False))
        elif kept:
            # Sub-agents of a start that is left out stay in one family, or each would count as a session's arrival.
            think_s = max(0.0, request.arrival_s - kept[0].arrival_s)
            kept.append(replace(request, after=kept[0].request_id, think_s=think_s, continues=False))
        else:
            kept.append(replace(request, after=None, think_s=None, continues=False))
    return kept
