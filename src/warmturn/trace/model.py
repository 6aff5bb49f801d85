"""A workload: requests with times, lengths and sharing, and no text.

Sharing is two numbers a request: its prompt starts with the first `shared_tokens` of an earlier request's
prompt, and the rest is new. That describes the whole prefix tree in constant space, at any block size, and it
survives scaling.
"""

from array import array
from collections import defaultdict
from collections.abc import Mapping
from dataclasses import dataclass, field
from typing import Annotated, Literal

import numpy as np
from msgspec import Meta, Struct

# Ten times the longest prompt in any public trace.
MAX_REQUEST_TOKENS = 10**7
# Room for Unix time.
MAX_SECONDS = 1e10
NO_INDEX = -1

Tokens = Annotated[int, Meta(ge=0, le=MAX_REQUEST_TOKENS)]
BlockTokens = Annotated[int, Meta(ge=1, le=2**20)]
Seconds = Annotated[float, Meta(ge=0, le=MAX_SECONDS)]
Identifier = Annotated[str, Meta(min_length=1, max_length=1024)]
# How a trace knows its sharing: to the token, from ids of full blocks, from how its sessions' prompts grow, from a
# provider's cache counter, or not at all.
Sharing = Literal["exact", "blocks", "inferred", "counted", "unknown"]


class TraceRequest(Struct, frozen=True, kw_only=True, omit_defaults=True, forbid_unknown_fields=True, gc=False):
    request_id: Identifier
    session_id: Identifier
    # From 1.
    turn: Annotated[int, Meta(ge=1)]
    arrival_s: Seconds
    input_length: Annotated[int, Meta(ge=1, le=MAX_REQUEST_TOKENS)]
    output_length: Tokens
    # The request that must be answered first: the turn before, or the one that started this sub-agent.
    after: Identifier | None = None
    # The pause between that answer and this request.
    think_s: Seconds | None = None
    # The prompt goes on from the whole prompt of `after`, and so carries its answer.
    continues: bool = False
    # The first request that had the last of the shared tokens.
    shares_with: Identifier | None = None
    shared_tokens: Tokens = 0
    # What the server behind the trace reported.
    cached_tokens: Tokens | None = None

    def carries_answer_of(self, before: "TraceRequest") -> bool:
        """A prompt that shares more than its predecessor's has that answer through the request that it shares with."""
        return self.continues and self.shared_tokens <= before.input_length < self.input_length


class Origin(Struct, frozen=True):
    """Where a trace came from, and so how far its figures can be trusted."""

    format: str = "warmturn"
    sharing: Sharing = "exact"
    sessions: Literal["recorded", "inferred", "unknown"] = "recorded"
    has_estimated_lengths: bool = False
    # Requests that name a previous turn which the file lacks. Each starts a session.
    missing_parents: int = 0
    # Rows that are no turn: failed, retried or duplicated requests, and calls that generate nothing.
    skipped_rows: int = 0


@dataclass(frozen=True)
class Trace:
    # A request comes after those that it names.
    requests: list[TraceRequest]
    # False where each session's times count from its own start.
    has_common_clock: bool
    # Whether a replay follows the recorded pauses, unless told to follow the recorded times.
    prefers_think_time: bool
    origin: Origin = field(default_factory=Origin)
    # In a steady load, the requests at which sessions that began before it join, each with its family's top session.
    under_way: Mapping[str, str] = field(default_factory=dict)

    def families(self) -> list[list[TraceRequest]]:
        """Returns each session together with its sub-agents: what a sample takes whole or not at all."""
        root_of: dict[str, str] = {}
        families: defaultdict[str, list[TraceRequest]] = defaultdict(list)
        for request in self.requests:
            name = request.request_id
            root_of[name] = root_of[request.after] if request.after else self.under_way.get(name, request.session_id)
            families[root_of[name]].append(request)
        return list(families.values())

    def session_count(self) -> int:
        return len({request.session_id for request in self.requests})

    def indices_of(self, link: Literal["after", "shares_with"]) -> "array[int]":
        """Returns for each request the index of the one that it names. That takes far less room than a dict."""
        hashes = np.fromiter((hash(request.request_id) for request in self.requests), np.int64)
        named = np.fromiter((hash(getattr(request, link)) for request in self.requests), np.int64)
        order = np.argsort(hashes)
        found = order[np.searchsorted(hashes, named, sorter=order).clip(max=len(order) - 1)]
        return array("q", np.where(hashes[found] == named, found, NO_INDEX).tobytes())

    def follow_ups(self) -> list[tuple[TraceRequest, TraceRequest]]:
        """Returns each pair of consecutive turns in one session, the earlier first."""
        by_id = {request.request_id: request for request in self.requests}
        steps = ((by_id[request.after], request) for request in self.requests if request.after)
        return [(before, request) for before, request in steps if before.session_id == request.session_id]

    def reusable_tokens(self) -> dict[str, int]:
        """Returns for each request what an unbounded cache that keeps answers too would already have."""
        by_id = {request.request_id: request for request in self.requests}
        reusable = {}
        for request in self.requests:
            carried = 0
            if request.continues and request.after:
                carried = by_id[request.after].input_length + by_id[request.after].output_length
            reusable[request.request_id] = min(max(request.shared_tokens, carried), request.input_length)
        return reusable
