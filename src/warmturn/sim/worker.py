"""A worker in virtual time: the real scheduler, with the cost model's times for its steps and copies.

While only decodes run, many steps are taken in one jump. A request that arrives meanwhile cuts the jump short.
"""

import math
from collections.abc import Callable
from dataclasses import dataclass
from functools import partial

from warmturn.cost.steps import decode_seconds, step_seconds
from warmturn.engine.prefix_cache import CacheListener
from warmturn.engine.request import Phase, Request
from warmturn.engine.scheduler import Scheduler
from warmturn.engine.tiers import LentPrefix
from warmturn.engine.work import Fetch, Step, TierMove
from warmturn.sim.event_queue import Bus, EventQueue, reserve_buses
from warmturn.sim.fleet import WorkerModel
from warmturn.wire.kv import LegReport, Tier

# A jump takes the pages for all its steps at once.
_MAX_REPEATS = 1024


@dataclass(slots=True, eq=False)
class Leg:
    """One worker's part in a turn: its prefill alone, or its answer."""

    request: Request
    on_end: Callable[[LegReport], None]
    on_first_token: Callable[[], None] | None = None
    # The peer that it pulls from.
    source: "VirtualWorker | None" = None
    # The hold that its pull takes over, and whether the source then drops the session.
    hold_id: str | None = None
    drops_source: bool = False
    # It stands for turns from before the run, so its prompt takes no time.
    is_free: bool = False
    pulled_bytes: int = 0
    # When the front end has written its first chunk.
    echoed_s: float = 0.0


class VirtualWorker:
    def __init__(self, model: WorkerModel, events: EventQueue, listener: CacheListener | None) -> None:
        self.model = model
        self.scheduler = Scheduler(model.limits, listener)
        self._events = events
        self._times = model.profile.step_times
        self._legs: dict[Request, Leg] = {}
        self._link_in = Bus(model.profile.link_bytes_per_s)
        self._link_out = Bus(model.profile.link_bytes_per_s)
        copies = model.profile.kv_copies
        # One for each direction, by its target. The disk's reads and writes share one.
        self._host_buses = {tier: Bus(model.profile.host_bytes_per_s / copies) for tier in (Tier.DEVICE, Tier.HOST)}
        self._disk_bus = Bus(model.disk_bytes_per_s / copies)
        # The step that is running, when it began, its requests' context, and how many of its repeats it will run.
        self._step: Step | None = None
        self._started_s = 0.0
        self._context_tokens = 0
        self._repeats = 0
        # When the last step ended, and how long its last pass took.
        self._ended_s = 0.0
        self._last_pass_s = 0.0
        self._front_end_free_s = 0.0
        # With asynchronous scheduling, the legs that came when the next step had been scheduled already.
        self._latecomers: list[Leg] = []
        # When an idle worker wakes, for a hold that expires.
        self._alarm_s: float | None = None
        self._is_lost = False

    def lose(self) -> None:
        """Fails for good. It ends none of its legs, and has nothing for those who pull."""
        self._is_lost = True
        self._step = None

    def receive(self, leg: Leg) -> None:
        self._legs[leg.request] = leg
        read_s = self._through_front_end(leg.request, 1 - self._times.echo_share)
        self._events.at(read_s + self._times.request_s, self._arrive, leg)

    def _through_front_end(self, request: Request, share: float) -> float:
        """Returns when the front end has done this share of its work on a prompt. It does one thing at a time."""
        work_s = share * self._times.per_prompt_token_s * request.prompt_tokens
        self._front_end_free_s = max(self._front_end_free_s, self._events.now_s) + work_s
        return self._front_end_free_s

    def _arrive(self, leg: Leg) -> None:
        now_s = self._events.now_s
        if self._step and self._times.has_async_scheduling and self._passes_begun(self._step, now_s) >= self._repeats:
            self._latecomers.append(leg)
            return
        self._submit(leg)
        self._poke(passes_ahead=int(self._times.has_async_scheduling))

    def _submit(self, leg: Leg) -> None:
        if leg.source and self.model.limits.disk_page_count:
            leg.request.offered_blocks = leg.source.scheduler.tiers.lendable_blocks(leg.request.keys)
        self.scheduler.submit(leg.request, self._events.now_s)

    def _poke(self, passes_ahead: int = 0) -> None:
        """Starts whatever can start now. The engine has scheduled `passes_ahead` past the running pass."""
        if self._is_lost:
            return
        now_s = self._events.now_s
        for pull in self.scheduler.admit(now_s):
            self._start_pull(pull)
        for move in self.scheduler.tiers.new_moves():
            bus = self._disk_bus if move.lower_tier is Tier.DISK else self._host_buses[move.target]
            ended_s = reserve_buses(len(move.host_pages) * self.model.page_bytes, now_s, bus)
            self._events.at(ended_s, self._finish_move, move)
        if self._step is None:
            self._start_step(now_s)
        elif self._repeats > 1 and self.scheduler.running_count > len(self._step.chunks):
            self._cut_jump_short(self._step, now_s, passes_ahead)

    def _start_step(self, now_s: float) -> None:
        step = self.scheduler.schedule(now_s, _MAX_REPEATS)
        self._step = step
        if step is None:
            deadline_s = self.scheduler.tiers.holds.next_deadline_s
            if deadline_s is not None and deadline_s != self._alarm_s:
                self._alarm_s = deadline_s
                self._events.at(deadline_s, self._poke)
            return
        self._started_s = now_s
        self._repeats = step.repeats
        if step.repeats > 1:
            self._context_tokens = sum(chunk.first_token for chunk in step.chunks)
            seconds = decode_seconds(self._times, len(step.chunks), self._context_tokens, step.repeats)
        else:
            seconds = self._pass_seconds(step, now_s)
        self._events.at(now_s + seconds, self._finish_step, step, step.repeats)

    def _pass_seconds(self, step: Step, now_s: float) -> float:
        timed_chunks = []
        admitted_tokens = 0
        for chunk in step.chunks:
            request = chunk.request
            if chunk.token_count > 1 and self._legs[request].is_free:
                continue
            timed_chunks.append((chunk.first_token, chunk.token_count))
            if request.stats.started_s == now_s:
                admitted_tokens += request.prompt_tokens
        # Only a pass that follows another at once can hide its launch behind that one.
        last_pass_s = self._last_pass_s if now_s == self._ended_s else 0.0
        return step_seconds(self._times, timed_chunks, admitted_tokens, last_pass_s)

    def _passes_begun(self, step: Step, now_s: float) -> int:
        """Returns how many passes of the running step have begun by now."""
        if step.repeats == 1:
            return 1
        passes = 1
        # Passes get slower as the context grows, so a first guess from the first pass is corrected once.
        for _ in range(2):
            mean_s = decode_seconds(self._times, len(step.chunks), self._context_tokens, passes) / passes
            passes = max(1, math.ceil((now_s - self._started_s) / mean_s))
        return passes

    def _cut_jump_short(self, step: Step, now_s: float, passes_ahead: int) -> None:
        """A new request waits only for the pass that is running, and for any that is scheduled."""
        repeats = self._passes_begun(step, now_s) + passes_ahead
        if repeats < self._repeats:
            self._repeats = repeats
            seconds = decode_seconds(self._times, len(step.chunks), self._context_tokens, repeats)
            self._events.at(max(now_s, self._started_s + seconds), self._finish_step, step, repeats)

    def _finish_step(self, step: Step, repeats: int) -> None:
        # Events cannot be withdrawn, so a jump that was cut short also ends here at its first time.
        if step is not self._step or repeats != self._repeats:
            return
        now_s = self._events.now_s
        self._step = None
        self._ended_s = now_s
        self._last_pass_s = (now_s - self._started_s) / repeats
        self.scheduler.complete(step, now_s, repeats)
        for chunk in step.chunks:
            request = chunk.request
            if request.output_tokens == 1 and chunk.samples:
                self._open_answer(self._legs[request])
            if request.phase is Phase.FINISHED:
                leg = self._legs.pop(request)
                self._notify(leg, partial(leg.on_end, request.report(now_s, leg.pulled_bytes)))
        self._poke()
        if self._latecomers:
            self._submit_latecomers()

    def _open_answer(self, leg: Leg) -> None:
        if self._times.echo_share:
            leg.echoed_s = self._through_front_end(leg.request, self._times.echo_share)
        if leg.on_first_token:
            self._notify(leg, leg.on_first_token)

    def _notify(self, leg: Leg, callback: Callable[[], None]) -> None:
        """Nothing of an answer leaves before its first chunk does."""
        if leg.echoed_s > self._events.now_s:
            self._events.at(leg.echoed_s, self._notify, leg, callback)
        elif not self._is_lost:
            callback()

    def _submit_latecomers(self) -> None:
        if self._step is None:
            # They are scheduled only now, so nothing of their launch is hidden.
            self._last_pass_s = 0.0
        for leg in self._latecomers:
            self._submit(leg)
        self._latecomers.clear()
        self._poke()

    def _start_pull(self, pull: Fetch) -> None:
        leg = self._legs[pull.request]
        source = leg.source
        assert source is not None
        lent = source.scheduler.tiers.lend(pull.keys, leg.hold_id)
        block_count = max(0, lent.tip.end_block - pull.first_block)
        sent_blocks = lent.tip.end_block if self.model.pulls_whole_prompts else block_count
        leg.pulled_bytes = (sent_blocks + len(pull.state)) * self.model.page_bytes if sent_blocks else 0
        buses = [source._link_out, self._link_in]
        if lent.cache.tier is Tier.HOST:
            # Host memory bounds the rate. The bus is a new one, so the pull does not wait for the source's moves.
            buses.append(Bus(source.model.profile.host_bytes_per_s))
        ready_s = self._events.now_s + self.model.profile.link_latency_s
        ended_s = reserve_buses(0 if leg.is_free else leg.pulled_bytes, ready_s, *buses)
        self._events.at(ended_s, self._finish_pull, pull, source, lent, block_count)

    def _finish_pull(self, pull: Fetch, source: "VirtualWorker", lent: LentPrefix, block_count: int) -> None:
        request = pull.request
        source.scheduler.tiers.give_back(lent, request.session if self._legs[request].drops_source else None)
        self.scheduler.finish_fetch(pull, 0 if source._is_lost else block_count, self._events.now_s)
        source._poke()
        self._poke()

    def _finish_move(self, move: TierMove) -> None:
        self.scheduler.finish_move(move, self._events.now_s)
        self._poke()
