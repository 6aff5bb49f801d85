"""What every turn of a conversation has, and few other conversations: its first message after the system prompt."""

import msgspec
from msgspec import Raw

from warmturn.wire.apis.base import Api
from warmturn.wire.apis.prompts import PromptReader
from warmturn.wire.bodies import Fields, decode_body, opens_with

_SYSTEM_ROLES = (Raw(b'"system"'), Raw(b'"developer"'))


class _Message(msgspec.Struct):
    role: Raw = Raw(b"null")


def opening_key(api: Api, fields: Fields) -> bytes:
    """A plain prompt does not show where its system prompt ends, so it is known by its first part."""
    name = next((name for name in ("messages", "input") if name in api.prompt_fields and name in fields), None)
    if name is None:
        plain = {each: fields[each] for each in api.prompt_fields if each in fields}
        return PromptReader().read(api, plain).keys[:1].tobytes()
    # Read as any prompt is, so that a cache mark that moves between turns does not change the key.
    first = Raw(msgspec.json.encode([_first_message(fields[name])]))
    return PromptReader().read(api, {name: first}).keys[-1:].tobytes()


def _first_message(messages: Raw) -> object:
    if not opens_with(messages, b"["):
        # The next turn may spell the same text as a message.
        return {"role": "user", "content": messages}
    return next((each for each in decode_body(messages, list[Raw]) if not _is_system(each)), "")


def _is_system(message: Raw) -> bool:
    return opens_with(message, b"{") and decode_body(message, _Message).role in _SYSTEM_ROLES
