"""The comparison on standard output."""

from collections.abc import Sequence

from rich import box
from rich.console import Console
from rich.table import Table
from rich.text import Text

from warmturn.measure.records import Run
from warmturn.report import narrative
from warmturn.report.table import comparison


def print_comparison(runs: Sequence[Run]) -> None:
    summaries = [run.summary for run in runs]
    console = Console(highlight=False, markup=False, emoji=False)
    console.print(f"\n{narrative.title(summaries)}", style="bold")
    for name, fact in narrative.facts(summaries).items():
        console.print(Text.assemble((f"{name:<12}", "dim"), fact), soft_wrap=True)

    table = Table("", box=box.SIMPLE_HEAD)
    for summary in summaries:
        table.add_column(Text(summary.label), justify="right", no_wrap=True)
    for rows in comparison(summaries).values():
        for row in rows:
            table.add_row(
                Text(row.name), *(Text(cell.text, "bold green" if cell.is_best else "") for cell in row.cells)
            )
        table.add_section()
    console.print(table)

    if verdict := narrative.verdict(summaries):
        console.print(verdict, style="bold", soft_wrap=True)
    for caveat in narrative.caveats(summaries):
        console.print(f"Note: {caveat}", style="yellow", soft_wrap=True)
    if failure := next((record for run in runs for record in run.records if record.error), None):
        console.print(f"First failure, {failure.request_id}: {failure.error}", style="red", soft_wrap=True)
