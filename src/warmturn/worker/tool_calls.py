"""Reading tool calls out of generated text."""

import re
import uuid
from enum import Enum, auto
from typing import Any

import msgspec

from warmturn.worker.markers import MarkerScanner

_OPENING_TAG = "<tool_call>"
_TAGGED_CALL = re.compile(r"<tool_call>(.*?)(?:</tool_call>|\Z)", re.DOTALL)


class ToolFormat(Enum):
    # Qwen and Hermes: <tool_call>{"name": ..., "arguments": {...}}</tool_call>, any number of times.
    TAGGED_JSON = auto()
    # Llama 3: the whole answer is {"name": ..., "parameters": {...}}.
    BARE_JSON = auto()


class _WrittenCall(msgspec.Struct):
    name: str
    arguments: dict[str, Any] | None = None
    parameters: dict[str, Any] | None = None


def tool_format_of(chat_template: str) -> ToolFormat | None:
    if _OPENING_TAG in chat_template:
        # Qwen3-Coder and Qwen3.5 write XML between the tags.
        return None if "<function=" in chat_template else ToolFormat.TAGGED_JSON
    return ToolFormat.BARE_JSON if "tools" in chat_template else None


class ToolCallParser:
    """Lets prose stream on, and holds calls back until the answer is whole."""

    def __init__(self, tool_format: ToolFormat) -> None:
        self._format = tool_format
        self._scanner = MarkerScanner([_OPENING_TAG if tool_format is ToolFormat.TAGGED_JSON else "{"])
        self._is_prose = False

    def push(self, text: str) -> str:
        if self._is_prose:
            return text
        passed = self._scanner.push(text)
        if self._format is ToolFormat.BARE_JSON and passed.strip():
            self._is_prose = True
            passed = passed + self._scanner.held
            self._scanner.held = ""
        return passed

    def finish(self) -> tuple[str, list[dict[str, Any]]]:
        """The text still owed, and the calls in OpenAI's form. What does not parse as calls stays text."""
        held = self._scanner.held
        tagged = self._format is ToolFormat.TAGGED_JSON
        written_calls = _TAGGED_CALL.findall(held) if tagged else [held]
        try:
            calls = [_openai_call(written) for written in written_calls]
        except (msgspec.DecodeError, RecursionError):
            calls = []
        if not calls:
            return held, []
        prose = _TAGGED_CALL.sub("", held).strip() if tagged else ""
        return prose, calls


def _openai_call(written: str) -> dict[str, Any]:
    call = msgspec.json.decode(written, type=_WrittenCall)
    arguments = msgspec.json.encode(call.arguments or call.parameters or {}).decode()
    return {
        "id": f"call_{uuid.uuid4().hex}",
        "type": "function",
        "function": {"name": call.name, "arguments": arguments},
    }
