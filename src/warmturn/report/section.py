"""One finding in words and figures, for the terminal and the page alike."""

from collections.abc import Callable
from dataclasses import dataclass, field

NOT_MEASURED = "n/a"


@dataclass(frozen=True, slots=True)
class Cell:
    text: str
    is_best: bool = False


@dataclass(frozen=True, slots=True)
class Row:
    name: str
    cells: list[Cell]


@dataclass(frozen=True, kw_only=True)
class Section:
    title: str
    verdict: str | None = None
    facts: dict[str, str] = field(default_factory=dict)
    caveats: list[str] = field(default_factory=list)
    # The first is above the rows' names.
    columns: list[str]
    # By heading, which may be empty.
    row_groups: dict[str, list[Row]]


def cell(value: float | None, spell: Callable[[float], str] = "{:,.0f}".format) -> Cell:
    return Cell(NOT_MEASURED if value is None else spell(value))


def format_seconds(seconds: float) -> str:
    if abs(seconds) >= 600:
        return f"{seconds / 60:.0f} min" if abs(seconds) < 7200 else f"{seconds / 3600:,.1f} h"
    if abs(seconds) >= 1:
        return f"{seconds:.2f} s" if abs(seconds) < 10 else f"{seconds:,.1f} s"
    return f"{1000 * seconds:.0f} ms" if abs(seconds) >= 0.1 else f"{1000 * seconds:.1f} ms"


def format_share(share: float) -> str:
    return f"{share:.1%}"
