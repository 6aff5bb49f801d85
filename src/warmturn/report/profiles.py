"""A trace's profile, a run against its ideal, and two runs against each other."""

from warmturn.common.statistics import Distribution
from warmturn.common.units import counted
from warmturn.measure.comparison import Achievement, Reuse, RunComparison
from warmturn.report.section import Formatter, Row, Section, cell, format_count, format_seconds, format_share
from warmturn.trace.profile import DirectShare, Profile

_STATISTICS = ("mean", "p50", "p90", "p99", "max")
_CHANGE_NAMES = {"ttft_s": "TTFT", "tpot_s": "TPOT", "latency_s": "Latency", "cached_tokens": "Cached tokens"}
_SHARING_CAVEATS = {
    "unknown": "The format records no sharing, so reuse cannot be told.",
    "inferred": "The files have no prompts' hashes. One that has grown is taken to extend its session's last.",
    "counted": "Reuse comes from the provider's cache counter, and not from an ideal cache.",
}


def profile_sections(profile: Profile, name: str) -> list[Section]:
    lengths = Section(
        title=f"{name} ({profile.origin.format})",
        facts=_facts(profile),
        caveats=_caveats(profile),
        columns=["", *_STATISTICS],
        row_groups={
            "All requests": [
                *_statistics_row("Prompt tokens", profile.input_length),
                *_statistics_row("Output tokens", profile.output_length),
            ],
            "Follow-ups": [
                *_statistics_row("Appended tokens", profile.append_tokens),
                *_statistics_row("Uncached tokens", profile.uncached_tokens),
                *_statistics_row("Gap between arrivals", profile.gap_s, format_seconds),
                *_statistics_row("Pause after an answer", profile.pause_s, format_seconds),
            ],
        },
    )
    curve = profile.reuse_by_cache_size
    if not curve:
        return [lengths]
    title = "Reuse with one LRU cache of prompts"
    if not profile.has_common_clock:
        title += ", with every session starting at once"
    rows = [Row(f"{point.capacity_tokens:,}", [cell(point.reuse, format_share)]) for point in curve]
    return [lengths, Section(title=title, columns=["Cache, in tokens", "Reuse"], row_groups={"": rows})]


def _statistics_row(name: str, values: Distribution | None, formatter: Formatter = format_count) -> list[Row]:
    """Returns no row for what was not measured."""
    if values is None:
        return []
    return [Row(name, [cell(getattr(values, statistic), formatter) for statistic in _STATISTICS])]


def achievement_section(achievement: Achievement, name: str) -> Section:
    rows = [_reuse_row("All", achievement.overall)]
    rows += [_reuse_row(route, reuse) for route, reuse in achievement.by_route.items()]
    return Section(
        title=f"{name} against an unbounded cache",
        caveats=[f"{achievement.failed} failed requests are left out."] if achievement.failed else [],
        columns=["", "Requests", "Reused", "Ideal", "Ideal if answers are cached", "Tokens missed"],
        row_groups={"": rows},
    )


def _reuse_row(name: str, reuse: Reuse) -> Row:
    shares = [cell(share, format_share) for share in (reuse.achieved, reuse.ideal, reuse.ideal_with_generated)]
    return Row(name, [cell(reuse.requests), *shares, cell(reuse.missed_tokens)])


def comparison_section(comparison: RunComparison, baseline: str, candidate: str) -> Section:
    rows = []
    for field, change in comparison.changes.items():
        formatter = format_seconds if field.endswith("_s") else format_count
        cells = [
            cell(change.baseline.mean, formatter),
            cell(change.candidate.mean, formatter),
            cell(change.difference.p50, formatter),
            cell(change.lower_share, format_share),
        ]
        rows.append(Row(_CHANGE_NAMES[field], cells))
    left_out = {
        "only in the baseline": comparison.only_in_baseline,
        "only in the candidate": comparison.only_in_candidate,
        "failed or were cut short in either": comparison.failed_in_either,
    }
    facts = {"Baseline": baseline, "Candidate": candidate}
    if comparison.route_changes:
        facts["Routes"] = ", ".join(f"{count} {change}" for change, count in comparison.route_changes.items())
    return Section(
        title=f"{comparison.paired} requests, pair by pair",
        facts=facts,
        caveats=[f"Left out: {count} {why}." for why, count in left_out.items() if count],
        columns=["", "Baseline mean", "Candidate mean", "Median change", "Lower in"],
        row_groups={"": rows},
    )


def _facts(profile: Profile) -> dict[str, str]:
    def direct(share: DirectShare) -> str:
        turns = cell(share.turns, format_share).text
        tokens = cell(share.tokens, format_share).text
        return f"{turns} of follow-ups, with {tokens} of the uncached tokens"

    noun = "inferred session" if profile.origin.sessions == "inferred" else "session"
    sessions = "" if profile.sessions is None else f" in {counted(profile.sessions, noun)} (a sub-agent counts as one)"
    span = "over" if profile.has_common_clock else "the longest lasting"
    facts = {
        "Requests": f"{profile.requests:,}{sessions}, {span} {format_seconds(profile.duration_s)}",
        "Tokens": f"{profile.input_tokens:,} in, {profile.output_tokens:,} out",
        "Ideal reuse": cell(profile.ideal_reuse, "{:.2%}".format).text,
    }
    if profile.ideal_reuse_with_generated is not None:
        facts["Ideal reuse"] += f", or {profile.ideal_reuse_with_generated:.2%} if answers are cached"
    if profile.recorded_reuse is not None:
        facts["Recorded"] = f"{profile.recorded_reuse:.2%} was cached on the server behind the trace"
    if profile.direct_share:
        facts["Short prefills"] = (
            f"{direct(profile.direct_share)}. Each has up to {profile.direct_max_uncached_tokens:,} uncached, "
            "so it could skip a prefill worker"
        )
    if profile.direct_share_with_generated:
        facts["If answers are cached"] = f"short prefills are {direct(profile.direct_share_with_generated)}"
    return facts


def _caveats(profile: Profile) -> list[str]:
    origin = profile.origin
    caveats = []
    if origin.sessions == "inferred":
        caveats.append(
            "The file has no sessions. They are inferred from prefixes, which can mistake a shared document for one."
        )
    if origin.sharing in _SHARING_CAVEATS:
        caveats.append(_SHARING_CAVEATS[origin.sharing])
    if origin.has_estimated_lengths:
        caveats.append("Lengths without a logged usage are estimates, at 4 bytes a token.")
    if origin.missing_parents > 0:
        caveats.append(f"{origin.missing_parents} requests name a parent that the file lacks. Each starts a session.")
    if origin.skipped_rows > 0:
        caveats.append(
            f"{origin.skipped_rows} rows are no turns: failed, retried, torn or logged twice, or asking for no answer."
        )
    if share := profile.negative_append_share:
        caveats.append(f"In {share:.1%} of follow-ups the prompt grew by less than the last answer.")
    return caveats
