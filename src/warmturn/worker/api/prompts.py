"""From what a client sent to checked token ids."""

import array
import asyncio
from collections.abc import Sequence
from typing import Any

import msgspec
import numpy as np

from warmturn.wire.errors import ApiError
from warmturn.wire.requests import ChatRequest, CompletionRequest
from warmturn.worker.runner import LoadedModel, TokenIds
from warmturn.worker.tokenizer import Message

_ROLES = ("system", "developer", "user", "assistant", "tool")
# Far above any vocabulary's average, so text past it is refused without the cost of tokenizing it.
_MAX_CHARACTERS_PER_TOKEN = 32


class PromptTokenizer:
    def __init__(self, model: LoadedModel) -> None:
        self._tokenizer = model.tokenizer
        self._vocab_size = model.vocab_size
        self._max_model_len = model.max_model_len

    async def of_completion(self, request: CompletionRequest) -> TokenIds:
        prompt: str | Sequence[object] = request.prompt
        if len(prompt) == 1 and isinstance(only := prompt[0], str | list):
            prompt = only
        if isinstance(prompt, str):
            return await self.of_text(prompt, request.add_special_tokens)
        return self.of_ids(prompt, "prompt")

    async def of_chat(self, request: ChatRequest) -> TokenIds:
        if request.tools and self._tokenizer.tool_format is None:
            raise ApiError(
                "This model's chat template has no tools in a form that this worker reads",
                param="tools",
                code="unsupported_parameter",
            )
        messages = [_for_template(message, index) for index, message in enumerate(request.messages)]
        options = request.chat_template_kwargs | {"add_generation_prompt": request.add_generation_prompt}
        text = await asyncio.to_thread(self._tokenizer.render_chat, messages, request.tools, options)
        return await self.of_text(text, add_special_tokens=False)

    async def of_text(self, text: str, add_special_tokens: bool) -> TokenIds:
        if len(text) > self._max_model_len * _MAX_CHARACTERS_PER_TOKEN:
            raise context_exceeded(self._max_model_len, f"a prompt of {len(text)} characters")
        return self.of_ids(await asyncio.to_thread(self._tokenizer.encode, text, add_special_tokens), "prompt")

    def of_ids(self, token_ids: Sequence[Any], param: str) -> TokenIds:
        try:
            checked = np.frombuffer(array.array("q", token_ids), np.int64)
        except TypeError as error:
            message = "Unsupported parameter: send one prompt in each request, as text or as token ids"
            raise ApiError(message, param=param, code="unsupported_parameter") from error
        except OverflowError as error:
            raise self._outside_vocabulary(next(each for each in token_ids if abs(each) >= 2**63), param) from error
        outside = checked[(checked < 0) | (checked >= self._vocab_size)]
        if len(outside):
            raise self._outside_vocabulary(int(outside[0]), param)
        return checked.astype(np.int32)

    def _outside_vocabulary(self, token_id: int, param: str) -> ApiError:
        return ApiError(f"Token id {token_id} is outside the vocabulary of {self._vocab_size}", param=param)


def context_exceeded(max_model_len: int, asked: str) -> ApiError:
    message = f"This model's maximum context length is {max_model_len} tokens, which cannot hold {asked}"
    return ApiError(message, param="prompt", code="context_length_exceeded")


def _for_template(message: Message, index: int) -> Message:
    """Templates expect content as one string and a call's arguments as an object."""
    where = f"messages[{index}]"
    if message.get("role") not in _ROLES:
        raise ApiError(f"{where}.role must be one of {', '.join(_ROLES)}", param="messages")
    prepared = {name: value for name, value in message.items() if value is not None}
    prepared["role"] = "system" if message["role"] == "developer" else message["role"]
    prepared["content"] = _text_of(prepared.get("content", ""), where)
    if calls := prepared.pop("tool_calls", None):
        try:
            prepared["tool_calls"] = [_with_parsed_arguments(call) for call in calls]
        except (TypeError, KeyError, msgspec.DecodeError, RecursionError) as error:
            raise ApiError(
                f"{where}.tool_calls must each have a function with JSON arguments", param="messages"
            ) from error
    return prepared


def _text_of(content: object, where: str) -> str:
    if isinstance(content, str):
        return content
    if isinstance(content, list) and all(
        isinstance(part, dict) and isinstance(part.get("text"), str) for part in content
    ):
        return "\n".join(part["text"] for part in content)
    raise ApiError(f"{where}.content must be text or a list of text parts", param="messages")


def _with_parsed_arguments(call: Message) -> Message:
    arguments = call["function"]["arguments"]
    if isinstance(arguments, str):
        arguments = msgspec.json.decode(arguments or "{}")
    return call | {"function": call["function"] | {"arguments": arguments}}
