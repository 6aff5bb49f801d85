"""How much more cache the workers have than they state. A host or disk tier may be one that the router is not told of.

The evidence is the follow-ups that the router believed to be evicted.
"""

from warmturn.routing.caches import WARM_SHARE
from warmturn.routing.turn import Turn

# The estimate rises for a follow-up that hit after all, and falls for one that missed although room was kept for it.
_RISE = 1.04
_FALL = 0.9
# At the edge of any cache some hit against belief. So most must, and the first few rises count for nothing.
_FIRST_ESTIMATE = 0.75
_LEAST_HIT_SHARE = 0.6
_MEMORY = 24


class CacheStretch:
    def __init__(self) -> None:
        self._estimate = _FIRST_ESTIMATE
        self._hit_share = 0.0
        # The follow-ups in flight, and whether each came within the horizon.
        self._follow_ups: dict[Turn, bool] = {}

    @property
    def factor(self) -> float:
        return max(1.0, self._estimate)

    def note_follow_up(self, turn: Turn, is_within_horizon: bool) -> None:
        self._follow_ups[turn] = is_within_horizon

    def note_end(self, turn: Turn, is_needed: bool) -> None:
        is_within_horizon = self._follow_ups.pop(turn, None)
        usage = turn.usage
        if is_within_horizon is None or not turn.was_believed_cold or usage.cached_tokens is None:
            return
        has_hit = usage.cached_tokens >= WARM_SHARE * (usage.prompt_tokens or turn.prompt.tokens)
        self._hit_share += (has_hit - self._hit_share) / _MEMORY
        if has_hit and is_needed and self._hit_share > _LEAST_HIT_SHARE:
            self._estimate *= _RISE
        elif not has_hit and is_within_horizon:
            self._estimate = max(_FIRST_ESTIMATE, self._estimate * _FALL)
