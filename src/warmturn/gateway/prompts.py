"""A request's prompt as a key chain, taken from its bytes: no tokenizer, and no parsing of messages.

A turn's JSON repeats the turn before it up to the closing bracket, so equal bytes mean an equal prefix.
"""

import re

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


def prompt_of(fields: Fields) -> Prompt:
    # Without the closing bracket or quote, which the next turn replaces.
    content = b"".join(memoryview(fields[name])[:-1] for name in _PROMPT_FIELDS if name in fields)
    if "system" in fields:
        content = _CACHE_MARK.sub(b"", _BILLING_LINE.sub(b"", content, count=1))
    if b"base64" in content:
        content = _ENCODED_FILE.sub(_stand_in, content)
    is_token_ids = content[:64].lstrip(b"[ \t\r\n")[:1].isdigit()
    return Prompt(
        chain_of_bytes(content, salt=xxhash.xxh3_64_intdigest(fields.get("cache_salt", b""))),
        content.count(b",") + 1 if is_token_ids else len(content) // TEXT_BYTES_PER_TOKEN,
        content,
    )


def _stand_in(encoded: re.Match[bytes]) -> bytes:
    return xxhash.xxh3_64_digest(encoded[0]).ljust(ATTACHMENT_TOKENS * TEXT_BYTES_PER_TOKEN)
