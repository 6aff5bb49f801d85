"""A calibration's points, and how well it foretold those that it had not seen."""

import statistics

from warmturn.common.units import format_bytes
from warmturn.cost.lookup import types_in_words
from warmturn.cost.profile import CostProfile, Point
from warmturn.report.section import Cell, Row, Section, cell, format_seconds

_HEADINGS = {
    "prefill": "prefill",
    "decode": "decode",
    "mixed_prefill": "prefill beside decodes",
    "mixed_step": "decodes beside a prefill",
}


def calibration_section(profile: CostProfile) -> Section:
    errors = [abs(_error(point)) for point in profile.points]
    link = profile.link_in_words
    if not profile.is_link_measured:
        link += ": --transfer measures it"
    row_groups = {}
    for kind, heading in _HEADINGS.items():
        row_groups[heading] = [_row(point) for point in profile.points if point.kind == kind]
    return Section(
        title=f"Calibration: {profile.model} on {profile.hardware}, {profile.origin}",
        verdict=f"On points left out of the fit, it is off by {statistics.mean(errors):.1%} on average, "
        f"and {max(errors):.1%} at most.",
        facts={
            "Holds for": f"{types_in_words(profile)}, TP size {profile.tp_size}, "
            f"chunks of {profile.max_step_tokens:,} tokens",
            "Cache": f"{format_bytes(profile.cache_bytes)}, at {format_bytes(profile.kv_bytes_per_token)} a token",
            "Link": link,
            "Host tier": f"{profile.host_bytes_per_s / 1e9:.3g} GB/s, assumed",
        },
        columns=["", "measured", "left out of the fit", "error"],
        row_groups=row_groups,
    )


def _row(point: Point) -> Row:
    prefill = f"{point.new_tokens:,} new tokens after {point.cached_tokens:,}"
    beside = f"batch {point.batch} at {point.batch_tokens // point.batch:,}"
    name = {
        "prefill": f"TTFT, {prefill}",
        "decode": f"Decode step, batch {point.batch} at {point.cached_tokens:,} tokens",
        "mixed_prefill": f"TTFT, {prefill}, {beside}",
        "mixed_step": f"Step, {prefill}, {beside}",
    }[point.kind]
    times = [cell(seconds, format_seconds) for seconds in (point.measured_s, point.predicted_s)]
    return Row(name, [*times, Cell(f"{_error(point):+.0%}")])


def _error(point: Point) -> float:
    return (point.predicted_s or 0) / point.measured_s - 1
