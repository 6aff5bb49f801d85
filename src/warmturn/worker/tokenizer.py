"""Text to token ids and back."""

from collections.abc import Sequence
from typing import Any, Protocol

import msgspec

from warmturn.worker.tool_calls import ToolFormat

Message = dict[str, Any]


class Tokenizer(Protocol):
    eos_ids: frozenset[int]
    # How this model writes a tool call. None where its template has no place for tools.
    tool_format: ToolFormat | None

    def encode(self, text: str, add_special_tokens: bool) -> list[int]: ...

    def decode(self, token_ids: Sequence[int], skip_special_tokens: bool) -> str: ...

    def render_chat(self, messages: list[Message], tools: list[Message], options: dict[str, Any]) -> str: ...


class ByteTokenizer:
    """For models without a vocabulary of their own: one token for each byte of UTF-8."""

    eos_ids: frozenset[int] = frozenset()
    tool_format: ToolFormat | None = ToolFormat.TAGGED_JSON

    def encode(self, text: str, add_special_tokens: bool) -> list[int]:
        return list(text.encode())

    def decode(self, token_ids: Sequence[int], skip_special_tokens: bool) -> str:
        # Random weights choose among all their ids. Each shows as a letter, so that clients see every token.
        return bytes(token if token < 256 else ord("a") + token % 26 for token in token_ids).decode(errors="replace")

    def render_chat(self, messages: list[Message], tools: list[Message], options: dict[str, Any]) -> str:
        parts = [f"<tools>{msgspec.json.encode(tools).decode()}\n"] if tools else []
        for message in messages:
            calls = msgspec.json.encode(message["tool_calls"]).decode() if message.get("tool_calls") else ""
            parts.append(f"<{message['role']}>{message['content']}{calls}\n")
        return "".join(parts) + ("<assistant>" if options["add_generation_prompt"] else "")
