"""Block keys for a trace's requests, with the sharing that a replay's prompts would have.

A request's tokens are a prefix of an earlier one's and then its own, which include its answer. A block's key says
whose own tokens it ends in, and where it is. The rounds of a closed loop share no key.
"""

from collections import Counter
from typing import NamedTuple

import numpy as np

from warmturn.common.chains import KeyChain
from warmturn.trace.model import Trace, TraceRequest

# A key's low bits are its block's place in the prompt, and the others are the number of the request that owns it.
_PLACE_BITS = 26


class _Lineage(NamedTuple):
    number: int
    # The request whose tokens it starts with.
    base: str | None
    shared_blocks: int
    end_block: int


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
            end_block = (request.input_length + request.output_length) // block_tokens
            self._lineages[request.request_id] = _Lineage(number, base, shared_tokens // block_tokens, end_block)
        # For each request, how many start from it.
        self._heirs = Counter(lineage.base for lineage in self._lineages.values())
        # By round and request.
        self._heirs_taken = Counter[tuple[int, str]]()
        self._chains: dict[tuple[int, str], KeyChain] = {}

    def take(self, request: TraceRequest, round_number: int = 0) -> KeyChain:
        """Returns the keys of a request's prompt and answer."""
        request_id = request.request_id
        keys = self._chain(request_id, round_number)
        if self._heirs_taken[round_number, request_id] < self._heirs[request_id]:
            self._chains[round_number, request_id] = keys
        if base := self._lineages[request_id].base:
            self._heirs_taken[round_number, base] += 1
            if self._heirs_taken[round_number, base] == self._heirs[base]:
                self._chains.pop((round_number, base), None)
        return keys

    def forget(self, request: TraceRequest, round_number: int) -> None:
        """Frees the keys of a request whose session ends with it. Any that starts from it works them out again."""
        self._chains.pop((round_number, request.request_id), None)

    def _chain(self, request_id: str, round_number: int) -> KeyChain:
        # Rounds may be negative, and take turns with the others for a range of numbers.
        round_index = 2 * round_number if round_number >= 0 else 1 - 2 * round_number
        first_number = round_index * len(self._lineages)
        parts = [np.empty(0, np.int64)]
        owner: str | None = request_id
        end_block = self._lineages[request_id].end_block
        # From the prompt's end to its start, each request gives its own blocks and leaves the rest to its base.
        while owner is not None and end_block:
            if (round_number, owner) in self._chains:
                parts.append(self._chains[round_number, owner][:end_block])
                break
            lineage = self._lineages[owner]
            if lineage.shared_blocks < end_block:
                first_key = (first_number + lineage.number) << _PLACE_BITS
                parts.append(np.arange(first_key + lineage.shared_blocks, first_key + end_block))
                end_block = lineage.shared_blocks
            owner = lineage.base
        return np.concatenate(parts[::-1])
