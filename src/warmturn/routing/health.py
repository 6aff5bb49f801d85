"""Which workers fail where their peers do not, judged by how turns end.

A broken worker answers at once, so it looks idle and every policy prefers it. Hence these rules:

- A failure is a *strike*, unless the prompt is to blame: it fails on several workers, and is served by none.
- A refusal is a strike only when another worker then serves that very turn.
- Three strikes suspend a worker. Successes wear strikes down, so a worker that fails every other turn gets there too.
- After a pause, one turn is let through as a probe. Its success ends the suspension, and its failure doubles the pause.
"""

from collections import OrderedDict
from collections.abc import Hashable, Mapping
from dataclasses import dataclass

from warmturn.routing.load import Loads
from warmturn.routing.model import Outcome

STRIKES_TO_SUSPEND = 3

_STRIKES_KEPT_BY_A_SUCCESS = 0.75
_FORGOTTEN_STRIKES = 0.5
_MAX_PAUSE_FACTOR = 8
_REMEMBERED_PROMPTS = 4096


@dataclass(slots=True)
class _WorkerHealth:
    strikes: float = 0.0
    # Its next suspension lasts for so many probe intervals.
    pause_factor: int = 1
    is_stalled: bool = False


class Health:
    def __init__(self, loads: Loads, probe_interval_s: float) -> None:
        self._loads = loads
        self._probe_interval_s = probe_interval_s
        self._workers: dict[str, _WorkerHealth] = {}
        self._suspended_until_s: dict[str, float] = {}
        # The workers whose last turn succeeded.
        self.serving: set[str] = set()
        # The workers on which each recent prompt has failed. None for one that has been served.
        self._failed_on: OrderedDict[Hashable, tuple[str, ...] | None] = OrderedDict()

    def suspended(self, now_s: float) -> frozenset[str]:
        return frozenset(worker for worker, until_s in self._suspended_until_s.items() if until_s > now_s)

    def failing(self) -> frozenset[str]:
        """Returns the workers whose last turn failed, whoever was to blame."""
        return frozenset(worker for worker, load in self._loads.items() if load.failures)

    def is_stalled(self, worker: str) -> bool:
        return worker in self._workers and self._workers[worker].is_stalled

    def failed_with(self, prompt: Hashable) -> frozenset[str]:
        """Returns the workers that have failed this prompt. Sent again, it should reach another, to show the cause."""
        return frozenset(self._failed_on.get(prompt) or ())

    def forget(self, worker: str) -> None:
        self.serving.discard(worker)
        self._workers.pop(worker, None)
        self._suspended_until_s.pop(worker, None)

    def note_routed(self, worker: str, now_s: float) -> None:
        until_s = self._suspended_until_s.get(worker)
        if until_s is not None and until_s <= now_s:
            # This turn is the probe, and the next must wait.
            self._suspended_until_s[worker] = now_s + self._probe_interval_s

    def note_failure(self, worker: str) -> None:
        self.serving.discard(worker)
        if worker in self._loads:
            self._loads.edit(worker).failures += 1

    def note_served(self, prompt: Hashable) -> None:
        self._remember(prompt, None)

    def note_success(self, worker: str) -> None:
        self.serving.add(worker)
        if self._loads[worker].failures:
            self._loads.edit(worker).failures = 0
        if health := self._workers.get(worker):
            health.strikes = _STRIKES_KEPT_BY_A_SUCCESS * min(health.strikes, STRIKES_TO_SUSPEND)
            health.is_stalled = False
            self._suspended_until_s.pop(worker, None)
            if health.strikes < _FORGOTTEN_STRIKES:
                del self._workers[worker]

    def judge_served(self, faults: Mapping[str, Outcome], now_s: float) -> None:
        """A peer has begun to answer the turn that these workers failed or refused."""
        for worker in faults:
            self._strike(worker, 1, now_s)

    def judge_unserved(self, faults: Mapping[str, Outcome], prompt: Hashable, now_s: float) -> None:
        """No worker has answered the turn. With several faults, it was the prompt's."""
        if list(faults.values()) != [Outcome.FAILED]:
            return
        (worker,) = faults
        earlier = self._failed_on.get(prompt, ())
        if earlier is None:
            # This prompt has been served before, so it is sound.
            self._strike(worker, 1, now_s)
            return
        if worker in earlier:
            return
        if not earlier:
            self._strike(worker, 1, now_s)
        elif len(earlier) == 1:
            # A second worker fails on it too, so the first was not to blame.
            self._pardon(earlier[0])
        self._remember(prompt, (*earlier, worker))

    def note_stall(self, worker: str, now_s: float) -> None:
        """Suspends a worker at once, since each turn that it got would wait as long."""
        self._strike(worker, STRIKES_TO_SUSPEND, now_s)
        self.serving.discard(worker)
        self._workers[worker].is_stalled = True

    def _strike(self, worker: str, strikes: int, now_s: float) -> None:
        if worker not in self._loads:
            return
        health = self._workers.setdefault(worker, _WorkerHealth())
        health.strikes += strikes
        if health.strikes >= STRIKES_TO_SUSPEND:
            self._suspended_until_s[worker] = now_s + health.pause_factor * self._probe_interval_s
            health.pause_factor = min(2 * health.pause_factor, _MAX_PAUSE_FACTOR)

    def _pardon(self, worker: str) -> None:
        if health := self._workers.get(worker):
            health.strikes = max(0.0, health.strikes - 1)
            if health.strikes < STRIKES_TO_SUSPEND:
                self._suspended_until_s.pop(worker, None)

    def _remember(self, prompt: Hashable, workers: tuple[str, ...] | None) -> None:
        self._failed_on[prompt] = workers
        self._failed_on.move_to_end(prompt)
        if len(self._failed_on) > _REMEMBERED_PROMPTS:
            self._failed_on.popitem(last=False)
