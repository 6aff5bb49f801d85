"""Telling a file's format by its fields."""

import re
from enum import Enum
from typing import Any

import msgspec
from msgspec import Raw

from warmturn.common.lines import Lines, decode
from warmturn.trace.formats.native import FORMAT_NAME
from warmturn.trace.formats.request_log import BODY_FIELDS
from warmturn.wire.served import FORMAT_NAME as SERVED_FORMAT

# A log may open with health checks, and a transcript with summaries and snapshots.
_MOST_ROWS = 1000


class Format(Enum):
    CLAUDE_CODE = "Claude Code's sessions"
    CODEX = "Codex's sessions"
    OPENCODE_DATABASE = "OpenCode's database"
    OPENCODE_EXPORT = "OpenCode's exports"
    OPENCODE_RECORD = "OpenCode's files"
    COPILOT = "GitHub Copilot's trace"
    WEKA = "WEKA's sessions"
    LITELLM = "LiteLLM's log"
    REQUEST_LOG = "a request log"
    SERVED = "the router's recording"
    DYNAMO = "Dynamo's trace"
    DYNAMO_BARE = "Dynamo's bare events"
    TRACELAB = "TraceLab's trace"
    BAILIAN = "Bailian's trace"
    MOONCAKE = "Mooncake's trace"
    NATIVE = "our trace"
    TABLE = "a table"


# The first that fits a row decides. Each field must be there, and its JSON must begin as the pattern does.
_SIGNS: list[tuple[Format | None, dict[str, str]]] = [
    (Format.WEKA, {"requests": r"\["}),
    (Format.SERVED, {"format": f'"{SERVED_FORMAT}"'}),
    (Format.NATIVE, {"format": f'"{FORMAT_NAME}"'}),
    # A run's records, which may lie beside its trace.
    (None, {"input_length": "", "request_id": "", "ttft_s": ""}),
    (Format.BAILIAN, {"parent_chat_id": ""}),
    (Format.BAILIAN, {"chat_id": ""}),
    (Format.TRACELAB, {"input_tokens_total": ""}),
    (Format.MOONCAKE, {"input_length": ""}),
    (Format.DYNAMO_BARE, {"event_time_unix_ms": ""}),
    (Format.CLAUDE_CODE, {"sessionId": "", "type": '"(user|assistant|attachment|queue-operation)"'}),
    (Format.CODEX, {"payload": r"\{", "type": '"(session_meta|response_item|event_msg|turn_context)"'}),
    (Format.OPENCODE_EXPORT, {"info": r"\{", "messages": r"\["}),
    (Format.OPENCODE_RECORD, {"id": '"(msg|prt)_', "sessionID": ""}),
    (Format.OPENCODE_RECORD, {"id": '"ses_', "time": r"\{"}),
    (Format.COPILOT, {"session_id": "", "turns": r'(?s)\[.*?"llm_calls"'}),
    (Format.LITELLM, {"startTime": "", "prompt_tokens": ""}),
    (Format.LITELLM, {"data": r'(?s)\[.*?"startTime"'}),
    *((Format.REQUEST_LOG, {field: ""}) for field in (*BODY_FIELDS, "messages", "input", "prompt", "text_input")),
    (Format.DYNAMO, {"event": r"\{"}),
]
_SIGN_FIELDS = {name for _, sign in _SIGNS for name in sign}
# Unlike a dict, it takes no room for the fields that decide nothing.
_SignsRow = msgspec.defstruct("_SignsRow", [(name, Raw, Raw()) for name in _SIGN_FIELDS])
_ROW: msgspec.json.Decoder[Any] = msgspec.json.Decoder(_SignsRow)


def recognise(lines: Lines) -> Format | None:
    """Returns the format, and leaves every line to be read. What does not begin as JSON may be a table."""
    lines.expect_json()
    first_error: Exception | None = None
    has_json = False
    for number, line in enumerate(lines.ahead(_MOST_ROWS)):
        if not re.match(rb"\s*\{", line):
            # One line is no proof: the end of a file that was cut by bytes begins with part of a row.
            if number > 0 and not has_json:
                break
            first_error = first_error or ValueError("the file does not begin as JSON")
            continue
        has_json = True
        try:
            found = _format_of(decode(line, _ROW))
        except (msgspec.DecodeError, UnicodeDecodeError) as error:
            first_error = first_error or error
            continue
        if found:
            lines.peek()
            return found
    lines.peek()
    if not has_json:
        return Format.TABLE
    if first_error:
        raise first_error
    return None


def _format_of(row: Any) -> Format | None:
    for found, sign in _SIGNS:
        if all(_begins_as(getattr(row, name), pattern) for name, pattern in sign.items()):
            return found
    return None


def _begins_as(value: Raw, pattern: str) -> bool:
    """A field that the row lacks is empty."""
    return len(value) > 0 and re.match(pattern.encode(), value) is not None
