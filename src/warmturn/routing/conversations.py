"""The table of sessions and conversations: which one a prompt belongs to, which are live, and which are retired.

- A turn *continues* a conversation if it contains that one's last prompt, or rewrites no more than its tail.
- Anything else is a *fork*: a new conversation, which may pull what others have and never drops it.
- A fork that branches off an idle conversation of its session, and is about as long, has *replaced* that one.
- One that has been replaced, and stays silent while its successor goes on, is *retired*, and its worker frees it.
- A conversation is *live* while it is likely to come back. Its tokens then count towards its worker's load.
"""

import re
from collections import OrderedDict, defaultdict
from collections.abc import Iterable
from itertools import count, islice

from msgspec import Struct

from warmturn.routing.conversation import CONVERSATIONS_SEARCHED, SIDE_CALL_SHARE, Conversation, Session
from warmturn.routing.load import Loads
from warmturn.routing.model import Prompt
from warmturn.routing.openings import FirstPrompts, Overlaps
from warmturn.routing.think_times import ThinkTimes
from warmturn.wire.kv import REWRITE_SHARE

MAX_CONVERSATIONS = 50_000
_IDLE_LIMIT_S = 3600.0

# A name holds the key at which the first prompt ended, so a restarted router can tell the conversation again.
_NO_SESSION = "unnamed"
_FORK_NAME = re.compile(r"(?P<session>.+)#(?P<key>[0-9a-f]{16})\d+")


class Identity(Struct, frozen=True, gc=False):
    conversation: Conversation
    # For a fork: the conversation of its session that it branches off, if any.
    parent: Conversation | None = None
    is_side_call: bool = False


class Conversations:
    def __init__(self, loads: Loads) -> None:
        self._loads = loads
        self._sessions: dict[str, Session] = {}
        # Both with the least recently heard first.
        self._by_name: OrderedDict[str, Conversation] = OrderedDict()
        self._live: OrderedDict[Conversation, None] = OrderedDict()
        self._by_key: dict[int, dict[Conversation, None]] = {}
        self._by_home: defaultdict[str, dict[Conversation, None]] = defaultdict(dict)
        self._first_prompts = FirstPrompts()
        self._think_times = ThinkTimes()
        self._fork_numbers = count(1)

    def get(self, name: str) -> Conversation | None:
        return self._by_name.get(name)

    def identify(self, prompt: Prompt, session_name: str | None, now_s: float) -> Identity:
        self.expire(now_s)
        if session_name is None:
            return self._identify_unnamed(prompt, now_s)
        session = self._session(session_name)
        known = session.recent_conversations()
        if len(known) < len(session.conversations):
            known += [each for each in self._found_by_key(prompt) if each.session is session]
        if extended := _longest(each for each in known if _goes_on(each, prompt)):
            return Identity(extended)
        overlaps = self._first_prompts.overlaps(prompt.keys)
        opening_keys = overlaps.opening_keys()
        if rewritten := next((each for each in known if each.has_tail_rewritten_by(prompt, opening_keys)), None):
            return Identity(rewritten)
        # A conversation's own first prompt is no evidence that what a branch shares with it is an opening.
        branched = (each for each in known if each.is_branched_by(prompt, overlaps.opening_keys(ignoring=each.name)))
        return self._fork(session, prompt, next(branched, None), overlaps, now_s)

    def begin_turn(self, conversation: Conversation, now_s: float) -> None:
        if conversation.answered_s is not None and not conversation.running_turns:
            self._think_times.note(now_s - conversation.answered_s)
        conversation.turns += 1
        conversation.session.turns += 1
        conversation.running_turns += 1
        conversation.awaits_first_token = True
        conversation.replaced_by = None
        self._hear(conversation, now_s)

    def note_first_token(self, conversation: Conversation, prompt: Prompt) -> None:
        conversation.awaits_first_token = False
        self._unindex(conversation)
        conversation.take_prompt(prompt)
        self._index(conversation)

    def end_turn(self, conversation: Conversation, now_s: float) -> None:
        conversation.running_turns -= 1
        conversation.answered_s = now_s
        self._hear(conversation, now_s)

    def take_back_turn(self, conversation: Conversation) -> None:
        """Undoes `begin_turn` for a turn that got no token, and so left nothing on its workers."""
        conversation.turns -= 1
        conversation.session.turns -= 1
        conversation.running_turns -= 1
        conversation.awaits_first_token = False
        if conversation.turns:
            self.set_live(conversation, conversation.home, conversation.tokens)
        else:
            self._forget(conversation)

    def set_home(self, conversation: Conversation, home: str | None, prefill_worker: str | None) -> None:
        self._move_count(conversation.home, home)
        self._move_count(conversation.prefill_worker, prefill_worker)
        if home != conversation.home:
            conversation.lost_tokens = None
            if conversation.home:
                del self._by_home[conversation.home][conversation]
            if home:
                self._by_home[home][conversation] = None
        conversation.home = home
        conversation.prefill_worker = prefill_worker

    def set_live(self, conversation: Conversation, worker: str | None, tokens: int = 0) -> None:
        """Counts a conversation's tokens in a worker's load, until it has been silent for too long. None ends that."""
        if conversation.live_on:
            self._loads.edit(conversation.live_on).live_tokens -= conversation.live_tokens
            del self._live[conversation]
        conversation.live_on = worker
        conversation.live_tokens = tokens
        if worker:
            self._loads.edit(worker).live_tokens += tokens
            self._live[conversation] = None

    def retire_replaced(self, successor: Conversation, now_s: float) -> list[tuple[str, Conversation]]:
        """Forgets the conversations that `successor` has replaced for good. Returns each with its last home."""
        if successor.turns < 2 or len(successor.session.conversations) < 2:
            return []
        retired = []
        for conversation in successor.session.recent_conversations():
            if conversation.replaced_by is successor and now_s - conversation.heard_s > self._think_times.long_s:
                if conversation.home:
                    retired.append((conversation.home, conversation))
                self._forget(conversation)
        return retired

    def recall(self, name: str, now_s: float) -> Conversation | None:
        """Adds a conversation that a worker names. Returns None if this router has served it, and so knows better."""
        if known := self._by_name.get(name):
            return known if known.recalled_tokens and not known.running_turns else None
        self.expire(now_s)
        fork = _FORK_NAME.fullmatch(name)
        session_name = fork["session"] if fork else name
        session = Session(None) if fork and session_name == _NO_SESSION else self._session(session_name)
        session.turns += 1
        conversation = self._add(name, session, now_s)
        conversation.turns = 1
        conversation.is_kept = True
        conversation.recalled_key = int(fork["key"], 16) if fork else None
        self._index(conversation)
        return conversation

    def at_home_on(self, worker: str) -> list[Conversation]:
        return list(self._by_home.get(worker, ()))

    def expire(self, now_s: float) -> None:
        """A silent conversation first stops being live, and much later is forgotten. One in flight stays."""
        for _ in range(len(self._live)):
            oldest = next(iter(self._live))
            if now_s - oldest.heard_s <= self._think_times.live_s:
                break
            if oldest.running_turns:
                self._live.move_to_end(oldest)
            else:
                self.set_live(oldest, None)
        for _ in range(len(self._by_name)):
            oldest = next(iter(self._by_name.values()))
            if len(self._by_name) < MAX_CONVERSATIONS and now_s - oldest.heard_s < _IDLE_LIMIT_S:
                break
            if oldest.running_turns:
                self._hear(oldest, now_s)
            else:
                self._forget(oldest)

    def forget_worker(self, worker: str) -> None:
        """Clears every mention of a worker that is being removed, since another may take its name."""
        for conversation in self._by_name.values():
            if conversation.live_on == worker:
                self.set_live(conversation, None)
            home = None if conversation.home == worker else conversation.home
            prefill_worker = None if conversation.prefill_worker == worker else conversation.prefill_worker
            self.set_home(conversation, home, prefill_worker)
        self._by_home.pop(worker, None)

    def _move_count(self, old_worker: str | None, new_worker: str | None) -> None:
        if old_worker == new_worker:
            return
        if old_worker:
            self._loads.edit(old_worker).conversations -= 1
        if new_worker:
            self._loads.edit(new_worker).conversations += 1

    def _identify_unnamed(self, prompt: Prompt, now_s: float) -> Identity:
        known = self._found_by_key(prompt)
        if extended := _longest(each for each in known if _goes_on(each, prompt) and not _opens_alike(each, prompt)):
            return Identity(extended)
        overlaps = self._first_prompts.overlaps(prompt.keys)
        opening_keys = overlaps.opening_keys()
        # With no id, a rewritten tail may as well be another user's question. So that is a fork, and retires nothing.
        rewritten = (each for each in known if each.turns > 1 and each.has_tail_rewritten_by(prompt, opening_keys))
        return self._fork(Session(None), prompt, _longest(rewritten), overlaps, now_s)

    def _found_by_key(self, prompt: Prompt) -> list[Conversation]:
        keys = sorted(self._by_key.keys() & prompt.keys.tolist())
        return [each for key in keys for each in islice(reversed(self._by_key[key]), CONVERSATIONS_SEARCHED)]

    def _fork(
        self, session: Session, prompt: Prompt, parent: Conversation | None, overlaps: Overlaps, now_s: float
    ) -> Identity:
        conversation = self._add(self._new_name(session, prompt), session, now_s)
        conversation.origin = parent.origin if parent else None
        if parent is None or not parent.is_branched_by(prompt, overlaps.opening_keys()):
            self._first_prompts.add(conversation.name, prompt.keys)
        if parent and _replaces(prompt, parent):
            self.set_live(parent, None)
            for each in session.recent_conversations():
                if parent in (each, each.replaced_by):
                    each.replaced_by = conversation
        conversation.opening_tokens = prompt.tokens_in(overlaps.opening_keys(ignoring=parent.name if parent else None))
        # A conversation whose first turn is still in flight has only live tokens.
        longest_tokens = max(max(each.tokens, each.live_tokens) for each in session.recent_conversations())
        is_side_call = parent is None and prompt.tokens < SIDE_CALL_SHARE * longest_tokens
        return Identity(conversation, parent, is_side_call)

    def _new_name(self, session: Session, prompt: Prompt) -> str:
        name = None if session.conversations else session.name
        key = prompt.keys.item(-1) if len(prompt.keys) else 0
        while name is None or name in self._by_name:
            name = f"{session.name or _NO_SESSION}#{key:016x}{next(self._fork_numbers)}"
        return name

    def _session(self, name: str) -> Session:
        if name not in self._sessions:
            self._sessions[name] = Session(name)
        return self._sessions[name]

    def _add(self, name: str, session: Session, now_s: float) -> Conversation:
        conversation = Conversation(name, session, now_s)
        self._by_name[name] = conversation
        session.conversations[name] = conversation
        return conversation

    def _hear(self, conversation: Conversation, now_s: float) -> None:
        conversation.heard_s = now_s
        self._by_name.move_to_end(conversation.name)
        conversation.session.conversations.move_to_end(conversation.name)

    def _index(self, conversation: Conversation) -> None:
        for key in conversation.lookup_keys:
            self._by_key.setdefault(key, {})[conversation] = None

    def _unindex(self, conversation: Conversation) -> None:
        for key in conversation.lookup_keys:
            del self._by_key[key][conversation]
            if not self._by_key[key]:
                del self._by_key[key]

    def _forget(self, conversation: Conversation) -> None:
        self.set_live(conversation, None)
        self.set_home(conversation, None, None)
        self._unindex(conversation)
        conversation.replaced_by = None
        session = conversation.session
        del self._by_name[conversation.name]
        del session.conversations[conversation.name]
        if session.name is not None and not session.conversations:
            del self._sessions[session.name]


def _longest(conversations: Iterable[Conversation]) -> Conversation | None:
    def certainty(conversation: Conversation) -> tuple[int, bool, int]:
        key_count = conversation.last.end.key_count if conversation.last else 0
        return key_count, conversation.recalled_key is not None, conversation.recalled_tokens

    return max(conversations, key=certainty, default=None)


def _goes_on(conversation: Conversation, prompt: Prompt) -> bool:
    if not conversation.recalled_tokens:
        return conversation.is_extended_by(prompt)
    if conversation.running_turns:
        return False
    if conversation.recalled_key is None:
        return prompt.tokens >= SIDE_CALL_SHARE * conversation.recalled_tokens
    return conversation.recalled_key in prompt.keys


def _opens_alike(conversation: Conversation, prompt: Prompt) -> bool:
    """Many conversations have the same first prompt. So with no id, only a later turn is taken for a repeat."""
    is_same_prompt = conversation.last is not None and conversation.last.end.key_count == len(prompt.keys)
    return is_same_prompt and conversation.turns == 1


def _replaces(prompt: Prompt, parent: Conversation) -> bool:
    is_as_long = prompt.tokens >= REWRITE_SHARE * parent.tokens
    return is_as_long and not parent.running_turns and not parent.was_left_by(prompt)
