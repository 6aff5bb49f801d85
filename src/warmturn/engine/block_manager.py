"""The block manager: which pages a request computes in, and which it shares through the prefix cache."""

import numpy as np

from warmturn.engine.limits import STATES_PER_REQUEST, EngineLimits
from warmturn.engine.pages import NO_PAGES, PageIds
from warmturn.engine.prefix_cache import CacheListener, PrefixCache
from warmturn.engine.request import NewCheckpoint, Phase, Request
from warmturn.engine.work import Fetch


class BlockManager:
    def __init__(self, limits: EngineLimits, listener: CacheListener | None) -> None:
        self.block_tokens = limits.block_tokens
        self.state_pages = limits.state_pages
        self.cache = PrefixCache(limits.page_count, listener, has_state=bool(limits.state_pages))

    def reusable_blocks(self, request: Request) -> int:
        """Returns how many blocks need no computing if found. The last token is always computed, for its logits."""
        return min(len(request.keys), (request.known_tokens - 1) // self.block_tokens)

    def missing_pages(self, request: Request, tokens: int) -> int:
        needed_pages = (tokens + self.block_tokens - 1) // self.block_tokens
        return max(0, needed_pages - len(request.pages))

    def headroom_pages(self, other_requests: int) -> int:
        """Returns the pages that a new request's blocks must leave available.

        They are for its own states, and for a page and a checkpoint for each other request. Without those it would be
        preempted at once.
        """
        states = STATES_PER_REQUEST - 1 + other_requests
        return states * self.state_pages + other_requests

    def room_in_blocks(self, other_requests: int) -> int:
        """Returns how many uncached blocks a new request may have."""
        return self.cache.available_pages - self.headroom_pages(other_requests)

    def allocate(self, request: Request, other_requests: int) -> bool:
        """Gives a request its cached prefix and pages for the rest. If there is no room, it gets nothing."""
        keys = request.keys[: self.reusable_blocks(request)]
        # The hit is pinned first, or its own pages would count as room.
        hit = self.cache.pin_usable(keys)
        if self.missing_pages(request, request.known_tokens) - hit.end_block > self.room_in_blocks(other_requests):
            self.cache.unpin(hit)
            return False
        request.last_node = hit
        request.matched_blocks = self.cache.matched_blocks(keys) if self.state_pages else hit.end_block
        request.pages = hit.pages_from(0)
        request.computed_tokens = hit.end_block * self.block_tokens
        request.state = self.promised_state()
        return self.grow(request, request.known_tokens)

    def grow(self, request: Request, tokens: int) -> bool:
        """Lengthens a request's block table to hold so many tokens. Returns False if the pages cannot be found."""
        if tokens <= len(request.pages) * self.block_tokens:
            return True
        added = self.cache.allocate(self.missing_pages(request, tokens))
        if added is None:
            return False
        request.pages = np.concatenate([request.pages, added])
        return True

    def free(self, request: Request) -> None:
        """Frees the pages that are the request's own, and unpins those that are the cache's."""
        assert request.last_node is not None
        self.cache.pool.free(request.pages[request.shared_blocks :])
        self.cache.pool.free(request.state)
        # One that will be admitted again says nothing yet of how long to keep its prefix.
        retention = request.retention if request.phase is Phase.FINISHED else None
        self.cache.unpin(request.last_node, retention)
        request.last_node = None
        request.pages = NO_PAGES
        request.computed_tokens = 0
        request.state = NO_PAGES
        request.is_state_current = False

    def new_state(self) -> PageIds | None:
        return self.cache.allocate(self.state_pages) if self.state_pages else NO_PAGES

    def promised_state(self) -> PageIds:
        """Returns the pages of one of the states that `allocate` has just left room for."""
        pages = self.new_state()
        assert pages is not None
        return pages

    def accept(self, fetch: Fetch) -> int:
        """Counts what has arrived as computed, and returns its tokens."""
        request = fetch.request
        tokens = (fetch.arrived_blocks or 0) * self.block_tokens
        # If the fetch before it failed, there is a gap, and these blocks are of no use.
        follows_on = request.computed_tokens == fetch.first_block * self.block_tokens
        if not (tokens and follows_on):
            self.cache.pool.free(fetch.state)
            return 0
        request.computed_tokens += tokens
        if self.state_pages:
            request.checkpoints[request.computed_tokens // self.block_tokens] = NewCheckpoint(fetch.state)
        self.cache_blocks(request)
        return tokens

    def catch_up(self, request: Request) -> None:
        """Skips the blocks that other requests have computed since this one was admitted."""
        end_block = self.reusable_blocks(request)
        if not self._may_share_more(request, end_block):
            return
        request.matched_blocks, usable_blocks = self.cache.match_lengths(request.keys[:end_block])
        if usable_blocks * self.block_tokens > request.computed_tokens:
            self._share_cached_pages(request, usable_blocks)
            request.computed_tokens = usable_blocks * self.block_tokens
            request.is_state_current = False

    def cache_blocks(self, request: Request) -> None:
        """Hands the request's computed full blocks and its checkpoints to the cache. The blocks stay pinned."""
        end_block = min(len(request.keys), request.computed_tokens // self.block_tokens)
        if self._may_share_more(request, end_block):
            self._share_cached_pages(request, end_block)
        assert request.last_node is not None
        first_block = request.shared_blocks
        if end_block > first_block:
            keys = request.keys[first_block:end_block]
            pages = request.pages[first_block:end_block]
            session_id = request.session.session_id if request.session else None
            request.last_node = self.cache.extend(request.last_node, keys, pages, session_id)
        for block, checkpoint in sorted(request.checkpoints.items()):
            self.cache.add_checkpoint(request.last_node, block, checkpoint.pages, checkpoint.is_spare)
        request.checkpoints.clear()

    def _may_share_more(self, request: Request, end_block: int) -> bool:
        """Says whether the cache has the next block after those that the request shares, without a search."""
        assert request.last_node is not None
        next_block = request.shared_blocks
        return next_block < end_block and request.keys.item(next_block) in request.last_node.children

    def _share_cached_pages(self, request: Request, end_block: int) -> None:
        """Swaps the request's own pages for the cache's, wherever the cache has the same blocks."""
        assert request.last_node is not None
        first_block = request.shared_blocks
        match = self.cache.pin_match(request.keys[:end_block])
        self.cache.pool.free(request.pages[first_block : match.end_block])
        request.pages[first_block : match.end_block] = match.pages_from(first_block)
        self.cache.unpin(request.last_node)
        request.last_node = match
