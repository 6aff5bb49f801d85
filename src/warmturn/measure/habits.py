"""What agents' clients do beside a trace's turns: how they name sessions, and the calls that they make on the side."""

from collections import Counter
from collections.abc import Collection, Mapping
from dataclasses import dataclass

from warmturn.measure.families import DueTurn
from warmturn.measure.hints import routing_key
from warmturn.measure.prompts import PromptPart, seed_of
from warmturn.measure.settings import Habit
from warmturn.measure.workload import Workload
from warmturn.trace.model import Trace
from warmturn.wire import headers

SESSIONS_TO_A_SHARED_ID = 4
# About what Claude Code sends to have a fetched page summed up.
_SIDE_PROMPT_TOKENS = 1500
_SIDE_OUTPUT_TOKENS = 64
# About what OpenCode sends to have a session named. Most of it is an instruction that all sessions share.
_TITLE_PROMPT_TOKENS = 600
_TITLE_OUTPUT_TOKENS = 16
_TITLE_SHARED_SHARE = 0.9


@dataclass(frozen=True, slots=True)
class _Names:
    own: str
    # For a sub-agent: who started it, and the top of its family.
    parent: str | None = None
    root: str | None = None


class SessionKeys:
    """The id under which each of a trace's sessions is sent, and the headers that carry it."""

    def __init__(self, trace: Trace, salt: int, are_shared: bool, header_mode: str) -> None:
        self._salt = salt
        self._header_mode = header_mode
        # By the session's id in the trace.
        self._names: dict[str, _Names] = {}
        session_of = {request.request_id: request.session_id for request in trace.requests}
        families = sorted(trace.families(), key=lambda family: family[0].arrival_s)
        for index, family in enumerate(families):
            top = trace.under_way.get(family[0].request_id, family[0].session_id)
            root = f"user/{index // SESSIONS_TO_A_SHARED_ID}" if are_shared else top
            self._names[top] = _Names(root)
            for request in family:
                if request.session_id not in self._names:
                    parent = self._names[session_of[request.after]].own if request.after else root
                    self._names[request.session_id] = _Names(request.session_id, parent, root)
        # By the name that is sent: how many sessions have it, and how many turns.
        self._sharers = Counter(names.own for names in self._names.values())
        self._turn_counts = Counter(self._names[request.session_id].own for request in trace.requests)
        # The sessions sent so far, by the name that our router gives a worker. A shared id names none of them.
        self.sessions_by_name: dict[str, str] = {}

    def key_of(self, turn: DueTurn) -> str:
        return self._key(self._names[turn.request.session_id].own, turn)

    def is_only_turn(self, turn: DueTurn) -> bool:
        return self._turn_counts[self._names[turn.request.session_id].own] == 1

    def note_sent(self, turn: DueTurn, sent_headers: Mapping[str, str]) -> None:
        name = headers.named_session(sent_headers)
        if name and self._sharers[self._names[turn.request.session_id].own] == 1:
            self.sessions_by_name[headers.header_safe(name)] = turn.session_id

    def headers_of(self, turn: DueTurn) -> dict[str, str]:
        names = self._names[turn.request.session_id]
        key = self.key_of(turn)
        parent = self._key(names.parent, turn) if names.parent else None
        root = self._key(names.root, turn) if names.root else None
        named: dict[str, str | None]
        if self._header_mode == "none":
            named = {}
        elif self._header_mode == "claude-code":
            named = {"x-claude-code-session-id": root or key, headers.AGENT_ID: key if parent else None}
        elif self._header_mode == "codex":
            named = {"session-id": root or key, "thread-id": key, "x-codex-parent-thread-id": parent}
        elif self._header_mode == "opencode":
            named = {headers.SESSION_ID: key, "x-session-affinity": key, headers.PARENT_SESSION: parent}
        else:
            named = {headers.ROUTING_KEY: key, headers.PARENT_SESSION: root}
        return {name: value for name, value in named.items() if value}

    def _key(self, name: str, turn: DueTurn) -> str:
        return routing_key(turn.family.name(name), self._salt)


@dataclass(frozen=True, slots=True)
class SideCall:
    """A request under a session's id that is no part of its conversation."""

    pieces: list[tuple[PromptPart, int]]
    output_length: int


class SideCalls:
    """Says which side calls go with a turn, and counts them. None is longer than its turn, so each fits the context."""

    def __init__(self, workload: Workload, habits: Collection[Habit], salt: int) -> None:
        self.sent_count = 0
        self.failed_count = 0
        self._length_scale = workload.length_scale
        self._habits = habits
        self._salt = salt
        self._followed = {before.request_id for before, _ in workload.trace.follow_ups()}

    def before(self, turn: DueTurn) -> SideCall | None:
        if "title-call" not in self._habits or not turn.is_newcomer or turn.request.turn > 1:
            return None
        return self._call(turn, "title", _TITLE_PROMPT_TOKENS, _TITLE_OUTPUT_TOKENS, _TITLE_SHARED_SHARE)

    def after(self, turn: DueTurn) -> SideCall | None:
        if "side-calls" not in self._habits or turn.request.request_id not in self._followed:
            return None
        return self._call(turn, "side", _SIDE_PROMPT_TOKENS, _SIDE_OUTPUT_TOKENS, shared_share=0)

    def _call(self, turn: DueTurn, kind: str, prompt_tokens: int, output_tokens: int, shared_share: float) -> SideCall:
        input_length = self._scaled(prompt_tokens, turn.request.input_length)
        shared_tokens = int(shared_share * input_length)
        # No request's id has this seed, whatever the trace calls them.
        salt = seed_of(kind, self._salt)
        shared = PromptPart(base=None, start=0, answer=None, seed=salt)
        own = PromptPart(base=None, start=shared_tokens, answer=None, seed=seed_of(turn.request_id, salt))
        pieces = [(shared, shared_tokens), (own, input_length)] if shared_tokens else [(own, input_length)]
        return SideCall(pieces, self._scaled(output_tokens, turn.request.output_length))

    def _scaled(self, tokens: int, most_tokens: int) -> int:
        return max(1, min(round(tokens * self._length_scale), most_tokens))
