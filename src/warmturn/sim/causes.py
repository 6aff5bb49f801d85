"""What made turns miss their targets."""

from collections.abc import Iterator, Sequence

from warmturn.measure.records import Record
from warmturn.measure.settings import TargetSettings

GATE = "gate"

# With more than this share of all prefill spent on what was cached once, a queue of prefills is memory's doing.
_MOST_RECOMPUTED_SHARE = 0.35


def cause_of_miss(records: Sequence[Record], missed: Sequence[Record], targets: TargetSettings) -> Iterator[str]:
    """For each missed turn: gate, memory, disk, prefill, decode or link."""
    computed = sum(each.input_length - (each.cached_tokens or 0) for each in records)
    needed = sum(each.input_length - each.ideal_cached_tokens for each in records)
    prefill = "memory" if computed - needed > _MOST_RECOMPUTED_SHARE * computed else "prefill"
    steps_s = sorted(each.tpot_s for each in records if each.tpot_s)
    # Where even the quicker turns decode slowly, it is the batches and not a stall.
    are_steps_slow = bool(steps_s) and 1000 * steps_s[len(steps_s) // 10] > targets.slo_tpot_ms / 2
    for record in missed:
        legs = record.legs or ()
        if record.gave_up:
            yield GATE
            continue
        if 1000 * (record.tpot_s or 0) > targets.slo_tpot_ms and not any(leg.preemptions for leg in legs):
            yield "decode" if are_steps_slow else prefill
            continue
        waits_s = [
            (record.waited_s or 0.0, GATE),
            (sum(leg.admission_wait_s + leg.preemptions * leg.decode_s for leg in legs), "memory"),
            (sum(leg.pull_s for leg in legs if leg.pulled_tokens), "link"),
            (sum(leg.pull_s for leg in legs if not (leg.pulled_tokens or leg.disk_tokens)), "memory"),
            (sum(leg.pull_s for leg in legs if leg.disk_tokens), "disk"),
            (sum(leg.compute_wait_s + leg.prefill_s for leg in legs) - (record.ideal_prefill_s or 0), prefill),
        ]
        yield max(waits_s)[1]
