"""One page and one CSV file from any runs and probes."""

from collections import Counter
from collections.abc import Sequence
from pathlib import Path

from msgspec import Struct
from msgspec.structs import replace

from warmturn.common.errors import require
from warmturn.common.files import Companion, fresh_path, prepare_companion, prepare_to_write, require_other_files
from warmturn.common.lines import load_document
from warmturn.measure.records import SUMMARY_SUFFIX, Run
from warmturn.measure.stored import load_run, records_path_of
from warmturn.probes.results import FORMAT_VERSION, ProbeResult, TransferResult
from warmturn.report.overview import MOST_DETAILED_RUNS
from warmturn.report.page import write_page
from warmturn.report.progress import progress
from warmturn.report.spreadsheet import write_csv

_DEFAULT_PAGE = Path("report.html")
_PROBE_MARK = b'"warmturn-probe-'
_HEAD_BYTES = 256


class Results(Struct):
    runs: list[Run]
    probes: list[ProbeResult]


def load_probe(path: Path) -> ProbeResult:
    return load_document(path, ProbeResult, FORMAT_VERSION)  # type: ignore[arg-type]


def report_files(page: Path | None, table: Path | None) -> tuple[Path, Path]:
    """The page and the CSV file, of which the user may have named neither."""
    if table:
        return page or fresh_path(_DEFAULT_PAGE), table
    page = page or fresh_path(_DEFAULT_PAGE, _table_beside)
    require_other_files(page, _table_beside(page))
    prepare_companion(_table_beside(page), Companion.CSV)
    return page, _table_beside(page)


def write_report(paths: Sequence[Path], page: Path, table: Path) -> Results:
    require(bool(paths), "name at least one run's folder or records, or a probe's result")
    files = list({file.resolve(): file for path in paths for file in _result_files(path)}.values())
    require_other_files(page, table)
    for output in (page, table):
        require_other_files(output, *files, *map(records_path_of, files))
    prepare_to_write(page)
    prepare_to_write(table)
    probes = {file: load_probe(file) for file in files if _is_probe(file)}
    runs = _load_runs([file for file in files if file not in probes])
    results = _with_distinct_labels(runs, probes)
    write_page(results.runs, results.probes, page)
    write_csv(results.runs, results.probes, table)
    return results


def report_runs(runs: Sequence[Run], page: Path) -> None:
    """Of runs that have no files. Those that share a label are numbered."""
    _, table = report_files(page, None)
    uses = Counter(run.summary.label for run in runs)
    distinct = []
    for number, run in enumerate(runs, 1):
        label = run.summary.label
        distinct.append(run if uses[label] == 1 else _relabelled(run, f"{label} ({number})"))
    write_page(distinct, [], page)
    write_csv(distinct, [], table)


def _relabelled(run: Run, label: str) -> Run:
    return replace(run, summary=replace(run.summary, label=label))


def _relabelled_probe(probe: ProbeResult, label: str) -> ProbeResult:
    if isinstance(probe, TransferResult):
        return replace(probe, config_label=label)
    return replace(probe, label=label)


def _table_beside(page: Path) -> Path:
    return page.parent / f"{page.stem}.csv"


def _load_runs(files: list[Path]) -> dict[Path, Run]:
    if len(files) <= MOST_DETAILED_RUNS:
        return {file: load_run(file) for file in files}
    runs = {}
    with progress("reading", len(files), "runs") as step:
        for file in files:
            runs[file] = load_run(file)
            step(False)
    return runs


def _result_files(path: Path) -> list[Path]:
    """Each run by its summary, in the order in which they were made."""
    require(path.exists(), f"{path} does not exist: name a run's folder or records, or a probe's result")
    if not path.is_dir():
        summary = path.with_name(path.name + SUMMARY_SUFFIX)
        return [summary if summary.exists() else path]
    found = [file for file in path.rglob("*.json") if file.name.endswith(SUMMARY_SUFFIX) or _is_probe(file)]
    require(bool(found), f"{path} holds no run and no probe's result: name another folder")
    return sorted(found, key=lambda file: (file.stat().st_mtime, file))


def _is_probe(file: Path) -> bool:
    if not file.is_file() or file.name.endswith(SUMMARY_SUFFIX):
        return False
    with file.open("rb") as stream:
        return _PROBE_MARK in stream.read(_HEAD_BYTES)


def _with_distinct_labels(runs: dict[Path, Run], probes: dict[Path, ProbeResult]) -> Results:
    """A label that is used twice gets as much of its file's path as tells them apart."""
    labels = {file: ("run", run.summary.label) for file, run in runs.items()}
    labels |= {file: (type(probe).__name__, probe.label) for file, probe in probes.items()}
    uses = Counter(labels.values())

    def label(file: Path) -> str:
        _, own_label = labels[file]
        if uses[labels[file]] == 1:
            return own_label
        twins = [set(other.resolve().parts) for other in labels if labels[other] == labels[file]]
        own_parts = [part for part in file.resolve().parts if part not in set.intersection(*twins)]
        where = "/".join(own_parts).removesuffix(SUMMARY_SUFFIX) or file
        return f"{own_label} ({where})"

    return Results(
        [_relabelled(run, label(file)) for file, run in runs.items()],
        [_relabelled_probe(probe, label(file)) for file, probe in probes.items()],
    )
