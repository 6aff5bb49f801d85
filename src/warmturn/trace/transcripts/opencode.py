"""OpenCode's sessions: its SQLite database, the JSON files that came before it, and what `opencode export` prints.

All three hold the same sessions, messages and parts. A fork copies its messages, with new ids and their old times.
"""

import sqlite3
from collections import defaultdict
from collections.abc import Iterable, Iterator
from contextlib import closing
from itertools import groupby
from operator import itemgetter
from pathlib import Path
from typing import Annotated, Any

import msgspec
from msgspec import Meta, Struct

from warmturn.common.errors import UsageError
from warmturn.common.lines import USUAL_LIMIT, Lines, decode
from warmturn.trace.formats.delays import Milliseconds
from warmturn.trace.model import MAX_SECONDS, Tokens
from warmturn.trace.transcripts.turns import Thread, TranscriptTurn, Turns, key_of

_CLIENT = "OpenCode"
_DATABASE_MAGIC = b"SQLite format 3\x00"
_TABLES = {"session", "message", "part"}
# SQLite picks the one number out of each part, whose text may be megabytes of a tool's output.
_MESSAGES = """
    SELECT message.session_id, CAST(message.data AS BLOB), tools.started_ms
    FROM message LEFT JOIN (
        SELECT message_id, max(CASE WHEN json_valid(data) THEN json_extract(data, '$.state.time.start') END) started_ms
        FROM part GROUP BY message_id
    ) tools ON tools.message_id = message.id
    ORDER BY message.session_id
"""


class _Times(Struct):
    created: Milliseconds | None = None
    completed: Milliseconds | None = None
    start: Milliseconds | None = None


class _Cache(Struct):
    read: Tokens | None = None
    write: Tokens | None = None


class _OpenCodeTokens(Struct):
    # Without the cache's.
    input: Tokens | None = None
    output: Tokens | None = None
    total: Annotated[int, Meta(ge=0)] | None = None
    cache: _Cache = msgspec.field(default_factory=_Cache)


class _ToolState(Struct):
    time: _Times | None = None


class _OpenCodeRecord(Struct, rename={"session_id": "sessionID", "message_id": "messageID", "parent_id": "parentID"}):
    """A session, a message or a part."""

    id: str = ""
    session_id: str | None = None
    message_id: str | None = None
    parent_id: str | None = None
    role: str | None = None
    time: _Times = msgspec.field(default_factory=_Times)
    tokens: _OpenCodeTokens | None = None
    # True for the answer that replaces the history.
    summary: Any = None
    state: _ToolState | None = None

    @property
    def tool_started_ms(self) -> float:
        return (self.state and self.state.time and self.state.time.start) or 0


class _ExportedMessage(Struct):
    info: _OpenCodeRecord
    parts: list[_OpenCodeRecord] = []


class _Export(Struct):
    info: _OpenCodeRecord
    messages: list[_ExportedMessage]


# A message, and when the last of its tools started.
_Answer = tuple[_OpenCodeRecord, float]

_RECORD = msgspec.json.Decoder(_OpenCodeRecord, strict=False)


def is_database(path: Path) -> bool:
    if not path.is_file():
        return False
    with path.open("rb") as file:
        return file.read(len(_DATABASE_MAGIC)) == _DATABASE_MAGIC


def read_database(path: Path, turns: Turns) -> None:
    # Even a reader makes files beside a database, unless it is told that no log holds newer rows.
    has_log = Path(f"{path.resolve()}-wal").exists()
    address = f"{path.resolve().as_uri()}?{'mode=ro' if has_log else 'immutable=1'}"
    try:
        with closing(sqlite3.connect(address, uri=True)) as database:
            database.setlimit(sqlite3.SQLITE_LIMIT_LENGTH, USUAL_LIMIT.size_bytes)
            tables = {name for (name,) in database.execute("SELECT name FROM sqlite_master WHERE type = 'table'")}
            if not tables >= _TABLES:
                raise UsageError(f"{path} is a database, but not OpenCode's")
            sessions = database.execute("SELECT id, parent_id, time_created FROM session")
            for session_id, parent_id, created_ms in sessions:
                _add_session(session_id, parent_id, float(created_ms), turns)
            for session_id, rows in groupby(database.execute(_MESSAGES), itemgetter(0)):
                _add_answers(turns.thread(_CLIENT, session_id), _decoded(rows), turns)
    except sqlite3.DataError as error:
        raise UsageError(f"{path}: a row is over the limit of {USUAL_LIMIT.size_bytes >> 20} MiB") from error
    except (sqlite3.Error, ValueError, TypeError, RecursionError, msgspec.DecodeError) as error:
        raise UsageError(f"{path} cannot be read as OpenCode's database: {str(error)[:200]}") from error


def _decoded(rows: Iterable[tuple[str, bytes, float | None]]) -> Iterator[_Answer]:
    for _, content, tool_started_ms in rows:
        USUAL_LIMIT.check(content)
        yield decode(content, _RECORD), float(tool_started_ms or 0)


def read_exports(lines: Lines, turns: Turns) -> None:
    for export in lines.rows(_Export):
        thread = _add_session(export.info.id, export.info.parent_id, export.info.time.created, turns)
        answers = (
            (message.info, max((part.tool_started_ms for part in message.parts), default=0))
            for message in export.messages
        )
        _add_answers(thread, answers, turns)


class Storage:
    """Collects the files under `storage/`, each of which holds one record."""

    def __init__(self, turns: Turns) -> None:
        self._turns = turns
        self._folder: Path | None = None
        self._messages: defaultdict[str, list[_OpenCodeRecord]] = defaultdict(list)
        self._tools_started_ms: dict[str, float] = {}

    def read(self, lines: Lines) -> None:
        # Each is `storage/KIND/OWNER/ID.json`, and a person's come together.
        if (folder := lines.path.parent.parent.parent) != self._folder:
            self.finish()
            self._folder = folder
        for record in lines.rows(_OpenCodeRecord):
            if record.message_id and record.tool_started_ms:
                earlier_ms = self._tools_started_ms.get(record.message_id, 0)
                self._tools_started_ms[record.message_id] = max(earlier_ms, record.tool_started_ms)
            elif record.session_id and record.role == "assistant":
                self._messages[record.session_id].append(record)
            elif not record.session_id:
                _add_session(record.id, record.parent_id, record.time.created, self._turns)

    def finish(self) -> None:
        for session_id, messages in self._messages.items():
            answers = ((message, self._tools_started_ms.get(message.id, 0)) for message in messages)
            _add_answers(self._turns.thread(_CLIENT, session_id), answers, self._turns)
        self._messages.clear()
        self._tools_started_ms.clear()


def _add_session(session_id: str, parent_id: str | None, created_ms: float | None, turns: Turns) -> Thread:
    thread = turns.thread(_CLIENT, session_id)
    thread.opened_s = MAX_SECONDS if created_ms is None else created_ms / 1000
    thread.parent = turns.thread(_CLIENT, parent_id) if parent_id else None
    return thread


def _add_answers(thread: Thread, answers: Iterable[_Answer], turns: Turns) -> None:
    own_answers = [answer for answer in answers if answer[0].role == "assistant"]
    before_key = 0
    is_compacted = False
    for message, tool_started_ms in sorted(own_answers, key=lambda answer: answer[0].time.created or 0):
        turn = _turn(thread, message, tool_started_ms)
        if not turn.input_length:
            turns.skipped_rows += 1
            continue
        # The summary is asked for with other instructions, and no tools.
        is_summary = message.summary is True
        turn.starts_afresh = is_compacted or is_summary
        turn.before_key = before_key
        turns.add(turn)
        before_key = turn.key
        is_compacted = is_summary


def _turn(thread: Thread, message: _OpenCodeRecord, tool_started_ms: float) -> TranscriptTurn:
    """A message is completed only when its tools are, and a tool starts once the model has written its call."""
    if message.time.created is None:
        raise ValueError("a message has no `time.created`")
    tokens = message.tokens or _OpenCodeTokens()
    cached_tokens = tokens.cache.read or 0
    input_length = (tokens.input or 0) + cached_tokens + (tokens.cache.write or 0)
    return TranscriptTurn(
        key=key_of(message.time.created, input_length, tokens.output),
        thread=thread,
        sent_s=message.time.created / 1000,
        answered_s=(tool_started_ms or message.time.completed or 0) / 1000,
        input_length=input_length,
        # Some versions leave the reasoning out of `output`, and none out of `total`.
        output_length=max(tokens.output or 0, (tokens.total or 0) - input_length),
        cached_tokens=cached_tokens,
    )
