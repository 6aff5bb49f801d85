"""A trace's profile, a run against its ideal, and two runs against each other."""

from collections.abc import Callable

from warmturn.common.statistics import Distribution
from warmturn.measure.comparison import Achievement, Reuse, RunComparison
from warmturn.report.section import Row, Section, cell, format_seconds, format_share
from warmturn.trace.profile import DirectShare, Profile

_TOKENS = "{:,.0f}".format
_STATISTICS = ("mean", "p50", "p90", "p99", "max")
_CHANGE_NAMES = {"ttft_s": "TTFT", "tpot_s": "TPOT", "latency_s": "Latency", "cached_tokens": "Cached tokens"}


def profile_sections(profile: Profile, name: str) -> list[Section]:
    def row(name: str, values: Distribution | None, spell: Callable[[float], str] = _TOKENS) -> list[Row]:
        return [Row(name, [cell(getattr(values, each), spell) for each in _STATISTICS])] if values else []

    lengths = Section(
        title=f"{name} ({profile.origin.format})",
        facts=_facts(profile),
        caveats=_caveats(profile),
        columns=["", *_STATISTICS],
        row_groups={
            "All requests": row("Prompt tokens", profile.input_length) + row("Output tokens", profile.output_length),
            "Follow-ups": row("Appended tokens", profile.append_tokens)
            + row("Uncached tokens", profile.uncached_tokens)
            + row("Gap between arrivals", profile.gap_s, format_seconds)
            + row("Pause after an answer", profile.pause_s, format_seconds),
        },
    )
    if not profile.reuse_by_cache_size:
        return [lengths]
    order = "" if profile.has_common_clock else ", with every session starting at once"
    points = [
        Row(f"{each.capacity_tokens:,}", [cell(each.reuse, format_share)]) for each in profile.reuse_by_cache_size
    ]
    title = f"Reuse with one LRU cache of prompts{order}"
    return [lengths, Section(title=title, columns=["Cache, in tokens", "Reuse"], row_groups={"": points})]


def achievement_section(achievement: Achievement, name: str) -> Section:
    def row(name: str, reuse: Reuse) -> Row:
        shares = [cell(each, format_share) for each in (reuse.achieved, reuse.ideal, reuse.ideal_with_generated)]
        return Row(name, [cell(reuse.requests), *shares, cell(reuse.missed_tokens)])

    return Section(
        title=f"{name} against an unbounded cache",
        caveats=[f"{achievement.failed} failed requests are left out."] if achievement.failed else [],
        columns=["", "Requests", "Reused", "Ideal", "With answers", "Tokens missed"],
        row_groups={"": [row("All", achievement.overall), *(row(*each) for each in achievement.by_route.items())]},
    )


def comparison_section(comparison: RunComparison, baseline: str, candidate: str) -> Section:
    rows = []
    for field, change in comparison.changes.items():
        spell = format_seconds if field.endswith("_s") else _TOKENS
        means = [cell(each, spell) for each in (change.baseline.mean, change.candidate.mean, change.difference.p50)]
        rows.append(Row(_CHANGE_NAMES[field], [*means, cell(change.lower_share, format_share)]))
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
        turns, tokens = (cell(each, format_share).text for each in (share.turns, share.tokens))
        return f"{turns} of follow-ups, with {tokens} of the uncached tokens"

    inferred = "inferred " if profile.origin.sessions == "inferred" else ""
    sessions = "" if profile.sessions is None else f" in {profile.sessions:,} {inferred}sessions"
    span = "over" if profile.has_common_clock else "the longest lasting"
    facts = {
        "Requests": f"{profile.requests:,}{sessions}, {span} {format_seconds(profile.duration_s)}",
        "Tokens": f"{profile.input_tokens:,} in, {profile.output_tokens:,} out",
        "Ideal reuse": cell(profile.ideal_reuse, "{:.2%}".format).text,
    }
    if profile.ideal_reuse_with_generated is not None:
        facts["Ideal reuse"] += f", or {profile.ideal_reuse_with_generated:.2%} with generated tokens"
    if profile.recorded_reuse is not None:
        facts["Recorded"] = f"{profile.recorded_reuse:.2%} was cached on the server behind the trace"
    if profile.direct_share:
        facts["Direct"] = f"up to {profile.direct_max_uncached_tokens:,} uncached: {direct(profile.direct_share)}"
    if profile.direct_share_with_generated:
        facts["With answers"] = direct(profile.direct_share_with_generated)
    return facts


def _caveats(profile: Profile) -> list[str]:
    origin = profile.origin
    applying = {
        "The file has no sessions. They are inferred from prefixes, which can mistake a shared document for one.": (
            origin.sessions == "inferred"
        ),
        "The format records no sharing, so reuse cannot be told.": origin.sharing == "unknown",
        "The files have no prompts' hashes. One that has grown is taken to extend its session's last.": (
            origin.sharing == "inferred"
        ),
        "Reuse comes from the provider's cache counter, and not from an ideal cache.": origin.sharing == "counted",
        "Lengths without a logged usage are estimates, at 4 bytes a token.": origin.has_estimated_lengths,
        f"{origin.missing_parents} requests name a parent that the file lacks. Each starts a session.": (
            origin.missing_parents > 0
        ),
        f"{origin.skipped_rows} rows are no turns: failed, retried, torn or logged twice, or asking for no answer.": (
            origin.skipped_rows > 0
        ),
        f"In {profile.negative_append_share or 0:.1%} of follow-ups the prompt grew by less than the last answer.": (
            bool(profile.negative_append_share)
        ),
    }
    return [caveat for caveat, applies in applying.items() if applies]
