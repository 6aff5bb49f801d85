"""Where each conversation's KV is after a turn or an idle move, and which copies workers are still to free."""

from collections import defaultdict, deque

from warmturn.routing.caches import Caches
from warmturn.routing.conversation import Conversation
from warmturn.routing.conversations import Conversations
from warmturn.routing.model import Prompt
from warmturn.routing.turn import Turn
from warmturn.routing.workers import Workers
from warmturn.wire.kv import MAX_RETIRED, REWRITE_SHARE, SessionTurn

# A count under this share of the estimate is of something else, such as a truncated prompt.
_LEAST_SHARE_COUNTED = 0.2


class Homes:
    def __init__(self, workers: Workers, caches: Caches, conversations: Conversations) -> None:
        self._workers = workers
        self._caches = caches
        self._conversations = conversations
        # The conversations that each worker is told to free with its next turn.
        self._retired: defaultdict[str, deque[SessionTurn]] = defaultdict(lambda: deque(maxlen=MAX_RETIRED))

    def forget(self, worker: str) -> None:
        self._conversations.forget_worker(worker)
        self._retired.pop(worker, None)

    def retire(self, worker: str, *turns: SessionTurn) -> None:
        if (spec := self._workers.specs.get(worker)) and spec.capabilities.drops:
            self._retired[worker].extend(turns)

    def retire_replaced(self, successor: Conversation, now_s: float) -> None:
        for home, retired in self._conversations.retire_replaced(successor, now_s):
            self.retire(home, SessionTurn(retired.name, retired.turns))

    def take_retired(self, worker: str, arriving: Conversation) -> tuple[SessionTurn, ...]:
        """Returns what a worker is to free with a turn. `arriving` is left out: it may have left and be coming back."""
        retired = self._retired.pop(worker, None)
        return tuple(each for each in retired if each.session_id != arriving.name) if retired else ()

    def note_first_token(self, turn: Turn) -> None:
        self._update_caches(turn)
        self._update_conversation(turn)

    def end_turn(self, turn: Turn, now_s: float) -> None:
        usage = turn.usage
        conversation = turn.conversation
        self._conversations.end_turn(conversation, now_s)
        if conversation.turns != turn.number:
            # The next turn has begun, since the client did not wait for the stream's end. That one's counts stand.
            return
        if usage.prompt_tokens and usage.prompt_tokens >= _LEAST_SHARE_COUNTED * turn.prompt.tokens:
            conversation.prompt_tokens = usage.prompt_tokens
            conversation.is_counted = True
        conversation.output_tokens = usage.output_tokens or 0
        live_tokens = conversation.tokens
        if turn.number == 1 and turn.number_in_session > 1 and not turn.parent:
            # Few forks that start afresh get a second turn, however long they are, and their opening is there anyway.
            live_tokens = max(0, live_tokens - turn.opening_tokens)
        self._conversations.set_live(conversation, conversation.home if conversation.is_kept else None, live_tokens)

    def note_taken(self, turn: SessionTurn, source: str, target: str, prompt: Prompt | None, tokens: int) -> bool:
        """The target has so many tokens of it, after an idle move. Returns whether that is now its home.

        The source is told to drop it only from now on, since a turn that came meanwhile has yet to pull it from there.
        """
        conversation = self._conversations.get(turn.session_id)
        if conversation is None or conversation.turns != turn.turn or conversation.home not in (source, None):
            if tokens and (conversation is None or target not in (conversation.home, conversation.live_on)):
                self.retire(target, turn)
            return False
        if not tokens:
            conversation.lost_tokens = conversation.tokens
            self._conversations.set_live(conversation, None)
            return False
        self._move_home(conversation, source, target)
        if prompt and tokens >= REWRITE_SHARE * conversation.tokens:
            self._caches.add(target, prompt, conversation.name)
        elif not conversation.recalled_tokens:
            conversation.lost_tokens = max(1, conversation.tokens - tokens)
        self._caches.drop(source, conversation.name)
        # The conversation may have left the target before, and must not be freed there now.
        self.retire(target, *self.take_retired(target, conversation))
        self.retire(source, turn)
        return True

    def _move_home(self, conversation: Conversation, source: str, target: str) -> None:
        # One that was no longer live counts for a while too, or any number of them would seem to fit.
        live_tokens = conversation.live_tokens if conversation.live_on else conversation.tokens
        self._conversations.set_home(conversation, target, conversation.prefill_worker)
        self._conversations.set_live(conversation, target, live_tokens)
        if conversation.session.worker == source:
            conversation.session.worker = target

    def _update_caches(self, turn: Turn) -> None:
        route = turn.route
        conversation = turn.conversation
        self._caches.remove_pending(route.worker, conversation.name)
        if route.is_kept:
            is_as_long = turn.prompt.tokens >= REWRITE_SHARE * conversation.tokens
            frees_old_tail = is_as_long and self._workers.specs[route.worker].capabilities.evicts_on_hint
            self._caches.add(route.worker, turn.prompt, conversation.name, frees_old_tail)
        if route.source and route.drop_source:
            self._caches.drop(route.source, conversation.name)
        for retired in route.retired:
            self._caches.drop(route.worker, retired.session_id)

    def _update_conversation(self, turn: Turn) -> None:
        route = turn.route
        conversation = turn.conversation
        prefill_worker = route.prefill_worker or conversation.prefill_worker
        # A prefill worker may be removed as soon as its leg is over.
        if prefill_worker not in self._workers.specs:
            prefill_worker = None
        self._conversations.set_home(conversation, route.worker, prefill_worker)
        self._conversations.note_first_token(conversation, turn.prompt)
        conversation.is_kept = route.is_kept
        conversation.needs = turn.needs
        conversation.served_turn = turn.number
        if conversation.lost_tokens:
            conversation.lost_tokens = None
