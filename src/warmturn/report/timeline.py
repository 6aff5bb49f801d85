"""What each worker was doing when, from the records' legs."""

import heapq
from collections import defaultdict
from collections.abc import Sequence
from dataclasses import dataclass

from warmturn.measure.records import Record
from warmturn.wire.kv import LegReport


@dataclass(frozen=True)
class Stretch:
    phase: str
    # Requests that overlap on a worker get different lanes.
    lane: int
    start_s: float
    duration_s: float


def worker_timelines(records: Sequence[Record]) -> dict[str, list[Stretch]]:
    """A prefill leg is placed at its turn's start and the answering leg at its end, so no two clocks are compared."""
    legs_of: defaultdict[str, list[tuple[float, LegReport]]] = defaultdict(list)
    for record in records:
        if not record.error and record.legs and record.worker and record.latency_s is not None:
            *prefill_legs, answer_leg = record.legs
            answer_start_s = record.sent_s + record.latency_s - _duration_s(answer_leg)
            legs_of[record.worker].append((answer_start_s, answer_leg))
            if prefill_legs and record.prefill_worker:
                prefill_start_s = record.sent_s + (record.waited_s or 0)
                legs_of[record.prefill_worker].append((prefill_start_s, prefill_legs[0]))
    return {worker: _in_lanes(legs) for worker, legs in legs_of.items()}


def _in_lanes(legs: list[tuple[float, LegReport]]) -> list[Stretch]:
    stretches = []
    # A heap of the lanes in use, each after the time at which it is free again.
    busy: list[tuple[float, int]] = []
    free_lanes: list[int] = []
    for start_s, leg in sorted(legs, key=lambda placed: placed[0]):
        while busy and busy[0][0] <= start_s:
            _, freed_lane = heapq.heappop(busy)
            heapq.heappush(free_lanes, freed_lane)
        lane = heapq.heappop(free_lanes) if free_lanes else len(busy)
        heapq.heappush(busy, (start_s + _duration_s(leg), lane))
        for phase, duration_s in _phases(leg):
            if duration_s > 0:
                stretches.append(Stretch(phase, lane, start_s, duration_s))
            start_s += duration_s
    return stretches


def _phases(leg: LegReport) -> list[tuple[str, float]]:
    return [
        ("waiting", leg.admission_wait_s),
        ("pulling", leg.pull_s),
        ("waiting", leg.compute_wait_s),
        ("prefill", leg.prefill_s),
        ("decode", leg.decode_s),
    ]


def _duration_s(leg: LegReport) -> float:
    return sum(duration_s for _, duration_s in _phases(leg))
