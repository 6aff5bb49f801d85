"""A trace made ready to send: its final lengths, and the rule for when each request goes."""

import random
from dataclasses import dataclass
from functools import cached_property
from itertools import accumulate

import msgspec
import xxhash

from warmturn.common.errors import require
from warmturn.measure.settings import LoadSettings
from warmturn.trace.model import Request, Trace
from warmturn.trace.reshape import first_requests, scale_lengths, start_families_at


@dataclass(frozen=True)
class Pacing:
    # None sends each turn as soon as the one before it is answered.
    time_scale: float | None
    uses_think_time: bool
    max_think_s: float
    most_in_flight: int | None = None

    def due_s(self, request: Request, answered_s: float) -> float:
        """From the start of the run. `answered_s` is when the request's predecessor ended."""
        if self.time_scale is None:
            return answered_s
        if request.after and self.uses_think_time and request.think_s is not None:
            return answered_s + min(request.think_s, self.max_think_s) / self.time_scale
        return max(answered_s, request.arrival_s / self.time_scale)

    def slip_s(self, request: Request, due_s: float) -> float | None:
        is_on_record = self.time_scale and not self.uses_think_time
        return max(0.0, due_s - request.arrival_s / (self.time_scale or 1)) if is_on_record else None


@dataclass(frozen=True)
class Workload:
    trace: Trace
    pacing: Pacing
    length_scale: float

    @cached_property
    def fingerprint(self) -> str:
        """Equal for runs that are given the same requests on the same schedule."""
        return xxhash.xxh3_64_hexdigest(msgspec.msgpack.encode([self.trace.requests, self.pacing]))


def pacing_of(trace: Trace, load: LoadSettings) -> Pacing:
    uses_think_time = trace.prefers_think_time if load.timing is None else load.timing == "think"
    return Pacing(
        (load.time_scale or 1.0) if load.pace else None, uses_think_time, load.max_think_s, load.most_in_flight
    )


def prepare_workload(trace: Trace, load: LoadSettings) -> Workload:
    """Sessions keep their recorded starts. Without a common clock they all start at once, or at `session_rate`."""
    require(
        load.max_think_s == LoadSettings.max_think_s or (load.pace and pacing_of(trace, load).uses_think_time),
        "--max-think-s applies only with --timing think",
    )
    families = trace.families()
    starts_s = [min(request.arrival_s for request in family) if trace.has_common_clock else 0.0 for family in families]
    if load.session_rate is not None:
        generator = random.Random(load.seed)
        starts_s = list(accumulate(generator.expovariate(load.session_rate / 3600) for _ in families))
    first_s = min(starts_s)
    trace = start_families_at(trace, [start_s - first_s for start_s in starts_s])
    if load.request_limit is not None:
        trace = first_requests(trace, load.request_limit)
    length_scale = load.length_scale or 1.0
    return Workload(scale_lengths(trace, length_scale), pacing_of(trace, load), length_scale)
