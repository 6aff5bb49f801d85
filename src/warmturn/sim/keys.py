"""Block keys for a trace's requests, with the sharing that a replay's prompts would have.

A request's tokens are a prefix of an earlier one's and then its own, which include its answer. A block's key says
whose own tokens it ends in, and where it is. The rounds of a closed loop share no key.
"""

from collections import Counter
from typing import NamedTuple

import numpy as np

from warmturn.common.chains import KeyChain
from warmturn.trace.model import Trace, TraceRequest

_PLACE_BITS = 26


class _Lineage(NamedTuple):
    number: int
    base: str | None
    # In blocks.
    shared: int
    end: int


class TraceKeys:
    """Each request is taken at most once in a round. Its chain is kept while a later one may start from it."""

    def __init__(self, trace: Trace, block_tokens: int) -> None:
        self._lineages: dict[str, _Lineage] = {}
        by_id = {request.request_id: request for request in trace.requests}
        for number, request in enumerate(trace.requests):
            base = request.shares_with
            shared_tokens = request.shared_tokens
            before = by_id[request.after] if request.continues and request.after else None
            if before and request.carries_answer_of(before):
                base = request.after
                shared_tokens = min(before.input_length + before.output_length, request.input_length)
            end = (request.input_length + request.output_length) // block_tokens
            self._lineages[request.request_id] = _Lineage(number, base, shared_tokens // block_tokens, end)
        self._heirs = Counter(lineage.base for lineage in self._lineages.values())
        # By round and request.
        self._heirs_taken = Counter[tuple[int, str]]()
        self._chains: dict[tuple[int, str], KeyChain] = {}

    def take(self, request: TraceRequest, round_number: int = 0) -> KeyChain:
        """Of its prompt and its answer."""
        name = request.request_id
        keys = self._chain(name, round_number)
        if self._heirs_taken[round_number, name] < self._heirs[name]:
            self._chains[round_number, name] = keys
        if base := self._lineages[name].base:
            self._heirs_taken[round_number, base] += 1
            if self._heirs_taken[round_number, base] == self._heirs[base]:
                self._chains.pop((round_number, base), None)
        return keys

    def forget(self, request: TraceRequest, round_number: int) -> None:
        """Of a request whose session ends with it. Any other that starts from it works the chain out again."""
        self._chains.pop((round_number, request.request_id), None)

    def _chain(self, request_id: str, round_number: int) -> KeyChain:
        first_number = (2 * abs(round_number) + (round_number < 0)) * len(self._lineages)
        parts = [np.empty(0, np.int64)]
        name: str | None = request_id
        end = self._lineages[request_id].end
        while name is not None and end:
            if (round_number, name) in self._chains:
                parts.append(self._chains[round_number, name][:end])
                break
            lineage = self._lineages[name]
            if lineage.shared < end:
                first_key = (first_number + lineage.number) << _PLACE_BITS
                parts.append(np.arange(first_key + lineage.shared, first_key + end))
                end = lineage.shared
            name = lineage.base
        return np.concatenate(parts[::-1])
