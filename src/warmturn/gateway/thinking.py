"""The `thinking` of a Messages request, on a server that cannot follow it.

Claude Code asks for thinking whatever the model, and an engine with no reasoning parser refuses the whole request. vLLM
does not say whether it has one, so the router learns that from the first refusal and then leaves the field out.
"""

import logging
import re

from aiohttp import web

from warmturn.gateway.bodies import RequestBody
from warmturn.gateway.streaming import read_leniently
from warmturn.wire.apis import MESSAGES
from warmturn.wire.bodies import fields_within, text_in

log = logging.getLogger(__name__)

_FIELD = "thinking"
# vLLM's, SGLang's, and SGLang's for a model that always thinks.
_REFUSAL = re.compile(
    r"thinking_token_budget is set but|Anthropic thinking is not supported|Reasoning parser .* via Anthropic thinking"
)
_TYPES = ("enabled", "adaptive", "disabled", "between_tools")


class RefusedThinking:
    """The types of it that one server has refused. One that takes no budget can still be told not to think."""

    def __init__(self, server: str) -> None:
        self._server = server
        self._types: set[str] = set()

    def forget(self) -> None:
        self._types.clear()

    def leave_out_of(self, body: RequestBody) -> None:
        if self._types and _type_in(body) in self._types:
            body.remove(_FIELD)

    def learn(self, body: RequestBody, refusal: web.Response) -> bool:
        """Returns whether the field was the cause. The body then lacks it, and can be sent again."""
        kind = _type_in(body)
        if kind is None or refusal.status != 400 or not isinstance(refusal.body, bytes):
            return False
        # From its start only, since other errors may quote the prompt.
        if not _REFUSAL.match(str(read_leniently(MESSAGES.read_answer, refusal.body).failure)):
            return False
        if kind not in self._types:
            log.warning("%s refuses thinking of the type `%s`, so its requests go without", self._server, kind)
        self._types.add(kind)
        body.remove(_FIELD)
        return True


def _type_in(body: RequestBody) -> str | None:
    kind = text_in(fields_within(body.fields, _FIELD), "type")
    return kind if kind in _TYPES else None
