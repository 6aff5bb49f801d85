"""The scheduler.

A driver calls `admit` and carries out the pulls, takes `tiers.new_moves` and carries those out, calls `schedule` and
runs the step, and reports each back. The worker does so in real time and a simulation in virtual time. The rules:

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
from warmturn.engine.tiers import Tiers, page_counts
from warmturn.engine.work import Chunk, Fetch, Step, TierMove
from warmturn.wire.kv import Admission, Load, PageCounts, PromptTokens, SessionTurn, Tier

_LEAST_PAUSE_S = 0.05
_by_rank = attrgetter("rank")


class Scheduler:
    def __init__(self, limits: EngineLimits, listener: CacheListener | None = None) -> None:
        self.limits = limits
        self._block_manager = BlockManager(limits, listener)
        self.tiers = Tiers(self._block_manager, limits, listener)
        self.prompt_tokens = PromptTokens()
        self._waiting: list[Request] = []
        self._admitted: list[Request] = []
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
        """Let in the requests that fit, and return the pulls to start. A step may be running meanwhile."""
        self.tiers.holds.expire(now_s)
        pulls = []
        while self._waiting and len(self._admitted) < self.limits.max_admitted_requests:
            request = self._waiting[0]
            if not self._block_manager.reserve(request, len(self._admitted)):
                break
            insort(self._admitted, self._waiting.pop(0), key=_by_rank)
            request.phase = Phase.RUNNING
            if fetches := self._fetches_for(request):
                request.phase, self._fetches[request] = Phase.FETCHING, fetches
                pulls += [fetch for fetch in fetches if fetch.tier is None]
            if request.stats.admitted_s is None:
                request.stats.admitted_s = request.stats.ready_s = now_s
                request.stats.matched_tokens = request.matched_blocks * self.limits.block_tokens
        return pulls

    def finish_fetch(self, fetch: Fetch, block_count: int, now_s: float) -> None:
        """Accept the leading blocks that arrived whole. Whatever is still missing gets computed."""
        request, stats, fetch.arrived_blocks = fetch.request, fetch.request.stats, block_count
        if any(each.arrived_blocks is None for each in self._fetches[request]):
            return
        for each in self._fetches.pop(request):
            tokens = self._block_manager.accept(each)
            if each.tier is None:
                stats.pulled_tokens = tokens
            elif stats.started_s is None:
                stats.restored_tokens = tokens
                stats.disk_tokens = tokens if each.tier is Tier.DISK else 0
        request.phase, request.wants_pull = Phase.RUNNING, False
        if stats.started_s is None:
            stats.ready_s = now_s
        if request.abandoned:
            self._retire(request, now_s)

    def finish_move(self, move: TierMove, now_s: float, has_succeeded: bool = True) -> None:
        if fetch := self.tiers.finish_move(move, has_succeeded):
            self.finish_fetch(fetch, len(fetch.pages) if has_succeeded else 0, now_s)

    def schedule(self, now_s: float, max_repeats: int = 1) -> Step | None:
        assert not self._stepping, "one step at a time"
        if not self._admitted:
            return None
        self._find_pages_for_decodes()
        running = [request for request in self._admitted if request.phase is Phase.RUNNING]
        if not running:
            return None
        decodes = [request for request in running if request.is_decoding]
        repeats = self._reserve_repeats(decodes, max_repeats) if len(decodes) == len(running) else 1
        is_decoding = len(decodes) == len(running) or self.limits.mixes_prefills_with_decodes
        chunks = [self._decode_chunk(request, repeats) for request in decodes if is_decoding]
        budget = self.limits.max_step_tokens - len(chunks)
        for request in self._in_prefill_order(running, now_s) if len(decodes) < len(running) else ():
            if budget:
                chunks.append(self._prefill_chunk(request, min(budget, self.limits.max_chunk_tokens or budget), now_s))
                budget -= chunks[-1].token_count
        self._stepping = {chunk.request for chunk in chunks}
        return Step(chunks, repeats)

    def complete(self, step: Step, now_s: float, repeats: int = 1) -> list[Request]:
        """Account for a step that ran `repeats` times. Returns the requests that reached their length."""
        assert 1 <= repeats <= step.repeats
        self._stepping = set()
        finished = []
        for chunk in step.chunks:
            request = chunk.request
            was_decoding = request.is_decoding
            request.computed_tokens += chunk.token_count * repeats
            request.output_tokens += repeats if chunk.samples else 0
            request.is_state_current = True
            if not was_decoding:
                self._account_for_prefill(chunk, now_s)
            if request.abandoned:
                self._retire(request, now_s)
            elif request.output_tokens == request.max_output_tokens:
                self._retire(request, now_s)
                finished.append(request)
        return finished

    def run_ahead(self, step: Step, now_s: float) -> Step | None:
        """Complete a step of decodes that is still running, and return the next, over the same requests.

        None if anything else could happen between the two. So no page changes hands that the first may still write.
        """
        running = [request for request in self._admitted if request.phase is Phase.RUNNING]
        if step.repeats > 1 or running != [chunk.request for chunk in step.chunks]:
            return None
        if any(r.abandoned or not r.is_decoding or r.output_tokens + 1 == r.max_output_tokens for r in running):
            return None
        if (
            sum(self._block_manager.missing_pages(r, r.known_tokens + 1) for r in running)
            > self._block_manager.cache.available_pages
        ):
            return None
        self.complete(step, now_s)
        return self.schedule(now_s)

    def stop(self, request: Request, now_s: float) -> None:
        """End a request in good order before its length, as at a stop token. Call it between steps."""
        if request.phase is not Phase.FINISHED:
            self._retire(request, now_s)

    def abort(self, request: Request, now_s: float) -> None:
        """Give a request up at any moment. What it has computed stays cached."""
        request.abandoned = True
        if request.phase is not Phase.FETCHING and request not in self._stepping:
            self.stop(request, now_s)

    def begin_intake(self, session: SessionTurn, keys: KeyChain) -> Intake | None:
        """Set pages aside for a session that is taken from a peer. On the device, requests come first."""
        intakes = self.tiers.intakes
        spare_pages = 0
        if intakes.tier is Tier.DEVICE:
            if self._waiting:
                return None
            spare_pages = self._block_manager.cache.available_pages - self._block_manager.room_in_blocks(
                len(self._admitted)
            )
        return intakes.begin(session, keys, self.limits.state_pages, spare_pages=spare_pages)

    def clear_cache(self) -> bool:
        """Forget every block in every tier. Refused while any is in use."""
        return not self._admitted and self.tiers.clear()

    def page_counts(self) -> PageCounts:
        fetched_states = sum(len(fetch.state) for fetches in self._fetches.values() for fetch in fetches)
        taken_pages = self.tiers.intakes.arriving_pages if self.tiers.intakes.tier is Tier.DEVICE else 0
        own_pages = sum(each.own_page_count for each in self._admitted)
        return page_counts(self._block_manager.cache, fetched_states + taken_pages + own_pages)

    @property
    def running_count(self) -> int:
        """Admitted, and waiting for no copy."""
        return len(self._admitted) - len(self._fetches)

    def admission(self, session_id: str, tokens: int, backlog_s: Callable[[int], float]) -> Admission:
        """`backlog_s` is how long so many tokens take to prefill."""
        load, block_tokens = self.load(), self.limits.block_tokens
        available_tokens = max(0, self._block_manager.room_in_blocks(len(self._admitted))) * block_tokens
        has_slot = load.waiting_requests == 0 and load.running_requests < self.limits.max_admitted_requests
        has_room = has_slot and tokens <= available_tokens
        return Admission(
            has_room=has_room,
            available_tokens=available_tokens,
            resident_tokens=self.tiers.resident_blocks(session_id) * block_tokens,
            transfer_queue_requests=load.transfer_queue_requests,
            recommended_pause_ms=0
            if has_room
            else round(1000 * max(backlog_s(load.queued_prefill_tokens), _LEAST_PAUSE_S)),
        )

    def load(self) -> Load:
        requests = self._admitted + self._waiting
        return Load(
            running_requests=len(self._admitted),
            waiting_requests=len(self._waiting),
            transfer_queue_requests=sum(request.wants_pull for request in requests),
            queued_prefill_tokens=sum(r.known_tokens - r.computed_tokens for r in requests if not r.is_decoding),
            leases=len(self.tiers.holds) + self.tiers.loan_count,
        )

    def _fetches_for(self, request: Request) -> list[Fetch]:
        """From a lower tier, and then from a peer. Both run at once."""
        keys = request.keys[: self._block_manager.reusable_blocks(request)]
        restore = self.tiers.restore(request, keys)
        fetches, first = ([restore], len(restore.keys)) if restore else ([], request.shared_blocks)
        if request.wants_pull:
            fetches.append(
                Fetch(request, keys, first, request.pages[first : len(keys)], self._block_manager.promised_state())
            )
        return fetches

    def _find_pages_for_decodes(self) -> None:
        for request in list(self._admitted):
            while request.is_decoding and not self._block_manager.grow(request, request.known_tokens):
                self._preempt(next(r for r in reversed(self._admitted) if r.phase is Phase.RUNNING))

    def _preempt(self, request: Request) -> None:
        self._block_manager.publish(request)
        self._block_manager.release(request)
        self._admitted.remove(request)
        request.phase = Phase.WAITING
        request.stats.preemptions += 1
        insort(self._waiting, request, key=_by_rank)

    def _in_prefill_order(self, running: list[Request], now_s: float) -> list[Request]:
        def by_wait_for_its_size(request: Request) -> tuple[int, float, int]:
            remaining = request.known_tokens - request.computed_tokens
            return request.priority, (request.stats.arrived_s - now_s) / remaining, remaining

        prefills = [request for request in running if not request.is_decoding]
        return sorted(prefills, key=by_wait_for_its_size) if self.limits.prefill_order == "shortest" else prefills

    def _decode_chunk(self, request: Request, repeats: int) -> Chunk:
        first_token = request.computed_tokens
        state = decode_state(self._block_manager, request, first_token + repeats) if self.limits.state_pages else None
        return Chunk(request, first_token, 1, True, state)

    def _prefill_chunk(self, request: Request, budget: int, now_s: float) -> Chunk:
        self._block_manager.catch_up(request)
        if request.stats.started_s is None:
            request.stats.started_s = now_s
        first_token, end_token = request.computed_tokens, min(request.known_tokens, request.computed_tokens + budget)
        state = prefill_state(self._block_manager, request, end_token) if self.limits.state_pages else None
        return Chunk(request, first_token, end_token - first_token, end_token == request.known_tokens, state)

    def _reserve_repeats(self, decodes: list[Request], max_repeats: int) -> int:
        repeats = min(max_repeats, *(request.max_output_tokens - request.output_tokens for request in decodes))
        while repeats > 1:
            demand = sum(self._block_manager.missing_pages(r, r.computed_tokens + repeats) for r in decodes)
            if demand <= self._block_manager.cache.available_pages:
                for request in decodes:
                    self._block_manager.grow(request, request.computed_tokens + repeats)
                break
            repeats //= 2
        return repeats

    def _account_for_prefill(self, chunk: Chunk, now_s: float) -> None:
        request, stats = chunk.request, chunk.request.stats
        stats.prefilled_tokens += chunk.token_count
        if chunk.samples and stats.first_token_s is None:
            stats.first_token_s = now_s
            stats.cached_tokens = max(0, request.prompt_tokens - stats.pulled_tokens - stats.prefilled_tokens)
            stats.matched_tokens = max(stats.cached_tokens, stats.matched_tokens)
            self.prompt_tokens.add(
                request.prompt_tokens, stats.matched_tokens, stats.cached_tokens, stats.restored_tokens
            )
        self._block_manager.publish(request)

    def _retire(self, request: Request, now_s: float) -> None:
        was_waiting, request.phase = request.phase is Phase.WAITING, Phase.FINISHED
        if was_waiting:
            self._waiting.remove(request)
        else:
            self._admitted.remove(request)
            self._block_manager.publish(request)
            self.tiers.note_end(request, now_s)
            self._block_manager.release(request)
