"""Codex's rollouts: JSON Lines, a file for each thread, with a row of usage after each answer.

A fork may start with a copy of its parent's rows, all stamped with the time of the fork.
"""

from datetime import datetime
from typing import Any

import msgspec
from msgspec import Raw, Struct

from warmturn.common.lines import Lines
from warmturn.trace.formats.spellings import unix_seconds
from warmturn.trace.model import Tokens
from warmturn.trace.transcripts.turns import Thread, TranscriptTurn, Turns, key_of

_CLIENT = "Codex"
# No model answers so soon, and rows are copied far sooner.
_LONGEST_COPY_S = 0.003


class _CodexUsage(Struct, frozen=True):
    # With the cached tokens, as the output is with the reasoning.
    input_tokens: Tokens | None = None
    cached_input_tokens: Tokens | None = None
    output_tokens: Tokens | None = None


class _Totals(Struct, frozen=True):
    input_tokens: int | None = None
    output_tokens: int | None = None


class _Counts(Struct):
    last_token_usage: _CodexUsage | None = None
    total_token_usage: _Totals | None = None


class _CodexEvent(Struct):
    """The payload of an `event_msg` or a `response_item`."""

    type: str = ""
    role: Any = None
    info: _Counts | None = None


class _UsageRecord(Struct):
    usage: _CodexUsage | None = None
    thread_token_usage: _Totals | None = None


class _Meta(Struct):
    id: str
    parent_thread_id: str | None = None
    forked_from_id: str | None = None
    source: Any = None

    @property
    def spawner_id(self) -> object:
        named = self.source
        for field in ("subagent", "thread_spawn", "parent_thread_id"):
            named = named.get(field) if isinstance(named, dict) else None
        return self.parent_thread_id or named


class _CodexRow(Struct):
    type: str | None = None
    timestamp: datetime | None = None
    payload: Raw = Raw(b"{}")


_decode_event = msgspec.json.Decoder(_CodexEvent, strict=False).decode
_decode_record = msgspec.json.Decoder(_UsageRecord, strict=False).decode
_decode_meta = msgspec.json.Decoder(_Meta).decode


def read(lines: Lines, turns: Turns) -> None:
    rollout = _Rollout(turns, turns.thread(_CLIENT, lines.path), None)
    for row in lines.rows(_CodexRow, may_be_torn=True, may_differ=True):
        if row.timestamp is None:
            continue
        time_s = unix_seconds(row.timestamp)
        if row.type != "session_meta":
            try:
                rollout.add(row, time_s)
            except msgspec.ValidationError:
                turns.skipped_rows += 1
            continue
        meta = _decode_meta(row.payload)
        if not rollout.is_copied_meta(meta, time_s):
            rollout = _Rollout(turns, _thread_of(meta, time_s, turns), time_s)
    turns.skipped_rows += lines.skipped_count


def _thread_of(meta: _Meta, time_s: float, turns: Turns) -> Thread:
    thread = turns.thread(_CLIENT, meta.id)
    thread.opened_s = min(thread.opened_s, time_s)
    if parent_id := meta.forked_from_id or meta.spawner_id:
        thread.parent = turns.thread(_CLIENT, parent_id)
        thread.is_fork |= meta.forked_from_id is not None
    return thread


class _Rollout:
    def __init__(self, turns: Turns, thread: Thread, opened_s: float | None) -> None:
        self._turns = turns
        self._thread = thread
        thread.has_local_keys = True
        self._has_rows = False
        # Newer versions write each usage twice: in a record when the answer ends, and in a count after its tools.
        self._has_records = False
        self._last_key = 0
        self._before_key = 0
        self._is_compacted = False
        self._input_s = opened_s
        # The times of the answer whose usage is yet to come.
        self._sent_s: float | None = None
        self._output_s: float | None = None

    def is_copied_meta(self, meta: _Meta, time_s: float) -> bool:
        """The copy of a parent's rows may begin with its first. Any other begins the next of some joined files."""
        thread = self._thread
        named = self._turns.thread(_CLIENT, meta.id)
        if named is thread:
            return False
        is_copied = not self._has_rows and 0 <= time_s - thread.opened_s < 1
        if is_copied and not thread.is_fork:
            thread.parent = named
            thread.is_fork = True
        return is_copied

    def add(self, row: _CodexRow, time_s: float) -> None:
        self._has_rows = True
        if row.type == "token_usage_record":
            record = _decode_record(row.payload)
            self._has_records = True
            self._output_s = self._output_s or time_s
            self._count(record.usage, record.thread_token_usage, time_s)
        elif row.type == "response_item":
            self._add_item(_decode_event(row.payload), time_s)
        elif row.type == "event_msg":
            self._add_event(_decode_event(row.payload), time_s)
        elif row.type == "turn_context":
            # Early versions write an answer after its usage, and this before the next request.
            self._expect_request(time_s)
        elif row.type == "compacted":
            self._is_compacted = True
            self._expect_request(time_s)

    def _add_item(self, item: _CodexEvent, time_s: float) -> None:
        if item.type.endswith("_output") or item.role not in (None, "assistant"):
            self._input_s = time_s
        else:
            self._sent_s = self._sent_s or self._input_s
            self._output_s = time_s

    def _add_event(self, event: _CodexEvent, time_s: float) -> None:
        if event.type == "token_count" and event.info and not self._has_records:
            self._count(event.info.last_token_usage, event.info.total_token_usage, time_s)
        elif event.type in ("task_started", "user_message", "turn_aborted"):
            if event.type == "turn_aborted":
                self._turns.skipped_rows += 1
            self._expect_request(time_s)

    def _expect_request(self, time_s: float) -> None:
        self._input_s = time_s
        self._sent_s = None
        self._output_s = None

    def _count(self, usage: _CodexUsage | None, totals: _Totals | None, time_s: float) -> None:
        """The last counts are written again whenever the rate limits are."""
        key = key_of(usage, totals)
        if usage is None or not usage.input_tokens or key == self._last_key:
            return
        self._last_key = key
        turn = TranscriptTurn(
            key=key,
            before_key=self._before_key,
            thread=self._thread,
            sent_s=self._sent_s or self._input_s or time_s,
            answered_s=self._output_s or time_s,
            input_length=usage.input_tokens,
            output_length=usage.output_tokens or 0,
            cached_tokens=usage.cached_input_tokens or 0,
            starts_afresh=self._is_compacted,
        )
        if self._thread.parent and time_s - turn.sent_s < _LONGEST_COPY_S:
            self._thread.is_fork = True
            self._turns.skipped_rows += 1
            self._before_key = 0
        else:
            self._turns.add(turn)
            self._before_key = key
        self._expect_request(max(self._input_s or 0, turn.answered_s))
        self._is_compacted = False
