"""What the router remembers of each session, and how it knows one that has no name."""

from collections import Counter, OrderedDict
from collections.abc import Hashable
from dataclasses import dataclass
from itertools import count

from warmturn.routing.model import Prompt

_MAX_SESSIONS = 50_000
_IDLE_LIMIT_S = 3600.0
_UNNAMED_PREFIX = "unnamed-"


@dataclass(slots=True)
class Session:
    turn: int = 0
    last_seen_s: float = 0.0
    home: str | None = None
    prefill_worker: str | None = None
    # Where the last answered prompt ended, and the answer's length. The home has that answer's KV too.
    answered_key_count: int = 0
    answered_key: Hashable = None
    answered_tokens: int = 0
    # Of its last prompt that began to be answered. A session without a name is known by it.
    ending: Hashable = None

    def cached_at_home(self, prompt: Prompt, matched_keys: int) -> int:
        """A prompt that goes on from the last one is taken to carry its answer."""
        count = self.answered_key_count
        continues = 0 < count <= matched_keys and prompt.keys[count - 1].item() == self.answered_key
        return max(prompt.tokens_in(matched_keys), min(self.answered_tokens, prompt.tokens) if continues else 0)


class Sessions:
    def __init__(self) -> None:
        self.per_worker: Counter[str | None] = Counter()
        self._sessions: OrderedDict[str, Session] = OrderedDict()
        self._unnamed_by_ending: dict[Hashable, str] = {}
        self._numbers = count(1)

    def recognise(self, prompt: Prompt, matched_keys: int) -> str:
        """The session whose last prompt this one goes on from, or a new one. A shared opening makes no session."""
        key, following = prompt.place_after(matched_keys)
        for length in reversed(range(len(following) + 1)):
            known = self._unnamed_by_ending.get((key, following[:length]))
            is_same_prompt = matched_keys == len(prompt.keys) and length == len(following)
            # Many conversations open alike, so only a later turn can be one that is sent again.
            if known and not (is_same_prompt and self._sessions[known].turn <= 1):
                return known
        return f"{_UNNAMED_PREFIX}{next(self._numbers)}"

    def begin_turn(self, session_id: str, now_s: float) -> Session:
        self._forget_idle(now_s)
        session = self._sessions.setdefault(session_id, Session())
        self._sessions.move_to_end(session_id)
        session.turn += 1
        session.last_seen_s = now_s
        return session

    def take_back_turn(self, session_id: str, turn: int, home: str | None, prefill_worker: str | None) -> None:
        """One that never began left nothing on its workers, and may be tried again."""
        if session := self._at_turn(session_id, turn):
            session.turn -= 1
            self.assign(session, home, prefill_worker)

    def note_start(self, session_id: str, turn: int, prompt: Prompt) -> None:
        if session_id.startswith(_UNNAMED_PREFIX) and (session := self._at_turn(session_id, turn)):
            self._forget_ending(session_id, session)
            session.ending = prompt.place_after(len(prompt.keys))
            self._unnamed_by_ending[session.ending] = session_id

    def note_answer(self, session_id: str, turn: int, prompt: Prompt, output_tokens: int) -> None:
        if session := self._at_turn(session_id, turn):
            session.answered_key_count = len(prompt.keys)
            session.answered_key = prompt.keys[-1].item() if len(prompt.keys) else None
            session.answered_tokens = prompt.tokens + output_tokens

    def assign(self, session: Session, home: str | None, prefill_worker: str | None) -> None:
        for change, workers in ((-1, (session.home, session.prefill_worker)), (1, (home, prefill_worker))):
            for worker in workers:
                self.per_worker[worker] += change
        session.home, session.prefill_worker = home, prefill_worker

    def _at_turn(self, session_id: str, turn: int) -> Session | None:
        session = self._sessions.get(session_id)
        return session if session and session.turn == turn else None

    def _forget_ending(self, session_id: str, session: Session) -> None:
        if self._unnamed_by_ending.get(session.ending) == session_id:
            del self._unnamed_by_ending[session.ending]

    def _forget_idle(self, now_s: float) -> None:
        while self._sessions:
            oldest = next(iter(self._sessions.values()))
            if len(self._sessions) < _MAX_SESSIONS and now_s - oldest.last_seen_s < _IDLE_LIMIT_S:
                return
            self._forget_ending(*self._sessions.popitem(last=False))
            self.assign(oldest, None, None)
