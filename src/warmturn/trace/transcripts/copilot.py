"""GitHub Copilot's coding agent traces, as Azure publishes them: a session on each line, with its calls in turns."""

from datetime import datetime

from msgspec import Struct

from warmturn.common.lines import Lines
from warmturn.trace.formats.delays import Milliseconds
from warmturn.trace.formats.spellings import unix_seconds
from warmturn.trace.model import Identifier, Tokens
from warmturn.trace.transcripts.turns import TranscriptTurn, Turns, key_of

_CLIENT = "GitHub Copilot"
# The publisher's label for the model that applies edits, whose prompts are no part of the conversation.
_TOOL_MODEL = "tool-model"


class _CopilotTokens(Struct):
    prompt: Tokens | None = None
    completion: Tokens | None = None
    cached: Tokens | None = None


class _CopilotCall(Struct):
    timestamp: datetime | None = None
    duration_ms: Milliseconds | None = None
    model: str | None = None
    tokens: _CopilotTokens | None = None


class _CopilotTurn(Struct):
    llm_calls: list[_CopilotCall] | None = None


class _CopilotSession(Struct):
    session_id: Identifier
    turns: list[_CopilotTurn] | None = None


def read(lines: Lines, turns: Turns) -> None:
    for session in lines.rows(_CopilotSession):
        main = turns.thread(_CLIENT, session.session_id)
        for call in (call for turn in session.turns or () for call in turn.llm_calls or ()):
            tokens = call.tokens or _CopilotTokens()
            if not tokens.prompt or call.timestamp is None:
                turns.skipped_rows += 1
                continue
            key = key_of(session.session_id, call)
            thread = main
            if call.model == _TOOL_MODEL:
                thread = turns.thread(_CLIENT, key)
                thread.parent = main
            sent_s = unix_seconds(call.timestamp)
            turn = TranscriptTurn(
                key=key,
                thread=thread,
                sent_s=sent_s,
                answered_s=sent_s + (call.duration_ms or 0) / 1000,
                input_length=tokens.prompt,
                output_length=tokens.completion or 0,
                cached_tokens=tokens.cached or 0,
            )
            turns.add(turn)
