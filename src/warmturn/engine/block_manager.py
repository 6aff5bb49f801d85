"""Block tables: which pages a request computes in, and which it shares through the cache."""

import numpy as np

from warmturn.engine.limits import STATES_PER_REQUEST, EngineLimits
from warmturn.engine.pages import NO_PAGES, PageIds
from warmturn.engine.prefix_cache import CacheListener, PrefixCache
from warmturn.engine.request import Phase, Request
from warmturn.engine.work import Fetch


class BlockManager:
    def __init__(self, limits: EngineLimits, listener: CacheListener | None) -> None:
        self.block_tokens = limits.block_tokens
        self.state_pages = limits.state_pages
        self.cache = PrefixCache(limits.page_count, listener, has_state=bool(limits.state_pages))

    def reusable_blocks(self, request: Request) -> int:
        """Blocks that need no computing if found. The last token is always computed, for its logits."""
        return min(len(request.keys), (request.known_tokens - 1) // self.block_tokens)

    def missing_pages(self, request: Request, tokens: int) -> int:
        return max(0, -(-tokens // self.block_tokens) - len(request.pages))

    def room_in_blocks(self, other_requests: int) -> int:
        """For a newcomer. The others need a page and a checkpoint in hand, or it would be preempted straight away."""
        states = (STATES_PER_REQUEST - 1 + other_requests) * self.state_pages
        return self.cache.available_pages - states - other_requests

    def reserve(self, request: Request, other_requests: int) -> bool:
        """Give a request its cached prefix and pages for the rest, or leave everything as it was."""
        keys = request.keys[: self.reusable_blocks(request)]
        request.pinned = self.cache.pin_usable(keys)
        if -(-request.known_tokens // self.block_tokens) - request.shared_blocks > self.room_in_blocks(other_requests):
            self.cache.unpin(request.pinned)
            request.pinned = None
            return False
        request.matched_blocks = self.cache.measure(keys)[0] if self.state_pages else request.shared_blocks
        request.pages = request.pinned.pages_from(0)
        request.computed_tokens = request.shared_blocks * self.block_tokens
        request.state = self.promised_state()
        return self.grow(request, request.known_tokens)

    def grow(self, request: Request, tokens: int) -> bool:
        if tokens > len(request.pages) * self.block_tokens:
            if (added := self.cache.allocate(self.missing_pages(request, tokens))) is None:
                return False
            request.pages = np.concatenate([request.pages, added])
        return True

    def new_state(self) -> PageIds | None:
        return self.cache.allocate(self.state_pages) if self.state_pages else NO_PAGES

    def promised_state(self) -> PageIds:
        """One of those that `reserve` has just made sure of."""
        pages = self.new_state()
        assert pages is not None
        return pages

    def accept(self, fetch: Fetch) -> int:
        """Take what has arrived, if it goes on from what the request has. Returns its tokens."""
        request, tokens = fetch.request, (fetch.arrived_blocks or 0) * self.block_tokens
        if not tokens or request.computed_tokens != fetch.first_block * self.block_tokens:
            self.cache.pool.free(fetch.state)
            return 0
        request.computed_tokens += tokens
        if self.state_pages:
            request.checkpoints[request.computed_tokens // self.block_tokens] = fetch.state, False
        self.publish(request)
        return tokens

    def catch_up(self, request: Request) -> None:
        """Skip the blocks that other requests have computed since this one was admitted."""
        end = self.reusable_blocks(request)
        if not self._may_share_more(request, end):
            return
        request.matched_blocks, usable = self.cache.measure(request.keys[:end])
        if usable * self.block_tokens > request.computed_tokens:
            self._adopt(request, usable)
            request.computed_tokens, request.is_state_current = usable * self.block_tokens, False

    def publish(self, request: Request) -> None:
        """Hand the request's computed full blocks and its checkpoints to the cache. The blocks stay pinned."""
        end = min(len(request.keys), request.computed_tokens // self.block_tokens)
        if self._may_share_more(request, end):
            self._adopt(request, end)
        assert request.pinned is not None
        first = request.shared_blocks
        if end > first:
            keys, pages, session = request.keys[first:end], request.pages[first:end], request.session
            request.pinned = self.cache.extend(request.pinned, keys, pages, session.session_id if session else None)
        for block, (pages, is_spare) in sorted(request.checkpoints.items()):
            self.cache.add_checkpoint(request.pinned, block, pages, is_spare)
        request.checkpoints.clear()

    def release(self, request: Request) -> None:
        assert request.pinned is not None
        self.cache.pool.free(request.pages[request.shared_blocks :])
        self.cache.pool.free(request.state)
        # One that will be admitted again says nothing yet of how long to keep its prefix.
        self.cache.unpin(request.pinned, request.retention if request.phase is Phase.FINISHED else None)
        request.pages, request.pinned, request.computed_tokens = NO_PAGES, None, 0
        request.state, request.is_state_current = NO_PAGES, False

    def _may_share_more(self, request: Request, block_count: int) -> bool:
        assert request.pinned is not None
        first = request.shared_blocks
        return block_count > first and request.keys.item(first) in request.pinned.children

    def _adopt(self, request: Request, block_count: int) -> None:
        """Swap the request's own pages for the cache's, wherever the cache has the same blocks."""
        assert request.pinned is not None
        first, match = request.shared_blocks, self.cache.pin_match(request.keys[:block_count])
        self.cache.pool.free(request.pages[first : match.end_block])
        request.pages[first : match.end_block] = match.pages_from(first)
        self.cache.unpin(request.pinned)
        request.pinned = match
