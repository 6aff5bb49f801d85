"""Where a hybrid model's recurrent state is kept for later requests.

A state cannot be rewound, and one is as large as a thousand tokens of KV. So there are few checkpoints, each on a
block boundary where a later prompt is likely to go on. One that finds no room is left out.
"""

from warmturn.engine.block_manager import BlockManager
from warmturn.engine.request import NewCheckpoint, Request
from warmturn.engine.work import StatePages

# Prompts that differ first tend to do so just before their end, in a question or in a chat template's last marks.
_NEAR_END_TOKENS = 48
_SPARE_EVERY_TOKENS = 4096


def prefill_state(block_manager: BlockManager, request: Request, end_token: int) -> StatePages:
    """Sets pages aside for the checkpoints that a prefill chunk passes."""
    block_tokens = block_manager.block_tokens
    passed_blocks = range(request.computed_tokens // block_tokens + 1, end_token // block_tokens + 1)
    # The most useful come first, since there may be no room for all.
    wanted_blocks = (
        # A reader goes on from here, or the next turn.
        block_manager.reusable_blocks(request),
        # Another prompt has been seen to differ here.
        request.matched_blocks,
        (request.known_tokens - _NEAR_END_TOKENS) // block_tokens,
    )
    for block in dict.fromkeys(wanted_blocks):
        if block in passed_blocks and (pages := block_manager.new_state()) is not None:
            request.checkpoints[block] = NewCheckpoint(pages)

    # Spare ones, at even distances, serve a history that is rewritten. They take only free pages, so evict nothing.
    distance = max(1, _SPARE_EVERY_TOKENS // block_tokens)
    for block in passed_blocks[-passed_blocks.start % distance :: distance]:
        if block in wanted_blocks or block_manager.cache.pool.free_count < block_manager.state_pages:
            continue
        if (pages := block_manager.new_state()) is not None:
            request.checkpoints[block] = NewCheckpoint(pages, is_spare=True)

    written = [(block * block_tokens, request.checkpoints[block].pages) for block in sorted(request.checkpoints)]
    return StatePages(before=request.current_state, after=request.state, checkpoints=written)


def decode_state(block_manager: BlockManager, request: Request, end_token: int) -> StatePages:
    """Nobody knows where an answer will end, so one checkpoint follows it from boundary to boundary."""
    block = end_token // block_manager.block_tokens
    boundary_token = block * block_manager.block_tokens
    written = []
    if boundary_token > request.computed_tokens:
        # The checkpoint at the boundary before is written over.
        earlier = request.checkpoints.popitem()[1] if request.checkpoints else None
        pages = earlier.pages if earlier else block_manager.new_state()
        if pages is not None:
            request.checkpoints[block] = NewCheckpoint(pages)
            written.append((boundary_token, pages))
    return StatePages(request.current_state, request.state, written)
