"""Prompts of exactly the recorded lengths, as token ids, with the recorded sharing and the server's real answers.

A prompt is a prefix of an earlier prompt and then a part of its own: the answer that it carries, if any, and
filler. Filler is a function of its owner and position, so nothing but answers is stored.
"""

from dataclasses import dataclass
from typing import TypeAlias

import numpy as np
import xxhash
from numpy.typing import NDArray

from warmturn.common.chains import scramble
from warmturn.trace.model import Request, Trace

TokenIds: TypeAlias = NDArray[np.int64]

_NO_TOKENS: TokenIds = np.empty(0, np.int64)
# Clear of the special tokens at either end of common vocabularies.
_FILLER_IDS = range(256, 32_000)


@dataclass(frozen=True, slots=True)
class _Part:
    base: str | None
    start: int
    carried: TokenIds
    seed: int


class PromptMaker:
    def __init__(self, trace: Trace, salt: int, vocab_size: int | None) -> None:
        self._requests = {request.request_id: request for request in trace.requests}
        self._salt = salt % 2**64
        end = min(_FILLER_IDS.stop, vocab_size or _FILLER_IDS.stop)
        self._filler_ids = range(_FILLER_IDS.start if end > 2 * _FILLER_IDS.start else 0, end)
        self._answers: dict[str, TokenIds] = {}
        self._parts: dict[str, _Part] = {}

    def note_answer(self, request_id: str, token_ids: list[int]) -> None:
        self._answers[request_id] = np.array(token_ids, np.int64)

    def prompt(self, request: Request) -> TokenIds:
        pieces = self._pieces(request)
        seeds = np.array([part.seed for part, _ in pieces], np.uint64)
        draws = np.repeat(seeds, [end - part.start for part, end in pieces])
        draws += np.arange(request.input_length, dtype=np.uint64)
        token_ids = (scramble(draws) % np.uint64(len(self._filler_ids))).astype(np.int64) + self._filler_ids.start
        for part, end in pieces:
            carried = part.carried[: end - part.start]
            token_ids[part.start : part.start + len(carried)] = carried
        return token_ids

    def _pieces(self, request: Request) -> list[tuple[_Part, int]]:
        """The parts that make up a prompt, from its start, each with the position where it gives way to the next."""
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

    def _part(self, request_id: str) -> _Part:
        """Fixed at first use. If another prompt needs it before the answer has come, filler stands in for good."""
        if request_id not in self._parts:
            request, seed = self._requests[request_id], xxhash.xxh3_64_intdigest(request_id.encode(), self._salt)
            before = self._requests[request.after] if request.continues and request.after else None
            if before and request.shared_tokens <= before.input_length:
                answer = self._answers.get(before.request_id, _NO_TOKENS)
                self._parts[request_id] = _Part(before.request_id, before.input_length, answer, seed)
            else:
                self._parts[request_id] = _Part(request.shares_with, request.shared_tokens, _NO_TOKENS, seed)
        return self._parts[request_id]
