"""From records to a summary."""

import platform
from collections import Counter, defaultdict
from collections.abc import Iterable, Sequence
from itertools import accumulate
from typing import Any

from msgspec.structs import replace

from warmturn import __version__
from warmturn.common.statistics import distribution, ratio, total
from warmturn.measure.records import Record, Summary, TokenTotals, UnloadedSpeed, Unsent
from warmturn.measure.settings import TargetSettings
from warmturn.measure.waits import waits_of
from warmturn.wire.info import WorkerEntry

SIMULATED_ENGINE = "simulated"
MAX_LATENESS_S = 0.1
MAX_LENGTH_DRIFT = 0.02
# Text does not tokenize to exactly the length that was meant.
_TEXT_SLACK_TOKENS = 16
_TEXT_SLACK_SHARE = 0.05
# Live, requests that are sent this close together may reach a server in either order.
_LIVE_RESOLUTION_S = 0.1
_VIRTUAL_RESOLUTION_S = 1e-6
_ALL_SENT = Unsent()


def summarise(
    records: Sequence[Record],
    *,
    label: str,
    partial: bool,
    targets: TargetSettings,
    workers: list[WorkerEntry],
    settings: dict[str, Any],
    versions: dict[str, str],
    skipped: int = 0,
    unfinished: int = 0,
    unsent: Unsent = _ALL_SENT,
    measured_s: float | None = None,
    left_out: int = 0,
    pauses_cut: int | None = None,
    side_calls: int = 0,
    side_calls_failed: int = 0,
    unloaded: UnloadedSpeed | None = None,
) -> Summary:
    answered = [record for record in records if record.error is None]
    legs = [leg for record in answered for leg in record.legs or ()]
    profiles = [worker.profile for worker in workers if worker.profile]
    duration_s = max(map(_ended_s, records), default=0.0)
    if partial and measured_s and records:
        measured_s = min(measured_s, duration_s)
    is_virtual = any(profile.engine == SIMULATED_ENGINE for profile in profiles)
    lateness = distribution(record.lateness_s for record in records)
    output_tokens = total(record.output_tokens for record in answered)
    have_prompts_drifted = _have_drifted((record.input_length, record.prompt_tokens) for record in answered)
    have_answers_drifted = _have_drifted((record.output_length, record.output_tokens) for record in answered)
    summary = Summary(
        label=label,
        simulated=any(profile.engine in ("timed", SIMULATED_ENGINE) for profile in profiles),
        partial=partial,
        client_fell_behind=lateness is not None and lateness.p99 > MAX_LATENESS_S,
        lengths_drifted=have_prompts_drifted or have_answers_drifted,
        lengths_unchecked=any(record.output_tokens is None for record in answered),
        turns_without_answer=sum(record.carried_tokens == 0 for record in answered),
        requests=len(records),
        failed=len(records) - len(answered),
        skipped=skipped,
        unfinished=unfinished,
        pushed_out=unsent.pushed_out,
        abandoned=unsent.abandoned,
        sessions_left_out=unsent.sessions_left_out,
        left_out=left_out,
        pauses_cut=pauses_cut,
        side_calls=side_calls,
        side_calls_failed=side_calls_failed,
        sessions=len({record.session_id for record in records}),
        peak_sessions=_peak_sessions(records),
        duration_s=duration_s,
        measured_s=measured_s,
        waits=waits_of(records, _VIRTUAL_RESOLUTION_S if is_virtual else _LIVE_RESOLUTION_S),
        ttft_s=distribution(record.ttft_s for record in answered),
        ttft_first_turn_s=distribution(record.ttft_s for record in answered if record.turn == 1),
        ttft_later_turns_s=distribution(record.ttft_s for record in answered if record.turn > 1),
        tpot_s=distribution(record.tpot_s for record in answered),
        latency_s=distribution(record.latency_s for record in answered),
        lateness_s=lateness,
        slip_s=distribution(record.slip_s for record in records),
        ttft_from_schedule_s=distribution(record.lateness_s + record.ttft_s for record in answered if record.ttft_s),
        latency_from_schedule_s=distribution(record.latency_from_schedule_s for record in answered),
        time_to_content_s=distribution(record.time_to_content_s for record in answered),
        longest_chunk_gap_s=distribution(record.longest_chunk_gap_s for record in answered),
        output_tokens_per_s=ratio(output_tokens, measured_s or duration_s),
        attainment=None,
        goodput_rps=None,
        sustained=None,
        routes=dict(Counter(record.route for record in answered if record.route)),
        tokens=TokenTotals(
            input=sum(record.input_length for record in answered),
            input_counted=total(record.prompt_tokens for record in answered),
            output_asked=sum(record.output_length for record in answered),
            output=output_tokens,
            ideal_reused_without_generated=sum(record.ideal_cached_prompt_tokens for record in answered),
            ideal_reused=sum(record.ideal_cached_tokens for record in answered),
            reused=total(record.cached_tokens for record in answered),
            computed=total(leg.computed_tokens for leg in legs),
            moved=total(leg.pulled_tokens for leg in legs),
            moved_bytes=total(leg.pulled_bytes for leg in legs),
        ),
        failed_pulls=total(leg.pull_error is not None for leg in legs),
        preemptions=total(leg.preemptions for leg in legs),
        transports=sorted({leg.transport for leg in legs if leg.transport}),
        workers=workers,
        unloaded=unloaded,
        settings=settings,
        versions={"warmturn": __version__, "python": platform.python_version()} | versions,
    )
    return with_verdict(summary, records, targets)


def with_verdict(summary: Summary, records: Sequence[Record], targets: TargetSettings) -> Summary:
    """Adds the share on target, the goodput and whether the load was sustained. Every turn that was owed counts."""
    is_text = summary.has_text_prompts
    answered = [record for record in records if record.error is None]
    summary = replace(summary, cut_short=sum(is_cut_short(record, is_text) for record in answered))

    attainment = None
    goodput_rps = None
    good_prompt_tokens = None
    if summary.turns and not summary.lengths_unchecked and all(record.ttft_s is not None for record in answered):
        good = [record for record in records if is_good(record, targets, is_text)]
        attainment = len(good) / summary.turns
        goodput_rps = ratio(len(good), summary.measured_s or summary.duration_s)
        good_prompt_tokens = ratio(sum(record.input_length for record in good), len(good))

    is_quick = summary.latency_s is not None and summary.latency_s.mean < targets.max_mean_latency_s
    sustained: bool | None = is_quick and not summary.turns_not_served and not summary.sessions_left_out
    if summary.partial or (sustained and summary.lengths_unchecked):
        sustained = None
    return replace(
        summary,
        attainment=attainment,
        goodput_rps=goodput_rps,
        good_prompt_tokens=good_prompt_tokens,
        sustained=sustained,
    )


def is_good(record: Record, targets: TargetSettings, is_text: bool = False) -> bool:
    """Waiting in the client counts against a turn, or a concurrency limit could hide a queue."""
    if record.error is not None or record.ttft_s is None or is_cut_short(record, is_text):
        return False
    meets_ttft = record.lateness_s + record.ttft_s <= targets.ttft_limit_s(record.ideal_prefill_s or 0)
    return meets_ttft and 1000 * (record.tpot_s or 0) <= targets.slo_tpot_ms


def is_cut_short(record: Record, is_text: bool) -> bool:
    """Says whether the server wrote fewer tokens than it was asked for, or read only a part of the prompt."""
    if record.output_tokens is not None and record.output_tokens < record.output_length:
        return True
    slack_tokens = _TEXT_SLACK_TOKENS + _TEXT_SLACK_SHARE * record.input_length if is_text else 0
    return record.prompt_tokens is not None and record.prompt_tokens < record.input_length - slack_tokens


def _have_drifted(lengths: Iterable[tuple[int, int | None]]) -> bool:
    """Takes pairs of a length in the trace and the server's count of it."""
    counted = [(meant, got) for meant, got in lengths if got is not None]
    drift_tokens = sum(abs(got - meant) for meant, got in counted)
    return drift_tokens > MAX_LENGTH_DRIFT * sum(meant for meant, _ in counted)


def _ended_s(record: Record) -> float:
    return record.sent_s + (record.latency_s or 0)


def _peak_sessions(records: Sequence[Record]) -> int:
    by_session: defaultdict[str, list[Record]] = defaultdict(list)
    for record in records:
        by_session[record.session_id].append(record)
    starts = [(min(record.sent_s for record in turns), 1) for turns in by_session.values()]
    ends = [(max(map(_ended_s, turns)), -1) for turns in by_session.values()]
    return max(accumulate(change for _, change in sorted(starts + ends)), default=0)
