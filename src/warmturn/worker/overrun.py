"""How much longer a timed worker's steps and pulls take than its model says, as they do on a busy host."""

import time
from collections.abc import Callable
from dataclasses import dataclass


@dataclass(frozen=True, kw_only=True)
class ModelledTimes:
    # The sum over all steps so far.
    steps_s: Callable[[], float]
    link_bytes_per_s: float


class OverrunMeter:
    def __init__(self, modelled: ModelledTimes | None) -> None:
        """A worker that really computes has no modelled times, and so no overrun."""
        self._modelled = modelled
        self._busy_s = 0.0
        self._counted_until_s = time.monotonic()
        # Of the steps, up to the end of the last.
        self.total_s = 0.0

    def note_idle_until(self, now_s: float) -> None:
        self._counted_until_s = now_s

    def note_step_end(self, now_s: float) -> None:
        """The time between two steps counts too, since the model has none."""
        if self._modelled is None:
            return
        self._busy_s += now_s - self._counted_until_s
        self._counted_until_s = now_s
        self.total_s = self._busy_s - self._modelled.steps_s()

    def of_request(self, total_at_arrival_s: float, pull_s: float, pulled_bytes: int) -> float | None:
        if self._modelled is None:
            return None
        # A worker that is sped up makes up for lost time, so the total can fall.
        in_steps_s = max(0.0, self.total_s - total_at_arrival_s)
        in_pull_s = max(0.0, pull_s - pulled_bytes / self._modelled.link_bytes_per_s)
        return in_steps_s + in_pull_s
