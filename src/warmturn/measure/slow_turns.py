"""The turns that waited longest for their first token: where that time went, and why they missed their cache."""

import heapq
from collections.abc import Sequence
from dataclasses import dataclass

from warmturn.measure.comparison import USUAL_ROUNDING_TOKENS, cache_slack_tokens
from warmturn.measure.records import Record


@dataclass(frozen=True)
class SlowTurn:
    record: Record
    # From when it was due to its first token. For a failure or a whole answer, to its end.
    wait_s: float
    # By phase, in order. They add up to the wait.
    phases_s: dict[str, float]
    # What it found cached and why, as a sentence.
    cache: str


def slowest_turns(
    records: Sequence[Record], count: int, rounding_tokens: int = USUAL_ROUNDING_TOKENS
) -> list[SlowTurn]:
    turns = []
    for record in heapq.nlargest(count, records, key=_wait_s):
        cache = _describe_cache(record, _turn_before(record, records), cache_slack_tokens(record, rounding_tokens))
        turns.append(SlowTurn(record, _wait_s(record), _phases_s(record), cache))
    return turns


def _wait_s(record: Record) -> float:
    return record.lateness_s + (record.ttft_s or record.latency_s or 0.0)


def _phases_s(record: Record) -> dict[str, float]:
    legs = record.legs or ()
    phases_s = {
        "client": record.lateness_s,
        "gate": record.waited_s or 0.0,
        "admission": sum(leg.admission_wait_s for leg in legs),
        "fetching": sum(leg.pull_s for leg in legs),
        "queued": sum(leg.compute_wait_s for leg in legs),
        "prefill": sum(leg.prefill_s for leg in legs),
    }
    # A server that reports no legs has all its time under one name.
    rest = "other" if legs else "server"
    phases_s[rest] = max(0.0, _wait_s(record) - sum(phases_s.values()))
    return phases_s


def _turn_before(record: Record, records: Sequence[Record]) -> Record | None:
    earlier = (other for other in records if other.session_id == record.session_id and other.turn < record.turn)
    return max(earlier, key=lambda other: other.turn, default=None)


def _describe_cache(record: Record, before: Record | None, slack_tokens: float) -> str:
    if record.error:
        return f"It failed: {record.error}"
    if record.cached_tokens is None:
        return "The server did not say what was cached"
    missed_tokens = record.ideal_cached_tokens - record.cached_tokens
    if missed_tokens > slack_tokens:
        described = (
            f"Missed {missed_tokens:,} tokens: {_why_missed(record, record.cached_tokens, before, slack_tokens)}"
        )
    else:
        described = f"No miss: {_why_new(record, before, slack_tokens)}"
    preemptions = sum(leg.preemptions for leg in record.legs or ())
    return f"{described}. Preemptions: {preemptions}" if preemptions else described


def _why_new(record: Record, before: Record | None, slack_tokens: float) -> str:
    new = f"{record.input_length - record.ideal_cached_tokens:,} tokens were new"
    if record.turn == 1:
        return f"{new}, in a first turn"
    if before and record.ideal_cached_tokens < before.input_length - slack_tokens:
        return f"{new}, since its history was rewritten"
    return new


def _why_missed(record: Record, cached_tokens: int, before: Record | None, slack_tokens: float) -> str:
    legs = record.legs or []
    enough_tokens = record.ideal_cached_tokens - slack_tokens
    if pull_error := next((leg.pull_error for leg in legs if leg.pull_error), None):
        return f"a pull failed ({pull_error})"
    if cached_tokens >= record.ideal_cached_prompt_tokens - slack_tokens:
        return "the answer before it was not kept"
    if any(leg.reused_tokens < enough_tokens <= leg.matched_tokens for leg in legs):
        return "their KV was there, but no checkpoint of the model's state"
    if len(legs) > 1 and legs[-1].cached_tokens >= enough_tokens:
        return f"{record.worker} had them, but {record.prefill_worker} did not pull them"
    if record.turn == 1:
        return f"a prefix that another session had sent was not on {record.prefill_worker or _worker_of(record)}"
    if before is None:
        return "they were evicted or elsewhere, and the turn before has no record to tell which"
    if before.error:
        return "the turn before had failed"
    return _where_lost(record, before)


def _where_lost(record: Record, before: Record) -> str:
    """No worker reports an eviction for a turn, so this goes by where the two turns ran."""
    ended_s = before.sent_s + (before.latency_s or 0.0)
    if ended_s > record.sent_s:
        return "the turn before was still running"
    admission_s = record.legs[0].admission_wait_s if record.legs else 0.0
    looked_s = record.sent_s + (record.waited_s or 0.0) + admission_s
    when = f"between {ended_s:,.1f} s and {looked_s:,.1f} s into the run"
    if before.worker is None:
        return f"the server evicted them {when}, or chose another worker"
    if before.worker not in (record.worker, record.source_worker):
        return f"the turn before ran on {before.worker}, and nothing was pulled from there"
    if record.prefill_worker and not record.legs:
        return f"{record.prefill_worker} had evicted them, or never had them"
    return f"{before.worker} evicted them {when}"


def _worker_of(record: Record) -> str:
    return record.worker or "the server"
