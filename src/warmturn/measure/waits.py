"""Who waited to be let in, and for how long."""

import math
from bisect import bisect_right
from collections.abc import Sequence

from warmturn.common.statistics import distribution
from warmturn.measure.records import Record, Waits


def waits_of(records: Sequence[Record], resolution_s: float) -> Waits | None:
    """Returns None for records that do not tell newcomers apart. Times within `resolution_s` have no order."""
    if not records or any(record.is_newcomer is None for record in records):
        return None
    newcomers = [record for record in records if record.is_newcomer]
    follow_ups = [record for record in records if not record.is_newcomer]
    return Waits(
        newcomers=len(newcomers),
        newcomers_waited=sum(record.has_waited for record in newcomers),
        newcomer_wait_s=distribution(record.waited_s for record in newcomers if record.has_waited),
        newcomers_gave_up=sum(record.gave_up for record in newcomers),
        newcomers_passed=_count_passed(newcomers, resolution_s),
        follow_ups_waited=sum(record.has_waited for record in follow_ups),
        follow_ups_gave_up=sum(record.gave_up for record in follow_ups),
        follow_up_ttft_s=distribution(record.ttft_s for record in follow_ups if record.error is None),
        session_worst_wait_s=distribution(_worst_waits_s(records).values()),
        retries=sum(record.retries or 0 for record in records),
    )


def _count_passed(newcomers: Sequence[Record], resolution_s: float) -> int:
    """Counts the newcomers that still waited when one that came later was let in."""
    let_in = sorted((record for record in newcomers if record.error is None), key=lambda record: record.sent_s)
    came_s = [record.sent_s for record in let_in]
    # For each of those, the first entry among it and all that came after it.
    first_entries_s = [math.inf]
    for record in reversed(let_in):
        first_entries_s.append(min(first_entries_s[-1], _wait_ended_s(record)))
    first_entries_s.reverse()

    passed_count = 0
    for record in newcomers:
        first_later = bisect_right(came_s, record.sent_s + resolution_s)
        if first_entries_s[first_later] < _wait_ended_s(record) - resolution_s:
            passed_count += 1
    return passed_count


def _wait_ended_s(record: Record) -> float:
    return record.sent_s + (record.waited_s or 0.0)


def _worst_waits_s(records: Sequence[Record]) -> dict[str, float]:
    worst_s: dict[str, float] = {}
    for record in records:
        if (wait_s := _wait_once_admitted_s(record)) is not None:
            worst_s[record.root_session_id] = max(wait_s, worst_s.get(record.root_session_id, 0.0))
    return worst_s


def _wait_once_admitted_s(record: Record) -> float | None:
    if record.is_newcomer:
        return None if record.ttft_s is None else max(0.0, record.ttft_s - (record.waited_s or 0.0))
    if record.ttft_s is not None:
        return record.lateness_s + record.ttft_s
    # A turn that failed was waited for until then.
    return record.latency_from_schedule_s if record.error else None
