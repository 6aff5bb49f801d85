"""What the routing core is told of a request: its prompt, with a length estimated from its bytes, and its options."""

import re

from warmturn.common.chains import ATTACHMENT_TOKENS, TEXT_BYTES_PER_TOKEN
from warmturn.routing.model import Prompt
from warmturn.wire.apis.prompts import PromptParts
from warmturn.wire.bodies import Fields, count_in

_BATCH = re.compile(rb'\[\s*["\[]')
# The estimates follow about the last hundred turns, weighted by length.
_MEMORY = 0.99
_PRIOR_TOKENS = 10_000.0
_PRIOR_ATTACHMENTS = 0.1
# A request that refers to a stored response, say, is longer than its body shows.
_MAX_ERROR = 5


class TokenEstimator:
    """What text and attachments cost this model, learnt from the workers' counts."""

    def __init__(self) -> None:
        self._text_tokens = _PRIOR_TOKENS
        self._text_bytes = _PRIOR_TOKENS * TEXT_BYTES_PER_TOKEN
        self._attachment_tokens = _PRIOR_ATTACHMENTS * ATTACHMENT_TOKENS
        self._attachments = _PRIOR_ATTACHMENTS

    def prompt_of(self, parts: PromptParts, max_output_tokens: int = 0, is_only_turn: bool = False) -> Prompt:
        if parts.exact_tokens is not None:
            return Prompt(parts.keys, parts.exact_tokens, None, max_output_tokens, is_only_turn)
        per_byte = self._text_tokens / self._text_bytes
        per_attachment = self._attachment_tokens / self._attachments
        tokens = int(per_byte * parts.total_text_bytes + per_attachment * parts.total_attachments)
        ends = per_byte * parts.text_bytes
        if parts.total_attachments:
            ends += per_attachment * parts.attachments
        return Prompt(parts.keys, tokens, ends, max_output_tokens, is_only_turn)

    def learn(self, parts: PromptParts, counted_tokens: int) -> None:
        if parts.exact_tokens is not None:
            return
        if parts.total_attachments:
            text_tokens = parts.total_text_bytes * self._text_tokens / self._text_bytes
            self._attachment_tokens = _MEMORY * self._attachment_tokens + max(1.0, counted_tokens - text_tokens)
            self._attachments = _MEMORY * self._attachments + parts.total_attachments
            return
        usual_tokens = parts.total_text_bytes / TEXT_BYTES_PER_TOKEN
        if usual_tokens / _MAX_ERROR <= counted_tokens <= usual_tokens * _MAX_ERROR:
            self._text_tokens = _MEMORY * self._text_tokens + counted_tokens
            self._text_bytes = _MEMORY * self._text_bytes + parts.total_text_bytes


def is_one_sequence(fields: Fields) -> bool:
    is_batch = "prompt" in fields and _BATCH.match(memoryview(fields["prompt"]))
    return not is_batch and count_in(fields, "n") in (None, 1)
