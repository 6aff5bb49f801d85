"""What the gates of several routers know of each other, so that all see the pressure of the whole fleet."""

from collections.abc import Sequence
from math import exp

from msgspec import Struct

from warmturn.routing.teams import Team

# A router's share of the turns is taken over about this long.
_SHARE_MEMORY_S = 60.0


class GateShare(Struct, frozen=True, kw_only=True):
    """One router's part in how full the fleet is."""

    tokens_by_team: list[tuple[Team, int]]
    running_tokens: int
    # The expected tokens of the sessions that it holds or that have a place in its lines.
    waiting_tokens: float
    recent_turns: float
    late_share: float


class PeerGates:
    def __init__(self) -> None:
        # This router's recent turns, and their share of all routers'.
        self.own_recent_turns = 0.0
        self.own_turn_share = 1.0
        # Sums over the other routers. Each one's lateness is weighted by its share of the turns.
        self.waiting_tokens = 0.0
        self.late_share = 0.0
        # They see the same room, so until they next report, each is taken to have let in as much as this one.
        self.presumed_tokens = 0
        self._count = 0

    def set_shares(self, shares: Sequence[GateShare]) -> None:
        self._count = len(shares)
        self.presumed_tokens = 0
        self.waiting_tokens = sum(share.waiting_tokens for share in shares)
        # With one turn more each, routers that have had none have equal shares.
        own_turns = self.own_recent_turns + 1
        all_turns = own_turns + sum(share.recent_turns + 1 for share in shares)
        self.own_turn_share = own_turns / all_turns
        self.late_share = sum((share.recent_turns + 1) * share.late_share for share in shares) / all_turns

    def note_own_turn(self) -> None:
        self.own_recent_turns += 1

    def note_own_newcomer(self, tokens: int) -> None:
        self.presumed_tokens += self._count * tokens

    def advance(self, elapsed_s: float) -> None:
        self.own_recent_turns *= exp(-elapsed_s / _SHARE_MEMORY_S)
