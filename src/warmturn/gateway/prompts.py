"""A request's prompt as a key chain, taken from its bytes: no tokenizer, and no parsing of messages.

A turn's JSON repeats the turn before it up to the closing bracket, so equal bytes mean an equal prefix.
"""

import re

import numpy as np
import xxhash

from warmturn.common.chains import ATTACHMENT_TOKENS, TEXT_BYTES_PER_TOKEN, chain_of_bytes
from warmturn.routing.model import Prompt
from warmturn.wire.bodies import Fields

# In the order in which chat templates place them.
_PROMPT_FIELDS = ("tools", "system", "instructions", "messages", "input", "prompt", "text", "input_ids")
# What agents change from turn to turn and no model sees: Claude Code's billing line, and marks for a provider's cache.
_BILLING_LINE = re.compile(rb'x-anthropic-billing-header[^"]*')
_CACHE_MARK = re.compile(rb',\s*"cache_control":\s*\{[^{}]*\}')
_ENCODED_FILE = re.compile(rb'(?:base64,|"data":\s*")[\w+/=\\]{8192,}')
# Half of the shortest such file.
_WINDOW_BYTES = 4096
_SAMPLE_BYTES = 128
_BATCH = re.compile(rb'\[\s*["\[]')
_OUTPUT_FIELDS = ("max_completion_tokens", "max_tokens", "max_output_tokens")
_GENERATE_LIMIT = re.compile(rb'"max_new_tokens"\s*:\s*(\d+)')
# The scale follows about the last hundred turns, weighted by length.
_MEMORY = 0.99
_PRIOR_TOKENS = 10_000.0
_MOST_ERROR = 5


class TokenScale:
    """How far the usual estimate of tokens from bytes is off for this model and traffic, by the workers' counts."""

    def __init__(self) -> None:
        self.value = 1.0
        self._estimated_tokens = self._counted_tokens = _PRIOR_TOKENS

    def learn(self, prompt: Prompt, counted_tokens: int) -> None:
        estimated = prompt.tokens / prompt.scale
        # A request that refers to a stored response, say, is longer than its body shows.
        if not _is_token_ids(prompt.content) and estimated / _MOST_ERROR <= counted_tokens <= estimated * _MOST_ERROR:
            self._estimated_tokens = _MEMORY * self._estimated_tokens + estimated
            self._counted_tokens = _MEMORY * self._counted_tokens + counted_tokens
            self.value = self._counted_tokens / self._estimated_tokens


def prompt_of(fields: Fields, text_scale: float = 1.0, is_only_turn: bool = False) -> Prompt:
    # Without the closing bracket or quote, which the next turn replaces.
    content = b"".join(memoryview(fields[name])[:-1] for name in _PROMPT_FIELDS if name in fields)
    if "system" in fields:
        content = _CACHE_MARK.sub(b"", _BILLING_LINE.sub(b"", content, count=1))
    if _may_hold_a_file(content):
        content = _ENCODED_FILE.sub(_stand_in, content)
    is_token_ids = _is_token_ids(content)
    return Prompt(
        chain_of_bytes(content, salt=xxhash.xxh3_64_intdigest(fields.get("cache_salt", b""))),
        content.count(b",") + 1 if is_token_ids else int(text_scale * len(content) / TEXT_BYTES_PER_TOKEN),
        content,
        scale=1.0 if is_token_ids else text_scale,
        max_output_tokens=_max_output_tokens(fields),
        is_only_turn=is_only_turn,
    )


def is_one_sequence(fields: Fields) -> bool:
    is_batch = "prompt" in fields and _BATCH.match(memoryview(fields["prompt"]))
    return not is_batch and bytes(fields.get("n", b"1")) in (b"1", b"null")


def _may_hold_a_file(content: bytes) -> bool:
    """An encoded file has no space in it, and looking for spaces is far quicker than looking for a word."""
    samples = np.frombuffer(content, np.uint8, len(content) // _WINDOW_BYTES * _WINDOW_BYTES).reshape(-1, _WINDOW_BYTES)
    return not (samples[:, :_SAMPLE_BYTES] == ord(" ")).any(axis=1).all() and b"base64" in content


def _is_token_ids(content: bytes) -> bool:
    return content[:64].lstrip(b"[ \t\r\n")[:1].isdigit()


def _max_output_tokens(fields: Fields) -> int:
    limits = [bytes(fields[name]) for name in _OUTPUT_FIELDS if name in fields]
    limits += _GENERATE_LIMIT.findall(bytes(fields.get("sampling_params", b"")))
    return next((int(limit) for limit in limits if limit.isdigit() and len(limit) < 10), 0)


def _stand_in(encoded: re.Match[bytes]) -> bytes:
    return xxhash.xxh3_64_digest(encoded[0]).ljust(ATTACHMENT_TOKENS * TEXT_BYTES_PER_TOKEN)
