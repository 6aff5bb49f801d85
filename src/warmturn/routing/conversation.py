"""A conversation: a chain of prompts, each going on from the last. It is what has a home, moves and is dropped.

A session's id is only a hint. Clients send titles, side calls and sub-agents under it, and proxies drop it.
"""

from collections import OrderedDict
from dataclasses import dataclass, field
from itertools import islice

from msgspec import Struct

from warmturn.routing.model import Prompt
from warmturn.routing.workers import NO_NEEDS, Needs

# A turn may rewrite what the last one added, or this share of its prompt if that is more.
_TAIL_SHARE = 0.1
_MAX_ABANDONED_TAILS = 8
# A conversation is lost once this share is evicted. Engines keep whole blocks only, so they never had all of it.
_LOST_SHARE = 0.9
# A prompt under this share of its session's conversation is a side call, such as one to have a page summed up.
SIDE_CALL_SHARE = 0.2
# A session may have any number of conversations. Past the most recent so many, they are looked up by key.
CONVERSATIONS_SEARCHED = 32


class Mark(Struct, frozen=True, gc=False):
    """A place in a prompt. Its key stands for everything up to there."""

    key_count: int
    key: int | None

    @classmethod
    def at(cls, prompt: Prompt, key_count: int) -> "Mark":
        return cls(key_count, prompt.keys.item(key_count - 1) if key_count else None)

    def is_in(self, prompt: Prompt) -> bool:
        if not self.key_count:
            return True
        return self.key_count <= len(prompt.keys) and prompt.keys.item(self.key_count - 1) == self.key


class LastPrompt(Struct, frozen=True, gc=False):
    """What is kept of a prompt: enough to tell how a later one stands to it."""

    end: Mark
    tail_start: Mark
    middle: Mark


@dataclass(slots=True, eq=False)
class Session:
    # None for a conversation that came with no id.
    name: str | None
    turns: int = 0
    # By name, the most recently heard last.
    conversations: OrderedDict[str, "Conversation"] = field(default_factory=OrderedDict)
    # Where its last turn was sent.
    worker: str | None = None
    prefill_worker: str | None = None

    def recent_conversations(self) -> list["Conversation"]:
        """The most recently heard comes first."""
        return list(islice(reversed(self.conversations.values()), CONVERSATIONS_SEARCHED))


@dataclass(slots=True, eq=False)
class Conversation:
    # What workers know it by.
    name: str
    session: Session
    heard_s: float
    turns: int = 0
    # Turns in flight, and whether one of them has yet to get its first token.
    running_turns: int = 0
    awaits_first_token: bool = False
    answered_s: float | None = None

    # Of the last turn that got a first token. Its length is the worker's count, where `is_counted`.
    last: LastPrompt | None = None
    prompt_tokens: int = 0
    is_counted: bool = False
    output_tokens: int = 0
    # Where its first prompt ended. Only its own branches have all of that.
    origin: Mark | None = None
    # How much of its first prompt everyone has.
    opening_tokens: int = 0
    # The ends of prompts whose tails were rewritten.
    abandoned: tuple[Mark, ...] = ()

    home: str | None = None
    prefill_worker: str | None = None
    # Of the last turn that got a first token from this router: its number, and what it asked of its workers.
    served_turn: int = 0
    needs: Needs = NO_NEEDS
    # The home was asked to keep its last turn.
    is_kept: bool = False
    # From the home's KV events: how much of that it has evicted.
    lost_tokens: int | None = None
    # Where it counts as likely to come back, and with how many tokens.
    live_on: str | None = None
    live_tokens: int = 0

    # For one from before this router's start: what its home has, and where its name says that its first prompt ended.
    recalled_tokens: int = 0
    recalled_key: int | None = None
    # The sibling that has taken its place, until it is heard from again.
    replaced_by: "Conversation | None" = None

    @property
    def tokens(self) -> int:
        """Its last prompt and answer. The home has the KV of both."""
        return self.recalled_tokens or self.prompt_tokens + self.output_tokens

    @property
    def is_lost(self) -> bool:
        """Its home is known to have nothing of it."""
        return self.lost_tokens is not None and self.lost_tokens >= _LOST_SHARE * self.tokens

    @property
    def lookup_keys(self) -> set[int]:
        """A prompt that continues it has one of these."""
        keys = {self.last.end.key, self.last.tail_start.key} if self.last else {self.recalled_key}
        return {key for key in keys if key is not None}

    def is_extended_by(self, prompt: Prompt) -> bool:
        if self.last is None or self.awaits_first_token or not self.last.end.is_in(prompt):
            return False
        # The same prompt, while it is being answered, is a sibling's.
        return not self.running_turns or len(prompt.keys) > self.last.end.key_count

    def has_tail_rewritten_by(self, prompt: Prompt, opening_keys: int) -> bool:
        if self.last is None or self.running_turns:
            return False
        if self.last.tail_start.key_count <= opening_keys or not self.last.tail_start.is_in(prompt):
            return False
        return not self.was_left_by(prompt)

    def was_left_by(self, prompt: Prompt) -> bool:
        """A tail that comes back was not rewritten after all, but is a sibling's."""
        return any(end.is_in(prompt) for end in self.abandoned)

    def is_branched_by(self, prompt: Prompt, opening_keys: int) -> bool:
        if self.last is None or self.last.middle.key_count <= opening_keys or not self.last.middle.is_in(prompt):
            return False
        # Half of a young conversation may be only a system prompt that nobody else happens to have.
        return self.last.tail_start.is_in(prompt) or (self.origin is not None and self.origin.is_in(prompt))

    def take_prompt(self, prompt: Prompt) -> None:
        """Makes this its last prompt."""
        key_count = len(prompt.keys)
        tail_start = int((1 - _TAIL_SHARE) * key_count)
        if self.last and self.last.end.is_in(prompt):
            tail_start = min(tail_start, self.last.end.key_count)
        elif self.last:
            self.abandoned = (self.last.end, *self.abandoned[: _MAX_ABANDONED_TAILS - 1])
        self.last = LastPrompt(Mark.at(prompt, key_count), Mark.at(prompt, tail_start), Mark.at(prompt, key_count // 2))
        if self.origin is None or not self.origin.is_in(prompt):
            self.origin = self.last.end
        self.prompt_tokens = prompt.tokens
        self.is_counted = False
        self.output_tokens = 0
        self.recalled_tokens = 0
        self.recalled_key = None

    def cached_at_home(self, prompt: Prompt, indexed_keys: int) -> int:
        """A prompt that goes on from the last one is taken to carry its answer, which the prefix index never sees."""
        indexed_tokens = prompt.tokens_in(indexed_keys)
        if not self.is_kept:
            return indexed_tokens
        left_tokens = min(max(0, self.tokens - (self.lost_tokens or 0)), prompt.tokens)
        if self.last is None:
            return max(indexed_tokens, left_tokens)
        goes_on = self.last.end.is_in(prompt)
        if self.lost_tokens:
            return left_tokens if goes_on else min(indexed_tokens, left_tokens)
        is_still_there = indexed_keys >= self.last.end.key_count or self.lost_tokens == 0
        return max(indexed_tokens, left_tokens) if goes_on and is_still_there else indexed_tokens
