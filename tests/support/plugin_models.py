"""Kinds of model by their KV cache groups, for the stand-in for vLLM."""

from support.plugin import BLOCK, offered_tokens, step_until

from warmturn.transfer.vllm.groups import group_of

PROMPT = "abcdefgh"
SESSION = {"session": {"session_id": "s", "turn": 1}}
FULL = group_of(0, BLOCK)
STATE = group_of(1, BLOCK, window_tokens=BLOCK)
# For each kind of model: its groups, and the entries of each that vLLM keeps after that prompt.
MODELS = {
    "states": ([FULL, STATE, group_of(2, BLOCK, window_tokens=BLOCK)], [range(8), [7], [7]]),
    "a window": ([FULL, group_of(1, BLOCK, window_tokens=2 * BLOCK + 1)], [range(8), [5, 6, 7]]),
    "chunks": ([FULL, group_of(1, BLOCK, chunk_tokens=3 * BLOCK)], [range(8), [6, 7]]),
    "a chunk that has just ended": ([FULL, group_of(1, BLOCK, chunk_tokens=4 * BLOCK)], [range(8), []]),
    "blocks of two sizes": (
        [group_of(0, BLOCK, window_tokens=3 * BLOCK), group_of(1, 2 * BLOCK), group_of(2, BLOCK)],
        [[5, 6, 7], range(4), range(8)],
    ),
    "a draft group": ([FULL, group_of(1, 2 * BLOCK)], [range(8), range(4)]),
}


def tables_for(groups, kept, first_id):
    ids = iter(range(first_id, 64))
    return [
        [next(ids) if entry in entries else 0 for entry in range(len(PROMPT) * BLOCK // group.tokens)]
        for group, entries in zip(groups, kept, strict=True)
    ]


def load(reader, request, tables, *others, cached_tokens=0):
    reader.scheduler.note_arrival(request)
    tokens = offered_tokens(reader, request, *others, cached_tokens=cached_tokens)
    reader.scheduler.allocated(request.request_id, tables, tokens)
    step_until(lambda: request.request_id in reader.loaded, reader, *others)
    assert not reader.failed
    return tokens
