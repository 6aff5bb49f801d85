"""One reader for each API that generates. The gateway, the replayer and the request-log reader share them."""

from collections.abc import Container

from warmturn.wire.apis.base import Api, Event, Usage
from warmturn.wire.apis.chat import CHAT
from warmturn.wire.apis.completions import COMPLETIONS
from warmturn.wire.apis.generate import GENERATE
from warmturn.wire.apis.messages import MESSAGES
from warmturn.wire.apis.responses import RESPONSES

__all__ = [
    "APIS",
    "CHAT",
    "COMPLETIONS",
    "GENERATE",
    "MESSAGES",
    "RESPONSES",
    "Api",
    "Event",
    "Usage",
    "api_at",
    "api_of",
]

APIS: dict[str, Api] = {api.path: api for api in (CHAT, COMPLETIONS, GENERATE, MESSAGES, RESPONSES)}


def api_at(path: str) -> Api:
    """The API in whose shape the caller of a path expects errors."""
    if path.startswith(MESSAGES.path):
        return MESSAGES
    return APIS.get(path, CHAT)


def api_of(field_names: Container[str]) -> Api:
    """For a body that comes without its path. Messages with no `system` read the same as chat."""
    if "messages" in field_names:
        return MESSAGES if "system" in field_names else CHAT
    if "input" in field_names:
        return RESPONSES
    if "text" in field_names or "input_ids" in field_names:
        return GENERATE
    return COMPLETIONS
