"""The files of one live run. Those of an earlier run at the same output stay until this one is whole."""

from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import msgspec

from warmturn.common.errors import UsageError, require
from warmturn.common.files import (
    Companion,
    LineDraft,
    drafted_lines,
    fresh_path,
    prepare_companion,
    prepare_to_write,
    write_json,
)
from warmturn.measure.records import Summary, summary_path
from warmturn.measure.settings import ClientSettings
from warmturn.report.progress import note


@dataclass(frozen=True)
class _Series:
    """A file beside the records whose usual name is the same for every run."""

    default_name: str
    kind: Companion
    # Where a summary's settings name it.
    setting: str


_HEARTBEATS = _Series("replay-progress.jsonl", Companion.HEARTBEATS, "heartbeat_file")
_POOL_SAMPLES = _Series("d-pool-timeseries.jsonl", Companion.POOL_SAMPLES, "pool_file")


class _EarlierSummary(msgspec.Struct):
    settings: dict[str, Any]


class RunFiles:
    def __init__(self, output: Path, stack: ExitStack, sending: ClientSettings) -> None:
        self._output = output
        self._stack = stack
        self._earlier_settings = _earlier_settings(output)
        # By setting: each file's name once the run is whole, and until then.
        self._names: dict[str, str] = {}
        self._draft_names: dict[str, str] = {}
        self.records: LineDraft = stack.enter_context(drafted_lines(output, [summary_path]))
        self.write_beat = self._open(_HEARTBEATS) if sending.progress_interval_s else None
        self.write_sample = self._open(_POOL_SAMPLES) if sending.pool_poll_interval_s else None

    def names(self, is_partial: bool) -> dict[str, str]:
        """For the summary's settings."""
        return self._draft_names if is_partial else self._names

    def write_summary(self, summary: Summary) -> None:
        write_json(summary_path(self.records.path), summary)

    def _open(self, series: _Series) -> Callable[[object], None]:
        path = self._earlier_file(series) or fresh_path(self._output.with_name(series.default_name))
        draft = self._stack.enter_context(drafted_lines(path))
        self._names[series.setting] = path.name
        self._draft_names[series.setting] = draft.path.name
        if path.name != series.default_name:
            note(f"{series.default_name} is taken, so this run's is {path}.")
        return draft.write

    def _earlier_file(self, series: _Series) -> Path | None:
        """That of the run which this one replaces. Any other belongs to another run, or to the user."""
        name = self._earlier_settings.get(series.setting)
        if not isinstance(name, str) or Path(name).name != name or name == self._output.name:
            return None
        path = self._output.parent / name
        try:
            prepare_companion(path, series.kind)
        except UsageError:
            return None
        return path


def prepare_run_files(output: Path) -> None:
    """Refuses before anything is started or sent."""
    require(
        output.name not in (_HEARTBEATS.default_name, _POOL_SAMPLES.default_name),
        f"replay itself writes {output.name}: name another --output",
    )
    prepare_to_write(output)
    prepare_companion(summary_path(output), Companion.SUMMARY)


@contextmanager
def open_run_files(output: Path, sending: ClientSettings) -> Iterator[RunFiles]:
    prepare_run_files(output)
    with ExitStack() as stack:
        files = RunFiles(output, stack, sending)
        draft = files.records.path
        # Said now, since a run that is killed says nothing more.
        if draft != output:
            note(f"Records go to {draft}. They replace the earlier {output} once the run is whole.")
        try:
            yield files
        except BaseException:
            earlier = "" if draft == output else f" The earlier run is still in {output}."
            note(f"The unfinished run's records are in {draft}.{earlier}")
            raise


def _earlier_settings(output: Path) -> dict[str, Any]:
    try:
        return msgspec.json.decode(summary_path(output).read_bytes(), type=_EarlierSummary).settings
    except (FileNotFoundError, msgspec.DecodeError, RecursionError):
        return {}
