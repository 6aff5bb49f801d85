"""Runs side by side, in words and figures."""

import math
from collections.abc import Callable, Sequence
from dataclasses import replace
from functools import partial
from typing import Any, cast

import msgspec

from warmturn.common.statistics import ratio
from warmturn.common.units import format_bytes
from warmturn.measure.comparison import TIE_RATIO
from warmturn.measure.noise import TurnValue, host_share, is_percentile_lower, mean_gap, rate_gap
from warmturn.measure.records import Run, Summary
from warmturn.measure.settings import TargetSettings
from warmturn.measure.summary import is_good
from warmturn.report import narrative
from warmturn.report.finding import finding_of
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
    format_whole_share,
)

_SHARED_SETTINGS = ("workload_id", "prompt_format", "slo_ttft_s", "slo_ttft_prefill_factor", "slo_tpot_ms")
_BRIEF_FACTS = ("Workload", "A good turn", "Those targets")
_NOTABLE_HOST_SHARE = 0.1

_Getter = Callable[[Summary], float | None]
# `min` or `max`.
_Pick = Callable[..., Run]
# Whether the first run is ahead of the second beyond the noise.
_IsAhead = Callable[[Run, Run], bool]

# What each of a summary's distributions takes from a turn.
_TURN_VALUES: dict[str, TurnValue] = {
    "ttft_first_turn_s": lambda record: record.ttft_s if record.turn == 1 else None,
    "ttft_later_turns_s": lambda record: record.ttft_s if record.turn > 1 else None,
    "tpot_s": lambda record: record.tpot_s,
    "latency_s": lambda record: record.latency_s,
    "latency_from_schedule_s": lambda record: record.latency_from_schedule_s,
    "waits.newcomer_wait_s": lambda record: record.waited_s if record.is_newcomer and record.has_waited else None,
    "waits.follow_up_ttft_s": lambda record: None if record.is_newcomer else record.ttft_s,
}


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
        finding=None if unlike_turns else finding_of(runs),
        facts=narrative.facts(summaries),
        caveats=narrative.caveats(summaries) + _time_of_the_host(runs) + unlike_turns + first_failure,
        columns=["", *(summary.label for summary in summaries)],
        row_groups=_row_groups(runs),
    )


def brief_section(runs: Sequence[Run]) -> Section:
    """Fits one screen, where there is a finding to stand for the table."""
    section = run_section(runs)
    if section.finding is None:
        return section
    facts = {name: fact for name, fact in section.facts.items() if name in _BRIEF_FACTS}
    return replace(section, facts=facts, row_groups={})


def were_sent_same_requests(runs: Sequence[Run]) -> bool:
    """Under a steady load or a closed loop, a faster fleet gets through more of the same workload."""
    return len({frozenset(record.request_id for record in run.records) for run in runs}) == 1


def _time_of_the_host(runs: Sequence[Run]) -> list[str]:
    """Returns a caveat if timed workers' turns took clearly longer than their model says."""
    shares = [(run.summary.label, host_share(run)) for run in runs]
    named = [f"{share:.0%} under {label}" for label, share in shares if share > _NOTABLE_HOST_SHARE]
    if not named:
        return []
    return [
        f"Part of a turn's time was this machine's own, and not the model's: {', '.join(named)}. That counts as noise. "
        "It is less on an idle machine, and with a larger --model-path, whose steps are longer."
    ]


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

    def __init__(self, runs: Sequence[Run]) -> None:
        self.runs = runs
        self.summaries = [run.summary for run in runs]

    def row(self, name: str, value_of: _Getter, formatter: Formatter = format_count, best: Run | None = None) -> Row:
        cells = [replace(cell(value_of(run.summary), formatter), is_best=run is best) for run in self.runs]
        return Row(name, cells)

    def contest(self, name: str, value_of: _Getter, formatter: Formatter, pick: _Pick, is_ahead: _IsAhead) -> Row:
        """The run that `pick` takes is marked, if it is clearly ahead of every other that can be ranked."""
        rivals = [run for run in self.runs if run.summary.can_be_ranked and value_of(run.summary) is not None]
        if len(rivals) < 2:
            return self.row(name, value_of, formatter)
        leader = pick(rivals, key=lambda run: value_of(run.summary))
        is_clear = all(is_ahead(leader, run) for run in rivals if run is not leader)
        return self.row(name, value_of, formatter, leader if is_clear else None)

    def times(self, name: str, field: str, *statistics: str) -> list[Row]:
        """Returns a row for each statistic of a distribution of times."""
        rows = []
        for statistic in statistics:
            is_ahead = partial(_is_quicker, field, statistic)
            rows.append(
                self.contest(f"{name}, {statistic}", _field(f"{field}.{statistic}"), format_seconds, min, is_ahead)
            )
        return rows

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


def _row_groups(runs: Sequence[Run]) -> dict[str, list[Row]]:
    table = _Table(runs)
    routes = sorted({route for summary in table.summaries for route in summary.routes})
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
        table.row("Newcomers overtaken in line", _field("waits.newcomers_passed")),
        table.row("Follow-ups that waited", _field("waits.follow_ups_waited")),
        *table.rare_row("Follow-ups given up", _field("waits.follow_ups_gave_up")),
        *table.times("TTFT of follow-ups", "waits.follow_up_ttft_s", "p50", "p99"),
        *table.times("A session's worst wait", "waits.session_worst_wait_s", "p50", "p90", "max"),
        table.row("Retries", _field("waits.retries")),
    ]


def _goodput_rows(table: _Table) -> list[Row]:
    return [
        table.contest("Turns on target", _field("attainment"), format_whole_share, max, _has_more_good_turns),
        table.contest("Good turns a second", _field("goodput_rps"), "{:.2f}".format, max, _has_more_goodput),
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
        table.row("Reusable if answers are not cached", _field("tokens.ideal_reused_without_generated")),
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


def _waited_share(summary: Summary) -> float | None:
    return ratio(summary.waits.newcomers_waited, summary.waits.newcomers) if summary.waits else None


def _route_share(route: str, summary: Summary) -> float | None:
    return ratio(summary.routes.get(route, 0), sum(summary.routes.values()))


def _is_quicker(field: str, statistic: str, leader: Run, other: Run) -> bool:
    # One run of each says nothing of how far a maximum varies.
    if statistic == "max" or field not in _TURN_VALUES:
        return False
    if statistic == "mean":
        return mean_gap(leader, other, _TURN_VALUES[field]).is_clear
    percentile_of = _field(f"{field}.{statistic}")
    low_s = percentile_of(leader.summary) or 0.0
    high_s = percentile_of(other.summary) or 0.0
    return is_percentile_lower(leader, other, _TURN_VALUES[field], low_s, high_s)


def _has_more_good_turns(leader: Run, other: Run) -> bool:
    return mean_gap(other, leader, _goodness(leader.summary)).is_clear


def _has_more_goodput(leader: Run, other: Run) -> bool:
    # Without a steady load a rate is over the time to the last answer, which one turn decides.
    return bool(leader.summary.measured_s) and rate_gap(other, leader, _goodness(leader.summary)).is_clear


def _goodness(summary: Summary) -> TurnValue:
    """Runs that stand side by side have the same targets, so this serves for them all."""
    targets = msgspec.convert(summary.settings, TargetSettings)
    return partial(is_good, targets=targets, is_text=summary.has_text_prompts)
