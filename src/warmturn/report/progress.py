"""Signs of life while a job runs. They go to standard error, and results to standard output."""

from collections.abc import Callable, Iterator
from contextlib import contextmanager

from rich.console import Console
from rich.progress import BarColumn, MofNCompleteColumn, Progress, TextColumn, TimeElapsedColumn
from rich.text import Text

from warmturn.measure.records import Record

# Rarely, since drawing takes time from the cores being measured.
_REFRESHES_PER_S = 2

_console = Console(stderr=True, highlight=False)


def note(message: str) -> None:
    _console.print(message, markup=False, soft_wrap=True)


@contextmanager
def waiting(message: str) -> Iterator[None]:
    if not _console.is_terminal:
        note(message)
    with _console.status(Text(message), refresh_per_second=_REFRESHES_PER_S):
        yield


@contextmanager
def replay_progress(label: str, request_count: int) -> Iterator[Callable[[Record], None]]:
    columns = (
        TextColumn("{task.description:<18}", markup=False),
        BarColumn(),
        MofNCompleteColumn(),
        TextColumn("turns, {task.fields[failed]} failed"),
        TimeElapsedColumn(),
    )
    with Progress(*columns, console=_console, refresh_per_second=_REFRESHES_PER_S) as progress:
        task = progress.add_task(label, total=request_count, failed=0)

        def show(record: Record) -> None:
            progress.update(task, advance=1, failed=progress.tasks[0].fields["failed"] + (record.error is not None))

        yield show
