"""The scheduler: which requests run, and which of their tokens each step computes.

A driver repeats the following. The worker does so in real time, and a simulation in virtual time.

    pulls = scheduler.admit(now_s)          start each, and call `finish_fetch` when it ends
    moves = scheduler.tiers.new_moves()     start each, and call `finish_move` when it ends
    step = scheduler.schedule(now_s)        run it, and call `complete`

The rules:

- Admission is by priority, then arrival, and reserves pages for the whole prompt.
- Each step serves every decode first and fills the rest of its budget with prefill chunks. Those go in the same
  order, or shortest first, with a long prompt gaining as it waits.
- When a decode finds no page, the last request by priority and arrival gives its pages back and waits again.
- Pages that a step or a fetch may write stay with their request until it is reported back, even after an abort.
"""

from bisect import insort
from collections.abc import Callable
from itertools import count
from operator import attrgetter

from warmturn.common.chains import KeyChain
from warmturn.engine.block_manager import BlockManager
from warmturn.engine.checkpoints import decode_state, prefill_state
from warmturn.engine.intakes import Intake
from warmturn.engine.limits import EngineLimits
from warmturn.engine.prefix_cache import CacheListener
from warmturn.engine.request import Phase, Request
from warmturn.engine.tiers import Tiers
from warmturn.engine.work import Chunk, Fetch, Step, TierMove
from warmturn.wire.kv import Admission, Load, PageCounts, PromptTokens, SessionTurn, Tier

_LEAST_PAUSE_S = 0.05
_by_rank = attrgetter("priority", "arrival_index")


class Scheduler:
    def __init__(self, limits: EngineLimits, listener: CacheListener | None = None) -> None:
        self.limits = limits
        self._block_manager = BlockManager(limits, listener)
        self.tiers = Tiers(self._block_manager, limits, listener)
        self.prompt_tokens = PromptTokens()
        # Both are sorted by priority, then arrival. An admitted request has its pages, and is fetching or running.
        self._waiting: list[Request] = []
        self._admitted: list[Request] = []
        # The requests of the step that is running.
        self._stepping: set[Request] = set()
        self._fetches: dict[Request, list[Fetch]] = {}
        self._arrivals = count()

    def submit(self, request: Request, now_s: float) -> None:
        if request.prompt_tokens + request.max_output_tokens > self.limits.capacity_tokens:
            raise ValueError("the request is larger than the whole pool")
        request.arrival_index = next(self._arrivals)
        request.stats.arrived_s = now_s
        if request.session:
            self.tiers.note_arrival(request.session)
        insort(self._waiting, request, key=_by_rank)

    def admit(self, now_s: float) -> list[Fetch]:
        """Lets in the requests that fit, and returns the pulls to start. A step may be running meanwhile."""
        self.tiers.holds.expire(now_s)
        pulls = []
        while self._waiting and len(self._admitted) < self.limits.max_admitted_requests:
            request = self._waiting[0]
            # Nobody passes a request that does not fit, or long prompts would starve.
            if not self._block_manager.allocate(request, len(self._admitted)):
                break
            del self._waiting[0]
            insort(self._admitted, request, key=_by_rank)
            if fetches := self._fetches_for(request):
                request.phase = Phase.FETCHING
                self._fetches[request] = fetches
                pulls += [fetch for fetch in fetches if fetch.tier is None]
            else:
                request.phase = Phase.RUNNING
            # A request that was preempted keeps the figures of its first admission.
            if request.stats.admitted_s is None:
                request.stats.admitted_s = now_s
                request.stats.ready_s = now_s
                request.stats.matched_tokens = request.matched_blocks * self.limits.block_tokens
        return pulls

    def schedule(self, now_s: float, max_repeats: int = 1) -> Step | None:
        """Returns the next step, or None if nothing can run. One of decodes alone may run up to `max_repeats` times."""
        assert not self._stepping, "one step at a time"
        if not self._admitted:
            return None
        self._find_pages_for_decodes()
        decodes = []
        prefills = []
        for request in self._admitted:
            if request.phase is not Phase.RUNNING:
                continue
            if request.is_decoding:
                decodes.append(request)
            else:
                prefills.append(request)

        if prefills:
            step = self._schedule_with_prefills(decodes, prefills, now_s)
        elif decodes:
            repeats = self._reserve_repeats(decodes, max_repeats)
            step = Step([self._decode_chunk(request, repeats) for request in decodes], repeats)
        else:
            return None
        self._stepping = {chunk.request for chunk in step.chunks}
        return step

    def complete(self, step: Step, now_s: float, repeats: int = 1) -> list[Request]:
        """Accounts for a step that ran `repeats` times, and returns the requests that reached their length."""
        assert 1 <= repeats <= step.repeats
        self._stepping = set()
        finished = []
        for chunk in step.chunks:
            request = chunk.request
            was_decoding = request.is_decoding
            request.computed_tokens += chunk.token_count * repeats
            if chunk.samples:
                request.output_tokens += repeats
            request.is_state_current = True
            if not was_decoding:
                self._account_for_prefill(chunk, now_s)
            if request.is_aborted:
                self._finish(request, now_s)
            elif request.output_tokens == request.max_output_tokens:
                self._finish(request, now_s)
                finished.append(request)
        return finished

    def run_ahead(self, step: Step, now_s: float) -> Step | None:
        """Completes a step of decodes that is still running, and returns the next, over the same requests.

        Returns None if anything else could happen between the two. So no page changes hands that the first may write.
        """
        running = [request for request in self._admitted if request.phase is Phase.RUNNING]
        if step.repeats > 1 or running != [chunk.request for chunk in step.chunks]:
            return None
        missing_pages = 0
        for request in running:
            is_last_step = request.output_tokens + 1 == request.max_output_tokens
            if request.is_aborted or not request.is_decoding or is_last_step:
                return None
            missing_pages += self._block_manager.missing_pages(request, request.known_tokens + 1)
        if missing_pages > self._block_manager.cache.available_pages:
            return None
        self.complete(step, now_s)
        return self.schedule(now_s)

    def finish_fetch(self, fetch: Fetch, block_count: int, now_s: float) -> None:
        """Accepts the leading blocks that arrived whole. Whatever is still missing gets computed."""
        fetch.arrived_blocks = block_count
        request = fetch.request
        if any(other.arrived_blocks is None for other in self._fetches[request]):
            return
        stats = request.stats
        # After a preemption, what comes back from a lower tier is the request's own work, and no hit.
        is_first_admission = stats.started_s is None
        for arrived in self._fetches.pop(request):
            tokens = self._block_manager.accept(arrived)
            if arrived.tier is None:
                stats.pulled_tokens = tokens
            elif is_first_admission:
                stats.restored_tokens = tokens
                stats.disk_tokens = tokens if arrived.tier is Tier.DISK else 0
        if is_first_admission:
            stats.ready_s = now_s
        request.phase = Phase.RUNNING
        request.wants_pull = False
        if request.is_aborted:
            self._finish(request, now_s)

    def finish_move(self, move: TierMove, now_s: float, has_succeeded: bool = True) -> None:
        if fetch := self.tiers.finish_move(move, has_succeeded):
            self.finish_fetch(fetch, len(fetch.pages) if has_succeeded else 0, now_s)

    def stop(self, request: Request, now_s: float) -> None:
        """Ends a request in good order before its length, as at a stop token. Call it between steps."""
        if request.phase is not Phase.FINISHED:
            self._finish(request, now_s)

    def abort(self, request: Request, now_s: float) -> None:
        """Gives a request up at any moment. What it has computed stays cached."""
        request.is_aborted = True
        if request.phase is not Phase.FETCHING and request not in self._stepping:
            self.stop(request, now_s)

    def begin_intake(self, session: SessionTurn, keys: KeyChain) -> Intake | None:
        """Sets pages aside for a session that is taken from a peer. On the device, requests come first."""
        intakes = self.tiers.intakes
        spare_pages = 0
        if intakes.tier is Tier.DEVICE:
            if self._waiting:
                return None
            spare_pages = self._block_manager.headroom_pages(len(self._admitted))
        return intakes.begin(session, keys, self.limits.state_pages, spare_pages=spare_pages)

    def clear_cache(self) -> bool:
        """Forgets every block in every tier. Returns False, and forgets nothing, while any is in use."""
        return not self._admitted and self.tiers.clear()

    @property
    def running_count(self) -> int:
        """How many admitted requests wait for no copy."""
        return len(self._admitted) - len(self._fetches)

    def page_counts(self) -> PageCounts:
        uncached_pages = sum(request.own_page_count for request in self._admitted)
        for fetches in self._fetches.values():
            uncached_pages += sum(len(fetch.state) for fetch in fetches)
        if self.tiers.intakes.tier is Tier.DEVICE:
            uncached_pages += self.tiers.intakes.arriving_pages
        return self._block_manager.cache.page_counts(uncached_pages)

    def load(self) -> Load:
        requests = self._admitted + self._waiting
        prefills = [request for request in requests if not request.is_decoding]
        return Load(
            running_requests=len(self._admitted),
            waiting_requests=len(self._waiting),
            transfer_queue_requests=sum(request.wants_pull for request in requests),
            queued_prefill_tokens=sum(request.uncomputed_tokens for request in prefills),
            leases=len(self.tiers.holds) + self.tiers.loan_count,
        )

    def admission(self, session_id: str, tokens: int, backlog_s: Callable[[int], float]) -> Admission:
        """Tells a router whether a prompt would be admitted now. `backlog_s` gives the time to prefill some tokens."""
        load = self.load()
        room_blocks = max(0, self._block_manager.room_in_blocks(len(self._admitted)))
        available_tokens = room_blocks * self.limits.block_tokens
        has_slot = load.waiting_requests == 0 and load.running_requests < self.limits.max_admitted_requests
        has_room = has_slot and tokens <= available_tokens
        pause_s = 0.0 if has_room else max(backlog_s(load.queued_prefill_tokens), _LEAST_PAUSE_S)
        return Admission(
            has_room=has_room,
            available_tokens=available_tokens,
            resident_tokens=self.tiers.resident_blocks(session_id) * self.limits.block_tokens,
            transfer_queue_requests=load.transfer_queue_requests,
            recommended_pause_ms=round(1000 * pause_s),
        )

    def _fetches_for(self, request: Request) -> list[Fetch]:
        """A lower tier gives what follows the hit on the device, and a peer what follows that. Both copy at once."""
        keys = request.keys[: self._block_manager.reusable_blocks(request)]
        fetches = []
        first_block = request.shared_blocks
        if restore := self.tiers.restore(request, keys):
            fetches.append(restore)
            first_block = len(restore.keys)
        if request.wants_pull:
            pages = request.pages[first_block : len(keys)]
            state = self._block_manager.promised_state()
            fetches.append(Fetch(request, keys, first_block, pages, state))
        return fetches

    def _find_pages_for_decodes(self) -> None:
        # The list is copied, since a preemption takes a request out of it. That may be the one that needs the page.
        for request in list(self._admitted):
            while request.is_decoding and not self._block_manager.grow(request, request.known_tokens):
                self._preempt_last()

    def _preempt_last(self) -> None:
        request = next(request for request in reversed(self._admitted) if request.phase is Phase.RUNNING)
        # Its blocks go to the cache, where it may find some of them again.
        self._block_manager.cache_blocks(request)
        self._block_manager.free(request)
        self._admitted.remove(request)
        request.phase = Phase.WAITING
        request.stats.preemptions += 1
        insort(self._waiting, request, key=_by_rank)

    def _schedule_with_prefills(self, decodes: list[Request], prefills: list[Request], now_s: float) -> Step:
        chunks = []
        if self.limits.mixes_prefills_with_decodes:
            chunks = [self._decode_chunk(request, repeats=1) for request in decodes]
        if self.limits.prefill_order == "shortest":
            prefills.sort(key=lambda request: _rank_by_wait_for_size(request, now_s))
        budget = self.limits.max_step_tokens - len(chunks)
        for request in prefills:
            if not budget:
                break
            chunk = self._prefill_chunk(request, min(budget, self.limits.max_chunk_tokens or budget), now_s)
            chunks.append(chunk)
            budget -= chunk.token_count
        return Step(chunks)

    def _decode_chunk(self, request: Request, repeats: int) -> Chunk:
        state = None
        if self.limits.state_pages:
            state = decode_state(self._block_manager, request, request.computed_tokens + repeats)
        # One token, which samples the next. This is the hottest call of a simulation, so it has no keywords.
        return Chunk(request, request.computed_tokens, 1, True, state)

    def _prefill_chunk(self, request: Request, most_tokens: int, now_s: float) -> Chunk:
        self._block_manager.catch_up(request)
        if request.stats.started_s is None:
            request.stats.started_s = now_s
        first_token = request.computed_tokens
        end_token = min(request.known_tokens, first_token + most_tokens)
        state = None
        if self.limits.state_pages:
            state = prefill_state(self._block_manager, request, end_token)
        samples = end_token == request.known_tokens
        return Chunk(request, first_token, end_token - first_token, samples, state)

    def _reserve_repeats(self, decodes: list[Request], max_repeats: int) -> int:
        """Gives the decodes pages for as many steps as fit without a preemption, and returns how many those are."""
        repeats = min(max_repeats, *(request.max_output_tokens - request.output_tokens for request in decodes))
        block_manager = self._block_manager
        while repeats > 1:
            missing_pages = 0
            for request in decodes:
                missing_pages += block_manager.missing_pages(request, request.computed_tokens + repeats)
            if missing_pages <= block_manager.cache.available_pages:
                for request in decodes:
                    block_manager.grow(request, request.computed_tokens + repeats)
                break
            repeats //= 2
        return repeats

    def _account_for_prefill(self, chunk: Chunk, now_s: float) -> None:
        request = chunk.request
        stats = request.stats
        stats.prefilled_tokens += chunk.token_count
        if chunk.samples and stats.first_token_s is None:
            stats.first_token_s = now_s
            # Only now are its hits known, since it may have caught up with other requests' blocks between chunks.
            stats.cached_tokens = max(0, request.prompt_tokens - stats.pulled_tokens - stats.prefilled_tokens)
            stats.matched_tokens = max(stats.cached_tokens, stats.matched_tokens)
            self.prompt_tokens.add(
                request.prompt_tokens, stats.matched_tokens, stats.cached_tokens, stats.restored_tokens
            )
        self._block_manager.cache_blocks(request)

    def _finish(self, request: Request, now_s: float) -> None:
        was_waiting = request.phase is Phase.WAITING
        request.phase = Phase.FINISHED
        if was_waiting:
            self._waiting.remove(request)
            return
        self._admitted.remove(request)
        self._block_manager.cache_blocks(request)
        self.tiers.note_end(request, now_s)
        self._block_manager.free(request)


def _rank_by_wait_for_size(request: Request, now_s: float) -> tuple[int, float, int]:
    """Within a priority, the longest wait for each token still to compute goes first. So no long prompt starves."""
    tokens = request.uncomputed_tokens
    waited_s = now_s - request.stats.arrived_s
    return request.priority, -waited_s / tokens, tokens
