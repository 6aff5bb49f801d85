"""What the router remembers of each session, and how it knows one that has no name."""

import re
import zlib
from collections import Counter, OrderedDict
from collections.abc import Hashable
from itertools import count

import numpy as np
from msgspec import Struct

from warmturn.routing.model import Prompt

_MAX_SESSIONS = 50_000
_IDLE_LIMIT_S = 3600.0
# The name that we give says where the first prompt ended: its last key, and the length and checksum of what followed.
# Workers remember names, so a restarted router can tell such a session by its prompt again.
_UNNAMED_PREFIX = "unnamed-"
_UNNAMED = re.compile(rf"{_UNNAMED_PREFIX}(\d{{1,20}})-(\d{{1,2}})-(\d{{1,10}})-\d+")


class Session(Struct, gc=False):
    turn: int = 0
    last_seen_s: float = 0.0
    answered_s: float | None = None
    home: str | None = None
    prefill_worker: str | None = None
    # The home was asked to keep its last turn.
    is_kept: bool = False
    # Where the last answered prompt ended, its length at a scale of 1, and the answer's. The home has that KV too.
    answered_key_count: int = 0
    answered_key: Hashable = None
    unscaled_prompt_tokens: float = 0.0
    output_tokens: int = 0
    # From the home's KV events: how much of that it has evicted.
    lost_tokens: int | None = None
    # What the home said that it has, for a session from before this router's start.
    recalled_tokens: int = 0
    # Of its last prompt that began to be answered. A session without a name is known by it.
    ending: tuple[Hashable, bytes] = (None, b"")

    def answered_tokens(self, prompt: Prompt) -> int:
        """In this prompt's measure."""
        return self.recalled_tokens or round(self.unscaled_prompt_tokens * prompt.scale) + self.output_tokens

    def cached_at_home(self, prompt: Prompt, matched_keys: int) -> int:
        """A prompt that goes on from the last one is taken to carry its answer."""
        believed, count = prompt.tokens_in(matched_keys), self.answered_key_count
        if not self.is_kept:
            return believed
        left = min(max(0, self.answered_tokens(prompt) - (self.lost_tokens or 0)), prompt.tokens)
        if self.recalled_tokens:
            return max(believed, left)
        goes_on = 0 < count <= len(prompt.keys) and prompt.keys.item(count - 1) == self.answered_key
        if self.lost_tokens:
            return left if goes_on else min(believed, left)
        return max(believed, left) if goes_on and (count <= matched_keys or self.lost_tokens == 0) else believed


class Sessions:
    def __init__(self) -> None:
        self.per_worker: Counter[str | None] = Counter()
        self._sessions: OrderedDict[str, Session] = OrderedDict()
        self._unnamed_by_ending: dict[Hashable, dict[bytes, str]] = {}
        self._recalled_by_key: dict[int, set[str]] = {}
        self._numbers = count(1)

    def get(self, session_id: str) -> Session | None:
        return self._sessions.get(session_id)

    def recognise(self, prompt: Prompt, matched_keys: int) -> str:
        """The session whose last prompt this one goes on from, or a new one. A shared opening makes no session."""
        key, following = prompt.place_after(matched_keys)
        endings = self._unnamed_by_ending.get(key, {})
        lengths = set(map(len, endings)) if len(endings) < len(following) else range(len(following) + 1)
        for length in sorted(lengths, reverse=True):
            known = endings.get(following[:length]) if length <= len(following) else None
            is_same_prompt = matched_keys == len(prompt.keys) and length == len(following)
            # Many conversations open alike, so only a later turn can be one that is sent again.
            if known and not (is_same_prompt and self._sessions[known].turn <= 1):
                return known
        key, rest = prompt.place_after(len(prompt.keys))
        new_name = f"{_UNNAMED_PREFIX}{key or 0}-{len(rest)}-{zlib.crc32(rest)}-{next(self._numbers)}"
        return self._recalled_in(prompt) or new_name

    def recall(self, session_id: str, now_s: float) -> Session | None:
        """For a session that a worker names. None if this router has served it, and so knows better."""
        if session_id not in self._sessions:
            self.begin_turn(session_id, now_s).is_kept = True
            if named := _UNNAMED.fullmatch(session_id):
                self._recalled_by_key.setdefault(int(named[1]), set()).add(session_id)
            return self._sessions[session_id]
        return self._sessions[session_id] if self._sessions[session_id].recalled_tokens else None

    def begin_turn(self, session_id: str, now_s: float) -> Session:
        self._forget_idle(now_s)
        session = self._sessions.setdefault(session_id, Session())
        self._sessions.move_to_end(session_id)
        session.turn += 1
        session.last_seen_s = now_s
        return session

    def take_back_turn(self, session_id: str, before: Session) -> None:
        """One that never began left nothing on its workers, and may be tried again."""
        if session := self._at_turn(session_id, before.turn):
            session.turn -= 1
            self.assign(session, before.home, before.prefill_worker)

    def note_start(self, session_id: str, turn: int, prompt: Prompt, is_kept: bool) -> None:
        if (session := self._at_turn(session_id, turn)) is None:
            return
        session.is_kept, session.recalled_tokens = is_kept, 0
        session.lost_tokens = session.lost_tokens and 0
        if session_id.startswith(_UNNAMED_PREFIX):
            self._forget_ending(session_id, session)
            key, rest = session.ending = prompt.place_after(len(prompt.keys))
            self._unnamed_by_ending.setdefault(key, {})[rest] = session_id

    def note_answer(self, session_id: str, turn: int, prompt: Prompt, output_tokens: int, now_s: float) -> None:
        if session := self._at_turn(session_id, turn):
            session.answered_s = now_s
            session.answered_key_count = len(prompt.keys)
            session.answered_key = prompt.keys.item(-1) if len(prompt.keys) else None
            session.unscaled_prompt_tokens, session.output_tokens = prompt.tokens / prompt.scale, output_tokens

    def note_empty(self, worker: str) -> None:
        for session in self._sessions.values() if self.per_worker[worker] else ():
            if session.home == worker:
                session.lost_tokens, session.recalled_tokens = None, 0

    def assign(self, session: Session, home: str | None, prefill_worker: str | None) -> None:
        for change, workers in ((-1, (session.home, session.prefill_worker)), (1, (home, prefill_worker))):
            for worker in workers:
                self.per_worker[worker] += change
        if home != session.home:
            session.lost_tokens = None
        session.home, session.prefill_worker = home, prefill_worker

    def _recalled_in(self, prompt: Prompt) -> str | None:
        if not self._recalled_by_key:
            return None
        for key in self._recalled_by_key.keys() & prompt.keys.tolist():
            following = prompt.place_after(int(np.flatnonzero(prompt.keys == key)[0]) + 1)[1]
            for name in self._recalled_by_key[key]:
                length, checksum = map(int, name.split("-")[2:4])
                if zlib.crc32(following[:length]) == checksum:
                    return name
        return None

    def _at_turn(self, session_id: str, turn: int) -> Session | None:
        session = self._sessions.get(session_id)
        return session if session and session.turn == turn else None

    def _forget_ending(self, session_id: str, session: Session) -> None:
        key, rest = session.ending
        if (endings := self._unnamed_by_ending.get(key, {})).get(rest) == session_id:
            del endings[rest]
            if not endings:
                del self._unnamed_by_ending[key]
        if self._recalled_by_key and (named := _UNNAMED.fullmatch(session_id)):
            names = self._recalled_by_key.pop(int(named[1]), set()) - {session_id}
            self._recalled_by_key.update({int(named[1]): names} if names else {})

    def _forget_idle(self, now_s: float) -> None:
        while self._sessions:
            oldest = next(iter(self._sessions.values()))
            if len(self._sessions) < _MAX_SESSIONS and now_s - oldest.last_seen_s < _IDLE_LIMIT_S:
                return
            self._forget_ending(*self._sessions.popitem(last=False))
            self.assign(oldest, None, None)
