"""The scheduler, and the three verbs on its cache.

A driver calls `admit` and carries out the pulls, calls `schedule` and runs the step, then reports both
back. The worker does so in real time and a simulation in virtual time. The rules:

- Admission is by priority, then arrival, and reserves pages for the whole prompt.
- Each step serves every decode first and fills the rest of its budget with prefill chunks.
- When a decode finds no page, the last request in that order gives its pages back and waits again.
- Pages that a step or a pull may write stay with their request until it is reported back, even after an abort.
"""

from bisect import insort
from dataclasses import dataclass
from itertools import count
from operator import attrgetter

from warmturn.common.chains import KeyChain
from warmturn.engine.holds import HOLD_S, Holds
from warmturn.engine.memory import Memory
from warmturn.engine.prefix_cache import CacheListener, Run
from warmturn.engine.request import Chunk, Phase, Pull, Request, Step
from warmturn.engine.sessions import SessionTips
from warmturn.wire.kv import Load, PageCounts, SessionTurn

_by_rank = attrgetter("rank")


@dataclass(frozen=True)
class EngineLimits:
    page_count: int
    block_tokens: int
    max_step_tokens: int
    max_running_requests: int
    hold_s: float = HOLD_S

    @property
    def capacity_tokens(self) -> int:
        return self.page_count * self.block_tokens


class Engine:
    def __init__(self, limits: EngineLimits, listener: CacheListener | None = None) -> None:
        self.limits = limits
        self._memory = Memory(limits.page_count, limits.block_tokens, listener)
        self.holds: Holds[Run] = Holds(limits.hold_s, self._memory.cache.unpin)
        self.sessions = SessionTips(self._memory.cache)
        self._waiting: list[Request] = []
        self._admitted: list[Request] = []
        self._stepping: set[Request] = set()
        self._arrivals = count()
        self._loan_count = 0

    def submit(self, request: Request, now_s: float) -> None:
        if request.prompt_tokens + request.max_output_tokens > self.limits.capacity_tokens:
            raise ValueError("the request is larger than the whole pool")
        request.arrival_index = next(self._arrivals)
        request.tally.arrived_s = now_s
        if request.session:
            self.sessions.move_tip(request.session, None)
        insort(self._waiting, request, key=_by_rank)

    def admit(self, now_s: float) -> list[Pull]:
        """Let in the requests that fit, and return the pulls to start. A step may be running meanwhile."""
        self.holds.expire(now_s)
        pulls = []
        most_admitted = min(self.limits.max_running_requests, self.limits.max_step_tokens)
        while self._waiting and len(self._admitted) < most_admitted:
            request = self._waiting[0]
            # A page in hand for each running request, or the newcomer would be preempted straight away.
            if not self._memory.reserve(request, spare_pages=len(self._admitted)):
                break
            insort(self._admitted, self._waiting.pop(0), key=_by_rank)
            request.phase = Phase.PULLING if request.wants_pull else Phase.RUNNING
            if request.tally.admitted_s is None:
                request.tally.admitted_s = request.tally.ready_s = now_s
            if request.wants_pull:
                first, end = request.shared_blocks, self._memory.reusable_blocks(request)
                pulls.append(Pull(request, request.keys[:end], first, request.pages[first:end]))
        return pulls

    def finish_pull(self, pull: Pull, block_count: int, now_s: float) -> None:
        """Accept the leading blocks that arrived whole. Whatever is still missing gets computed."""
        request = pull.request
        request.phase, request.wants_pull = Phase.RUNNING, False
        request.tally.ready_s = now_s
        request.tally.pulled_tokens = block_count * self.limits.block_tokens
        request.computed_tokens += request.tally.pulled_tokens
        self._memory.publish(request)
        if request.abandoned:
            self._retire(request, now_s)

    def schedule(self, now_s: float, max_repeats: int = 1) -> Step | None:
        assert not self._stepping, "one step at a time"
        self._find_pages_for_decodes()
        running = [request for request in self._admitted if request.phase is Phase.RUNNING]
        chunks = [Chunk(request, request.computed_tokens, 1, True) for request in running if request.is_decoding]
        decodes_only = len(chunks) == len(running)
        budget = self.limits.max_step_tokens - len(chunks)
        for request in running:
            if budget and not request.is_decoding:
                chunks.append(self._next_prefill_chunk(request, budget, now_s))
                budget -= chunks[-1].token_count
        if not chunks:
            return None
        self._stepping = {chunk.request for chunk in chunks}
        return Step(chunks, self._reserve_repeats(running, max_repeats) if decodes_only else 1)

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
            if not was_decoding:
                self._account_for_prefill(chunk, now_s)
            if request.abandoned:
                self._retire(request, now_s)
            elif request.output_tokens == request.max_output_tokens:
                self._retire(request, now_s)
                finished.append(request)
        return finished

    def stop(self, request: Request, now_s: float) -> None:
        """End a request in good order before its length, as at a stop token. Call it between steps."""
        if request.phase is not Phase.FINISHED:
            self._retire(request, now_s)

    def abort(self, request: Request, now_s: float) -> None:
        """Give a request up at any moment. What it has computed stays cached."""
        request.abandoned = True
        if request.phase is not Phase.PULLING and request not in self._stepping:
            self.stop(request, now_s)

    def lend(self, keys: KeyChain, hold_id: str | None = None) -> Run:
        """Pin the longest match of a reader's keys until `give_back`. The reader's hold, if it has one, ends."""
        match = self._memory.cache.pin_match(keys)
        self._loan_count += 1
        if hold_id:
            self.holds.release(hold_id)
        return match

    def give_back(self, lent: Run, drop: SessionTurn | None = None) -> None:
        self._memory.cache.unpin(lent)
        self._loan_count -= 1
        if drop:
            self.sessions.drop(drop)

    def clear_cache(self) -> bool:
        """Forget every block. Refused while any is in use."""
        if self._admitted or self.holds or self._loan_count:
            return False
        self._memory.cache.evict(self._memory.cache.evictable_pages)
        return True

    def page_counts(self) -> PageCounts:
        """Each figure is counted on its own, so a leak shows as a sum short of the total."""
        own_pages = sum(len(request.pages) - request.shared_blocks for request in self._admitted)
        pool, cache = self._memory.pool, self._memory.cache
        return PageCounts(pool.page_count, pool.free_count, cache.evictable_pages, cache.pinned_pages + own_pages)

    def load(self) -> Load:
        requests = self._admitted + self._waiting
        return Load(
            running_requests=len(self._admitted),
            waiting_requests=len(self._waiting),
            transfer_queue_requests=sum(request.wants_pull for request in requests),
            queued_prefill_tokens=sum(r.known_tokens - r.computed_tokens for r in requests if not r.is_decoding),
            leases=len(self.holds) + self._loan_count,
        )

    def _find_pages_for_decodes(self) -> None:
        for request in list(self._admitted):
            while request.is_decoding and not self._memory.grow(request, request.known_tokens):
                self._preempt(next(r for r in reversed(self._admitted) if r.phase is Phase.RUNNING))

    def _preempt(self, request: Request) -> None:
        self._memory.publish(request)
        self._memory.release(request)
        self._admitted.remove(request)
        request.phase = Phase.WAITING
        request.tally.preemptions += 1
        insort(self._waiting, request, key=_by_rank)

    def _next_prefill_chunk(self, request: Request, budget: int, now_s: float) -> Chunk:
        self._memory.catch_up(request)
        if request.tally.started_s is None:
            request.tally.started_s = now_s
        remaining = request.known_tokens - request.computed_tokens
        return Chunk(request, request.computed_tokens, min(remaining, budget), samples=remaining <= budget)

    def _reserve_repeats(self, decodes: list[Request], max_repeats: int) -> int:
        repeats = min(max_repeats, *(request.max_output_tokens - request.output_tokens for request in decodes))
        while repeats > 1:
            demand = sum(self._memory.missing_pages(r, r.computed_tokens + repeats) for r in decodes)
            if demand <= self._memory.available_pages:
                for request in decodes:
                    self._memory.grow(request, request.computed_tokens + repeats)
                break
            repeats //= 2
        return repeats

    def _account_for_prefill(self, chunk: Chunk, now_s: float) -> None:
        request, tally = chunk.request, chunk.request.tally
        tally.prefilled_tokens += chunk.token_count
        if chunk.samples and tally.first_token_s is None:
            tally.first_token_s = now_s
            tally.cached_tokens = max(0, request.prompt_tokens - tally.pulled_tokens - tally.prefilled_tokens)
        self._memory.publish(request)

    def _retire(self, request: Request, now_s: float) -> None:
        was_waiting, request.phase = request.phase is Phase.WAITING, Phase.FINISHED
        if was_waiting:
            self._waiting.remove(request)
        else:
            self._admitted.remove(request)
            self._memory.publish(request)
            assert request.pinned is not None
            if request.hold_id and not request.abandoned:
                self._memory.cache.pin(request.pinned)
                self.holds.grant(request.hold_id, request.pinned, now_s)
            if request.session:
                self.sessions.move_tip(request.session, request.pinned)
            self._memory.release(request)
