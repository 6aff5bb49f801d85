"""A run against the ideal, and two runs against each other request by request."""

from collections import Counter, defaultdict
from collections.abc import Sequence

from msgspec import Struct

from warmturn.common.errors import require
from warmturn.common.statistics import Distribution, distribution, ratio, total
from warmturn.measure.records import Record, Run, Summary
from warmturn.measure.summary import is_cut_short

# Runs cannot tell figures this close apart.
TIE_RATIO = 1.05
# Caches keep whole blocks, and text does not tokenize to exactly the length that was meant.
USUAL_ROUNDING_TOKENS = 128
_SLACK_SHARE = 0.02


class Reuse(Struct, frozen=True):
    """Shares of the prompt tokens that were sent, in the requests that were answered."""

    requests: int
    achieved: float | None
    ideal: float | None
    ideal_with_generated: float | None
    # Reusable, but computed again.
    missed_tokens: int | None


class Achievement(Struct, frozen=True):
    failed: int
    overall: Reuse
    by_route: dict[str, Reuse]


class Change(Struct, frozen=True):
    baseline: Distribution
    candidate: Distribution
    # Candidate less baseline, for each request.
    difference: Distribution
    lower_share: float


class Pair(Struct, frozen=True):
    """Each field has the baseline's value and then the candidate's."""

    request_id: str
    route: tuple[str | None, str | None]
    cached_tokens: tuple[int | None, int | None]
    ttft_s: tuple[float | None, float | None]
    tpot_s: tuple[float | None, float | None]
    latency_s: tuple[float | None, float | None]


class RunComparison(Struct, frozen=True):
    paired: int
    only_in_baseline: int
    only_in_candidate: int
    # A request that was cut short counts as failed.
    failed_in_either: int
    # By field, where both runs measured it.
    changes: dict[str, Change]
    route_changes: dict[str, int]
    pairs: list[Pair]


_COMPARED_FIELDS = ("ttft_s", "tpot_s", "latency_s", "cached_tokens")


def achievement_of(records: Sequence[Record]) -> Achievement:
    answered = [record for record in records if record.error is None]
    by_route: defaultdict[str, list[Record]] = defaultdict(list)
    for record in answered:
        if record.route:
            by_route[record.route].append(record)
    routes = {route: _reuse(by_route[route]) for route in sorted(by_route)}
    return Achievement(failed=len(records) - len(answered), overall=_reuse(answered), by_route=routes)


def rounding_tokens_of(summary: Summary) -> int:
    """Returns how far a turn's cached tokens may fall short of the ideal by rounding alone."""
    block_sizes = [worker.profile.block_tokens for worker in summary.workers if worker.profile]
    if not block_sizes or summary.has_text_prompts:
        return USUAL_ROUNDING_TOKENS
    return max(block_sizes)


def cache_slack_tokens(record: Record, rounding_tokens: int) -> float:
    """A turn that lacks no more than this did not miss its cache."""
    return rounding_tokens + _SLACK_SHARE * record.input_length


def warm_share(run: Run) -> float | None:
    """Returns the share of later turns that found cached all that an unbounded cache would have had."""
    later = [record for record in run.records if record.turn > 1 and record.error is None]
    if all(record.cached_tokens is None for record in later):
        return None
    rounding_tokens = rounding_tokens_of(run.summary)
    warm_count = sum(_missed_tokens(record) <= cache_slack_tokens(record, rounding_tokens) for record in later)
    return warm_count / len(later)


def compare_runs(baseline: Sequence[Record], candidate: Sequence[Record]) -> RunComparison:
    candidates = {record.request_id: record for record in candidate}
    matched = [(old, candidates[old.request_id]) for old in baseline if old.request_id in candidates]
    require(bool(matched), "the two runs have no request in common: name two runs of the same trace")
    for old, new in matched:
        require(
            (old.input_length, old.output_length) == (new.input_length, new.output_length),
            f"request {old.request_id!r} has other lengths in the two runs: replay the same trace at the same scale",
        )
    pairs = [_pair(old, new) for old, new in matched if _was_served(old) and _was_served(new)]
    changes = {}
    for name in _COMPARED_FIELDS:
        if change := _change([getattr(pair, name) for pair in pairs]):
            changes[name] = change
    route_changes = Counter(f"{pair.route[0]} to {pair.route[1]}" for pair in pairs if all(pair.route))
    return RunComparison(
        paired=len(pairs),
        only_in_baseline=len(baseline) - len(matched),
        only_in_candidate=len(candidate) - len(matched),
        failed_in_either=len(matched) - len(pairs),
        changes=changes,
        route_changes=dict(route_changes),
        pairs=pairs,
    )


def _pair(old: Record, new: Record) -> Pair:
    return Pair(
        request_id=old.request_id,
        route=(old.route, new.route),
        cached_tokens=(old.cached_tokens, new.cached_tokens),
        ttft_s=(old.ttft_s, new.ttft_s),
        tpot_s=(old.tpot_s, new.tpot_s),
        latency_s=(old.latency_s, new.latency_s),
    )


def _was_served(record: Record) -> bool:
    """Records do not say how their prompts were sent, so all get the leeway of text."""
    return record.error is None and not is_cut_short(record, is_text=True)


def _missed_tokens(record: Record) -> int:
    # Some servers say nothing when nothing was cached.
    return max(0, record.ideal_cached_tokens - (record.cached_tokens or 0))


def _reuse(records: Sequence[Record]) -> Reuse:
    sent_tokens = sum(record.input_length for record in records)
    cached_tokens = total(record.cached_tokens for record in records)
    missed_tokens = sum(map(_missed_tokens, records))
    return Reuse(
        requests=len(records),
        achieved=ratio(cached_tokens, sent_tokens),
        ideal=ratio(sum(record.ideal_cached_prompt_tokens for record in records), sent_tokens),
        ideal_with_generated=ratio(sum(record.ideal_cached_tokens for record in records), sent_tokens),
        missed_tokens=None if cached_tokens is None else missed_tokens,
    )


def _change(values: list[tuple[float | None, float | None]]) -> Change | None:
    both = [(old, new) for old, new in values if old is not None and new is not None]
    baseline = distribution(old for old, _ in both)
    candidate = distribution(new for _, new in both)
    difference = distribution(new - old for old, new in both)
    if not (baseline and candidate and difference):
        return None
    lower_count = sum(new < old for old, new in both)
    return Change(baseline, candidate, difference, lower_share=lower_count / len(both))
