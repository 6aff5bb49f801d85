"""Block tables: which pages a request computes in, and which it shares through the cache."""

import numpy as np

from warmturn.engine.pages import NO_PAGES, PagePool
from warmturn.engine.prefix_cache import CacheListener, PrefixCache
from warmturn.engine.request import Phase, Request


class Memory:
    def __init__(self, page_count: int, block_tokens: int, listener: CacheListener | None) -> None:
        self.block_tokens = block_tokens
        self.pool = PagePool(page_count)
        self.cache = PrefixCache(self.pool, listener)

    @property
    def available_pages(self) -> int:
        return self.pool.free_count + self.cache.evictable_pages

    def reusable_blocks(self, request: Request) -> int:
        """Blocks that need no computing if found. The last token is always computed, for its logits."""
        return min(len(request.keys), (request.known_tokens - 1) // self.block_tokens)

    def missing_pages(self, request: Request, tokens: int) -> int:
        return max(0, -(-tokens // self.block_tokens) - len(request.pages))

    def reserve(self, request: Request, spare_pages: int) -> bool:
        """Give a request its cached prefix and pages for the rest, or leave everything as it was."""
        request.pinned = self.cache.pin_match(request.keys[: self.reusable_blocks(request)])
        request.pages = request.pinned.pages_from(0)
        if self.missing_pages(request, request.known_tokens) + spare_pages > self.available_pages:
            self.release(request)
            return False
        request.computed_tokens = request.shared_blocks * self.block_tokens
        return self.grow(request, request.known_tokens)

    def grow(self, request: Request, tokens: int) -> bool:
        """Evict until the free pages cover the demand. A hopeless demand evicts nothing."""
        count = self.missing_pages(request, tokens)
        if count > self.available_pages:
            return False
        if count:
            self.cache.evict(count - self.pool.free_count)
            request.pages = np.concatenate([request.pages, self.pool.allocate(count)])
        return True

    def catch_up(self, request: Request) -> None:
        """Skip the blocks that other requests have computed since this one was admitted."""
        self._adopt(request, self.reusable_blocks(request))
        request.computed_tokens = max(request.computed_tokens, request.shared_blocks * self.block_tokens)

    def publish(self, request: Request) -> None:
        """Hand the request's computed full blocks to the cache. They stay pinned."""
        end = min(len(request.keys), request.computed_tokens // self.block_tokens)
        self._adopt(request, end)
        first = request.shared_blocks
        if end > first:
            assert request.pinned is not None
            keys, pages, session = request.keys[first:end], request.pages[first:end], request.session
            request.pinned = self.cache.extend(request.pinned, keys, pages, session.session_id if session else None)

    def release(self, request: Request) -> None:
        assert request.pinned is not None
        self.pool.free(request.pages[request.shared_blocks :])
        # One that has not been admitted, or will be again, says nothing yet of how long to keep its prefix.
        self.cache.unpin(request.pinned, request.retention if request.phase is Phase.FINISHED else None)
        request.pages, request.pinned, request.computed_tokens = NO_PAGES, None, 0

    def _adopt(self, request: Request, block_count: int) -> None:
        """Swap the request's own pages for the cache's, wherever the cache has the same blocks."""
        assert request.pinned is not None
        first = request.shared_blocks
        if block_count <= first or request.keys[first].item() not in request.pinned.children:
            return
        match = self.cache.pin_match(request.keys[:block_count])
        self.pool.free(request.pages[first : match.end_block])
        request.pages[first : match.end_block] = match.pages_from(first)
        self.cache.unpin(request.pinned)
        request.pinned = match
