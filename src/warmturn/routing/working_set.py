"""The tokens that the fleet must hold: of the turns in flight, and of the conversations heard within the horizon.

It includes those of other routers, as they last reported them.
"""

from collections import Counter, OrderedDict
from typing import NamedTuple

from warmturn.routing.conversation import Conversation, Session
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
    """Returns the length of a turn's prompt, less the opening that it shares with everyone."""
    tokens = turn.prompt.tokens
    return max(tokens - turn.conversation.opening_tokens, int(_LEAST_OWN_SHARE * tokens), 1)


class _Resting(NamedTuple):
    answered_s: float
    tokens: int
    team: Team


class _Allowance(NamedTuple):
    """The room that is kept for a young session to grow, for as long as this conversation of it counts."""

    conversation: Conversation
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
        self._first_turns = 0.0
        self._second_turns = 0.0
        self._running: set[Turn] = set()
        # The least recently answered first.
        self._resting: OrderedDict[Conversation, _Resting] = OrderedDict()
        # One for a session, however many conversations it opens.
        self._allowances: dict[Session, _Allowance] = {}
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
        """Counts a turn as running. Returns the tokens that it adds, with the room for its session to grow."""
        self.discount(turn.conversation)
        tokens = own_tokens(turn)
        self._running.add(turn)
        self.running_tokens += tokens
        self._add(turn.team, tokens)
        if turn.is_side_call:
            return tokens

        self._turns = min(self._turns + 1, _TURNS_FOR_TYPICAL)
        self.typical_tokens += (tokens - self.typical_tokens) / self._turns
        self._count_sessions(turn.number_in_session)
        allowed_tokens = self._tokens_to_grow(tokens, turn.number_in_session) if will_grow else 0
        self._set_allowance(turn, allowed_tokens)
        return tokens + allowed_tokens

    def end(self, turn: Turn, now_s: float) -> None:
        if turn not in self._running:
            return
        self._running.remove(turn)
        tokens = own_tokens(turn)
        self.running_tokens -= tokens
        self._remove(turn.team, tokens)
        if turn.has_first_token:
            self._rest(turn, tokens + (turn.usage.output_tokens or 0), now_s)
        else:
            self._end_allowance_of(turn.conversation)

    def discount(self, conversation: Conversation) -> None:
        """Stops keeping room for a conversation that is between turns."""
        self._end_rest(conversation)
        self._end_allowance_of(conversation)

    def expire(self, before_s: float) -> None:
        while self._resting:
            conversation, resting = next(iter(self._resting.items()))
            if resting.answered_s > before_s and len(self._resting) <= MAX_CONVERSATIONS:
                return
            self.discount(conversation)

    def _count_sessions(self, number_in_session: int) -> None:
        if number_in_session == 1:
            self._first_turns = _SESSION_MEMORY * self._first_turns + 1
            self._second_turns *= _SESSION_MEMORY
        elif number_in_session == 2:
            self._second_turns += 1

    def _tokens_to_grow(self, tokens: int, number_in_session: int) -> int:
        if number_in_session >= _YOUNG_TURNS:
            return 0
        share = 1 - number_in_session / _YOUNG_TURNS
        if number_in_session == 1:
            # A first turn may be a single request. Second turns count double, since in a burst many are yet to come.
            share *= min(1.0, 2 * self._second_turns / self._first_turns)
        return int(share * max(0.0, _GROWN_SIZE * self.typical_tokens - tokens))

    def _set_allowance(self, turn: Turn, tokens: int) -> None:
        session = turn.conversation.session
        if earlier := self._allowances.get(session):
            self._end_allowance_of(earlier.conversation)
        if tokens:
            self._allowances[session] = _Allowance(turn.conversation, tokens, turn.team)
            self._add(turn.team, tokens)

    def _end_allowance_of(self, conversation: Conversation) -> None:
        allowance = self._allowances.get(conversation.session)
        if allowance and allowance.conversation is conversation:
            del self._allowances[conversation.session]
            self._remove(allowance.team, allowance.tokens)

    def _rest(self, turn: Turn, tokens: int, now_s: float) -> None:
        self._end_rest(turn.conversation)
        self._resting[turn.conversation] = _Resting(now_s, tokens, turn.team)
        self._add(turn.team, tokens)

    def _end_rest(self, conversation: Conversation) -> None:
        if resting := self._resting.pop(conversation, None):
            self._remove(resting.team, resting.tokens)

    def _add(self, team: Team, tokens: int) -> None:
        self.tokens += tokens
        self.by_team.add(team, tokens)

    def _remove(self, team: Team, tokens: int) -> None:
        self.tokens -= tokens
        self.by_team.remove(team, tokens)
