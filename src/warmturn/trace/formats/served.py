"""Traffic that our router recorded."""

import logging
from collections import Counter

import numpy as np

from warmturn.common.lines import Lines, require_version
from warmturn.trace.calls import Call, chain_sessions, in_arrival_order, link
from warmturn.trace.model import MAX_REQUEST_TOKENS, MAX_SECONDS, Origin, Trace
from warmturn.wire.served import FORMAT_VERSION, KEY_BYTES, ServedHeader, ServedTurn

log = logging.getLogger(__name__)

_MODELS_SHOWN = 8


def read(lines: Lines) -> Trace:
    calls: list[Call] = []
    is_estimated = False
    turns_by_model: Counter[str] = Counter()
    for row in lines.rows(ServedHeader | ServedTurn, may_be_torn=True):  # type: ignore[arg-type]
        if isinstance(row, ServedTurn):
            calls.append(_call(row, str(len(calls) + 1)))
            is_estimated |= row.is_estimated
            if row.model:
                turns_by_model[row.model] += 1
        else:
            require_version(row.format_version, FORMAT_VERSION)
    calls = in_arrival_order(calls)
    chain_sessions(calls)
    name = "recorded by the router"
    if len(turns_by_model) > 1:
        name += f", for {len(turns_by_model)} models"
        _warn_of_mixture(turns_by_model)
    origin = Origin(name, "blocks", has_estimated_lengths=is_estimated, skipped_rows=lines.skipped_count)
    return Trace(link(calls), has_common_clock=True, prefers_think_time=True, origin=origin)


def _warn_of_mixture(turns_by_model: Counter[str]) -> None:
    """A plan or a replay would give one model the traffic of all."""
    shown = ", ".join(f"{model[:200]!r} ({turns})" for model, turns in turns_by_model.most_common(_MODELS_SHOWN))
    log.warning(
        "the trace has the turns of %d models, which are read as one workload: %s. "
        "For one model's traffic, remove the lines with another `model`",
        len(turns_by_model),
        shown,
    )


def _call(row: ServedTurn, request_id: str) -> Call:
    bounds = {
        "arrival_unix": MAX_SECONDS,
        "duration_s": MAX_SECONDS,
        "waited_s": MAX_SECONDS,
        **dict.fromkeys(("input_length", "output_length", "block_count", "first_block"), MAX_REQUEST_TOKENS),
    }
    for field, most in bounds.items():
        if not 0 <= getattr(row, field) <= most:
            raise ValueError(f"`{field}` must be from 0 to {most:.0f}")
    if len(row.keys) % KEY_BYTES:
        raise ValueError(f"`keys` is not a whole number of keys of {KEY_BYTES} bytes")
    return Call(
        request_id=request_id,
        session_id=f"session-{row.session}"[:1024],
        arrival_s=row.arrival_unix,
        input_length=row.input_length,
        output_length=row.output_length,
        keys=np.frombuffer(row.keys, np.uint64),
        first_block=row.first_block,
        block_tokens=row.input_length / max(row.block_count, 1),
        duration_s=row.duration_s,
        waited_s=row.waited_s,
        cached_tokens=None if row.cached_tokens is None else min(max(row.cached_tokens, 0), row.input_length),
    )
