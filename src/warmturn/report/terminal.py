"""A report's sections on standard output."""

import textwrap
from collections.abc import Iterable

from rich import box
from rich.console import Console
from rich.table import Table
from rich.text import Text

from warmturn.report.section import MainFinding, Section

_UNLIMITED_COLUMNS = 10_000
# With these a finding's picture is about 80 columns wide.
_BAR_COLUMNS = 8
_HEADING_COLUMNS = 13


def print_sections(sections: Iterable[Section]) -> None:
    # A narrow terminal wraps a wide table, where Rich would cut its figures short.
    console = Console(highlight=False, width=_UNLIMITED_COLUMNS)
    for section in sections:
        console.print()
        console.print(_plain(section.title, "bold"))
        if section.finding:
            _print_finding(console, section.finding)
        name_width = max(map(len, section.facts), default=0) + 1
        for name, fact in section.facts.items():
            console.print(_plain(name.ljust(name_width), "dim"), _plain(fact))
        if section.row_groups:
            console.print(_table(section))
        if section.verdict:
            console.print(_plain(section.verdict, "bold"))
        for caveat in section.caveats:
            console.print(_plain(f"Note: {caveat}", "yellow"))


def _print_finding(console: Console, finding: MainFinding) -> None:
    console.print()
    console.print(_plain(finding.headline, "bold"))
    for detail in finding.details:
        console.print(_plain(detail))
    block = "#" if console.options.ascii_only else "\u2587"
    headings = [textwrap.fill(column, _HEADING_COLUMNS) for column in finding.columns]
    table = Table("", *headings, box=box.SIMPLE_HEAD, padding=(0, 1, 0, 0), show_edge=False)
    for row in finding.rows:
        name = _plain(row.name)
        if row.description:
            name = Text.assemble(name, "\n", _plain(row.description, "dim"))
        bars = [_plain(f"{block * round(_BAR_COLUMNS * bar.length)} {bar.text}") for bar in row.bars]
        table.add_row(name, *bars)
    console.print()
    console.print(table)
    console.print()


def _table(section: Section) -> Table:
    table = Table(box=box.SIMPLE_HEAD, padding=(0, 1, 0, 0))
    for index, column in enumerate(section.columns):
        table.add_column(_plain(column), justify="right" if index else "left", no_wrap=True)
    for rows in filter(None, section.row_groups.values()):
        for row in rows:
            cells = [_plain(cell.text, "bold green" if cell.is_best else "") for cell in row.cells]
            table.add_row(_plain(row.name), *cells)
        table.add_section()
    return table


def _plain(text: str, style: str = "") -> Text:
    """Users' text is neither markup nor a terminal's escape codes."""
    return Text("".join(character if character.isprintable() else "\ufffd" for character in text), style)
