"""Where a hybrid model's recurrent state is kept for later requests.

A state cannot be rewound, and one is as large as a thousand tokens of KV. So there are few checkpoints, each on a
block boundary where a later prompt is likely to go on. One that finds no room is left out.
"""

from warmturn.engine.block_manager import BlockManager
from warmturn.engine.request import Request
from warmturn.engine.work import StatePages

# Prompts that differ first tend to do so just before their end, in a question or in a chat template's last marks.
_NEAR_END_TOKENS = 48
_SPARE_EVERY_TOKENS = 4096


def prefill_state(block_manager: BlockManager, request: Request, end_token: int) -> StatePages:
    block_tokens, spare_step = block_manager.block_tokens, max(1, _SPARE_EVERY_TOKENS // block_manager.block_tokens)
    passed = range(request.computed_tokens // block_tokens + 1, end_token // block_tokens + 1)
    near_end = (request.known_tokens - _NEAR_END_TOKENS) // block_tokens
    # The most useful first: where a reader or the next turn goes on, and where another prompt has been seen to differ.
    wanted = dict.fromkeys((block_manager.reusable_blocks(request), request.matched_blocks, near_end))
    spare = [block for block in passed[-passed.start % spare_step :: spare_step] if block not in wanted]
    for block in [*(block for block in wanted if block in passed), *spare]:
        may_take = block in wanted or block_manager.cache.pool.free_count >= block_manager.state_pages
        if may_take and (pages := block_manager.new_state()) is not None:
            request.checkpoints[block] = pages, block not in wanted
    taken = [(block * block_tokens, pages) for block, (pages, _) in sorted(request.checkpoints.items())]
    return StatePages(request.current_state, request.state, taken)


def decode_state(block_manager: BlockManager, request: Request, end_token: int) -> StatePages:
    """Nobody knows where an answer will end, so one checkpoint follows it from boundary to boundary."""
    taken, block = [], end_token // block_manager.block_tokens
    if block * block_manager.block_tokens > request.computed_tokens:
        pages = request.checkpoints.popitem()[1][0] if request.checkpoints else block_manager.new_state()
        if pages is not None:
            request.checkpoints[block] = pages, False
            taken.append((block * block_manager.block_tokens, pages))
    return StatePages(request.current_state, request.state, taken)
