"""Jobs on trace files: deriving one from another, and profiling one beside its runs."""

from collections.abc import Callable
from dataclasses import dataclass, replace
from pathlib import Path

from msgspec import to_builtins

from warmturn.common.errors import UsageError, require
from warmturn.common.files import prepare_to_write, require_other_files, write_json
from warmturn.jobs.settings import ProfileSettings
from warmturn.measure.comparison import achievement_of, compare_runs
from warmturn.measure.records import Record, Summary, summary_path
from warmturn.measure.stored import load_records, load_run, records_path_of
from warmturn.report import narrative
from warmturn.report.profiles import achievement_section, comparison_section, profile_sections
from warmturn.report.section import Section
from warmturn.trace.formats.native import write_trace
from warmturn.trace.load import load_trace, require_other_than_trace
from warmturn.trace.model import Trace
from warmturn.trace.profile import profile_of
from warmturn.trace.reshape import scale_lengths
from warmturn.trace.steady import name_in_trace

PROFILE_FORMAT_VERSION = 1


@dataclass(frozen=True)
class _Measured:
    records: list[Record]
    # Records that were copied without it still compare.
    summary: Summary | None

    @property
    def is_simulated(self) -> bool:
        return self.summary is not None and self.summary.simulated


def save_trace(trace: Trace, output: Path) -> str:
    """Returns a line for the user."""
    write_trace(trace, output)
    skipped = f". {trace.origin.skipped_rows} rows of the source were no turns" if trace.origin.skipped_rows else ""
    return f"Wrote {trace.session_count()} sessions with {len(trace.requests)} turns to {output}{skipped}"


def derive_trace(source: Path, output: Path, derive: Callable[[Trace], Trace]) -> str:
    require_other_than_trace(output, source)
    prepare_to_write(output)
    return save_trace(derive(load_trace(source)), output)


def profile(settings: ProfileSettings) -> list[Section]:
    _check_files(settings)
    found: dict[str, object] = {"format": "warmturn-profile", "format_version": PROFILE_FORMAT_VERSION}
    sections = []
    trace = load_trace(settings.trace) if settings.trace else None
    if trace:
        figures = profile_of(trace, settings.direct_max_uncached_tokens)
        found |= to_builtins(figures)
        sections += profile_sections(figures, str(settings.trace))
    if settings.metrics:
        run = _load_measured(settings.metrics)
        if trace and (request_id := _first_not_in_trace(run, trace)) is not None:
            raise UsageError(
                f"--metrics {settings.metrics} is not a run of {settings.trace}: see request {request_id!r}, "
                "and give its own --trace"
            )
        achievement = achievement_of(run.records)
        found["run"] = to_builtins(achievement) | {"simulated": run.is_simulated}
        sections.append(_with_caveats(achievement_section(achievement, str(settings.metrics)), run))
    if settings.baseline_metrics and settings.candidate_metrics:
        baseline = _load_measured(settings.baseline_metrics)
        candidate = _load_measured(settings.candidate_metrics)
        comparison = compare_runs(baseline.records, candidate.records)
        found["comparison"] = to_builtins(comparison) | {"simulated": baseline.is_simulated or candidate.is_simulated}
        section = comparison_section(comparison, str(settings.baseline_metrics), str(settings.candidate_metrics))
        sections.append(_with_caveats(section, baseline, candidate))
    if settings.output:
        write_json(settings.output, found)
    return sections


def _check_files(settings: ProfileSettings) -> None:
    runs = list(filter(None, (settings.metrics, settings.baseline_metrics, settings.candidate_metrics)))
    require(bool(settings.trace or runs), "give --trace, or --metrics, or two runs to compare")
    if settings.output and settings.trace:
        require_other_than_trace(settings.output, settings.trace)
    if settings.output:
        records_paths = list(map(records_path_of, runs))
        require_other_files(settings.output, *records_paths, *map(summary_path, records_paths))
        prepare_to_write(settings.output)


def _load_measured(path: Path) -> _Measured:
    if summary_path(records_path_of(path)).exists():
        run = load_run(path)
        measured = _Measured(run.records, run.summary)
    else:
        measured = _Measured(load_records(path), None)
    require(bool(measured.records), f"{path} has no records: name a run that sent some requests")
    return measured


def _first_not_in_trace(run: _Measured, trace: Trace) -> str | None:
    """Returns the id of a request that the trace does not have. Only a summary says to what the lengths were scaled."""
    settings = run.summary.settings if run.summary else {}
    scaled = scale_lengths(trace, settings["length_scale"]) if run.summary else trace
    lengths = {request.request_id: request.input_length for request in scaled.requests}
    for record in run.records:
        name = name_in_trace(record.request_id) if settings.get("steady_s") else record.request_id
        if name not in lengths or (run.summary and lengths[name] != record.input_length):
            return record.request_id
    return None


def _with_caveats(section: Section, *runs: _Measured) -> Section:
    summaries = [run.summary for run in runs if run.summary]
    caveats = narrative.caveats(summaries) if summaries else []
    if len({str(each.settings.get("prompt_format")) for each in summaries}) > 1:
        caveats.append("The runs had different prompt formats.")
    return replace(section, caveats=section.caveats + caveats)
