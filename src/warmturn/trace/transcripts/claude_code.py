"""Claude Code's transcripts: JSON Lines, in which each row names the one before it.

An answer takes a row for each of its blocks, all with one message id. A fork starts with a copy of its history.
"""

from dataclasses import dataclass
from datetime import datetime
from typing import Any, Generic, NamedTuple, TypeVar

from msgspec import UNSET, Struct, UnsetType

from warmturn.common.lines import Lines
from warmturn.trace.formats.spellings import unix_seconds
from warmturn.trace.model import Tokens
from warmturn.trace.transcripts.turns import Thread, TranscriptTurn, Turns, key_of

_CLIENT = "Claude Code"
# Rows name recent ones, so a file of any length needs only so many in memory.
_RECENT_COUNT = 50_000

_Value = TypeVar("_Value")


class _ClaudeUsage(Struct):
    input_tokens: Tokens | None = None
    cache_creation_input_tokens: Tokens | None = None
    cache_read_input_tokens: Tokens | None = None
    output_tokens: Tokens | None = None

    @property
    def prompt_tokens(self) -> int:
        return (self.input_tokens or 0) + (self.cache_creation_input_tokens or 0) + (self.cache_read_input_tokens or 0)


class _ClaudeMessage(Struct):
    id: str | None = None
    usage: _ClaudeUsage | None = None


class _ClaudeAttachment(Struct):
    type: Any = None
    # The answer to a `model_call`: one that the client makes beside the conversation, as for a summary.
    came: _ClaudeMessage | None = None


class _ClaudeRow(Struct, rename="camel"):
    type: str | None = None
    subtype: Any = None
    session_id: str | None = None
    agent_id: str | None = None
    is_sidechain: bool | None = None
    uuid: str | None = None
    parent_uuid: str | UnsetType | None = UNSET
    logical_parent_uuid: str | None = None
    timestamp: datetime | None = None
    message: _ClaudeMessage | str | None = None
    attachment: _ClaudeAttachment | None = None
    is_compact_summary: bool | None = None
    request_id: str | None = None
    # Newer versions note each request as it is sent, and in a copied answer whose request it was.
    id: Any = None
    request_ref: str | None = None
    request_session_id: str | None = None


class _ThreadPosition(NamedTuple):
    """What a conversation has come to at some row."""

    thread: Thread
    time_s: float
    answer: "_ClaudeAnswer | None" = None
    is_compacted: bool = False


@dataclass(slots=True)
class _ClaudeAnswer:
    message_id: str | None
    turn: TranscriptTurn
    before: "_ClaudeAnswer | None"


class _Recent(Generic[_Value]):
    """A mapping that forgets its older half when it is full."""

    def __init__(self) -> None:
        self._newer: dict[object, _Value] = {}
        self._older: dict[object, _Value] = {}

    def get(self, name: object) -> _Value | None:
        return self._newer.get(name) or self._older.get(name)

    def put(self, name: object, value: _Value) -> None:
        if len(self._newer) >= _RECENT_COUNT:
            self._older = self._newer
            self._newer = {}
        self._newer[name] = value


def read(lines: Lines, turns: Turns) -> None:
    transcript = _Transcript(turns)
    for row in lines.rows(_ClaudeRow, may_be_torn=True, may_differ=True):
        transcript.add(row)
    transcript.store(keep_count=0)
    turns.skipped_rows += lines.skipped_count


class _Transcript:
    def __init__(self, turns: Turns) -> None:
        self._turns = turns
        self._threads = _Recent[Thread]()
        self._places = _Recent[_ThreadPosition]()
        self._latest = _Recent[_ThreadPosition]()
        self._sent_s = _Recent[float]()
        self._answers = _Recent[_ClaudeAnswer]()
        # Those that may yet get more rows, oldest first.
        self._open: list[_ClaudeAnswer] = []

    def add(self, row: _ClaudeRow) -> None:
        if row.timestamp is None:
            if row.type == "assistant":
                self._turns.skipped_rows += 1
            return
        time_s = unix_seconds(row.timestamp)
        if row.type == "api-request":
            self._sent_s.put(str(row.id), time_s)
            return
        place = self._place_above(row, time_s)
        if row.type == "assistant":
            message = row.message if isinstance(row.message, _ClaudeMessage) else _ClaudeMessage()
            place = self._answered(row, message, place, time_s)
        elif row.attachment and row.attachment.type == "model_call" and row.attachment.came:
            self._side_call(row, row.attachment.came, place, time_s)
        elif row.uuid or row.type in ("user", "system"):
            is_compacted = place.is_compacted or row.subtype == "compact_boundary" or bool(row.is_compact_summary)
            place = _ThreadPosition(place.thread, max(place.time_s, time_s), place.answer, is_compacted)
        else:
            return
        self._latest.put(place.thread, place)
        if row.uuid:
            self._places.put(row.uuid, place)

    def store(self, keep_count: int) -> None:
        stored_count = len(self._open) - keep_count
        for answer in self._open[:stored_count]:
            turn = answer.turn
            before = answer.before
            # The last that was answered, where the one above failed.
            turn.before_key = (before.turn.key or before.turn.before_key) if before else 0
            answer.before = None
            if turn.input_length:
                # Some gateways give every answer the same id.
                turn.key = key_of(answer.message_id or turn.answered_s, turn.input_length)
                self._turns.add(turn)
            else:
                self._turns.skipped_rows += 1
        del self._open[:stored_count]

    def _place_above(self, row: _ClaudeRow, time_s: float) -> _ThreadPosition:
        parent_uuid = row.parent_uuid or row.logical_parent_uuid
        above = self._places.get(parent_uuid) if parent_uuid else None
        if row.is_sidechain and not row.agent_id and above and above.thread.parent:
            # Early versions give a sub-agent no id. It is the chain of rows under its first.
            return above
        agent = None
        if row.is_sidechain:
            # The first row of a sub-agent that has no id names it.
            root_uuid = row.uuid if row.parent_uuid is None else None
            agent = row.agent_id or root_uuid or "agent"
        thread = self._thread(row.session_id, agent, time_s)
        if above is None:
            return self._latest.get(thread) or _ThreadPosition(thread, 0.0)
        return above if above.thread is thread else above._replace(thread=thread)

    def _thread(self, session_id: str | None, agent: str | None, time_s: float) -> Thread:
        thread = self._threads.get((session_id, agent))
        if thread is None:
            thread = self._turns.thread(_CLIENT, session_id, agent)
            thread.opened_s = min(thread.opened_s, time_s)
            thread.parent = self._turns.thread(_CLIENT, session_id, None) if agent else None
            self._threads.put((session_id, agent), thread)
        return thread

    def _answered(
        self, row: _ClaudeRow, message: _ClaudeMessage, place: _ThreadPosition, time_s: float
    ) -> _ThreadPosition:
        usage = message.usage or _ClaudeUsage()
        message_id = message.id or row.request_id
        answer = self._answers.get((place.thread, message_id)) if message_id else None
        known_tokens = answer.turn.input_length if answer else 0
        if answer is None or (known_tokens and usage.prompt_tokens not in (0, known_tokens)):
            sent_s = self._sent_s.get(row.request_ref) or place.time_s or time_s
            answer = self._begin(message_id, place.thread, min(sent_s, time_s), place.answer)
            answer.turn.starts_afresh = place.is_compacted
            answer.turn.is_copy = row.request_session_id not in (None, row.session_id)
            self._answers.put((place.thread, message_id), answer)
        _note_usage(answer.turn, usage, time_s)
        # An error is written as an answer, and leaves the history as it was.
        is_compacted = place.is_compacted and not answer.turn.input_length
        return _ThreadPosition(place.thread, max(place.time_s, time_s), answer, is_compacted)

    def _side_call(self, row: _ClaudeRow, message: _ClaudeMessage, place: _ThreadPosition, time_s: float) -> None:
        thread = self._turns.thread(_CLIENT, row.session_id, row.uuid)
        thread.parent = self._turns.thread(_CLIENT, row.session_id, None)
        thread.is_fork = True
        answer = self._begin(row.uuid, thread, min(place.time_s or time_s, time_s), None)
        _note_usage(answer.turn, message.usage or _ClaudeUsage(), time_s)

    def _begin(
        self, message_id: str | None, thread: Thread, sent_s: float, before: _ClaudeAnswer | None
    ) -> _ClaudeAnswer:
        if len(self._open) >= _RECENT_COUNT:
            self.store(keep_count=_RECENT_COUNT // 2)
        turn = TranscriptTurn(
            thread=thread, sent_s=sent_s, answered_s=sent_s, input_length=0, output_length=0, cached_tokens=0
        )
        self._open.append(_ClaudeAnswer(message_id, turn, before))
        return self._open[-1]


def _note_usage(turn: TranscriptTurn, usage: _ClaudeUsage, time_s: float) -> None:
    """A block that ends before the answer does has the counts of the answer's start."""
    turn.answered_s = max(turn.answered_s, time_s)
    turn.input_length = max(turn.input_length, usage.prompt_tokens)
    turn.output_length = max(turn.output_length, usage.output_tokens or 0)
    turn.cached_tokens = max(turn.cached_tokens, usage.cache_read_input_tokens or 0)
