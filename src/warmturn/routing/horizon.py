"""For how long a silent conversation needs its cache.

A fleet can afford to compute some follow-ups afresh. Those that come after the longest pauses cost the most cache to
keep, so they are the ones to give up. The horizon is the pause beyond which that costs what the fleet can afford.
"""

from collections import deque
from math import exp, inf
from typing import NamedTuple

# The share of the workers' time that may go on computing follow-ups afresh.
RECOMPUTE_SHARE = 0.22
_TURNS_KEPT = 2048
_WINDOW_S = 1200.0
_REFIT_S = 10.0
# The horizon falls over this share of the window: sessions let in by a fall take as long to show in the fit.
_FALL_SHARE = 0.5
# Until the window is this long, long pauses have had no time to end. The horizon is then guessed from the longest yet,
# unless the fleet can afford to compute the turns that have yet to come back.
_SHORT_WINDOW_S = 600.0
GUESS_FACTOR = 1.5
# The follow-ups still expected of each conversation. With 1, a fleet with no host tier lets too many in at its start.
_UNSEEN_TURNS = 2
_MOST_GUESS_S = 300.0
# The first few pauses say little, so the guess is bolder up to here. Clients that never pause still get none.
_EARLY_GUESS_FACTOR = 100
_MOST_EARLY_GUESS_S = 10.0


class _Sample(NamedTuple):
    pause_s: float
    # The time to compute the turn afresh, under its kind. The other is 0.
    follow_up_s: float
    first_turn_s: float
    came_s: float


class Horizon:
    def __init__(self) -> None:
        self.seconds = 0.0
        self._samples: deque[_Sample] = deque()
        # Sums over the samples.
        self._follow_ups_s = 0.0
        self._first_turns_s = 0.0
        self._follow_up_count = 0
        self._longest_pause_s = 0.0
        self._fitted_at_s = -inf

    @property
    def do_sessions_go_on(self) -> bool:
        """Whether follow-ups are most of the work, as agents' are."""
        return self._follow_ups_s > self._first_turns_s

    def note_turn(self, pause_s: float | None, cold_prefill_s: float, now_s: float, worker_count: int) -> None:
        """Updates `seconds`. `pause_s` is the silence before the turn, and None for a conversation's first."""
        self._add_sample(pause_s, cold_prefill_s, now_s)
        window_s = now_s - self._samples[0].came_s
        # The workers' time, over the window, that may go on computing follow-ups afresh.
        budget_s = RECOMPUTE_SHARE * worker_count * window_s + self._first_turns_credit_s()
        is_short = window_s < _SHORT_WINDOW_S and len(self._samples) < _TURNS_KEPT and self.do_sessions_go_on
        if is_short:
            budget_s -= self._unseen_s()
        if now_s - self._fitted_at_s >= _REFIT_S:
            self._refit(budget_s, window_s, now_s)
        if is_short and budget_s < 0:
            self.seconds = max(self.seconds, self._guess_s())

    def _add_sample(self, pause_s: float | None, cold_prefill_s: float, now_s: float) -> None:
        samples = self._samples
        if pause_s is None:
            samples.append(_Sample(0.0, 0.0, cold_prefill_s, now_s))
            self._first_turns_s += cold_prefill_s
        else:
            samples.append(_Sample(pause_s, cold_prefill_s, 0.0, now_s))
            self._follow_ups_s += cold_prefill_s
            self._follow_up_count += 1
            self._longest_pause_s = max(self._longest_pause_s, pause_s)
        while len(samples) > _TURNS_KEPT or now_s - samples[0].came_s > _WINDOW_S:
            oldest = samples.popleft()
            self._follow_ups_s -= oldest.follow_up_s
            self._follow_up_count -= oldest.follow_up_s > 0
            self._first_turns_s -= oldest.first_turn_s

    def _refit(self, budget_s: float, window_s: float, now_s: float) -> None:
        """The horizon rises to its fit at once, and falls to it slowly."""
        fitted_s = self._fit(budget_s)
        fallen_s = self.seconds * exp((self._fitted_at_s - now_s) / (_FALL_SHARE * max(window_s, _REFIT_S)))
        # A window cannot vouch for more than its own length. After a quiet hour it may hold one long pause alone.
        self.seconds = min(max(fitted_s, fallen_s), window_s)
        self._fitted_at_s = now_s

    def _unseen_s(self) -> float:
        """Each conversation that has begun is in a pause, which may prove to be one of the longest."""
        conversations = len(self._samples) - self._follow_up_count
        return _UNSEEN_TURNS * conversations * self._follow_ups_s / max(self._follow_up_count, 1)

    def _guess_s(self) -> float:
        early_s = min(_EARLY_GUESS_FACTOR * self._longest_pause_s, _MOST_EARLY_GUESS_S)
        return max(early_s, min(GUESS_FACTOR * self._longest_pause_s, _MOST_GUESS_S))

    def _first_turns_credit_s(self) -> float:
        """Where first turns are most of the work, losing the cache adds too little to start a collapse."""
        return self._first_turns_s**2 / max(self._first_turns_s, self._follow_ups_s)

    def _fit(self, budget_s: float) -> float:
        """Gives up the follow-ups after the longest pauses first, and returns the pause at which the budget ends."""
        longest_first = sorted(self._samples, reverse=True)
        self._longest_pause_s = longest_first[0].pause_s
        for sample in longest_first:
            budget_s -= sample.follow_up_s
            if budget_s < 0:
                return sample.pause_s
        return 0.0
