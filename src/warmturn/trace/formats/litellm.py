"""LiteLLM's rows, of its standard logging payload or its table of spend logs, as those of any request log."""

import re
from collections.abc import Iterator
from typing import Any

import msgspec

from warmturn.common.lines import USUAL_LIMIT, Lines, decode
from warmturn.trace.formats.request_log import Log
from warmturn.trace.model import Trace

_GENERATING_CALL = re.compile(r"completion|responses|messages|generate_content|pass_?through")
# With prompts off it logs a stand-in, and the table cuts long texts in the middle.
_NO_WHOLE_PROMPT = re.compile(rb"redacted-by-litellm|litellm_truncated")
_JSON = msgspec.json.Decoder()


def read(lines: Lines) -> Trace:
    return trace_of(lines.rows(dict[str, Any], may_be_torn=True), lines)


def trace_of(rows: Iterator[dict[str, Any]], lines: Lines) -> Trace:
    # Where a client names no session, LiteLLM makes up an id for each request.
    log = Log("LiteLLM", has_made_up_sessions=True)
    for row in rows:
        # A page of its API has its rows under `data`.
        page = row["data"] if isinstance(row.get("data"), list) else [row]
        for logged in msgspec.convert(page, list[dict[str, Any]]):
            log.add(_as_logged_request(logged) if _is_turn(logged) else {})
    return log.trace(lines.skipped_count)


def _is_turn(row: dict[str, Any]) -> bool:
    """An answer from LiteLLM's own cache reached no model. A failure has no tokens, whatever its status says."""
    is_generating = _GENERATING_CALL.search(str(row.get("call_type") or "completion")) is not None
    has_failed = row.get("prompt_tokens") == row.get("completion_tokens") == 0
    return is_generating and not has_failed and str(row.get("cache_hit")).lower() != "true"


def _as_logged_request(row: dict[str, Any]) -> dict[str, Any]:
    if row.get("startTime") is None:
        raise ValueError("Object missing required field `startTime`")
    usage = _object_in(_object_in(row.get("metadata")).get("usage_object"))
    usage |= {name: row[name] for name in ("prompt_tokens", "completion_tokens") if row.get(name)}
    response = _object_in(row.get("response"))
    return {
        "timestamp": row["startTime"],
        "end_timestamp": row.get("endTime"),
        "request_id": row.get("litellm_call_id") or row.get("request_id") or row.get("id"),
        "session_id": row.get("session_id") or row.get("trace_id") or None,
        "status": row.get("status"),
        "usage": _object_in(response.get("usage")) | usage,
        "body": _body_of(row),
    }


def _body_of(row: dict[str, Any]) -> dict[str, Any]:
    sent = _object_in(row.get("proxy_server_request"))
    body = _object_in(sent.get("body")) or sent or _object_in(row.get("model_parameters"))
    messages = _parsed(row.get("messages"))
    if messages and not body.keys() & {"messages", "input", "prompt"}:
        body = body | {"input": messages if isinstance(messages, list | str) else [messages]}
    return {} if _NO_WHOLE_PROMPT.search(msgspec.json.encode(body)) else body


def _object_in(cell: object) -> dict[str, Any]:
    parsed = _parsed(cell)
    return parsed if isinstance(parsed, dict) else {}


def _parsed(cell: object) -> Any:
    """The table's JSON columns may come as text."""
    if not (isinstance(cell, str) and cell.startswith(("{", "["))):
        return cell
    USUAL_LIMIT.check(cell.encode())
    try:
        return decode(cell.encode(), _JSON)
    except msgspec.DecodeError:
        return cell
