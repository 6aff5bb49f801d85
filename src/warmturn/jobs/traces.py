"""Jobs on trace files: deriving one from another, and profiling one beside its runs."""

from collections.abc import Callable
from dataclasses import replace
from pathlib import Path

from msgspec import to_builtins

from warmturn.common.errors import require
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
        records, summaries = _records_and_summary(settings.metrics)
        stranger = _first_stranger(records, summaries, trace) if trace else None
        require(stranger is None, f"{settings.metrics} is not a run of {settings.trace}: see request {stranger!r}")
        achievement = achievement_of(records)
        found["run"] = to_builtins(achievement) | {"simulated": any(each.simulated for each in summaries)}
        sections.append(_with_caveats(achievement_section(achievement, str(settings.metrics)), summaries))
    if settings.baseline_metrics and settings.candidate_metrics:
        paths = settings.baseline_metrics, settings.candidate_metrics
        (old, old_summaries), (new, new_summaries) = map(_records_and_summary, paths)
        comparison, summaries = compare_runs(old, new), old_summaries + new_summaries
        found["comparison"] = to_builtins(comparison) | {"simulated": any(each.simulated for each in summaries)}
        sections.append(_with_caveats(comparison_section(comparison, *map(str, paths)), summaries))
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


def _records_and_summary(path: Path) -> tuple[list[Record], list[Summary]]:
    """Records that were copied without their summary still compare."""
    run = load_run(path) if summary_path(records_path_of(path)).exists() else None
    records = run.records if run else load_records(path)
    require(bool(records), f"{path} has no records")
    return records, [run.summary] if run else []


def _first_stranger(records: list[Record], summaries: list[Summary], trace: Trace) -> str | None:
    scaled = scale_lengths(trace, summaries[0].settings["length_scale"]) if summaries else trace
    lengths = {request.request_id: request.input_length for request in scaled.requests}
    is_steady = bool(summaries and summaries[0].settings.get("steady_s"))
    for record in records:
        name = name_in_trace(record.request_id) if is_steady else record.request_id
        if name not in lengths or (summaries and lengths[name] != record.input_length):
            return record.request_id
    return None


def _with_caveats(section: Section, summaries: list[Summary]) -> Section:
    caveats = narrative.caveats(summaries) if summaries else []
    if len({str(each.settings.get("prompt_format")) for each in summaries}) > 1:
        caveats.append("The runs had different prompt formats.")
    return replace(section, caveats=section.caveats + caveats)
