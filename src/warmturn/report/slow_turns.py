"""A run's slowest turns, as a table."""

from warmturn.measure.comparison import rounding_tokens_of
from warmturn.measure.records import Run
from warmturn.measure.slow_turns import SlowTurn, slowest_turns
from warmturn.report.section import Cell, Row, Section, format_seconds

_LISTED_TURNS = 5
_LEAST_SHOWN_SHARE = 0.01


def slow_turns_section(run: Run) -> Section:
    turns = slowest_turns(run.records, _LISTED_TURNS, rounding_tokens_of(run.summary))
    return Section(
        title=f"Slowest turns of {run.summary.label}",
        columns=["Turn", "Wait", "Prompt", "Route", "Where the time went", "Cache"],
        row_groups={"": list(map(_row, turns))},
    )


def _row(turn: SlowTurn) -> Row:
    record = turn.record
    route = ""
    if record.route:
        route = f"{record.route} on {record.worker}"
        if lender := record.prefill_worker or record.source_worker:
            route += f" from {lender}"
    phases = [
        f"{phase} {format_seconds(seconds)}"
        for phase, seconds in turn.phases_s.items()
        if seconds > _LEAST_SHOWN_SHARE * turn.wait_s
    ]
    texts = [format_seconds(turn.wait_s), f"{record.input_length:,}", route, ", ".join(phases), turn.cache]
    return Row(record.request_id, list(map(Cell, texts)))
