"""What the router remembers of each session."""

from collections import Counter, OrderedDict
from collections.abc import Hashable
from dataclasses import dataclass

from warmturn.routing.model import Prompt

_MAX_SESSIONS = 100_000
_IDLE_LIMIT_S = 3600.0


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

    def note_answer(self, prompt: Prompt, output_tokens: int) -> None:
        self.answered_key_count = len(prompt.keys)
        self.answered_key = prompt.keys[-1].item() if len(prompt.keys) else None
        self.answered_tokens = prompt.tokens + output_tokens

    def cached_at_home(self, prompt: Prompt, matched_keys: int) -> int:
        """A prompt that goes on from the last one is taken to carry its answer."""
        count = self.answered_key_count
        continues = 0 < count <= matched_keys and prompt.keys[count - 1].item() == self.answered_key
        return max(prompt.tokens_in(matched_keys), min(self.answered_tokens, prompt.tokens) if continues else 0)


class Sessions:
    def __init__(self) -> None:
        self.per_worker: Counter[str | None] = Counter()
        self._sessions: OrderedDict[str, Session] = OrderedDict()

    def get(self, session_id: str | None) -> Session | None:
        return self._sessions.get(session_id) if session_id else None

    def begin_turn(self, session_id: str, now_s: float) -> Session:
        self._forget_idle(now_s)
        session = self._sessions.setdefault(session_id, Session())
        self._sessions.move_to_end(session_id)
        session.turn += 1
        session.last_seen_s = now_s
        return session

    def assign(self, session: Session, home: str | None, prefill_worker: str | None) -> None:
        self.per_worker.subtract((session.home, session.prefill_worker))
        session.home, session.prefill_worker = home, prefill_worker
        self.per_worker.update((home, prefill_worker))

    def _forget_idle(self, now_s: float) -> None:
        while self._sessions:
            oldest = next(iter(self._sessions.values()))
            if len(self._sessions) < _MAX_SESSIONS and now_s - oldest.last_seen_s < _IDLE_LIMIT_S:
                return
            self.assign(self._sessions.popitem(last=False)[1], None, None)
