"""Conversations as coding agents send them, in each API, and what a client can see of their answers."""

import json
import random
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager

from prometheus_client.parser import text_string_to_metric_families
from support.http import call, eventually
from support.scripted import MODEL, USUAL_ANSWER

PATHS = {"chat": "/v1/chat/completions", "messages": "/v1/messages", "responses": "/v1/responses"}
MARK = {"cache_control": {"type": "ephemeral"}}
_WORDS = ["branch", "cache", "diff", "error", "file", "graph", "hook", "index", "job", "key", "lock", "merge", "node"]


def prose(seed, characters):
    words = random.Random(str(seed)).choices(_WORDS, k=characters // 3)
    return f"{seed}: {' '.join(words)}"[:characters]


def tool(api, name, characters=300):
    described = {"name": name, "description": prose(name, characters)}
    schema = {"type": "object", "properties": {"path": {"type": "string"}}, "required": ["path"]}
    if api == "messages":
        return described | {"input_schema": schema}
    if api == "responses":
        return {"type": "function", **described, "parameters": schema}
    return {"type": "function", "function": described | {"parameters": schema}}


class AgentThread:
    """Each turn adds a user's message to the history. `habit` changes a body, and not what the model sees of it."""

    def __init__(self, name, api="chat", headers=None, habit=None, system="", opening_characters=4_000, **fields):
        self.name = name
        self.api = api
        self.headers = headers or {}
        self.habit = habit or (lambda body: None)
        self.system = system
        self.opening_characters = opening_characters
        self.fields = {"model": MODEL, "stream": True} | fields
        self.history = []
        self.replies = []

    def ask(self, url, content=None):
        if content is None:
            characters = 120 if self.history else self.opening_characters
            content = prose(f"{self.name}/{len(self.history)}", characters)
        if isinstance(content, str):
            content = [self.text_block(content)]
        self.history.append({"role": "user", "content": content})
        reply = call(url + PATHS[self.api], self.body(), self.headers)
        self.replies.append(reply)
        self.history.append({"role": "assistant", "content": USUAL_ANSWER})
        return reply

    @contextmanager
    def running(self, url):
        """A turn that has reached a worker when the block begins, and has been answered when it ends."""
        before = metric(url, "warmturn_worker_requests")
        with ThreadPoolExecutor(1) as pool:
            asked = pool.submit(self.ask, url)
            eventually(lambda: asked.done() or metric(url, "warmturn_worker_requests") > before)
            yield
            asked.result()

    def text_block(self, text):
        return {"type": "input_text" if self.api == "responses" else "text", "text": text}

    def body(self):
        if self.api == "chat":
            system = [{"role": "system", "content": self.system}] if self.system else []
            body = {"messages": system + self.history, "max_tokens": 8}
            if self.fields["stream"]:
                body["stream_options"] = {"include_usage": True}
        elif self.api == "messages":
            body = {"messages": self.history, "system": [{"type": "text", "text": self.system}], "max_tokens": 8}
        else:
            body = {"instructions": self.system, "input": self.history, "store": False}
        copy = json.loads(
            json.dumps({name: value for name, value in (body | self.fields).items() if value is not None})
        )
        self.habit(copy)
        return copy

    @property
    def workers(self):
        return [worker_of(reply) for reply in self.replies]


def worker_of(reply):
    return reply.headers["x-warmturn-worker"]


def index_of(reply):
    """Of the worker that answered, in a fleet of direct workers."""
    return int(worker_of(reply).removeprefix("direct-"))


def is_whole(reply):
    """It ends as a good answer does, with no error on the way."""
    if reply.status != 200:
        return False
    if "event-stream" not in reply.headers["content-type"]:
        return True
    if any(event.get("error") or event.get("type") in ("error", "response.failed") for event in reply.events):
        return False
    return reply.content.rstrip().endswith(b"[DONE]") or reply.events[-1].get("type") in (
        "message_stop",
        "response.completed",
    )


def streamed_text(reply):
    pieces = []
    for event in reply.events:
        if event.get("choices"):
            choice = event["choices"][0]
            pieces.append(choice.get("text") or choice.get("delta", {}).get("content") or "")
        elif event.get("type") == "content_block_delta":
            pieces.append(event["delta"]["text"])
        elif event.get("type") == "response.output_text.delta":
            pieces.append(event["delta"])
    return "".join(pieces)


def at_once(work, items, most=None):
    items = list(items)
    with ThreadPoolExecutor(most or len(items)) as pool:
        return list(pool.map(work, items))


def metric(url, name, **labels):
    """The sum of the samples that have these labels. Those of teams need the admin key `admin`."""
    page = call(f"{url}/metrics", None, {"Authorization": "Bearer admin"}).content.decode()
    families = text_string_to_metric_families(page)
    samples = [sample for family in families for sample in family.samples if sample.name == name]
    return sum(sample.value for sample in samples if labels.items() <= sample.labels.items())


def states(url):
    return [worker["state"] for worker in call(f"{url}/workers").json["workers"]]
