"""A checkpoint's own tokenizer and chat template."""

import inspect
from collections.abc import Sequence
from pathlib import Path
from typing import Any

from transformers import AutoTokenizer, PreTrainedConfig

from warmturn.common.errors import UsageError, given_or, require
from warmturn.wire.errors import ApiError
from warmturn.worker.generation_config import GenerationDefaults
from warmturn.worker.tokenizer import Message
from warmturn.worker.tool_calls import tool_format_of

_VOCABULARY_FILES = ("tokenizer.json", "tokenizer.model", "vocab.json")


class CheckpointTokenizer:
    def __init__(self, folder: Path, config: PreTrainedConfig, defaults: GenerationDefaults) -> None:
        require(
            any((folder / name).exists() for name in _VOCABULARY_FILES),
            f"{folder} has no tokenizer: add its tokenizer.json, or use --random-weights",
        )
        try:
            self._tokenizer: Any = AutoTokenizer.from_pretrained(folder)
        except Exception as error:
            # For a damaged file, the tokenizers library raises a plain `Exception`.
            cause = " ".join(str(error).split())
            raise UsageError(f"{folder}: the tokenizer cannot be read: {type(error).__name__}: {cause}") from error
        self._reserved_options = set(inspect.signature(self._tokenizer.apply_chat_template).parameters)
        self._reserved_options.remove("add_generation_prompt")
        self.tool_format = tool_format_of(str(self._tokenizer.chat_template))
        # As in vLLM: the tokenizer's always counts, and generation_config.json goes over config.json.
        named = [self._tokenizer.eos_token_id, given_or(defaults.eos_token_id, config.eos_token_id)]
        end_ids = (token for ids in named for token in (ids if isinstance(ids, list) else [ids]))
        self.eos_ids = frozenset(token for token in end_ids if token is not None and token < config.vocab_size)

    def encode(self, text: str, add_special_tokens: bool) -> list[int]:
        return list(self._tokenizer.encode(text, add_special_tokens=add_special_tokens, verbose=False))

    def decode(self, token_ids: Sequence[int], skip_special_tokens: bool) -> str:
        return str(self._tokenizer.decode(token_ids, skip_special_tokens, clean_up_tokenization_spaces=False))

    def render_chat(self, messages: list[Message], tools: list[Message], options: dict[str, Any]) -> str:
        if reserved := self._reserved_options.intersection(options):
            raise ApiError(f"chat_template_kwargs cannot set `{min(reserved)}`", param="chat_template_kwargs")
        try:
            return str(self._tokenizer.apply_chat_template(messages, tools=tools or None, tokenize=False, **options))
        except Exception as error:
            # A template is a program over the client's data, and may raise anything.
            raise ApiError(f"The model's chat template refused these messages: {error}", param="messages") from error
