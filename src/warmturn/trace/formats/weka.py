"""Claude Code sessions as WEKA's kv-cache-tester and SemiAnalysis's AgentX publish them: a JSON object for each.

Block ids restart in every session, unless their scope is global, and sessions share no clock. A sub-agent's times count
from its own start in WEKA's files, and from the session's in AgentX's.
"""

from collections import defaultdict
from collections.abc import Iterator, Sequence
from heapq import heappop, heappush
from itertools import pairwise
from typing import Literal

import msgspec

from warmturn.common.chains import chain_of_ids
from warmturn.common.lines import USUAL_LIMIT, Lines
from warmturn.trace.calls import Call, in_arrival_order, link
from warmturn.trace.model import BlockTokens, Origin, Seconds, Tokens, Trace, TraceRequest

# The main agent's times are whole seconds.
_ROUNDING_S = 1.5

_decode_ids = msgspec.json.Decoder(list[int] | None, strict=False).decode


class _Entry(msgspec.Struct):
    """A model call, or a sub-agent with calls of its own."""

    t: Seconds
    input_length: Tokens | None = msgspec.field(default=None, name="in")
    output_length: Tokens | None = msgspec.field(default=None, name="out")
    hash_ids: msgspec.Raw = msgspec.Raw(b"null")
    api_time: Seconds | None = None
    think_time: Seconds | None = None
    requests: "list[_Entry] | None" = None


class _WekaSession(msgspec.Struct):
    requests: list[_Entry]
    block_size: BlockTokens
    hash_id_scope: Literal["local", "global"] | None = None


class Sessions:
    """Collects the sessions of any number of files."""

    def __init__(self) -> None:
        self._requests: list[TraceRequest] = []
        self._names: set[str] = set()
        # By block size, the first call with each key, among the sessions whose ids are global.
        self._first_users: defaultdict[int, dict[int, Call]] = defaultdict(dict)

    def read(self, lines: Lines, name: str) -> None:
        for number, session in enumerate(lines.rows(_WekaSession), 1):
            self._add(session, f"{name}-{number}" if number > 1 else name)

    def trace(self) -> Trace:
        origin = Origin("Claude Code", "blocks")
        return Trace(self._requests, has_common_clock=False, prefers_think_time=True, origin=origin)

    def _add(self, session: _WekaSession, name: str) -> None:
        if name in self._names:
            raise ValueError(f"another file is the session {name} too: remove one")
        self._names.add(name)
        reader = _SessionReader(session.block_size, _has_own_clocks(session.requests))
        calls = in_arrival_order(reader.calls(session.requests, name, 0.0, None, "$"))
        if session.hash_id_scope != "global":
            self._requests += _link_alone(calls)
            return
        _chain_ids(calls)
        self._requests += link(calls, first_users=self._first_users[session.block_size])
        for call in calls:
            call.keys = None


def _link_alone(calls: list[Call]) -> list[TraceRequest]:
    requests = link(calls)
    if _match_along_whole_paths(calls, requests):
        return requests
    # Each id stands for one block alone. Chaining every session's would take longer than reading it.
    _chain_ids(calls)
    return link(calls)


def _chain_ids(calls: list[Call]) -> None:
    for call in calls:
        call.keys = chain_of_ids(_ids_of(call))


def _match_along_whole_paths(calls: Sequence[Call], requests: Sequence[TraceRequest]) -> bool:
    by_id = {call.request_id: call for call in calls}
    for call, request in zip(calls, requests, strict=True):
        shared_blocks = int(request.shared_tokens // call.block_tokens)
        owner = by_id[request.shares_with] if request.shares_with else call
        if _ids_of(call)[:shared_blocks] != _ids_of(owner)[:shared_blocks]:
            return False
    return True


def _ids_of(call: Call) -> list[int]:
    assert isinstance(call.keys, list)
    return call.keys


def _has_own_clocks(entries: list[_Entry]) -> bool:
    """Says whether sub-agents count time from their own starts. One whose first call precedes its start must."""
    starts = list(_sub_agent_starts(entries))
    from_own = [first_s < start_s - _ROUNDING_S or first_s < start_s / 2 for start_s, first_s in starts]
    from_session = [start_s > 2 * _ROUNDING_S and abs(first_s - start_s) <= _ROUNDING_S for start_s, first_s in starts]
    if any(from_own) and any(from_session):
        raise ValueError("some sub-agents count `t` from their own start and others from the session's: use one clock")
    return any(from_own)


def _sub_agent_starts(entries: list[_Entry]) -> Iterator[tuple[float, float]]:
    """Yields the time of each sub-agent's entry, and that of its first call."""
    for entry in entries:
        if entry.requests:
            yield entry.t, min(inner.t for inner in entry.requests)
            yield from _sub_agent_starts(entry.requests)


class _SessionReader:
    def __init__(self, block_tokens: int, has_own_clocks: bool) -> None:
        self._block_tokens = block_tokens
        self._has_own_clocks = has_own_clocks

    def calls(
        self, entries: list[_Entry], session_id: str, origin_s: float, parent: Call | None, where: str
    ) -> Iterator[Call]:
        """Yields the calls of one agent and its sub-agents. The entries' times count from `origin_s`."""
        own: list[Call] = []
        agent_count = 0
        for index, entry in sorted(enumerate(entries), key=lambda numbered: numbered[1].t):
            at = f"{where}.requests[{index}]"
            after = own[-1] if own else parent
            # Never before its predecessor, so that sorting by time keeps cause before effect.
            arrival_s = max(origin_s + entry.t, after.arrival_s if after else 0)
            if entry.requests is not None:
                agent_count += 1
                inner_origin_s = arrival_s if self._has_own_clocks else origin_s
                yield from self.calls(entry.requests, f"{session_id}/agent-{agent_count}", inner_origin_s, after, at)
                continue
            if entry.input_length is None or entry.output_length is None:
                field = "in" if entry.input_length is None else "out"
                raise ValueError(f"Object missing required field `{field}` - at `{at}`")
            call = Call(
                request_id=f"{session_id}#{len(own) + 1}",
                session_id=session_id,
                arrival_s=arrival_s,
                input_length=entry.input_length,
                output_length=entry.output_length,
                after=after,
                keys=self._full_blocks(entry.hash_ids, entry.input_length, at),
                block_tokens=self._block_tokens,
                duration_s=entry.api_time,
                # A sub-agent's first `think_time` is 0, whenever it started.
                think_s=entry.think_time if own else None,
            )
            own.append(call)
            yield call
        if any(later.arrival_s < _surely_running_until_s(earlier) for earlier, later in pairwise(own)):
            _untangle(own, parent)

    def _full_blocks(self, encoded: msgspec.Raw, tokens: int, at: str) -> list[int]:
        USUAL_LIMIT.check_size(len(encoded))
        try:
            ids: list[int] | None = _decode_ids(encoded)
        except msgspec.ValidationError as error:
            raise ValueError(f"`hash_ids` is not a list of integers - at `{at}`") from error
        block_count = tokens // self._block_tokens
        ids = ids or []
        if not 0 <= len(ids) - block_count <= 1:
            raise ValueError(
                f"`hash_ids` does not have one id for each {self._block_tokens} tokens of `in` - at `{at}`"
            )
        del ids[block_count:]
        return ids


def _surely_running_until_s(call: Call) -> float:
    return call.arrival_s + (call.duration_s or 0) - _ROUNDING_S


def _untangle(calls: list[Call], parent: Call | None) -> None:
    """Agents that ran side by side without entries of their own are interleaved in one list.

    A call waits for the finished one whose prompt it extends furthest, or else for the latest to finish.
    """
    running: list[tuple[float, int]] = []
    ending_in: dict[int, Call] = {}
    latest = parent
    for index, call in enumerate(calls):
        while running and running[0][0] <= call.arrival_s:
            _, finished_index = heappop(running)
            latest = calls[finished_index]
            ending_in.update(dict.fromkeys(_ids_of(latest)[-1:], latest))
        extended = next((ending_in[key] for key in reversed(_ids_of(call)) if key in ending_in), latest)
        if extended is not call.after:
            call.after = extended
            # The recorded one counts from the entry above.
            call.think_s = None
        heappush(running, (max(_surely_running_until_s(call), call.arrival_s), index))
