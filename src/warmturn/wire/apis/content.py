"""What a model sees of a message, the same however a client spells it or moves its cache marks."""

from collections.abc import Iterator
from typing import Any

import msgspec
import xxhash

# Claude Code starts its system prompt with a line that differs between requests, and vLLM drops it.
BILLING_LINE = "x-anthropic-billing-header"
_UNSEEN_KEYS = frozenset(
    {"type", "id", "status", "cache_control", "prompt_cache_breakpoint", "providerOptions"}
    | {"signature", "encrypted_content", "annotations", "citations", "logprobs"}
)
# The client's own JSON, in which none of our names has a meaning.
_VERBATIM_KEYS = frozenset({"input", "arguments", "parameters", "input_schema"})
# A block's type, or in vLLM's short form its only key.
_ATTACHMENT_KINDS = frozenset(
    {"image", "image_url", "input_image", "image_embeds", "image_generation_call", "computer_screenshot"}
    | {"audio", "audio_url", "input_audio", "audio_embeds", "video", "video_url", "input_video", "video_embeds"}
    | {"document", "file", "input_file", "prompt_embeds"}
)


class Attachment(int):
    """The digest of an image, a sound, a video or a file. Its tokens have nothing to do with its encoding's length."""


class NamedAttachment(Attachment):
    """One with a `uuid`, under which vLLM caches it for every client."""


def visible_content(value: Any) -> Iterator[bytes | Attachment]:
    """`value` is a decoded message, content block, list of tools or system prompt."""
    if isinstance(value, str):
        if value.startswith(BILLING_LINE):
            value = value.partition("\n")[2]
        if value:
            yield value.encode(errors="replace")
    elif isinstance(value, list):
        for element in value:
            yield from visible_content(element)
    elif isinstance(value, dict):
        yield from _visible_in_object(value)
    elif value:
        yield str(value).encode()


def without_attachment_names(value: Any) -> Any:
    """A copy in which no attachment has a `uuid`."""
    if isinstance(value, list):
        return list(map(without_attachment_names, value))
    if not isinstance(value, dict):
        return value
    if _is_attachment(value):
        return {key: each for key, each in value.items() if key != "uuid"}
    nested = value.keys() - _VERBATIM_KEYS
    return value | {key: without_attachment_names(value[key]) for key in nested}


def _visible_in_object(value: dict[str, Any]) -> Iterator[bytes | Attachment]:
    # A tool whose loading is deferred is meant to leave the prefix as it was.
    if value.get("type") == "redacted_thinking" or value.get("defer_loading"):
        return
    if _is_attachment(value):
        seen = {key: value[key] for key in value.keys() - _UNSEEN_KEYS}
        kind = NamedAttachment if value.get("uuid") else Attachment
        yield kind(xxhash.xxh3_64_intdigest(msgspec.json.encode(seen, order="sorted")))
        return
    yield from visible_content(value.get("role"))
    for key in sorted(value.keys() - _UNSEEN_KEYS - {"role"}):
        if key in _VERBATIM_KEYS and not isinstance(value[key], str):
            yield msgspec.json.encode(value[key], order="sorted")
        else:
            yield from visible_content(value[key])


def _is_attachment(block: dict[str, Any]) -> bool:
    source = block.get("source")
    if isinstance(source, dict) and source.get("type") in ("text", "content"):
        # Such a document is shown to the model as its text.
        return False
    if "type" in block:
        return str(block["type"]) in _ATTACHMENT_KINDS
    return "role" not in block and not _ATTACHMENT_KINDS.isdisjoint(block)
