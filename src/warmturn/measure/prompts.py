"""Prompts of the recorded lengths, with the recorded sharing and the server's real answers.

A prompt is a prefix of an earlier prompt and then a part of its own: the answer that it carries, if any, and
filler. Filler is a function of its owner and position, so nothing but answers is stored.
"""

from collections.abc import Iterable
from copy import copy
from dataclasses import dataclass
from typing import Protocol, TypeAlias

import msgspec
import numpy as np
import xxhash
from numpy.typing import NDArray

from warmturn.common.chains import counters, scramble
from warmturn.measure.client import STREAMING
from warmturn.measure.exchange import Exchange
from warmturn.trace.model import Trace, TraceRequest
from warmturn.wire.apis import COMPLETIONS, Api

# Each id as its digits and a comma, padded with zeros to eight bytes.
SpeltIds: TypeAlias = NDArray[np.uint64]

EXACT_OUTPUT = {"temperature": 0, "ignore_eos": True}

# Clear of the special tokens at either end of common vocabularies.
_FILLER_IDS = range(256, 32_000)
_ID_LIMIT = 10**7


@dataclass(frozen=True, slots=True)
class Answer:
    tokens: int
    # Whichever the prompts are made of.
    token_ids: SpeltIds | None = None
    text: str = ""


@dataclass(frozen=True, slots=True)
class PromptPart:
    """What one request adds to the first `start` tokens of the prompt of `base`: an answer if any, then filler."""

    base: str | None
    start: int
    answer: Answer | None
    seed: int


class PromptFormat(Protocol):
    @property
    def api(self) -> Api: ...

    def fields(self, pieces: list[tuple[PromptPart, int]]) -> dict[str, object]:
        """Returns the fields of a request's body that hold its prompt."""

    def output_fields(self, tokens: int, stream: bool) -> dict[str, object]:
        """Returns the fields that ask for an answer of just that length."""

    def answer_in(self, exchange: Exchange) -> Answer | None: ...


class PromptTree:
    def __init__(self, trace: Trace, salt: int) -> None:
        self._requests = {request.request_id: request for request in trace.requests}
        self._salt = salt
        self._answers: dict[str, Answer | None] = {}
        self._parts: dict[str, PromptPart] = {}

    def of_round(self, round_number: int) -> "PromptTree":
        """Returns a tree of the same requests with other filler, and no answers yet."""
        tree = copy(self)
        tree._salt = seed_of(str(round_number), self._salt)
        tree._answers = {}
        tree._parts = {}
        return tree

    def note_answer(self, request_id: str, answer: Answer | None) -> None:
        self._answers[request_id] = answer

    def pieces(self, request: TraceRequest) -> list[tuple[PromptPart, int]]:
        """Returns the parts of a prompt from its start, each with the position where it gives way to the next."""
        pieces = []
        owner: str | None = request.request_id
        end = request.input_length
        while owner is not None and end > 0:
            part = self._part(owner)
            if part.start < end:
                pieces.append((part, end))
                end = part.start
            owner = part.base
        return pieces[::-1]

    def carried_tokens(self, request: TraceRequest) -> int | None:
        """Returns how much of the answer before it a prompt holds, or None if the trace gives it none to carry."""
        if self._answered_before(request) is None:
            return None
        part = self._part(request.request_id)
        return min(part.answer.tokens, request.input_length - part.start) if part.answer else 0

    def _part(self, request_id: str) -> PromptPart:
        """A part is fixed at its first use. If the answer has not come by then, filler stands in for good."""
        if request_id not in self._parts:
            request = self._requests[request_id]
            seed = seed_of(request_id, self._salt)
            if before := self._answered_before(request):
                answer = self._answers.get(before.request_id)
                part = PromptPart(base=before.request_id, start=before.input_length, answer=answer, seed=seed)
            else:
                part = PromptPart(base=request.shares_with, start=request.shared_tokens, answer=None, seed=seed)
            self._parts[request_id] = part
        return self._parts[request_id]

    def _answered_before(self, request: TraceRequest) -> TraceRequest | None:
        before = self._requests[request.after] if request.continues and request.after else None
        return before if before and request.carries_answer_of(before) else None


class IdPrompts:
    """Token ids, of exactly the recorded length. Their JSON is put together from a table, with no list in between."""

    api = COMPLETIONS

    def __init__(self, vocab_size: int | None) -> None:
        end = min(_FILLER_IDS.stop, vocab_size or _FILLER_IDS.stop)
        # A tiny vocabulary has too few ids to leave any out.
        start = _FILLER_IDS.start if end > 2 * _FILLER_IDS.start else 0
        self._filler_ids = range(start, end)
        self._spelt_filler = _spelt(self._filler_ids)

    def filler(self, seed: int, count: int) -> list[int]:
        choices = draw(counters(count) + np.uint64(seed), len(self._filler_ids))
        token_ids: list[int] = (choices + self._filler_ids.start).tolist()
        return token_ids

    def fields(self, pieces: list[tuple[PromptPart, int]]) -> dict[str, object]:
        part_seeds = np.array([part.seed for part, _ in pieces], np.uint64)
        token_seeds = np.repeat(part_seeds, [end - part.start for part, end in pieces])
        choices = draw(token_seeds + counters(len(token_seeds)), len(self._filler_ids))
        spelt = self._spelt_filler.take(choices)
        for part, end in pieces:
            if part.answer and part.answer.token_ids is not None:
                carried = part.answer.token_ids[: end - part.start]
                spelt[part.start : part.start + len(carried)] = carried
        # The padding goes, and the last comma.
        prompt = b"[%s]" % spelt.tobytes().translate(None, b"\0")[:-1]
        return {"prompt": msgspec.Raw(prompt)}

    def output_fields(self, tokens: int, stream: bool) -> dict[str, object]:
        return {"max_tokens": tokens, "return_token_ids": True, **EXACT_OUTPUT, **(STREAMING if stream else {})}

    def answer_in(self, exchange: Exchange) -> Answer | None:
        token_ids = exchange.token_ids
        are_ids = bool(token_ids) and min(token_ids) >= 0 and max(token_ids) < _ID_LIMIT
        return Answer(len(token_ids), _spelt(token_ids)) if are_ids else None


def _spelt(token_ids: Iterable[int]) -> SpeltIds:
    return np.array([b"%d," % token_id for token_id in token_ids], "S8").view(np.uint64)


def seed_of(name: str, salt: int) -> int:
    return xxhash.xxh3_64_intdigest(name.encode(), salt % 2**64)


def draw(numbers: NDArray[np.uint64], choices: int) -> NDArray[np.int64]:
    """Returns for each number a random one below `choices`. It multiplies, since a remainder costs a division."""
    return ((scramble(numbers) >> np.uint64(32)).view(np.int64) * choices) >> 32
