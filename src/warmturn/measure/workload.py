"""A trace made ready to send: its final lengths, and the rule for when each request goes."""

import math
import random
from dataclasses import asdict, dataclass, replace
from functools import cached_property
from itertools import accumulate
from pathlib import Path
from typing import Any

import msgspec
import xxhash

from warmturn.common.errors import given_or, require
from warmturn.common.masking import with_keys_masked
from warmturn.measure.context import leave_out_too_long
from warmturn.measure.settings import LIVE_MAX_THINK_S, USUAL_MAX_RETRIES, LoadSettings, TargetSettings
from warmturn.trace.model import Trace, TraceRequest
from warmturn.trace.reshape import first_requests, scale_lengths, start_families_at
from warmturn.trace.steady import MAX_STEADY_TURNS, SessionMix


@dataclass(frozen=True)
class Pacing:
    # None sends each turn as soon as the one before it is answered.
    time_scale: float | None
    uses_think_time: bool
    max_think_s: float
    most_in_flight: int | None = None
    # Turns are recorded if they are due from the first time on, and sent only if they are due before the second.
    recorded_from_s: float = 0.0
    end_s: float = math.inf

    def due_s(self, request: TraceRequest, answered_s: float) -> float:
        """Returns when a request is due, from the start of the run. `answered_s` is when its predecessor ended."""
        if self.time_scale is None:
            return answered_s
        if request.after and self.uses_think_time and request.think_s is not None:
            return answered_s + min(request.think_s, self.max_think_s) / self.time_scale
        return max(answered_s, request.arrival_s / self.time_scale)

    def slip_s(self, request: TraceRequest, due_s: float) -> float | None:
        """Returns how long after its recorded time a request is due. None unless recorded times are followed."""
        if not self.time_scale or self.uses_think_time:
            return None
        return max(0.0, due_s - request.arrival_s / self.time_scale)


@dataclass(frozen=True)
class ClosedLoop:
    agents: int
    seed: int


@dataclass(frozen=True)
class Workload:
    trace: Trace
    pacing: Pacing
    length_scale: float
    # How many of the trace's turns --leave-out-too-long took out.
    left_out: int = 0
    max_retries: int = USUAL_MAX_RETRIES
    # With one, the trace's sessions all start at 0, and agents draw from them as the run goes.
    loop: ClosedLoop | None = None

    @property
    def turn_count(self) -> int | None:
        """The most turns that can be sent. In a closed loop that is up to the server."""
        return None if self.loop else len(self.trace.requests)

    @property
    def pauses_cut(self) -> int:
        return sum(pause_s > self.pacing.max_think_s for pause_s in self._pauses_s)

    @cached_property
    def turns_to_record(self) -> int:
        """How many turns a server that took no time would be sent, after the warm-up and before the end."""
        if self.loop:
            return 0
        due_s: dict[str | None, float] = {None: 0.0}
        for request in self.trace.requests:
            due_s[request.request_id] = self.pacing.due_s(request, due_s[request.after])
        del due_s[None]
        return sum(self.pacing.recorded_from_s <= time_s < self.pacing.end_s for time_s in due_s.values())

    @cached_property
    def fingerprint(self) -> str:
        """It is equal for runs that are given the same requests on the same schedule."""
        pacing = self.pacing
        if not self.pauses_cut:
            # Limits that cut nothing are all alike. A live run's own stands for them where it is one of them.
            is_within_live_limit = max(self._pauses_s, default=0.0) <= LIVE_MAX_THINK_S
            pacing = replace(pacing, max_think_s=LIVE_MAX_THINK_S if is_within_live_limit else math.inf)
        loop = [self.loop] if self.loop else []
        return xxhash.xxh3_64_hexdigest(msgspec.msgpack.encode([self.trace.requests, pacing, *loop]))

    @cached_property
    def _pauses_s(self) -> list[float]:
        if self.pacing.time_scale is None or not self.pacing.uses_think_time:
            return []
        return [request.think_s for request in self.trace.requests if request.after and request.think_s]


def pacing_of(trace: Trace, load: LoadSettings) -> Pacing:
    uses_think_time = _uses_think_time(trace, load)
    require(
        load.max_think_s is None or (load.pace and uses_think_time),
        "--max-think-s applies only with --timing think: give that, or leave it out",
    )
    time_scale = load.time_scale or 1.0
    return Pacing(
        time_scale=time_scale if load.pace else None,
        uses_think_time=uses_think_time,
        max_think_s=given_or(load.max_think_s, math.inf),
        most_in_flight=load.most_in_flight,
        recorded_from_s=load.unrecorded_s / time_scale,
        end_s=(load.unrecorded_s + (load.steady_s or math.inf)) / time_scale,
    )


def live_load(trace: Trace, load: LoadSettings) -> LoadSettings:
    """Somebody waits for a live run, so its pauses have a limit unless another was given."""
    if load.max_think_s is None and load.pace and _uses_think_time(trace, load):
        return replace(load, max_think_s=LIVE_MAX_THINK_S)
    return load


def _uses_think_time(trace: Trace, load: LoadSettings) -> bool:
    return trace.prefers_think_time if load.timing is None else load.timing == "think"


def session_mix(trace: Trace, load: LoadSettings) -> SessionMix:
    return SessionMix(trace, replace(pacing_of(trace, load), time_scale=1.0).due_s)


def steady_trace(mix: SessionMix, load: LoadSettings) -> Trace:
    assert load.session_rate is not None and load.steady_s is not None
    return mix.steady(load.session_rate, load.unrecorded_s + load.steady_s, load.unrecorded_s / 2, load.seed)


def prepare_workload(trace: Trace, load: LoadSettings, context_tokens: int | None = None) -> Workload:
    """Sessions keep their recorded starts. Without a common clock they all start at once, or at `session_rate`."""
    turn_count = len(trace.requests)
    trace = leave_out_too_long(trace, load, context_tokens)
    left_out = turn_count - len(trace.requests)
    loop = ClosedLoop(load.agents, load.seed) if load.agents else None
    if loop:
        trace = _to_draw_from(trace, load)
    elif load.steady_s:
        trace = steady_trace(session_mix(trace, load), load)
    else:
        trace = _on_one_clock(trace, load)
    if load.request_limit is not None:
        trace = first_requests(trace, load.request_limit)
    length_scale = load.length_scale or 1.0
    return Workload(
        trace=scale_lengths(trace, length_scale),
        pacing=pacing_of(trace, load),
        length_scale=length_scale,
        left_out=left_out,
        max_retries=load.max_retries,
        loop=loop,
    )


def sessions_per_hour(trace: Trace, load: LoadSettings) -> float:
    """Returns the rate of a steady load. For a closed loop it is an estimate."""
    return load.session_rate or session_mix(trace, load).sessions_per_hour(load.agents or 0)


def _to_draw_from(trace: Trace, load: LoadSettings) -> Trace:
    family_count = len(trace.families())
    hours = (load.unrecorded_s + (load.steady_s or 0)) / 3600
    turn_count = hours * sessions_per_hour(trace, load) * len(trace.requests) / family_count
    require(
        turn_count <= MAX_STEADY_TURNS,
        f"these agents and this duration make over {MAX_STEADY_TURNS} turns: lower --agents or --steady-s",
    )
    return start_families_at(trace, [0.0] * family_count)


def _on_one_clock(trace: Trace, load: LoadSettings) -> Trace:
    families = trace.families()
    if load.session_rate is not None:
        generator = random.Random(load.seed)
        starts_s = list(accumulate(generator.expovariate(load.session_rate / 3600) for _ in families))
    elif trace.has_common_clock:
        starts_s = [min(request.arrival_s for request in family) for family in families]
    else:
        starts_s = [0.0] * len(families)
    first_s = min(starts_s)
    return start_families_at(trace, [start_s - first_s for start_s in starts_s])


def run_settings(
    workload: Workload, load: LoadSettings, targets: TargetSettings, stated: dict[str, Any]
) -> dict[str, Any]:
    resolved = {
        "length_scale": workload.length_scale,
        "time_scale": workload.pacing.time_scale,
        "timing": "think" if workload.pacing.uses_think_time else "recorded",
        "workload_id": workload.fingerprint,
    }
    settings = with_keys_masked((stated | asdict(load) | asdict(targets) | resolved).items())
    return {name: str(value) if isinstance(value, Path) else value for name, value in settings.items()}
