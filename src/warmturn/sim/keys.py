"""Block keys for a trace's requests, with the sharing that a replay's prompts would have.

A request's tokens are a prefix of an earlier one's and then its own, which include its answer. A block's key says
whose own tokens it ends in, and where it is.
"""

from collections import Counter

import numpy as np

from warmturn.common.chains import KeyChain
from warmturn.trace.model import Request, Trace

_PLACE_BITS = 26


class TraceKeys:
    """Each request is taken or passed over once. A chain is kept only while a later one needs it."""

    def __init__(self, trace: Trace, block_tokens: int) -> None:
        self._block_tokens = block_tokens
        self._origins: dict[str, tuple[str | None, int, int, int]] = {}
        by_id = {request.request_id: request for request in trace.requests}
        for number, request in enumerate(trace.requests):
            base, shared_tokens = request.shares_with, request.shared_tokens
            before = by_id[request.after] if request.continues and request.after else None
            if before and request.carries_answer_of(before):
                base, shared_tokens = (
                    request.after,
                    min(before.input_length + before.output_length, request.input_length),
                )
            end = (request.input_length + request.output_length) // block_tokens
            self._origins[request.request_id] = base, shared_tokens // block_tokens, end, number << _PLACE_BITS
        self._users = Counter(base for base, _, _, _ in self._origins.values()) + Counter(self._origins.keys())
        self._chains: dict[str | None, KeyChain] = {None: np.empty(0, np.int64)}

    def take(self, request: Request) -> KeyChain:
        """Of its prompt and its answer."""
        missing, name = list[str](), request.request_id
        while name not in self._chains:
            missing.append(name)
            name = self._origins[name][0]  # type: ignore[assignment]
        for name in reversed(missing):
            base, shared, end, first_key = self._origins[name]
            self._chains[name] = np.concatenate(
                [self._chains[base][:shared], np.arange(first_key + shared, first_key + end)]
            )
            self._release(base)
        keys = self._chains[request.request_id]
        self._release(request.request_id)
        return keys

    def _release(self, name: str | None) -> None:
        self._users[name] -= 1
        if name is not None and not self._users[name]:
            del self._chains[name]
