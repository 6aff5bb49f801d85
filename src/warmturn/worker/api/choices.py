"""The `choices[0]` of a completion or a chat answer, whole or as a stream."""

from typing import Any, Protocol

from warmturn.wire.requests import ChatRequest, OpenAiRequest
from warmturn.worker.generation import Delta
from warmturn.worker.tokenizer import Tokenizer
from warmturn.worker.tool_calls import ToolCallParser

Json = dict[str, Any]


class ChoiceWriter(Protocol):
    id_prefix: str
    object_name: str

    def write(self, delta: Delta) -> Json: ...


class CompletionChoice:
    id_prefix = "cmpl"
    object_name = "text_completion"

    def __init__(self, request: OpenAiRequest, tokenizer: Tokenizer, with_logprobs: bool) -> None:
        self._spell = _TokenSpeller(request, tokenizer)
        self._with_logprobs = with_logprobs
        self._text_offset = 0

    def write(self, delta: Delta) -> Json:
        return _choice(delta) | {
            "text": delta.text,
            "logprobs": self._logprobs(delta) if self._with_logprobs else None,
        }

    def _logprobs(self, delta: Delta) -> Json:
        spellings = [self._spell(sampled.token_id) for sampled in delta.tokens]
        offsets = []
        for spelling in spellings:
            offsets.append(self._text_offset)
            self._text_offset += len(spelling)
        return {
            "tokens": spellings,
            "token_logprobs": [sampled.logprob for sampled in delta.tokens],
            "top_logprobs": [
                {self._spell(token_id): logprob for token_id, logprob in sampled.likeliest} for sampled in delta.tokens
            ],
            "text_offset": offsets,
        }


class ChatChoice:
    id_prefix = "chatcmpl"

    def __init__(self, request: ChatRequest, tokenizer: Tokenizer) -> None:
        self.object_name = "chat.completion.chunk" if request.stream else "chat.completion"
        self._request = request
        self._spell = _TokenSpeller(request, tokenizer)
        may_call = request.tools and request.tool_choice == "auto"
        self._parser = ToolCallParser(tokenizer.tool_format) if may_call and tokenizer.tool_format else None
        self._role: Json = {"role": "assistant"}

    def write(self, delta: Delta) -> Json:
        choice = _choice(delta)
        streamed = self._request.stream
        message = self._role | {"content": delta.text}
        self._role = {}
        if self._parser:
            message["content"] = self._parser.push(delta.text)
        if self._parser and delta.ending:
            rest, calls = self._parser.finish()
            message["content"] += rest
            if calls:
                message["content"] = message["content"].rstrip() or None
                message["tool_calls"] = [{"index": i, **call} if streamed else call for i, call in enumerate(calls)]
                choice["finish_reason"] = "tool_calls" if delta.ending.reason == "stop" else "length"
        logprobs = self._logprobs(delta) if self._request.logprobs else None
        return choice | {"delta" if streamed else "message": message, "logprobs": logprobs}

    def _logprobs(self, delta: Delta) -> Json:
        return {
            "content": [
                self._entry(sampled.token_id, sampled.logprob)
                | {"top_logprobs": [self._entry(*alternative) for alternative in sampled.likeliest]}
                for sampled in delta.tokens
            ]
        }

    def _entry(self, token_id: int, logprob: float | None) -> Json:
        spelling = self._spell(token_id)
        # Part of a character decodes to the replacement mark, whose bytes are not the token's.
        content = None if "\ufffd" in spelling else list(spelling.encode())
        return {"token": spelling, "logprob": logprob, "bytes": content}


class _TokenSpeller:
    def __init__(self, request: OpenAiRequest, tokenizer: Tokenizer) -> None:
        self._as_ids = request.return_tokens_as_token_ids
        self._tokenizer = tokenizer

    def __call__(self, token_id: int) -> str:
        return f"token_id:{token_id}" if self._as_ids else self._tokenizer.decode([token_id], skip_special_tokens=False)


def _choice(delta: Delta) -> Json:
    if delta.ending is None:
        return {"index": 0, "finish_reason": None}
    return {"index": 0, "finish_reason": delta.ending.reason, "stop_reason": delta.ending.matched}
