"""Times in Mooncake's format as AIPerf and Dynamo extend it: a row has a `timestamp`, a `delay`, or both."""

from typing import Annotated

from msgspec import Meta

from warmturn.trace.calls import Call
from warmturn.trace.model import MAX_SECONDS

Milliseconds = Annotated[float, Meta(ge=0, le=1000 * MAX_SECONDS)]

# From 2001 to 2096. As milliseconds, the trace would start after weeks of nothing.
_UNIX_SECONDS = (1e9, 4e9)


class DelayedArrivals:
    """Takes calls in the file's order. A delay is the pause after the answer to the session's row before."""

    def __init__(self) -> None:
        self.has_delays = False
        self._latest: dict[str | None, Call] = {}
        self._starts_have_times: bool | None = None

    @property
    def has_common_clock(self) -> bool:
        return self._starts_have_times is not False

    @property
    def prefers_think_time(self) -> bool:
        return self.has_delays or not self.has_common_clock

    def place(self, call: Call, timestamp_ms: float | None, delay_ms: float | None) -> None:
        before = self._latest.get(call.session_id) if call.session_id else None
        self._latest[call.session_id] = call
        delay_s = (delay_ms or 0) / 1000
        if before is None:
            self._check_start(call, timestamp_ms)
        elif delay_ms is not None or timestamp_ms is None:
            call.think_s = delay_s
            self.has_delays = True
        if timestamp_ms is not None:
            call.arrival_s = timestamp_ms / 1000
        else:
            call.arrival_s = delay_s + (before.arrival_s if before else 0)
        if call.arrival_s > MAX_SECONDS:
            raise ValueError(f"the session's `delay`s add up to over {MAX_SECONDS:.0f} s")

    def _check_start(self, call: Call, timestamp_ms: float | None) -> None:
        has_time = timestamp_ms is not None
        if not has_time and call.session_id is None:
            raise ValueError("a row without a `session_id` needs a `timestamp`")
        if self._starts_have_times not in (None, has_time):
            raise ValueError("some sessions start with a `timestamp` and others without: give one to all or none")
        is_first_row = self._starts_have_times is None
        if is_first_row and _UNIX_SECONDS[0] <= (timestamp_ms or 0) <= _UNIX_SECONDS[1]:
            raise ValueError("`timestamp` could be Unix seconds, where this format has milliseconds: count them from 0")
        self._starts_have_times = has_time
