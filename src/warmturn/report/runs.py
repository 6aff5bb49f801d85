"""Runs side by side, in words and figures."""

import math
from collections.abc import Callable, Sequence
from typing import Literal

from warmturn.common.statistics import Distribution, ratio
from warmturn.common.units import format_bytes
from warmturn.measure.comparison import TIE_RATIO
from warmturn.measure.records import Run, Summary, Waits
from warmturn.report import narrative
from warmturn.report.section import NOT_MEASURED, Cell, Row, Section, format_seconds

_SHARED_SETTINGS = ("workload_id", "prompt_format", "slo_ttft_s", "slo_ttft_prefill_factor", "slo_tpot_ms")


def group_runs(runs: Sequence[Run]) -> list[list[Run]]:
    """Only runs of the same requests, habits, pauses and targets, all live or all simulated, can be ranked."""
    groups: list[list[Run]] = []
    for run in runs:
        for group in groups:
            if all(_are_comparable(run, member) for member in group):
                group.append(run)
                break
        else:
            groups.append([run])
    return groups


def _are_comparable(one: Run, other: Run) -> bool:
    return _terms_of(one.summary) == _terms_of(other.summary) and _have_same_allowances(one, other)


def _terms_of(summary: Summary) -> tuple[object, ...]:
    habits = set(summary.settings.get("habit", ()))
    is_over_duration = summary.measured_s is None
    return summary.simulated, summary.left_out, is_over_duration, habits, *map(summary.settings.get, _SHARED_SETTINGS)


def _have_same_allowances(one: Run, other: Run) -> bool:
    """By the records, since not every stored run names what its ideal prefill times came from."""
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
        row_groups=_comparison(summaries),
    )


def were_sent_same_requests(runs: Sequence[Run]) -> bool:
    """Under a steady load or a closed loop, a faster fleet gets through more of the same workload."""
    return len({frozenset(record.request_id for record in run.records) for run in runs}) == 1


def _unlike_turns(summaries: Sequence[Summary]) -> list[str]:
    counts = [each.requests for each in summaries if each.can_be_ranked]
    if not counts or max(counts) <= min(counts) * TIE_RATIO:
        return []
    return [
        f"These runs got through {min(counts):,} to {max(counts):,} turns, so their times are not of the same "
        "requests. Compare their good turns a second."
    ]


def _comparison(summaries: Sequence[Summary]) -> dict[str, list[Row]]:
    """Rows by section, with a cell for each run."""

    def row(
        name: str,
        value_of: Callable[[Summary], float | None],
        spell: Callable[[float], str] = "{:,}".format,
        better: Literal["lower", "higher"] | None = None,
    ) -> Row:
        values = [value_of(summary) for summary in summaries]
        ranked = [value_of(summary) if summary.can_be_ranked else None for summary in summaries]
        best = _best_among(ranked, better) if better else []
        cells = [
            Cell(NOT_MEASURED if value is None else spell(value), is_best=ranked_value in best)
            for value, ranked_value in zip(values, ranked, strict=True)
        ]
        return Row(name, cells)

    def times(name: str, of: Callable[[Summary], Distribution | None], *statistics: str) -> list[Row]:
        def statistic_row(statistic: str) -> Row:
            return row(
                f"{name}, {statistic}",
                lambda each: getattr(of(each), statistic, None),
                format_seconds,
                "lower",
            )

        return [statistic_row(statistic) for statistic in statistics]

    def rare_row(name: str, count_of: Callable[[Summary], int]) -> list[Row]:
        return [row(name, count_of)] if any(map(count_of, summaries)) else []

    def waits_row(
        name: str, value_of: Callable[[Waits], float | None], spell: Callable[[float], str] = "{:,}".format
    ) -> Row:
        return row(name, lambda each: value_of(each.waits) if each.waits else None, spell)

    def wait_times(name: str, of: Callable[[Waits], Distribution | None], *statistics: str) -> list[Row]:
        return times(name, lambda each: of(each.waits) if each.waits else None, *statistics)

    def worst_wait_rows(*statistics: str) -> list[Row]:
        return wait_times("A session's worst wait", lambda each: each.session_worst_wait_s, *statistics)

    def waiting_rows() -> list[Row]:
        return [
            waits_row("Newcomers", lambda each: each.newcomers),
            waits_row(
                "Newcomers that waited", lambda each: ratio(each.newcomers_waited, each.newcomers), "{:.1%}".format
            ),
            *wait_times("Their wait", lambda each: each.newcomer_wait_s, "p50", "p90", "max"),
            waits_row("Newcomers that gave up", lambda each: each.newcomers_gave_up),
            waits_row("Passed by a later one", lambda each: each.newcomers_passed),
            waits_row("Follow-ups that waited", lambda each: each.follow_ups_waited),
            *rare_row("Follow-ups given up", lambda each: each.waits.follow_ups_gave_up if each.waits else 0),
            *wait_times("TTFT of follow-ups", lambda each: each.follow_up_ttft_s, "p50", "p99"),
            *worst_wait_rows("p50", "p90", "max"),
            waits_row("Retries", lambda each: each.retries),
        ]

    def route_row(route: str) -> Row:
        return row(f"Route: {route}", lambda each: _route_share(each, route), "{:.0%}".format)

    row_groups = {
        "Speed": [
            *times("TTFT of first turns", lambda each: each.ttft_first_turn_s, "p50", "p90"),
            *times("TTFT of later turns", lambda each: each.ttft_later_turns_s, "p50", "p90"),
            *times("TPOT", lambda each: each.tpot_s, "p50", "p90"),
            *times("Latency", lambda each: each.latency_s, "mean", "p99"),
            *times("Latency from schedule", lambda each: each.latency_from_schedule_s, "mean", "p99"),
        ],
        "Waiting": waiting_rows() if any(each.has_waits for each in summaries) else worst_wait_rows("max"),
        "Goodput": [
            row("Good turns", lambda each: each.attainment, _format_attainment, "higher"),
            row("Good turns a second", lambda each: each.goodput_rps, "{:.2f}".format, "higher"),
            row("Their mean prompt", lambda each: each.good_prompt_tokens, "{:,.0f}".format),
            *rare_row("Sessions left out", lambda each: each.sessions_left_out),
            row("Output tokens a second", lambda each: each.output_tokens_per_s, "{:,.1f}".format),
        ],
        "Routes": [route_row(route) for route in sorted({route for each in summaries for route in each.routes})],
        "Prompt tokens": [
            row("Tokens sent", lambda each: each.tokens.input),
            row("Tokens the server counted", lambda each: each.tokens.input_counted),
            row("Tokens reused", lambda each: each.tokens.reused),
            row("Tokens reusable at best", lambda each: each.tokens.ideal_reused),
            row("The same without answers", lambda each: each.tokens.ideal_reused_without_generated),
            row("Tokens computed", lambda each: each.tokens.computed),
            row("Tokens moved", lambda each: each.tokens.moved),
            row("KV moved", lambda each: each.tokens.moved_bytes, format_bytes),
        ],
        "Run": [
            row("Turns", lambda each: each.turns),
            row("Failed turns", lambda each: each.failed),
            *rare_row("Turns cut short", lambda each: each.cut_short),
            *rare_row("Skipped turns", lambda each: each.skipped),
            *rare_row("Unfinished turns", lambda each: each.unfinished),
            *rare_row("Abandoned turns", lambda each: each.abandoned),
            *rare_row("Side calls", lambda each: each.side_calls),
            *rare_row("Failed side calls", lambda each: each.side_calls_failed),
            row("Most sessions at once", lambda each: each.peak_sessions),
            row("Measured time", lambda each: each.measured_s, format_seconds),
            row("Duration", lambda each: each.duration_s, format_seconds),
            row(
                "Client lateness, p99",
                lambda each: each.lateness_s.p99 if each.lateness_s else None,
                format_seconds,
            ),
        ],
    }
    return {
        heading: [each for each in rows if any(cell.text != NOT_MEASURED for cell in each.cells)]
        for heading, rows in row_groups.items()
    }


def _format_attainment(share: float) -> str:
    """100% is kept for a run that missed nothing."""
    return f"{min(share, 0.99) if share < 1 else share:.0%}"


def _route_share(summary: Summary, route: str) -> float | None:
    return summary.routes.get(route, 0) / sum(summary.routes.values()) if summary.routes else None


def _best_among(values: list[float | None], better: str) -> list[float]:
    """The leaders, unless all are level."""
    measured = [value for value in values if value is not None]
    if better == "lower":
        leaders = [value for value in measured if value <= min(measured) * TIE_RATIO]
    else:
        leaders = [value for value in measured if value * TIE_RATIO >= max(measured)]
    return leaders if len(leaders) < len(measured) else []
