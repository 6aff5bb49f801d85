"""A section of a report: one finding in words and a table, for the terminal and the page alike."""

import math
from collections.abc import Callable
from dataclasses import dataclass, field

NOT_MEASURED = "n/a"

Formatter = Callable[[float], str]


@dataclass(frozen=True, slots=True)
class Cell:
    text: str
    is_best: bool = False


@dataclass(frozen=True, slots=True)
class Row:
    name: str
    cells: list[Cell]


@dataclass(frozen=True, slots=True)
class Bar:
    text: str
    # From 0 to 1.
    length: float


@dataclass(frozen=True, slots=True)
class BarRow:
    name: str
    description: str
    bars: list[Bar]


@dataclass(frozen=True, kw_only=True)
class MainFinding:
    """What a comparison opens with: a few sentences, and a picture with a row of bars for each run."""

    headline: str
    details: list[str]
    columns: list[str]
    rows: list[BarRow]


@dataclass(frozen=True, kw_only=True)
class Section:
    title: str
    finding: MainFinding | None = None
    verdict: str | None = None
    facts: dict[str, str] = field(default_factory=dict)
    caveats: list[str] = field(default_factory=list)
    # The first is above the rows' names.
    columns: list[str]
    # By heading, which may be empty.
    row_groups: dict[str, list[Row]]


def format_count(count: float) -> str:
    return f"{count:,.0f}"


def cell(value: float | None, formatter: Formatter = format_count) -> Cell:
    return Cell(NOT_MEASURED if value is None else formatter(value))


def format_seconds(seconds: float) -> str:
    size = abs(seconds)
    if size >= 7200:
        return f"{seconds / 3600:,.1f} h"
    if size >= 600:
        return f"{seconds / 60:.0f} min"
    if size >= 10:
        return f"{seconds:,.1f} s"
    if size >= 1:
        return f"{seconds:.2f} s"
    if size >= 0.1:
        return f"{1000 * seconds:.0f} ms"
    return f"{1000 * seconds:.1f} ms"


def format_share(share: float) -> str:
    return f"{share:.1%}"


def format_whole_share(share: float) -> str:
    """100% is kept for a run that missed nothing."""
    if share < 1:
        share = min(share, 0.99)
    return f"{share:.0%}"


def format_rate(rate: float) -> str:
    """Rounds to three significant figures, and uses no exponent."""
    decimals = 2 - math.floor(math.log10(rate)) if rate else 0
    return f"{round(rate, decimals):,.{max(0, decimals)}f}"
