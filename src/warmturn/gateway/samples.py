"""A request for several samples, sent as one request for each, and their answers joined into one.

SGLang hands off only one sample of a prompt. `Samples` is read as a `Reply` is, so the rest of the turn is as usual.
"""

import asyncio
from collections.abc import Awaitable, Callable, Coroutine, Sequence
from typing import Any, Self

import msgspec

from warmturn.gateway.http_client import BrokenReply, ChunkRelay, Reply
from warmturn.wire import sse
from warmturn.wire.apis import COMPLETIONS

Json = dict[str, Any]
Send = Callable[[Callable[[Reply], None]], Coroutine[Any, Any, Reply]]

_OUTPUT_COUNTS = ("completion_tokens", "reasoning_tokens")
_MALFORMED = (msgspec.DecodeError, ValueError, RecursionError, LookupError, TypeError, AttributeError)


class Samples:
    """The samples of a chat or a completion. If one fails, that is the whole answer, and the others are aborted."""

    def __init__(self, sends: Sequence[Send]) -> None:
        self.status = 0
        self.content_type = ""
        self.passed_headers: dict[str, str] = {}
        self._sent: list[Reply] = []
        self._asking = [asyncio.create_task(send(self._sent.append)) for send in sends]
        self._replies: list[Reply] = []
        self._joiner = _StreamJoiner(len(sends))
        # By sample, for those whose streams go on.
        self._reading: dict[asyncio.Task[bytes], int] = {}

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *exception: object) -> None:
        for task in (*self._asking, *self._reading):
            task.add_done_callback(_discard)
            task.cancel()
        self._asking.clear()
        self._reading.clear()

    @property
    def is_sent(self) -> bool:
        return len(self._sent) >= len(self._asking) and all(reply.is_sent for reply in self._sent)

    def give_up(self) -> None:
        for reply in self._sent:
            reply.give_up()

    async def until_headers(self) -> Self:
        try:
            for answered in asyncio.as_completed(self._asking):
                reply = await answered
                if reply.status != 200:
                    self._replies = [reply]
                    break
            else:
                self._replies = [task.result() for task in self._asking]
        except BaseException:
            self.__exit__()
            raise
        first = self._replies[0]
        self.status = first.status
        self.content_type = first.content_type
        self.passed_headers = first.passed_headers
        if self.status == 200 and self.content_type == sse.CONTENT_TYPE:
            for sample, reply in enumerate(self._replies):
                self._reading[asyncio.create_task(reply.read_some())] = sample
        return self

    async def read(self) -> bytes:
        contents = [await reply.read() for reply in self._replies]
        if self.status != 200:
            return contents[0]
        try:
            return _joined_answer(contents)
        except _MALFORMED as error:
            raise BrokenReply("a sample's answer cannot be read") from error

    async def read_some(self) -> bytes:
        """Empty at the end."""
        joined = b""
        while self._reading and not (joined or self._joiner.has_ended):
            done, _ = await asyncio.wait(self._reading, return_when=asyncio.FIRST_COMPLETED)
            for task in done:
                joined += self._take(self._reading.pop(task), task.result())
        return joined

    async def stream_to(self, sink: Callable[[bytes], bool], relay: ChunkRelay | None) -> bool:
        """Nothing can go by the relay, since every event is rewritten."""
        while content := await self.read_some():
            if not sink(content):
                return False
        return True

    async def unless_broken(self, waiting: Awaitable[None]) -> None:
        await waiting

    def _take(self, sample: int, received: bytes) -> bytes:
        if received:
            self._reading[asyncio.create_task(self._replies[sample].read_some())] = sample
        try:
            return self._joiner.take(sample, received)
        except _MALFORMED as error:
            raise BrokenReply("a sample's stream cannot be read") from error


AnyReply = Reply | Samples


class _StreamJoiner:
    def __init__(self, count: int) -> None:
        self.has_ended = False
        self._splitters = [sse.EventSplitter() for _ in range(count)]
        self._unfinished = set(range(count))
        self._id: str | None = None
        self._usage_events: dict[int, Json] = {}

    def take(self, sample: int, received: bytes) -> bytes:
        """Returns whole events. Nothing received is the end of that sample's stream."""
        if not received and sample in self._unfinished:
            raise BrokenReply("a sample's stream ended early")
        return b"".join(self._passed(sample, payload) for payload in self._splitters[sample].feed(received))

    def _passed(self, sample: int, payload: bytes) -> bytes:
        if self.has_ended:
            return b""
        if payload == sse.DONE:
            self._unfinished.discard(sample)
            return b"" if self._unfinished else self._ending()
        event: Json = msgspec.json.decode(payload, type=Json)
        if "id" in event:
            # The client sees one answer, under the first id that came.
            self._id = self._id or event["id"]
            event["id"] = self._id
        if event.get("usage") and not event.get("choices"):
            self._usage_events[sample] = event
            return b""
        _renumber(event, sample, len(self._splitters))
        self.has_ended = COMPLETIONS.read_event(payload).failure is not None
        return sse.encode_event(event) + (sse.DONE_EVENT if self.has_ended else b"")

    def _ending(self) -> bytes:
        self.has_ended = True
        events = [event for _, event in sorted(self._usage_events.items())]
        usage = sse.encode_event(events[0] | {"usage": _joined_usage(events)}) if events else b""
        return usage + sse.DONE_EVENT


def _joined_answer(contents: list[bytes]) -> bytes:
    answers: list[Json] = []
    for sample, content in enumerate(contents):
        if COMPLETIONS.read_answer(content).failure:
            return content
        answers.append(msgspec.json.decode(content, type=Json))
        _renumber(answers[-1], sample, len(contents))
    choices = sorted((choice for answer in answers for choice in answer["choices"]), key=lambda each: each["index"])
    return msgspec.json.encode(answers[0] | {"choices": choices, "usage": _joined_usage(answers)})


def _renumber(answer: Json, sample: int, count: int) -> None:
    """In a batch of prompts, each one's samples stand together."""
    for choice in answer.get("choices") or ():
        choice["index"] = choice["index"] * count + sample


def _joined_usage(answers: list[Json]) -> Json:
    """The prompt counts once, as in the engine's own answer."""
    usage: Json = answers[0]["usage"]
    for answer in answers[1:]:
        other = answer["usage"]
        _add_output(usage, other)
        _add_output(usage.get("completion_tokens_details") or {}, other.get("completion_tokens_details") or {})
    return usage | {"total_tokens": usage["prompt_tokens"] + usage["completion_tokens"]}


def _add_output(counts: Json, more: Json) -> None:
    for name in counts.keys() & _OUTPUT_COUNTS:
        counts[name] = (counts[name] or 0) + (more.get(name) or 0)


def _discard(task: asyncio.Task[object]) -> None:
    """Lets go of the connection, if the task has come to one."""
    if task.cancelled() or task.exception():
        return
    if isinstance(reply := task.result(), Reply):
        reply.__exit__()
