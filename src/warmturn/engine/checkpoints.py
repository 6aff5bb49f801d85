"""Where a hybrid model's recurrent state is kept for later requests.

A state cannot be rewound, and one is as large as a thousand tokens of KV. So there are few checkpoints, each on a
block boundary where a later prompt is likely to go on. One that finds no room is left out.
"""

from warmturn.engine.memory import Memory
from warmturn.engine.request import Request
from warmturn.engine.work import StatePages

# Prompts that differ first tend to do so just before their end, in a question or in a chat template's last marks.
_NEAR_END_TOKENS = 48
_SPARE_EVERY_TOKENS = 4096


def prefill_state(memory: Memory, request: Request, end_token: int) -> StatePages:
    block_tokens, spare_step = memory.block_tokens, max(1, _SPARE_EVERY_TOKENS // memory.block_tokens)
    passed = range(request.computed_tokens // block_tokens + 1, end_token // block_tokens + 1)
    near_end = (request.known_tokens - _NEAR_END_TOKENS) // block_tokens
    # The most useful first: where a reader or the next turn goes on, and where another prompt has been seen to differ.
    wanted = dict.fromkeys((memory.reusable_blocks(request), request.matched_blocks, near_end))
    spare = [block for block in passed[-passed.start % spare_step :: spare_step] if block not in wanted]
    for block in [*(block for block in wanted if block in passed), *spare]:
        may_take = block in wanted or memory.cache.pool.free_count >= memory.state_pages
        if may_take and (pages := memory.new_state()) is not None:
            request.checkpoints[block] = pages, block not in wanted
    taken = [(block * block_tokens, pages) for block, (pages, _) in sorted(request.checkpoints.items())]
    return StatePages(request.current_state, request.state, taken)


def decode_state(memory: Memory, request: Request, end_token: int) -> StatePages:
    """Nobody knows where an answer will end, so one checkpoint follows it from boundary to boundary."""
    taken, block = [], end_token // memory.block_tokens
    if block * memory.block_tokens > request.computed_tokens:
        pages = request.checkpoints.popitem()[1][0] if request.checkpoints else memory.new_state()
        if pages is not None:
            request.checkpoints[block] = pages, False
            taken.append((block * memory.block_tokens, pages))
    return StatePages(request.current_state, request.state, taken)
