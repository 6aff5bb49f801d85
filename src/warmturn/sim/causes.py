"""What made turns miss their targets."""

from collections.abc import Iterator, Sequence

from warmturn.measure.records import Record
from warmturn.measure.settings import TargetSettings

GATE = "gate"

# With more than this share of all prefill spent on what was cached once, a queue of prefills is memory's doing.
_MOST_RECOMPUTED_SHARE = 0.35


def causes_of_misses(records: Sequence[Record], missed: Sequence[Record], targets: TargetSettings) -> Iterator[str]:
    """Yields for each missed turn what held it up most: gate, memory, disk, prefill, decode or link."""
    computed_tokens = sum(record.input_length - (record.cached_tokens or 0) for record in records)
    needed_tokens = sum(record.input_length - record.ideal_cached_tokens for record in records)
    is_recomputing = computed_tokens - needed_tokens > _MOST_RECOMPUTED_SHARE * computed_tokens
    prefill_cause = "memory" if is_recomputing else "prefill"
    tpots_s = sorted(record.tpot_s for record in records if record.tpot_s)
    # Where even the quicker turns decode slowly, it is the batches and not a stall.
    are_steps_slow = bool(tpots_s) and 1000 * tpots_s[len(tpots_s) // 10] > targets.slo_tpot_ms / 2
    for record in missed:
        has_missed_tpot = 1000 * (record.tpot_s or 0) > targets.slo_tpot_ms
        was_preempted = any(leg.preemptions for leg in record.legs or ())
        if record.gave_up:
            yield GATE
        elif has_missed_tpot and not was_preempted:
            yield "decode" if are_steps_slow else prefill_cause
        else:
            yield _longest_wait(record, prefill_cause)


def _longest_wait(record: Record, prefill_cause: str) -> str:
    legs = record.legs or ()
    admission_s = sum(leg.admission_wait_s + leg.preemptions * leg.decode_s for leg in legs)
    from_peer_s = sum(leg.pull_s for leg in legs if leg.pulled_tokens)
    from_host_s = sum(leg.pull_s for leg in legs if not (leg.pulled_tokens or leg.disk_tokens))
    from_disk_s = sum(leg.pull_s for leg in legs if leg.disk_tokens)
    prefill_s = sum(leg.compute_wait_s + leg.prefill_s for leg in legs)
    _, cause = max(
        (record.waited_s or 0.0, GATE),
        (admission_s, "memory"),
        (from_peer_s, "link"),
        (from_host_s, "memory"),
        (from_disk_s, "disk"),
        (prefill_s - (record.ideal_prefill_s or 0), prefill_cause),
    )
    return cause
