"""Jobs on trace files: deriving one from another, and profiling one beside its runs."""

from collections.abc import Callable
from pathlib import Path

from msgspec import to_builtins

from warmturn.common.errors import require
from warmturn.common.files import require_other_files, write_json
from warmturn.measure.comparison import achievement_of, compare_runs
from warmturn.measure.stored import load_records
from warmturn.report.exhibit import Exhibit
from warmturn.report.profiles import achievement_exhibit, comparison_exhibit, profile_exhibits
from warmturn.runs.settings import ProfileSettings
from warmturn.trace.formats.native import write_trace
from warmturn.trace.load import load_trace
from warmturn.trace.model import Trace
from warmturn.trace.profile import profile_of

PROFILE_FORMAT_VERSION = 1


def save_trace(trace: Trace, output: Path) -> str:
    """Returns a line for the user."""
    write_trace(trace, output)
    return f"Wrote {trace.session_count()} sessions with {len(trace.requests)} turns to {output}"


def derive_trace(source: Path, output: Path, derive: Callable[[Trace], Trace]) -> str:
    require_other_files(output, source)
    return save_trace(derive(load_trace(source)), output)


def profile(settings: ProfileSettings) -> list[Exhibit]:
    inputs = (settings.trace, settings.metrics, settings.baseline_metrics, settings.candidate_metrics)
    require(any(inputs), "give --trace, or --metrics, or two runs to compare")
    if settings.output:
        require_other_files(settings.output, *inputs)
    found: dict[str, object] = {"format": "warmturn-profile", "format_version": PROFILE_FORMAT_VERSION}
    exhibits = []
    trace = load_trace(settings.trace) if settings.trace else None
    if trace:
        figures = profile_of(trace, settings.direct_max_uncached_tokens)
        found |= to_builtins(figures)
        exhibits += profile_exhibits(figures, str(settings.trace))
    if settings.metrics:
        records = load_records(settings.metrics)
        require(bool(records), f"{settings.metrics} has no records")
        known = {request.request_id for request in trace.requests} if trace else None
        stranger = next((each.request_id for each in records if known and each.request_id not in known), None)
        require(stranger is None, f"{settings.metrics} is not a run of {settings.trace}, which has no {stranger!r}")
        found["run"] = achievement = achievement_of(records)
        exhibits.append(achievement_exhibit(achievement, str(settings.metrics)))
    if settings.baseline_metrics and settings.candidate_metrics:
        comparison = compare_runs(load_records(settings.baseline_metrics), load_records(settings.candidate_metrics))
        found["comparison"] = comparison
        exhibits.append(comparison_exhibit(comparison, str(settings.baseline_metrics), str(settings.candidate_metrics)))
    if settings.output:
        write_json(settings.output, found)
    return exhibits
