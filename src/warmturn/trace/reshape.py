"""Smaller, shorter or shifted traces, with the sharing intact."""

from collections.abc import Collection, Sequence
from dataclasses import replace as replace_fields

from msgspec.structs import replace

from warmturn.common.errors import require
from warmturn.trace.model import MAX_REQUEST_TOKENS, Trace, TraceRequest


def keep_requests(trace: Trace, request_ids: Collection[str]) -> Trace:
    """The kept requests must include their predecessors. What two shared through a third, they still share."""
    by_id = {request.request_id: request for request in trace.requests}
    # For a request that is left out: the kept one that has the most of its prompt so far, and how much.
    heirs: dict[str, tuple[str, int]] = {}
    kept = []
    for request in trace.requests:
        if request.request_id not in request_ids:
            continue
        owner = request.shares_with
        tokens = request.shared_tokens
        # The search goes up the prefix tree, until it meets a request that is kept.
        while owner is not None and owner not in request_ids:
            if owner in heirs:
                heir, heir_tokens = heirs[owner]
                if tokens > heir_tokens:
                    heirs[owner] = request.request_id, tokens
                owner = heir
                tokens = min(tokens, heir_tokens)
            else:
                heirs[owner] = request.request_id, tokens
                left_out = by_id[owner]
                owner = left_out.shares_with
                tokens = min(tokens, left_out.shared_tokens)
        kept.append(replace(request, shares_with=owner, shared_tokens=tokens))
    return replace_fields(trace, requests=kept)


def first_requests(trace: Trace, count: int) -> Trace:
    arrival_s: dict[str, float] = {}
    for request in trace.requests:
        arrival_s[request.request_id] = max(request.arrival_s, arrival_s[request.after] if request.after else 0)
    return keep_requests(trace, set(sorted(arrival_s, key=arrival_s.__getitem__)[:count]))


def scale_lengths(trace: Trace, scale: float) -> Trace:
    """Every position goes through one rising function, so prefixes stay prefixes. No length falls to 0."""
    longest = max(max(request.input_length, request.output_length) for request in trace.requests)
    require(
        longest * scale <= MAX_REQUEST_TOKENS,
        f"--length-scale {scale:g} makes a request over {MAX_REQUEST_TOKENS} tokens",
    )
    scaled = [
        replace(
            request,
            input_length=max(1, round(request.input_length * scale)),
            output_length=max(1, round(request.output_length * scale)),
            shared_tokens=round(request.shared_tokens * scale),
            cached_tokens=None,
        )
        for request in trace.requests
    ]
    return replace_fields(trace, requests=scaled)


def start_families_at(trace: Trace, starts_s: Sequence[float]) -> Trace:
    """Puts the families on one clock, each starting at its own time."""
    shifted: dict[str, TraceRequest] = {}
    for family, start_s in zip(trace.families(), starts_s, strict=True):
        first_s = min(request.arrival_s for request in family)
        for request in family:
            shifted[request.request_id] = replace(request, arrival_s=request.arrival_s - first_s + start_s)
    requests = [shifted[request.request_id] for request in trace.requests]
    return replace_fields(trace, requests=requests, has_common_clock=True)
