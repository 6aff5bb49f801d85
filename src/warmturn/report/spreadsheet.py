"""Every result's figures as CSV: a row for each run, transfer size, interference cell and eviction label."""

import csv
import io
from collections.abc import Iterator, Sequence
from pathlib import Path

from msgspec import to_builtins

from warmturn.common.files import write_whole
from warmturn.measure.records import Run
from warmturn.measure.sweeps import Value, varied_settings
from warmturn.probes.results import InterferenceResult, ProbeResult, TransferResult

_FORMULA_STARTS = ("=", "+", "-", "@")
_LEFT_OUT = ("format_version", "settings", "versions", "workers")


def write_csv(runs: Sequence[Run], probes: Sequence[ProbeResult], path: Path) -> None:
    varied = varied_settings([run.summary for run in runs])
    rows = list(map(_run_row, runs, varied))
    for probe in probes:
        rows += _probe_rows(probe)
    columns = list(dict.fromkeys(column for row in rows for column in row))
    text = io.StringIO()
    # Quoted, so that a spreadsheet set to split at semicolons cannot start a cell inside a label.
    writer = csv.writer(text, quoting=csv.QUOTE_NONNUMERIC)
    writer.writerow(map(_as_text, columns))
    for row in rows:
        writer.writerow(_as_text(row.get(column)) for column in columns)
    # The byte order mark tells a spreadsheet that this is UTF-8.
    write_whole(path, text.getvalue().encode("utf-8-sig", errors="replace"))


def _run_row(run: Run, varied: dict[str, Value]) -> dict[str, object]:
    summary = run.summary
    head = {"kind": "run", "label": summary.label, "model": summary.settings["model"], "simulated": summary.simulated}
    figures = dict(_flattened(to_builtins(summary)))
    return head | varied | figures | {"max_think_s": summary.settings.get("max_think_s")}


def _probe_rows(probe: ProbeResult) -> list[dict[str, object]]:
    parts: Sequence[object]
    if isinstance(probe, TransferResult):
        kind = "transfer"
        parts = [to_builtins(size) | {"fit": probe.fit} for size in probe.summary]
    elif isinstance(probe, InterferenceResult):
        kind = "interference"
        parts = probe.windows
    else:
        kind = "eviction"
        parts = [to_builtins(probe.probe) | {"failed": probe.failed}]
    head = {"kind": kind, "label": probe.label, "model": probe.model, "simulated": probe.simulated}
    return [head | {"partial": probe.partial} | dict(_flattened(to_builtins(part))) for part in parts]


def _flattened(fields: dict[str, object], prefix: str = "") -> Iterator[tuple[str, object]]:
    for name, value in fields.items():
        if name in _LEFT_OUT or value is None:
            continue
        if isinstance(value, dict):
            yield from _flattened(value, f"{prefix}{name}.")
        elif isinstance(value, list):
            yield prefix + name, " ".join(map(str, value))
        else:
            yield prefix + name, value


def _as_text(value: object) -> object:
    """An apostrophe keeps a spreadsheet from running a label as a formula."""
    is_formula = isinstance(value, str) and value.lstrip().startswith(_FORMULA_STARTS)
    return f"'{value}" if is_formula else value
