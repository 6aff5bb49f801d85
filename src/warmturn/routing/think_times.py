"""How long conversations pause between turns, which says when a silent one is unlikely to come back."""

from collections import deque

_RECENT_PAUSES = 1024
_PAUSES_BETWEEN_UPDATES = 64
_FIRST_LIVE_S = 300.0


class ThinkTimes:
    def __init__(self) -> None:
        # Longer than 90% of recent pauses. A replaced conversation that has been silent for so long is retired.
        self.long_s = 0.0
        # Longer than 98% of them. A conversation that has been silent for so long is no longer live.
        self.live_s = _FIRST_LIVE_S
        self._recent_s: deque[float] = deque(maxlen=_RECENT_PAUSES)
        self._count = 0

    def note(self, pause_s: float) -> None:
        self._recent_s.append(pause_s)
        self._count += 1
        if self._count < _PAUSES_BETWEEN_UPDATES:
            self.long_s = self._quantiles_s(0.9)[0]
        elif self._count % _PAUSES_BETWEEN_UPDATES == 0:
            self.long_s, self.live_s = self._quantiles_s(0.9, 0.98)

    def _quantiles_s(self, *shares: float) -> list[float]:
        ordered_s = sorted(self._recent_s)
        return [ordered_s[int(share * len(ordered_s))] for share in shares]
