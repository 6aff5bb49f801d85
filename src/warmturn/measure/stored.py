"""A whole run to its files, and back."""

from pathlib import Path

import msgspec
from msgspec import Struct

from warmturn.common.errors import UsageError, require
from warmturn.common.files import Companion, prepare_companion, write_json, write_lines
from warmturn.common.lines import load_document, open_lines
from warmturn.measure.records import FORMAT_VERSION, SUMMARY_SUFFIX, Record, Run, Summary, Unsent, summary_path
from warmturn.measure.settings import TargetSettings
from warmturn.measure.summary import summarise, with_verdict


class _StatedSettings(Struct):
    """The settings that a report prints."""

    model: str
    trace: str | None
    length_scale: float
    time_scale: float | None
    timing: str
    seed: int
    slo_ttft_s: float
    slo_ttft_prefill_factor: float
    slo_tpot_ms: float
    max_mean_latency_s: float
    max_think_s: float | None = None
    habit: list[str] = []


def records_path_of(path: Path) -> Path:
    """Takes a run's records, its summary or its folder."""
    return path / "metrics.jsonl" if path.is_dir() else path.with_name(path.name.removesuffix(SUMMARY_SUFFIX))


def save_run(run: Run, records_path: Path) -> None:
    prepare_companion(summary_path(records_path), Companion.SUMMARY)
    write_lines(records_path, run.records)
    write_json(summary_path(records_path), run.summary)


def load_records(path: Path) -> list[Record]:
    with open_lines(records_path_of(path)) as lines:
        return list(lines.rows(Record, may_be_torn=True))


def load_run(path: Path) -> Run:
    records_path = records_path_of(path)
    require(records_path.exists(), f"{records_path} does not exist: check the path")
    require(summary_path(records_path).exists(), f"{path} is neither a probe's result nor records with a summary")
    summary = load_document(summary_path(records_path), Summary, FORMAT_VERSION)
    try:
        msgspec.convert(summary.settings, _StatedSettings)
        targets = msgspec.convert(summary.settings, TargetSettings)
    except msgspec.ValidationError as error:
        raise UsageError(f"{summary_path(records_path)}: in `settings`, {error}") from error
    records = load_records(records_path)
    if len(records) == summary.requests:
        # The stored verdict may be from a release that overlooked turns which were skipped or cut short.
        return Run(with_verdict(summary, records, targets), records)
    # A run that was killed has only the summary that it wrote at its start.
    summary = summarise(
        records,
        label=summary.label,
        partial=True,
        targets=targets,
        workers=summary.workers,
        settings=summary.settings,
        versions=summary.versions,
        skipped=summary.skipped,
        unfinished=max(0, summary.requests + summary.unfinished - len(records)),
        unsent=Unsent(abandoned=summary.abandoned, sessions_left_out=summary.sessions_left_out),
        measured_s=summary.measured_s,
        left_out=summary.left_out,
        pauses_cut=summary.pauses_cut,
        side_calls=summary.side_calls,
        side_calls_failed=summary.side_calls_failed,
        unloaded=summary.unloaded,
    )
    return Run(summary, records)
