"""Which sessions are likely to come back, and so how much of each worker's cache is spoken for."""

from collections import Counter, OrderedDict, deque

# A session counts as live until it has been silent for longer than this share of recent pauses.
_PAUSE_QUANTILE = 0.98
_RECENT_PAUSES = 1024
_PAUSES_BETWEEN_UPDATES = 64
_FIRST_WINDOW_S = 300.0
_MAX_SESSIONS = 50_000


class Liveness:
    def __init__(self) -> None:
        self.tokens: Counter[str] = Counter()
        # Each with its home, its length and when it was last heard of, oldest first.
        self._sessions: OrderedDict[str, tuple[str, int, float]] = OrderedDict()
        self._pauses_s: deque[float] = deque(maxlen=_RECENT_PAUSES)
        self._pause_count = 0
        self._window_s = _FIRST_WINDOW_S

    def note_pause(self, pause_s: float) -> None:
        self._pauses_s.append(pause_s)
        self._pause_count += 1
        if self._pause_count % _PAUSES_BETWEEN_UPDATES == 0:
            self._window_s = sorted(self._pauses_s)[int(_PAUSE_QUANTILE * len(self._pauses_s))]

    def place(self, session_id: str, worker: str, tokens: int, now_s: float) -> None:
        self.remove(session_id)
        self._sessions[session_id] = worker, tokens, now_s
        self.tokens[worker] += tokens

    def remove(self, session_id: str) -> None:
        if entry := self._sessions.pop(session_id, None):
            self.tokens[entry[0]] -= entry[1]

    def expire(self, now_s: float) -> None:
        while self._sessions:
            session_id = next(iter(self._sessions))
            if now_s - self._sessions[session_id][2] <= self._window_s and len(self._sessions) <= _MAX_SESSIONS:
                return
            self.remove(session_id)
