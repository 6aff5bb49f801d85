"""How vLLM and SGLang read a request and spell an answer, in each API. It shares no code with the router's readers."""

import hashlib
import json
from dataclasses import dataclass, field
from uuid import uuid4

CHARACTERS_PER_TOKEN = 4
ATTACHMENT_TOKENS = 1_000
_ATTACHMENTS = {
    *("image", "image_url", "input_image", "document", "file", "input_file"),
    *("input_audio", "audio_url", "video_url"),
}


@dataclass
class ToolCall:
    name: str
    arguments: dict
    # Responses can group tools.
    namespace: str | None = None
    id: str = field(default_factory=lambda: f"call_{uuid4().hex[:16]}")


@dataclass
class Answer:
    """A text, or one call of a tool."""

    content: str | ToolCall
    prompt_tokens: int = 0
    cached_tokens: int = 0
    id: str = field(default_factory=lambda: uuid4().hex)

    @property
    def call(self):
        return self.content if isinstance(self.content, ToolCall) else None

    @property
    def text(self):
        return json.dumps(self.call.arguments) if self.call else self.content

    @property
    def tokens(self):
        starts = range(0, len(self.text), CHARACTERS_PER_TOKEN)
        return [self.text[start : start + CHARACTERS_PER_TOKEN] for start in starts]


def render(body, engine):
    """The text that the model sees. As in most chat templates, the tools come after the system prompt."""
    if "prompt" in body:
        return body["prompt"]
    system = body.get("system") or body.get("instructions") or ""
    if engine == "vllm" and isinstance(system, list):
        system = [block for block in system if not block["text"].startswith("x-anthropic-billing-header")]
    tools = [_without_mark(tool) for tool in body.get("tools") or ()]
    messages = body.get("messages") or body["input"]
    if isinstance(messages, str):
        messages = [{"role": "user", "content": messages}]
    return _text_of(system) + json.dumps(tools, sort_keys=True) + "".join(map(_text_of, messages))


def _text_of(part):
    if isinstance(part, str | None):
        return part or ""
    if isinstance(part, list):
        return "".join(map(_text_of, part))
    if "role" in part:
        return f"<{part['role']}>{_text_of(part.get('content'))}{_text_of(part.get('tool_calls'))}</>"
    if part.get("type") == "tool_result":
        return f"<result>{_text_of(part.get('content'))}</>"
    if part.get("type") == "function_call_output":
        return f"<result>{_text_of(part['output'])}</>"
    if "text" in part:
        return part["text"]
    spelt = json.dumps(_without_mark(part), sort_keys=True)
    if part.get("type") in _ATTACHMENTS:
        return hashlib.sha256(spelt.encode()).hexdigest()[:CHARACTERS_PER_TOKEN] * ATTACHMENT_TOKENS
    return spelt


def _without_mark(part):
    return {name: value for name, value in part.items() if name != "cache_control"}


def _data(payload):
    return f"data: {json.dumps(payload, separators=(',', ':'))}\n\n".encode()


def _event(kind, **fields):
    return f"event: {kind}\n".encode() + _data({"type": kind, **fields})


def error_body(engine, message, status):
    kind = "InternalServerError" if status >= 500 else "BadRequestError"
    error = {"message": message, "type": kind, "param": None, "code": status}
    return {"error": error} if engine == "vllm" else {"object": "error", **error}


class Spelling:
    """One answer's events, in the order of these methods. `failure` may take the place of any rest."""

    def __init__(self, engine, body, answer):
        self.engine = engine
        self.body = body
        self.answer = answer

    def before_prefill(self):
        return []

    def before_first_token(self):
        return []


class Completions(Spelling):
    whole_object = chunk_object = "text_completion"

    def token(self, text):
        return self._chunk([{"index": 0, "text": text, "finish_reason": None}])

    def ending(self):
        events = [self._chunk([self._last_choice()])]
        if (self.body.get("stream_options") or {}).get("include_usage"):
            events.append(self._chunk([], usage=self._usage()))
        return [*events, b"data: [DONE]\n\n"]

    def failure(self, message):
        error = error_body(self.engine, message, 500)
        return [_data(error if "error" in error else {"error": error}), b"data: [DONE]\n\n"]

    def whole(self):
        return self._envelope(self.whole_object) | {"choices": [self._whole_choice()], "usage": self._usage()}

    def _last_choice(self):
        return {"index": 0, "text": "", "finish_reason": "stop"}

    def _whole_choice(self):
        return {"index": 0, "text": self.answer.text, "finish_reason": "stop"}

    def _envelope(self, kind):
        return {"id": self.answer.id, "object": kind, "created": 1_798_213_985, "model": self.body.get("model")}

    def _chunk(self, choices, **fields):
        return _data(self._envelope(self.chunk_object) | {"choices": choices, **fields})

    def _usage(self):
        answer = self.answer
        return {
            "prompt_tokens": answer.prompt_tokens,
            "total_tokens": answer.prompt_tokens + len(answer.tokens),
            "completion_tokens": len(answer.tokens),
            "prompt_tokens_details": {"cached_tokens": answer.cached_tokens},
        }


class Chat(Completions):
    whole_object = "chat.completion"
    chunk_object = "chat.completion.chunk"

    def before_first_token(self):
        events = [self._delta(role="assistant", content="")]
        if self.answer.call:
            events.append(self._delta(tool_calls=[{"index": 0, **self._call("")}]))
        return events

    def token(self, text):
        if self.answer.call:
            return self._delta(tool_calls=[{"index": 0, "function": {"arguments": text}}])
        return self._delta(content=text)

    def _delta(self, **delta):
        if self.engine == "sglang":
            delta = {"reasoning_content": None, **delta}
        return self._chunk([{"index": 0, "delta": delta, "logprobs": None, "finish_reason": None}])

    def _call(self, arguments):
        call = self.answer.call
        return {"id": call.id, "type": "function", "function": {"name": call.name, "arguments": arguments}}

    def _last_choice(self):
        return {"index": 0, "delta": {}, "finish_reason": "tool_calls" if self.answer.call else "stop"}

    def _whole_choice(self):
        if self.answer.call:
            message = {"role": "assistant", "content": None, "tool_calls": [self._call(self.answer.text)]}
            return {"index": 0, "message": message, "finish_reason": "tool_calls"}
        return {"index": 0, "message": {"role": "assistant", "content": self.answer.text}, "finish_reason": "stop"}


class Messages(Spelling):
    has_started = False

    def before_first_token(self):
        self.has_started = True
        start = _event("message_start", message=self._message([], None, self._usage(0)))
        return [start, _event("content_block_start", index=0, content_block=self._block(is_empty=True))]

    def token(self, text):
        if self.answer.call:
            return _event("content_block_delta", index=0, delta={"type": "input_json_delta", "partial_json": text})
        return _event("content_block_delta", index=0, delta={"type": "text_delta", "text": text})

    def ending(self):
        delta = {"stop_reason": self._stop_reason(), "stop_sequence": None}
        return [
            _event("content_block_stop", index=0),
            _event("message_delta", delta=delta, usage=self._usage(len(self.answer.tokens))),
            _event("message_stop"),
        ]

    def failure(self, message):
        error = _event("error", error={"type": "api_error", "message": message})
        if self.engine == "vllm":
            return [error]
        # SGLang wraps its error in a message, so that the stream ends as a good one does.
        if self.has_started:
            return [_event("content_block_stop", index=0), error, _event("message_stop")]
        empty = self._message([], None, {"input_tokens": 0, "output_tokens": 0})
        return [_event("message_start", message=empty), error, _event("message_stop")]

    def whole(self):
        return self._message([self._block(is_empty=False)], self._stop_reason(), self._usage(len(self.answer.tokens)))

    def _stop_reason(self):
        return "tool_use" if self.answer.call else "end_turn"

    def _block(self, is_empty):
        if call := self.answer.call:
            return {"type": "tool_use", "id": call.id, "name": call.name, "input": {} if is_empty else call.arguments}
        return {"type": "text", "text": "" if is_empty else self.answer.text}

    def _message(self, content, stop_reason, usage):
        return {
            "id": f"msg_{self.answer.id}",
            "type": "message",
            "role": "assistant",
            "content": content,
            "model": self.body.get("model"),
            "stop_reason": stop_reason,
            "stop_sequence": None,
            "usage": usage,
        }

    def _usage(self, output_tokens):
        """Here `input_tokens` leaves out what was cached."""
        return {
            "input_tokens": self.answer.prompt_tokens - self.answer.cached_tokens,
            "output_tokens": output_tokens,
            "cache_read_input_tokens": self.answer.cached_tokens,
        }


class Responses(Spelling):
    sequence_number = 0

    def before_prefill(self):
        response = self._response("in_progress")
        return [self._next("created", response=response), self._next("in_progress", response=response)]

    def before_first_token(self):
        events = [self._next("output_item.added", output_index=0, item=self._item(is_empty=True))]
        if not self.answer.call:
            events.append(self._in_item("content_part.added", content_index=0, part=self._part("")))
        return events

    def token(self, text):
        if self.answer.call:
            return self._in_item("function_call_arguments.delta", delta=text)
        return self._in_item("output_text.delta", content_index=0, delta=text, logprobs=[])

    def ending(self):
        text = self.answer.text
        if self.answer.call:
            events = [self._in_item("function_call_arguments.done", name=self.answer.call.name, arguments=text)]
        else:
            events = [
                self._in_item("output_text.done", content_index=0, text=text, logprobs=[]),
                self._in_item("content_part.done", content_index=0, part=self._part(text)),
            ]
        events.append(self._next("output_item.done", output_index=0, item=self._item(is_empty=False)))
        return [*events, self._next("completed", response=self.whole())]

    def failure(self, message):
        """vLLM has no such event, and breaks the connection."""
        if self.engine == "vllm":
            return None
        failed = self._response("failed") | {"error": {"code": "server_error", "message": message}}
        return [self._next("failed", response=failed)]

    def whole(self):
        answer = self.answer
        usage = {
            "input_tokens": answer.prompt_tokens,
            "input_tokens_details": {"cached_tokens": answer.cached_tokens},
            "output_tokens": len(answer.tokens),
            "output_tokens_details": {"reasoning_tokens": 0},
            "total_tokens": answer.prompt_tokens + len(answer.tokens),
        }
        return self._response("completed", [self._item(is_empty=False)], usage)

    def _response(self, status, output=(), usage=None):
        """Both echo the request's tools. SGLang does so after the usage."""
        start = {
            "id": self.body.get("request_id", f"resp_{self.answer.id}"),
            "object": "response",
            "created_at": 1_798_213_985,
        }
        start |= {"model": self.body.get("model"), "output": list(output)}
        echoed = {"tools": self.body.get("tools") or [], "instructions": self.body.get("instructions")}
        echoed["previous_response_id"] = self.body.get("previous_response_id")
        if self.engine == "vllm":
            return start | echoed | {"status": status, "usage": usage}
        return start | {"status": status, "usage": usage} | echoed | {"error": None, "store": self.body.get("store")}

    def _item(self, is_empty):
        item = {"id": f"item_{self.answer.id}", "status": "in_progress" if is_empty else "completed"}
        if call := self.answer.call:
            item |= {"type": "function_call", "call_id": call.id, "name": call.name}
            item["arguments"] = "" if is_empty else self.answer.text
            return item | ({"namespace": call.namespace} if call.namespace else {})
        content = [] if is_empty else [self._part(self.answer.text)]
        return item | {"type": "message", "role": "assistant", "content": content}

    def _part(self, text):
        return {"type": "output_text", "text": text, "annotations": []}

    def _in_item(self, kind, **fields):
        return self._next(kind, item_id=f"item_{self.answer.id}", output_index=0, **fields)

    def _next(self, kind, **fields):
        self.sequence_number += 1
        return _event(f"response.{kind}", sequence_number=self.sequence_number - 1, **fields)


SPELLINGS = {
    "/v1/completions": Completions,
    "/v1/chat/completions": Chat,
    "/v1/messages": Messages,
    "/v1/responses": Responses,
}
