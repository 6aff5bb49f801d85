"""A request's prompt as a key chain, taken from its bytes: no tokenizer, and no parsing of messages.

A turn's JSON repeats the turn before it up to the closing bracket, so equal bytes mean an equal prefix.
"""

import numpy as np
import xxhash

from warmturn.common.chains import scramble
from warmturn.routing.model import Prompt
from warmturn.wire.bodies import Fields

# In the order in which chat templates place them.
_PROMPT_FIELDS = ("tools", "messages", "prompt", "text", "input_ids")
_PART_WORDS = 8
_WORD_WEIGHTS = scramble(np.arange(1, _PART_WORDS + 1, dtype=np.uint64))
_TEXT_BYTES_PER_TOKEN = 4


def prompt_of(fields: Fields) -> Prompt:
    # Without the closing bracket or quote, which the next turn replaces.
    content = b"".join(memoryview(fields[name])[:-1] for name in _PROMPT_FIELDS if name in fields)
    part_count = len(content) // (8 * _PART_WORDS)
    words = np.frombuffer(content, np.uint64, part_count * _PART_WORDS).reshape(-1, _PART_WORDS)
    salt = np.uint64(xxhash.xxh3_64_intdigest(fields.get("cache_salt", b"")))
    # A running sum makes each key stand for all the parts before it, with no loop in Python.
    parts = scramble(words + _WORD_WEIGHTS).sum(axis=1) + np.arange(part_count, dtype=np.uint64) + salt
    is_token_ids = content[:64].lstrip(b"[ \t\r\n")[:1].isdigit()
    return Prompt(
        scramble(parts).cumsum(),
        content.count(b",") + 1 if is_token_ids else len(content) // _TEXT_BYTES_PER_TOKEN,
    )
