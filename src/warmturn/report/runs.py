"""Runs side by side, in words and figures."""

import math
from collections.abc import Callable, Sequence
from dataclasses import replace
from functools import partial
from typing import Any, Literal, cast

from warmturn.common.statistics import ratio
from warmturn.common.units import format_bytes
from warmturn.measure.comparison import TIE_RATIO
from warmturn.measure.records import Run, Summary
from warmturn.report import narrative
from warmturn.report.grouping import grouped
from warmturn.report.section import (
    NOT_MEASURED,
    Formatter,
    Row,
    Section,
    cell,
    format_count,
    format_seconds,
    format_share,
)

_SHARED_SETTINGS = ("workload_id", "prompt_format", "slo_ttft_s", "slo_ttft_prefill_factor", "slo_tpot_ms")

_Getter = Callable[[Summary], float | None]
_Better = Literal["lower", "higher"] | None


def group_runs(runs: Sequence[Run]) -> list[list[Run]]:
    """Only runs of the same requests, habits, pauses and targets, all live or all simulated, can be ranked."""
    return grouped(runs, _are_comparable)


def _are_comparable(one: Run, other: Run) -> bool:
    return _terms_of(one.summary) == _terms_of(other.summary) and _have_same_allowances(one, other)


def _terms_of(summary: Summary) -> tuple[object, ...]:
    """Returns what must be equal in runs that are ranked together."""
    habits = set(summary.settings.get("habit", ()))
    is_over_duration = summary.measured_s is None
    return summary.simulated, summary.left_out, is_over_duration, habits, *map(summary.settings.get, _SHARED_SETTINGS)


def _have_same_allowances(one: Run, other: Run) -> bool:
    """Compares the runs' ideal prefill times by their records, since not every summary names their source."""
    if not one.summary.settings["slo_ttft_prefill_factor"]:
        return True
    ideals_s = {record.request_id: record.ideal_prefill_s or 0 for record in one.records}
    return all(
        math.isclose(ideals_s[record.request_id], record.ideal_prefill_s or 0)
        for record in other.records
        if record.request_id in ideals_s
    )


def run_section(runs: Sequence[Run]) -> Section:
    summaries = [run.summary for run in runs]
    failure = next((record for run in runs for record in run.records if record.error), None)
    first_failure = [f"First failure, {failure.request_id}: {failure.error}"] if failure else []
    unlike_turns = _unlike_turns(summaries)
    return Section(
        title=narrative.title(summaries),
        verdict=None if unlike_turns else narrative.verdict(summaries),
        facts=narrative.facts(summaries),
        caveats=narrative.caveats(summaries) + unlike_turns + first_failure,
        columns=["", *(summary.label for summary in summaries)],
        row_groups=_row_groups(summaries),
    )


def were_sent_same_requests(runs: Sequence[Run]) -> bool:
    """Under a steady load or a closed loop, a faster fleet gets through more of the same workload."""
    return len({frozenset(record.request_id for record in run.records) for run in runs}) == 1


def _unlike_turns(summaries: Sequence[Summary]) -> list[str]:
    """Returns a caveat if the runs got through clearly different numbers of turns."""
    counts = [summary.requests for summary in summaries if summary.can_be_ranked]
    if not counts or max(counts) <= min(counts) * TIE_RATIO:
        return []
    return [
        f"These runs got through {min(counts):,} to {max(counts):,} turns, so their times are not of the same "
        "requests. Compare their good turns a second."
    ]


class _Table:
    """Makes the rows of a table that has a column for each run."""

    def __init__(self, summaries: Sequence[Summary]) -> None:
        self.summaries = summaries

    def row(self, name: str, value_of: _Getter, formatter: Formatter = format_count, better: _Better = None) -> Row:
        """With `better`, the best of the runs that can be ranked is marked."""
        ranked_values = [value_of(summary) for summary in self.summaries if summary.can_be_ranked]
        best_values = _best_among(ranked_values, better) if better else []
        cells = []
        for summary in self.summaries:
            value = value_of(summary)
            cells.append(replace(cell(value, formatter), is_best=summary.can_be_ranked and value in best_values))
        return Row(name, cells)

    def times(self, name: str, field: str, *statistics: str) -> list[Row]:
        """Returns a row for each statistic of a distribution of times."""
        return [
            self.row(f"{name}, {statistic}", _field(f"{field}.{statistic}"), format_seconds, "lower")
            for statistic in statistics
        ]

    def rare_row(self, name: str, count_of: _Getter) -> list[Row]:
        """Returns no row if the count is 0 in every run."""
        if not any(map(count_of, self.summaries)):
            return []
        return [self.row(name, lambda summary: count_of(summary) or 0)]


def _field(path: str) -> _Getter:
    """Reads a summary's field, such as `tpot_s.p90`. Nothing was measured if any part of the path is None."""

    def value_of(summary: Summary) -> float | None:
        value: Any = summary
        for name in path.split("."):
            value = None if value is None else getattr(value, name)
        return cast(float | None, value)

    return value_of


def _row_groups(summaries: Sequence[Summary]) -> dict[str, list[Row]]:
    table = _Table(summaries)
    routes = sorted({route for summary in summaries for route in summary.routes})
    groups = {
        "Speed": _speed_rows(table),
        "Waiting": _waiting_rows(table),
        "Goodput": _goodput_rows(table),
        "Routes": [table.row(f"Route: {route}", partial(_route_share, route), "{:.0%}".format) for route in routes],
        "Prompt tokens": _token_rows(table),
        "Run": _run_rows(table),
    }
    return {heading: list(filter(_is_measured, rows)) for heading, rows in groups.items()}


def _is_measured(row: Row) -> bool:
    return any(shown.text != NOT_MEASURED for shown in row.cells)


def _speed_rows(table: _Table) -> list[Row]:
    return [
        *table.times("TTFT of first turns", "ttft_first_turn_s", "p50", "p90"),
        *table.times("TTFT of later turns", "ttft_later_turns_s", "p50", "p90"),
        *table.times("TPOT", "tpot_s", "p50", "p90"),
        *table.times("Latency", "latency_s", "mean", "p99"),
        *table.times("Latency from schedule", "latency_from_schedule_s", "mean", "p99"),
    ]


def _waiting_rows(table: _Table) -> list[Row]:
    if not any(summary.has_waits for summary in table.summaries):
        return table.times("A session's worst wait", "waits.session_worst_wait_s", "max")
    return [
        table.row("Newcomers", _field("waits.newcomers")),
        table.row("Newcomers that waited", _waited_share, format_share),
        *table.times("Their wait", "waits.newcomer_wait_s", "p50", "p90", "max"),
        table.row("Newcomers that gave up", _field("waits.newcomers_gave_up")),
        table.row("Passed by a later one", _field("waits.newcomers_passed")),
        table.row("Follow-ups that waited", _field("waits.follow_ups_waited")),
        *table.rare_row("Follow-ups given up", _field("waits.follow_ups_gave_up")),
        *table.times("TTFT of follow-ups", "waits.follow_up_ttft_s", "p50", "p99"),
        *table.times("A session's worst wait", "waits.session_worst_wait_s", "p50", "p90", "max"),
        table.row("Retries", _field("waits.retries")),
    ]


def _goodput_rows(table: _Table) -> list[Row]:
    return [
        table.row("Good turns", _field("attainment"), _format_attainment, "higher"),
        table.row("Good turns a second", _field("goodput_rps"), "{:.2f}".format, "higher"),
        table.row("Their mean prompt", _field("good_prompt_tokens")),
        *table.rare_row("Sessions left out", _field("sessions_left_out")),
        table.row("Output tokens a second", _field("output_tokens_per_s"), "{:,.1f}".format),
    ]


def _token_rows(table: _Table) -> list[Row]:
    return [
        table.row("Tokens sent", _field("tokens.input")),
        table.row("Tokens the server counted", _field("tokens.input_counted")),
        table.row("Tokens reused", _field("tokens.reused")),
        table.row("Tokens reusable at best", _field("tokens.ideal_reused")),
        table.row("The same without answers", _field("tokens.ideal_reused_without_generated")),
        table.row("Tokens computed", _field("tokens.computed")),
        table.row("Tokens moved", _field("tokens.moved")),
        table.row("KV moved", _field("tokens.moved_bytes"), format_bytes),
    ]


def _run_rows(table: _Table) -> list[Row]:
    return [
        table.row("Turns", _field("turns")),
        table.row("Failed turns", _field("failed")),
        *table.rare_row("Turns cut short", _field("cut_short")),
        *table.rare_row("Skipped turns", _field("skipped")),
        *table.rare_row("Unfinished turns", _field("unfinished")),
        *table.rare_row("Abandoned turns", _field("abandoned")),
        *table.rare_row("Side calls", _field("side_calls")),
        *table.rare_row("Failed side calls", _field("side_calls_failed")),
        table.row("Most sessions at once", _field("peak_sessions")),
        table.row("Measured time", _field("measured_s"), format_seconds),
        table.row("Duration", _field("duration_s"), format_seconds),
        table.row("Client lateness, p99", _field("lateness_s.p99"), format_seconds),
    ]


def _format_attainment(share: float) -> str:
    """100% is kept for a run that missed nothing."""
    if share < 1:
        share = min(share, 0.99)
    return f"{share:.0%}"


def _waited_share(summary: Summary) -> float | None:
    return ratio(summary.waits.newcomers_waited, summary.waits.newcomers) if summary.waits else None


def _route_share(route: str, summary: Summary) -> float | None:
    return ratio(summary.routes.get(route, 0), sum(summary.routes.values()))


def _best_among(values: list[float | None], better: _Better) -> list[float]:
    """Returns the values that tie for the lead. If all do, none is the best."""
    measured = [value for value in values if value is not None]
    if better == "lower":
        leaders = [value for value in measured if value <= min(measured) * TIE_RATIO]
    else:
        leaders = [value for value in measured if value * TIE_RATIO >= max(measured)]
    return leaders if len(leaders) < len(measured) else []
