"""The tokens that the fleet must hold: of the turns in flight, and of the conversations heard within the horizon.

It includes those of other routers, as they last reported them.
"""

from collections import Counter, OrderedDict
from typing import NamedTuple

from warmturn.routing.conversations import MAX_CONVERSATIONS
from warmturn.routing.teams import Team, TeamTokens
from warmturn.routing.turn import Turn

# A session opens small. Room is kept for it to grow to so many typical turns, less and less over its first turns.
# With less, sessions that are let in together outgrow the cache together.
_GROWN_SIZE = 1.4
_YOUNG_TURNS = 20
_TURNS_FOR_TYPICAL = 1000
_SESSION_MEMORY = 0.98
# A turn that is nearly all opening still takes a worker's time.
_LEAST_OWN_SHARE = 0.05


def own_tokens(turn: Turn) -> int:
    """Its prompt, less the opening that it shares with everyone."""
    tokens = turn.prompt.tokens
    return max(tokens - turn.conversation.opening_tokens, int(_LEAST_OWN_SHARE * tokens), 1)


class _Resting(NamedTuple):
    answered_s: float
    tokens: int
    team: Team


class WorkingSet:
    def __init__(self) -> None:
        self.tokens = 0
        self.by_team = TeamTokens()
        # The part that must be on the devices.
        self.running_tokens = 0
        # A turn's own tokens, on average.
        self.typical_tokens = 0.0
        self._turns = 0
        # Of recent sessions, how many sent a first turn and a second.
        self._first_turns = self._second_turns = 0.0
        # Each turn's allowance for growth.
        self._running: dict[Turn, int] = {}
        # By conversation, the least recently answered first.
        self._resting: OrderedDict[str, _Resting] = OrderedDict()
        self._peers_by_team: list[tuple[Team, int]] = []
        self._peers_running_tokens = 0

    @property
    def own_running_tokens(self) -> int:
        return self.running_tokens - self._peers_running_tokens

    def own_by_team(self) -> list[tuple[Team, int]]:
        peers_tokens: Counter[str] = Counter()
        for team, tokens in self._peers_by_team:
            peers_tokens[team.name] += tokens
        own = ((team, tokens - peers_tokens[team.name]) for team, tokens in self.by_team.listing())
        return [(team, tokens) for team, tokens in own if tokens]

    def set_peers_part(self, by_team: list[tuple[Team, int]], running_tokens: int) -> None:
        for team, tokens in self._peers_by_team:
            self._remove(team, tokens)
        for team, tokens in by_team:
            self._add(team, tokens)
        self._peers_by_team = by_team
        self.running_tokens += running_tokens - self._peers_running_tokens
        self._peers_running_tokens = running_tokens

    def start(self, turn: Turn, will_grow: bool) -> int:
        """Returns the tokens that it is counted with."""
        self.discount(turn.conversation.name)
        tokens = own_tokens(turn)
        self._turns = min(self._turns + 1, _TURNS_FOR_TYPICAL)
        self.typical_tokens += (tokens - self.typical_tokens) / self._turns
        self._count_sessions(turn.number_in_session)
        allowance = self._allowance(tokens, turn.number_in_session) if will_grow else 0
        self._running[turn] = allowance
        self.running_tokens += tokens
        self._add(turn.team, tokens + allowance)
        return tokens + allowance

    def end(self, turn: Turn, now_s: float) -> None:
        allowance = self._running.pop(turn, None)
        if allowance is None:
            return
        tokens = own_tokens(turn)
        self.running_tokens -= tokens
        self._remove(turn.team, tokens + allowance)
        if turn.has_first_token:
            self._rest(turn, tokens + allowance + (turn.usage.output_tokens or 0), now_s)

    def discount(self, conversation_name: str) -> None:
        if resting := self._resting.pop(conversation_name, None):
            self._remove(resting.team, resting.tokens)

    def expire(self, before_s: float) -> None:
        while self._resting:
            name, resting = next(iter(self._resting.items()))
            if resting.answered_s > before_s and len(self._resting) <= MAX_CONVERSATIONS:
                return
            self.discount(name)

    def _count_sessions(self, number_in_session: int) -> None:
        if number_in_session == 1:
            self._first_turns = _SESSION_MEMORY * self._first_turns + 1
            self._second_turns *= _SESSION_MEMORY
        elif number_in_session == 2:
            self._second_turns += 1

    def _allowance(self, tokens: int, number_in_session: int) -> int:
        if number_in_session >= _YOUNG_TURNS:
            return 0
        share = 1 - number_in_session / _YOUNG_TURNS
        if number_in_session == 1:
            # It may be a single request. Second turns count double, since in a burst many are yet to come.
            share *= min(1.0, 2 * self._second_turns / self._first_turns)
        return int(share * max(0.0, _GROWN_SIZE * self.typical_tokens - tokens))

    def _rest(self, turn: Turn, tokens: int, now_s: float) -> None:
        self.discount(turn.conversation.name)
        self._resting[turn.conversation.name] = _Resting(now_s, tokens, turn.team)
        self._add(turn.team, tokens)

    def _add(self, team: Team, tokens: int) -> None:
        self.tokens += tokens
        self.by_team.add(team, tokens)

    def _remove(self, team: Team, tokens: int) -> None:
        self.tokens -= tokens
        self.by_team.remove(team, tokens)
