"""The comparison as rows of text, for the terminal and the page alike."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Literal

from warmturn.common.units import format_bytes
from warmturn.measure.records import Distribution, Summary

NOT_MEASURED = "n/a"
# One run cannot tell figures this close apart.
TIE_RATIO = 1.05


@dataclass(frozen=True)
class Cell:
    text: str
    is_best: bool = False


@dataclass(frozen=True)
class Row:
    name: str
    cells: list[Cell]


def format_seconds(seconds: float) -> str:
    if seconds >= 1:
        return f"{seconds:.2f} s" if seconds < 10 else f"{seconds:.1f} s"
    return f"{1000 * seconds:.0f} ms" if seconds >= 0.1 else f"{1000 * seconds:.1f} ms"


def comparison(summaries: Sequence[Summary]) -> dict[str, list[Row]]:
    """Rows by section, with a cell for each run."""

    def row(
        name: str,
        value_of: Callable[[Summary], float | None],
        spell: Callable[[float], str] = "{:,}".format,
        better: Literal["lower", "higher"] | None = None,
    ) -> Row:
        values = [value_of(summary) for summary in summaries]
        best = _best_among(values, better) if better and not any(each.failed for each in summaries) else []
        return Row(name, [Cell(NOT_MEASURED if each is None else spell(each), each in best) for each in values])

    def times(name: str, of: Callable[[Summary], Distribution | None], *statistics: str) -> list[Row]:
        def statistic_row(statistic: str) -> Row:
            return row(
                f"{name}, {statistic}",
                lambda each: getattr(of(each), statistic, None),
                format_seconds,
                "lower",
            )

        return [statistic_row(statistic) for statistic in statistics]

    def route_row(route: str) -> Row:
        return row(f"Route: {route}", lambda each: _route_share(each, route), "{:.0%}".format)

    return {
        "Speed": [
            *times("TTFT of first turns", lambda each: each.ttft_first_turn_s, "p50", "p90"),
            *times("TTFT of later turns", lambda each: each.ttft_later_turns_s, "p50", "p90"),
            *times("TPOT", lambda each: each.tpot_s, "p50", "p90"),
            *times("Latency", lambda each: each.latency_s, "mean", "p99"),
        ],
        "Goodput": [
            row("Good turns", lambda each: each.attainment, "{:.0%}".format, "higher"),
            row("Good turns a second", lambda each: each.goodput_rps, "{:.2f}".format, "higher"),
        ],
        "Routes": [route_row(route) for route in sorted({route for each in summaries for route in each.routes})],
        "Prompt tokens": [
            row("Tokens sent", lambda each: each.tokens.input),
            row("Tokens reused", lambda each: each.tokens.reused),
            row("Tokens reusable at best", lambda each: each.tokens.ideal_reused),
            row("Tokens computed", lambda each: each.tokens.computed),
            row("Tokens moved", lambda each: each.tokens.moved),
            row("KV moved", lambda each: each.tokens.moved_bytes, format_bytes),
        ],
        "Run": [
            row("Turns", lambda each: each.requests),
            row("Failed turns", lambda each: each.failed),
            row("Most sessions at once", lambda each: each.peak_sessions),
            row("Duration", lambda each: each.duration_s, format_seconds),
            row(
                "Client lateness, p99",
                lambda each: each.lateness_s.p99 if each.lateness_s else None,
                format_seconds,
            ),
        ],
    }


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
