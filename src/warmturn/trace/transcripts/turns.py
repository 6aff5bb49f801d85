"""The turns of any client's files, and the trace that they make.

Files come in any order, and a fork or a backup repeats turns of another file. So all turns are kept until the end,
as rows of numbers with hashes for names: a million take 50 MB.
"""

import struct
from array import array
from bisect import bisect_right
from collections import defaultdict
from dataclasses import dataclass

import numpy as np
from numpy.typing import NDArray
from xxhash import xxh3_64_intdigest

from warmturn.common.chains import scramble
from warmturn.trace.calls import Call, request_of
from warmturn.trace.model import MAX_REQUEST_TOKENS, MAX_SECONDS, NO_INDEX, Origin, Trace, TraceRequest

_ROW = np.dtype(
    [
        ("key", "<u8"),
        ("before_key", "<u8"),
        ("sent_s", "<f8"),
        ("answered_s", "<f8"),
        ("thread", "<u4"),
        ("input_length", "<u4"),
        ("output_length", "<u4"),
        ("cached_tokens", "<u4"),
        ("starts_afresh", "?"),
        ("is_copy", "?"),
    ]
)
# It packs the same fields, far quicker than numpy makes a row.
_pack_row = struct.Struct("<QQddIIII??").pack


def key_of(*names: object) -> int:
    return xxh3_64_intdigest(ascii(names).encode())


@dataclass(slots=True, eq=False)
class Thread:
    """One agent's conversation, which becomes a session."""

    client: str
    key: int
    number: int
    # Of two threads that have the same turn, the older one made it.
    opened_s: float = MAX_SECONDS
    # The thread that started it, or that it was forked from.
    parent: "Thread | None" = None
    # It starts with its parent's history.
    is_fork: bool = False
    # Its turns' keys are told apart only from those of its forks, and of what it was forked from.
    has_local_keys: bool = False


@dataclass(slots=True, kw_only=True, eq=False)
class TranscriptTurn:
    # The same in every copy of the turn.
    key: int = 0
    # The key of the turn that the prompt goes on from.
    before_key: int = 0
    thread: Thread
    sent_s: float
    answered_s: float
    input_length: int
    output_length: int
    cached_tokens: int
    # The history was replaced by a summary.
    starts_afresh: bool = False
    # The file says that another thread made it.
    is_copy: bool = False


class Turns:
    def __init__(self) -> None:
        # Requests that failed or were interrupted, and lines that are torn.
        self.skipped_rows = 0
        self._threads: dict[int, Thread] = {}
        self._rows = bytearray()

    def thread(self, client: str, *names: object) -> Thread:
        key = key_of(client, *names)
        if key not in self._threads:
            self._threads[key] = Thread(client, key, len(self._threads))
        return self._threads[key]

    def add(self, turn: TranscriptTurn) -> None:
        if max(turn.input_length, turn.output_length) > MAX_REQUEST_TOKENS:
            raise ValueError(f"a request is over the limit of {MAX_REQUEST_TOKENS} tokens")
        if not 0 <= turn.sent_s <= MAX_SECONDS:
            raise ValueError("a request's time is before 1970, or centuries from now")
        self._rows += _pack_row(
            turn.key,
            turn.before_key,
            turn.sent_s,
            max(turn.answered_s, turn.sent_s),
            turn.thread.number,
            turn.input_length,
            turn.output_length,
            min(turn.cached_tokens, turn.input_length),
            turn.starts_afresh,
            turn.is_copy,
        )

    def trace(self) -> Trace:
        """Returns the trace, and empties this store."""
        threads = list(self._threads.values())
        rows = np.frombuffer(self._rows, _ROW)
        self._rows = bytearray()
        copy_count = len(rows)
        rows = _originals(rows, threads)
        copy_count -= len(rows)
        rows = rows[np.lexsort((rows["key"], rows["answered_s"], rows["sent_s"]))]
        clients = sorted({threads[number].client for number in np.unique(rows["thread"])})
        name = " and ".join(clients) + " sessions"
        origin = Origin(name, "inferred", skipped_rows=self.skipped_rows + copy_count)
        requests = _Linker(rows, threads).requests() if len(rows) else []
        return Trace(requests, has_common_clock=True, prefers_think_time=True, origin=origin)


def _originals(rows: NDArray[np.void], threads: list[Thread]) -> NDArray[np.void]:
    """Keeps one row for each key: that of the thread which made the turn, from its most complete file."""
    salts = np.array([_first_of_forks(thread).key if thread.has_local_keys else 0 for thread in threads], np.uint64)
    for field in ("key", "before_key"):
        rows[field] = scramble(rows[field] + salts[rows["thread"]])
    by_age = sorted(threads, key=lambda thread: (thread.opened_s, thread.key))
    ranks = np.argsort([thread.number for thread in by_age])
    # The last of these sorts first. `~` puts the longest answer before the others.
    order = np.lexsort((rows["sent_s"], ~rows["output_length"], ranks[rows["thread"]], rows["is_copy"], rows["key"]))
    _, firsts = np.unique(rows["key"][order], return_index=True)
    return rows[order[firsts]]


def _first_of_forks(thread: Thread) -> Thread:
    passed = {thread}
    while thread.is_fork and thread.parent and thread.parent not in passed:
        thread = thread.parent
        passed.add(thread)
    return thread


def _index_of(request_id: str) -> int:
    return int(request_id) - 1


class _Linker:
    """Takes the turns in order of arrival. Sessions and requests get numbers, so that a trace names nothing."""

    def __init__(self, rows: NDArray[np.void], threads: list[Thread]) -> None:
        self._rows = rows
        self._threads = threads
        self._requests: list[TraceRequest] = []
        self._session_ids: dict[Thread, str] = {}
        self._top_session_count = 0
        self._child_counts: defaultdict[str, int] = defaultdict(int)
        self._indices: defaultdict[Thread | None, array[int]] = defaultdict(lambda: array("I"))
        # The latest first turn of each client's main agents, and of its sub-agents.
        self._openings: dict[tuple[str, bool], int] = {}

    def requests(self) -> list[TraceRequest]:
        first_s = float(self._rows["sent_s"][0])
        # Equal counts become one object, which saves a third of a request's room.
        counts: dict[int, int] = {}
        for index, named in enumerate(self._named_turns_before().data):
            _, _, sent_s, _, number, input_length, output_length, cached_tokens, is_afresh, _ = self._rows.item(index)
            thread = self._threads[number]
            call = Call(
                request_id=str(index + 1),
                arrival_s=round(sent_s - first_s, 3),
                input_length=counts.setdefault(input_length, input_length),
                output_length=counts.setdefault(output_length, output_length),
                cached_tokens=counts.setdefault(cached_tokens, cached_tokens),
                starts_afresh=bool(is_afresh),
            )
            own = self._indices[thread]
            if NO_INDEX < named < index:
                before = named
            elif own:
                before = own[-1]
            else:
                before = NO_INDEX
            self._requests.append(self._request(call, index, thread, before))
            own.append(index)
        return self._requests

    def _named_turns_before(self) -> NDArray[np.intp]:
        order = np.argsort(self._rows["key"])
        places = np.searchsorted(self._rows["key"], self._rows["before_key"], sorter=order)
        found = order[np.minimum(places, len(order) - 1)]
        return np.where(self._rows["key"][found] == self._rows["before_key"], found, NO_INDEX)

    def _request(self, call: Call, index: int, thread: Thread, before: int) -> TraceRequest:
        has_history = before != NO_INDEX or thread.is_fork
        after = before if before != NO_INDEX else self._starter_of(thread)
        call.after = self._call(after) if after != NO_INDEX else None
        call.session_id = self._session_id(thread, call.after)
        if call.after and has_history:
            owner = self._before_summary(after) if call.starts_afresh else call.after
            return request_of(call, owner, call.tokens_kept_of(owner))
        kind = (thread.client, thread.parent is None)
        opening = self._openings.get(kind)
        self._openings[kind] = index
        sharer, shared_tokens = self._opening_shared(opening, call.cached_tokens or 0)
        return request_of(call, sharer, shared_tokens)

    def _starter_of(self, thread: Thread) -> int:
        """Returns the parent's last turn before the thread was opened."""
        indices = self._indices[thread.parent]
        count = bisect_right(indices, thread.opened_s, key=self._rows["sent_s"].item)
        return indices[max(count - 1, 0)] if indices else NO_INDEX

    def _before_summary(self, index: int) -> Call:
        """The turn before a compacted one may have asked for the summary, with none of the usual instructions."""
        request = self._requests[index]
        has_other_start = request.turn > 1 and not request.shared_tokens
        return self._call(_index_of(request.after) if has_other_start and request.after else index)

    def _opening_shared(self, opening: int | None, cached_tokens: int) -> tuple[Call | None, int]:
        """What the provider had cached of a first prompt is the instructions and tools of an earlier one."""
        if opening is None:
            return None, 0
        owner = self._requests[opening]
        tokens = min(cached_tokens, owner.input_length)
        while tokens and owner.shares_with and owner.shared_tokens >= tokens:
            owner = self._requests[_index_of(owner.shares_with)]
        return self._call(_index_of(owner.request_id)), tokens

    def _call(self, index: int) -> Call:
        request = self._requests[index]
        _, _, sent_s, answered_s, *_ = self._rows.item(index)
        return Call(
            request_id=request.request_id,
            session_id=request.session_id,
            turn=request.turn,
            arrival_s=request.arrival_s,
            duration_s=round(answered_s - sent_s, 3),
            input_length=request.input_length,
            output_length=request.output_length,
        )

    def _session_id(self, thread: Thread, after: Call | None) -> str:
        if thread in self._session_ids:
            return self._session_ids[thread]
        if after and after.session_id:
            top_session = after.session_id.partition("/")[0]
            self._child_counts[top_session] += 1
            name = f"{top_session}/agent-{self._child_counts[top_session]}"
        else:
            self._top_session_count += 1
            name = f"session-{self._top_session_count}"
        self._session_ids[thread] = name
        return name
