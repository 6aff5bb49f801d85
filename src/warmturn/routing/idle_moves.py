"""Which conversation goes where between its turns: off a worker that is leaving, and onto one that is new.

A driver calls `begin`, asks each move's target to take the conversation, and reports back with `finish`. The rules:

- The most recently heard goes first, and none while it has a turn in flight.
- It goes to the worker that is least full, or to one that has a branch of it, and so most of its blocks.
- A worker takes one at a time and gives two, which leaves most of its link to the turns.
- A new worker takes from the fullest, until it would be the fuller of the two. It rests for as long as each move took.
"""

from collections import Counter, deque
from collections.abc import Iterator
from dataclasses import dataclass, field
from functools import cache, partial
from math import inf
from typing import NamedTuple

from warmturn.routing.config import Mechanism
from warmturn.routing.conversation import Conversation
from warmturn.routing.model import Prompt, State, WorkerSpec
from warmturn.routing.router import Router
from warmturn.routing.workers import Needs, NoRoute
from warmturn.wire.kv import SessionTurn, Taken

MAX_FAILURES_IN_A_ROW = 8

_MOVES_A_SOURCE = 2
_REST_AFTER_FAILURE_S = 0.25
# How long a leaving worker's conversations stay in the order in which they were last put.
_ORDER_S = 1.0
# A conversation that is no longer live may yet come back. It moves only into a cache that stays under this fullness.
_QUIET_FULLNESS = 0.8


class _SpareTokens(NamedTuple):
    """A worker's whole cache, and what it can still take of conversations that are live and of those that are not."""

    capacity: float
    for_live: float
    for_quiet: float

    def fits(self, conversation: Conversation) -> bool:
        return _size_of(conversation) <= (self.for_live if conversation.live_on else self.for_quiet)


_NO_SPARE_TOKENS = _SpareTokens(-1, -1, -1)


@dataclass(frozen=True, eq=False, slots=True, kw_only=True)
class IdleMove:
    conversation: Conversation
    # What workers know it by, as of the turn after which it moves.
    turn: SessionTurn
    source: str
    target: str
    tokens: int
    # Its last prompt, where the source is believed to have all of that.
    prompt: Prompt | None
    begun_s: float


@dataclass(slots=True)
class Departure:
    """How far a leaving worker has got with handing over its conversations."""

    until_s: float
    moved: int = 0
    failures_in_a_row: int = 0
    # Failed moves, by conversation. One that has been tried goes behind the others.
    tries: Counter[str] = field(default_factory=Counter)
    # Failures in a row. Of the targets with room, only those with the fewest are chosen.
    failures_by_target: Counter[str] = field(default_factory=Counter)
    line: deque[Conversation] = field(default_factory=deque)
    ordered_s: float = -inf

    def note_outcome(self, target: str, has_failed: bool) -> None:
        if has_failed:
            self.failures_in_a_row += 1
            self.failures_by_target[target] += 1
        else:
            self.failures_in_a_row = 0
            self.failures_by_target[target] = 0

    def is_over(self, now_s: float) -> bool:
        return now_s >= self.until_s or self.failures_in_a_row >= MAX_FAILURES_IN_A_ROW


class IdleMoves:
    def __init__(self, router: Router) -> None:
        self.departures: dict[str, Departure] = {}
        self._router = router
        # The workers that have just joined, each with the time at which it stops taking.
        self._new_workers: dict[str, float] = {}
        self._moves: dict[Conversation, IdleMove] = {}
        self._rests_until_s: dict[str, float] = {}

    def can_move_from(self, worker: str) -> bool:
        takes = self._router.workers.specs[worker].capabilities.takes
        return takes and self._router.config.mechanism is not Mechanism.PD_COLO

    def depart(self, worker: str, until_s: float) -> None:
        self._new_workers.pop(worker, None)
        if self.can_move_from(worker):
            departure = self.departures.setdefault(worker, Departure(until_s))
            departure.until_s = until_s
            departure.failures_in_a_row = 0

    def welcome(self, worker: str, until_s: float) -> None:
        """Lets a worker take its share until then. It has joined or restarted, or is to stay after all."""
        self.departures.pop(worker, None)
        if self.can_move_from(worker):
            self._new_workers[worker] = until_s

    def forget(self, worker: str) -> None:
        self.departures.pop(worker, None)
        self._new_workers.pop(worker, None)
        self._rests_until_s.pop(worker, None)

    def may_have_work(self, now_s: float) -> bool:
        return bool(self._new_workers) or not all(each.is_over(now_s) for each in self.departures.values())

    def left_to_move(self, worker: str, now_s: float) -> Iterator[Conversation]:
        """Yields the conversations that a leaving worker is still to hand over, whether or not they can go just now."""
        departure = self.departures.get(worker)
        if departure is None or departure.is_over(now_s) or not self._router.can_be_read(worker):
            return
        spare_for = cache(partial(self._most_spare_tokens, worker, now_s))
        for conversation in filter(_is_worth_moving, self._router.conversations.at_home_on(worker)):
            spare = spare_for(conversation.needs.adapter)
            # A live one waits for room, which a worker that is still starting may bring.
            is_live = bool(conversation.live_on or conversation.running_turns)
            may_wait = is_live and conversation.tokens <= spare.capacity
            if may_wait or conversation in self._moves or spare.fits(conversation):
                yield conversation

    def begin(self, now_s: float) -> list[IdleMove]:
        """Returns the moves to start now."""
        self._router.conversations.expire(now_s)
        moves = [move for worker in self.departures for move in self._hand_over(worker, now_s)]
        # What is handed over goes to the new workers first anyway.
        if not any(any(self.left_to_move(worker, now_s)) for worker in self.departures):
            moves += filter(None, [self._take_share(worker, now_s) for worker in list(self._new_workers)])
        return moves

    def finish(self, move: IdleMove, taken: Taken, now_s: float) -> None:
        del self._moves[move.conversation]
        specs = self._router.workers.specs
        if move.target not in specs:
            return
        departure = self.departures.get(move.source)
        if departure and taken.has_room:
            departure.note_outcome(move.target, has_failed=bool(taken.error))
        if taken.error or not taken.has_room:
            self._rests_until_s[move.target] = now_s + _REST_AFTER_FAILURE_S
            if departure:
                departure.tries[move.turn.session_id] += 1
            else:
                self._new_workers.pop(move.target, None)
            return
        has_moved = self._router.homes.note_taken(move.turn, move.source, move.target, move.prompt, taken.taken_tokens)
        if departure:
            departure.moved += has_moved
        else:
            self._rests_until_s[move.target] = now_s + (now_s - move.begun_s)

    def _hand_over(self, worker: str, now_s: float) -> list[IdleMove]:
        departure = self.departures[worker]
        if departure.is_over(now_s) or not self._router.can_be_read(worker):
            return []
        if not departure.line or now_s - departure.ordered_s > _ORDER_S:
            spare_for = cache(partial(self._most_spare_tokens, worker, now_s))
            left = (each for each in self.left_to_move(worker, now_s) if spare_for(each.needs.adapter).fits(each))
            departure.line = deque(sorted(left, key=lambda each: (departure.tries[each.name], -each.heard_s)))
            departure.ordered_s = now_s
        moves = []
        while departure.line and self._can_give(worker):
            conversation = departure.line[0]
            is_free = conversation.home == worker and self._is_idle(conversation)
            if is_free and (target := self._target_for(conversation, worker, now_s)):
                # The move waits for its best target, since any other that is free would be a worse place.
                if not self._can_take(target, now_s):
                    break
                moves.append(self._start(conversation, worker, target, now_s))
            departure.line.popleft()
        return moves

    def _take_share(self, worker: str, now_s: float) -> IdleMove | None:
        specs = self._router.workers.specs
        if now_s >= self._new_workers[worker]:
            del self._new_workers[worker]
            return None
        if self._router.workers.states[worker] is not State.UP or not self._can_take(worker, now_s):
            return None
        takers = self._takers(worker, None, now_s)
        sources = sorted(takers, key=self._fullness, reverse=True) if specs[worker] in takers else []
        for source in sources:
            if conversation := self._to_share(source, specs[worker]):
                can_give = self._can_give(source.name)
                return self._start(conversation, source.name, worker, now_s) if can_give else None
        del self._new_workers[worker]
        return None

    def _to_share(self, source: WorkerSpec, target: WorkerSpec) -> Conversation | None:
        if self._fullness(source) <= self._fullness(target):
            return None

        def evens_out(conversation: Conversation) -> bool:
            tokens = conversation.live_tokens
            return self._fullness(target, tokens) <= min(1.0, self._fullness(source, -tokens))

        def may_go(conversation: Conversation) -> bool:
            needs = conversation.needs
            has_adapter = needs.adapter is None or needs.adapter in target.adapters
            is_live = conversation.live_on == source.name and conversation.live_tokens > 0
            return is_live and has_adapter and needs.target is None and self._is_idle(conversation)

        movable = filter(may_go, filter(_is_worth_moving, self._router.conversations.at_home_on(source.name)))
        return max(filter(evens_out, movable), key=lambda each: each.heard_s, default=None)

    def _start(self, conversation: Conversation, source: str, target: str, now_s: float) -> IdleMove:
        move = IdleMove(
            conversation=conversation,
            turn=SessionTurn(conversation.name, conversation.turns),
            source=source,
            target=target,
            tokens=_size_of(conversation),
            prompt=self._router.caches.last_prompt(source, conversation.name),
            begun_s=now_s,
        )
        self._moves[conversation] = move
        return move

    def _target_for(self, conversation: Conversation, source: str, now_s: float) -> str | None:
        departure = self.departures[source]
        takers = self._takers(source, conversation.needs.adapter, now_s)
        takers = [spec for spec in takers if self._spare_tokens(spec).fits(conversation)]
        names = [spec.name for spec in sorted(takers, key=lambda spec: self._fullness(spec, _size_of(conversation)))]
        if not names:
            return None
        fewest_failures = min(departure.failures_by_target[name] for name in names)
        names = [name for name in names if departure.failures_by_target[name] == fewest_failures]
        if tries := departure.tries[conversation.name]:
            # The least full may be just the one that has no room for it.
            return names[tries % len(names)]
        recent = conversation.session.recent_conversations()
        branches = [each for each in recent if each.origin and each.origin == conversation.origin]
        homes = (self._moves[each].target if each in self._moves else each.home for each in branches)
        return next((home for home in homes if home in names), names[0])

    def _most_spare_tokens(self, source: str, now_s: float, adapter: str | None) -> _SpareTokens:
        spares = map(self._spare_tokens, self._takers(source, adapter, now_s))
        return _SpareTokens(*map(max, zip(_NO_SPARE_TOKENS, *spares, strict=True)))

    def _spare_tokens(self, spec: WorkerSpec) -> _SpareTokens:
        capacity = spec.total_capacity_tokens
        fullness = self._fullness(spec)
        return _SpareTokens(capacity, (1 - fullness) * capacity, (_QUIET_FULLNESS - fullness) * capacity)

    def _takers(self, partner: str, adapter: str | None, now_s: float) -> list[WorkerSpec]:
        """The workers that could take a conversation, among those that can exchange KV with `partner`."""
        workers = self._router.workers
        suspended = self._router.health.suspended(now_s)
        try:
            eligible = workers.eligible(Needs(adapter=adapter), suspended)
        except NoRoute:
            return []
        answering = eligible.partners_of(workers.specs[partner]).answering
        return [spec for spec in answering if spec.capabilities.takes and spec.total_capacity_tokens]

    def _fullness(self, spec: WorkerSpec, more_tokens: int = 0) -> float:
        """Returns the live share of a worker's cache, as it will be when the moves that have begun are over."""
        tokens = self._router.loads[spec.name].live_tokens + more_tokens
        for move in self._moves.values():
            if move.target == spec.name:
                tokens += move.tokens
            if move.source == spec.name:
                tokens -= move.tokens
        return tokens / spec.total_capacity_tokens

    def _is_idle(self, conversation: Conversation) -> bool:
        return not conversation.running_turns and conversation not in self._moves

    def _can_give(self, worker: str) -> bool:
        return sum(move.source == worker for move in self._moves.values()) < _MOVES_A_SOURCE

    def _can_take(self, worker: str, now_s: float) -> bool:
        is_resting = now_s < self._rests_until_s.get(worker, -inf)
        return not is_resting and all(move.target != worker for move in self._moves.values())


def _is_worth_moving(conversation: Conversation) -> bool:
    """A stored response stays with its worker, and so do the turns that refer to it."""
    if not conversation.is_kept or conversation.is_lost or conversation.replaced_by or conversation.needs.stored_on:
        return False
    if conversation.running_turns or conversation.recalled_tokens:
        return True
    # Of several routers, only the one that served its last turn moves it. And most that had one turn were side calls.
    return conversation.served_turn == conversation.turns and (bool(conversation.live_on) or conversation.turns > 1)


def _size_of(conversation: Conversation) -> int:
    return conversation.live_tokens if conversation.live_on else conversation.tokens
