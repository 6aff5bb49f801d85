"""Alibaba's Qwen-Bailian traces: seconds, blocks of 16 tokens, and a link from each request to its parent."""

from warmturn.common.lines import Lines
from warmturn.trace.calls import Call, in_arrival_order, link
from warmturn.trace.formats.block_ids import BlockCalls, BlockRow
from warmturn.trace.model import Identifier, Origin, Seconds, Trace

_BLOCK_TOKENS = 16
_NO_PARENT = ("-1", "None")


class _BailianRow(BlockRow, kw_only=True):
    # Despite its name, it is the id of this request.
    chat_id: int | Identifier
    timestamp: Seconds
    parent_chat_id: int | Identifier | None = None


def read(lines: Lines) -> Trace:
    collected = BlockCalls(_BLOCK_TOKENS)
    parent_ids: dict[str, str] = {}
    for row in lines.rows(_BailianRow):
        request_id = str(row.chat_id)
        if request_id in parent_ids:
            raise ValueError(f"`chat_id` {row.chat_id!r} is used twice; each request has its own")
        parent_ids[request_id] = str(row.parent_chat_id)
        collected.add(row, request_id, row.timestamp)
    calls, sharing = collected.finish()
    calls = _parents_first(in_arrival_order(calls), parent_ids)
    orphans = sum(call.after is None and parent_ids[call.request_id] not in _NO_PARENT for call in calls)
    origin = Origin("Bailian", sharing, missing_parents=orphans)
    return Trace(link(calls), has_common_clock=True, prefers_think_time=False, origin=origin)


def _parents_first(calls: list[Call], parent_ids: dict[str, str]) -> list[Call]:
    """Link each call to its parent, which may stand later in the file. One link of a loop is left out."""
    by_id = {call.request_id: call for call in calls}
    placed: dict[str, Call] = {}
    for call in calls:
        unplaced: dict[str, Call] = {}
        request_id = call.request_id
        while request_id in by_id and request_id not in placed and request_id not in unplaced:
            unplaced[request_id] = by_id[request_id]
            request_id = parent_ids[request_id]
        for ancestor in reversed(unplaced.values()):
            ancestor.after = placed.get(parent_ids[ancestor.request_id])
            placed[ancestor.request_id] = ancestor
    return list(placed.values())
