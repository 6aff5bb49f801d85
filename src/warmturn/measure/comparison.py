"""A run against the ideal, and two runs against each other request by request."""

from collections import Counter, defaultdict
from collections.abc import Callable, Sequence

from msgspec import Struct

from warmturn.common.errors import require
from warmturn.common.statistics import Distribution, distribution, ratio, total
from warmturn.measure.records import Record
from warmturn.measure.summary import is_cut_short

# Runs cannot tell figures this close apart.
TIE_RATIO = 1.05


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
    # Or cut short.
    failed_in_either: int
    # By field, where both runs measured it.
    changes: dict[str, Change]
    route_changes: dict[str, int]
    pairs: list[Pair]


_COMPARED: dict[str, Callable[[Pair], tuple[float | None, float | None]]] = {
    "ttft_s": lambda pair: pair.ttft_s,
    "tpot_s": lambda pair: pair.tpot_s,
    "latency_s": lambda pair: pair.latency_s,
    "cached_tokens": lambda pair: pair.cached_tokens,
}


def achievement_of(records: Sequence[Record]) -> Achievement:
    answered = [record for record in records if record.error is None]
    by_route: defaultdict[str, list[Record]] = defaultdict(list)
    for record in answered:
        if record.route:
            by_route[record.route].append(record)
    routes = {route: _reuse(by_route[route]) for route in sorted(by_route)}
    return Achievement(len(records) - len(answered), _reuse(answered), routes)


def compare_runs(baseline: Sequence[Record], candidate: Sequence[Record]) -> RunComparison:
    candidates = {record.request_id: record for record in candidate}
    matched = [(old, candidates[old.request_id]) for old in baseline if old.request_id in candidates]
    require(bool(matched), "the two runs have no request in common: name two runs of the same trace")
    for old, new in matched:
        require(
            (old.input_length, old.output_length) == (new.input_length, new.output_length),
            f"request {old.request_id!r} has other lengths in the two runs: replay the same trace at the same scale",
        )
    pairs = [
        Pair(old.request_id, **{name: (getattr(old, name), getattr(new, name)) for name in ("route", *_COMPARED)})
        for old, new in matched
        if _was_served(old) and _was_served(new)
    ]
    changes = {name: _change([values_of(pair) for pair in pairs]) for name, values_of in _COMPARED.items()}
    return RunComparison(
        paired=len(pairs),
        only_in_baseline=len(baseline) - len(matched),
        only_in_candidate=len(candidate) - len(matched),
        failed_in_either=len(matched) - len(pairs),
        changes={name: change for name, change in changes.items() if change},
        route_changes=dict(Counter(" to ".join(map(str, pair.route)) for pair in pairs if all(pair.route))),
        pairs=pairs,
    )


def _was_served(record: Record) -> bool:
    """Records do not say how their prompts were sent, so all get the leeway of text."""
    return record.error is None and not is_cut_short(record, is_text=True)


def _reuse(records: Sequence[Record]) -> Reuse:
    sent_tokens = sum(record.input_length for record in records)
    cached_tokens = total(record.cached_tokens for record in records)
    # Some servers say nothing when nothing was cached.
    missed_tokens = sum(max(0, record.ideal_cached_tokens - (record.cached_tokens or 0)) for record in records)
    return Reuse(
        requests=len(records),
        achieved=ratio(cached_tokens, sent_tokens),
        ideal=ratio(sum(record.ideal_cached_prompt_tokens for record in records), sent_tokens),
        ideal_with_generated=ratio(sum(record.ideal_cached_tokens for record in records), sent_tokens),
        missed_tokens=None if cached_tokens is None else missed_tokens,
    )


def _change(values: list[tuple[float | None, float | None]]) -> Change | None:
    both = [(old, new) for old, new in values if old is not None and new is not None]
    baseline, candidate = distribution(old for old, _ in both), distribution(new for _, new in both)
    difference = distribution(new - old for old, new in both)
    if baseline and candidate and difference:
        return Change(baseline, candidate, difference, sum(new < old for old, new in both) / len(both))
    return None
