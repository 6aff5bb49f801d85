"""Where a probe's result goes. An earlier one stays until the new one is whole."""

from collections.abc import Sequence
from pathlib import Path

import msgspec

from warmturn.common.errors import UsageError, require
from warmturn.common.files import Companion, fresh_path, prepare_companion, prepare_to_write, write_json, write_whole
from warmturn.probes.interference import ROWS_FILE, WINDOW_FILE
from warmturn.probes.results import InterferenceResult, InterferenceRow, ProbeResult, Window
from warmturn.report.progress import note

_SWEEP_FILE = "sweep_meta.json"
# A sweep of a thousand cells is smaller.
_MOST_BYTES = 2**24
_CELL_FILES: dict[str, type[msgspec.Struct]] = {ROWS_FILE: InterferenceRow, WINDOW_FILE: Window}


class ResultFile:
    def __init__(self, path: Path) -> None:
        require(path.suffix != ".html", f"{path} is where the page goes: name a .json file")
        prepare_to_write(path)
        self.path = path
        self.page = path.with_suffix(".html")
        prepare_companion(self.page, Companion.PAGE)

    def publish(self, result: ProbeResult) -> None:
        write_json(self.path, result)

    def keep_unfinished(self, result: ProbeResult) -> None:
        path = self.path
        if path.exists():
            path = fresh_path(path.with_stem(f"{path.stem}.partial"))
        write_json(path, result)
        note(f"What was measured so far is in {path}")


class SweepFolder:
    """The user names only the folder, so each file in it must be absent or an earlier sweep's."""

    def __init__(self, folder: Path) -> None:
        self.path = folder / _SWEEP_FILE
        self.page = folder / "report.html"
        self._folder = folder
        self._draft = folder
        self._cell_files: list[Path] = []
        _prepare_own(self.path, InterferenceResult)
        prepare_companion(self.page, Companion.PAGE)
        require(
            self.path.exists() or not self.page.exists(),
            f"{self.page} would be overwritten, and is no sweep's page: move it, or name another --out-dir",
        )

    def open(self, cells: Sequence[Path]) -> Path:
        """The folder to write these cells in. Over an earlier sweep, it is a new one inside it."""
        for cell in cells:
            for name, kind in _CELL_FILES.items():
                self._cell_files.append(cell / name)
                if (self._folder / cell / name).exists():
                    _prepare_own(self._folder / cell / name, kind)
        if any((self._folder / file).exists() for file in (Path(_SWEEP_FILE), *self._cell_files)):
            self._draft = fresh_path(self._folder / "partial")
        return self._draft

    def publish(self, result: ProbeResult) -> None:
        write_json(self._draft / _SWEEP_FILE, result)
        if self._draft == self._folder:
            return
        files = [*self._cell_files, Path(_SWEEP_FILE)]
        for file in files:
            write_whole(self._folder / file, (self._draft / file).read_bytes())
        for file in files:
            (self._draft / file).unlink()
        # In reverse order, a folder comes after those in it.
        for folder in sorted({parent for file in files for parent in file.parents}, reverse=True):
            (self._draft / folder).rmdir()

    def keep_unfinished(self, result: ProbeResult) -> None:
        write_json(self._draft / _SWEEP_FILE, result)
        note(f"What was measured so far is in {self._draft}")


def _prepare_own(path: Path, kind: type[msgspec.Struct]) -> None:
    prepare_to_write(path)
    if not path.exists():
        return
    with path.open("rb") as file:
        content = file.readline(_MOST_BYTES) if path.suffix == ".jsonl" else file.read(_MOST_BYTES)
    try:
        if content:
            msgspec.json.decode(content, type=kind)
    except (msgspec.DecodeError, UnicodeDecodeError, RecursionError) as error:
        message = f"{path} would be overwritten, and no sweep wrote it: move it, or name another --out-dir"
        raise UsageError(message) from error
