"""The engine in virtual time."""

import math
from collections.abc import Callable
from dataclasses import dataclass

from warmturn.cost.steps import decode_seconds, intake_seconds, step_seconds
from warmturn.engine.core import Engine
from warmturn.engine.prefix_cache import CacheListener
from warmturn.engine.request import Phase, Request
from warmturn.engine.tiers import Lent
from warmturn.engine.work import Fetch, Move, Step
from warmturn.sim.agenda import Agenda, Wire, carry
from warmturn.sim.fleet import WorkerModel
from warmturn.wire.kv import LegReport, Tier

# A jump takes the pages for all its steps at once.
_MAX_REPEATS = 1024


@dataclass(slots=True, eq=False)
class Leg:
    request: Request
    on_end: Callable[[LegReport], None]
    on_first_token: Callable[[], None] | None = None
    source: "VirtualWorker | None" = None
    # The hold that its pull takes over, and whether the source then drops the session.
    hold_id: str | None = None
    drops_source: bool = False
    # It stands for turns from before the run, so its prompt takes no time.
    is_free: bool = False
    pulled_bytes: int = 0


class VirtualWorker:
    def __init__(self, model: WorkerModel, agenda: Agenda, listener: CacheListener | None) -> None:
        self.model = model
        self.engine = Engine(model.limits, listener)
        self._agenda = agenda
        self._times = model.profile.step_times
        self._legs: dict[Request, Leg] = {}
        self._inward, self._outward = (Wire(model.profile.link_bytes_per_s) for _ in range(2))
        copies = model.profile.kv_copies
        # One for each direction, by its target. The disk's reads and writes share one.
        self._buses = {tier: Wire(model.profile.host_bytes_per_s / copies) for tier in (Tier.DEVICE, Tier.HOST)}
        self._disk = Wire(model.disk_bytes_per_s / copies)
        self._step: Step | None = None
        # Of the step that is running: its start, its context, and how many of its repeats it is going to run.
        self._started_s, self._context_tokens, self._repeats = 0.0, 0, 0
        self._alarm_s: float | None = None
        self._is_lost = False

    def lose(self) -> None:
        """It ends none of its legs, and has nothing for those who pull."""
        self._is_lost = True
        self._step = None

    def receive(self, leg: Leg) -> None:
        self._legs[leg.request] = leg
        self._agenda.at(self._agenda.now_s + intake_seconds(self._times, leg.request.prompt_tokens), self._submit, leg)

    def _submit(self, leg: Leg) -> None:
        if leg.source and self.model.limits.disk_page_count:
            leg.request.offered_blocks = leg.source.engine.tiers.lendable_blocks(leg.request.keys)
        self.engine.submit(leg.request, self._agenda.now_s)
        self._poke()

    def _poke(self) -> None:
        if self._is_lost:
            return
        now_s, engine = self._agenda.now_s, self.engine
        for pull in engine.admit(now_s):
            self._start_pull(pull)
        for move in engine.tiers.new_moves():
            wire = self._disk if move.lower_tier is Tier.DISK else self._buses[move.target]
            ended_s = carry(len(move.host_pages) * self.model.page_bytes, now_s, wire)
            self._agenda.at(ended_s, self._finish_move, move)
        if self._step is None:
            self._start_step(now_s)
        elif self._repeats > 1 and engine.running_count > len(self._step.chunks):
            self._cut_jump_short(self._step, now_s)

    def _start_step(self, now_s: float) -> None:
        step = self._step = self.engine.schedule(now_s, _MAX_REPEATS)
        if step is None:
            if (deadline_s := self.engine.tiers.holds.next_deadline_s) not in (None, self._alarm_s):
                self._alarm_s = deadline_s
                self._agenda.at(deadline_s or now_s, self._poke)
            return
        self._started_s, self._repeats = now_s, step.repeats
        if step.repeats > 1:
            self._context_tokens = sum(chunk.first_token for chunk in step.chunks)
            seconds = decode_seconds(self._times, len(step.chunks), self._context_tokens, step.repeats)
        else:
            timed = [each for each in step.chunks if each.token_count == 1 or not self._legs[each.request].is_free]
            seconds = step_seconds(self._times, [(chunk.first_token, chunk.token_count) for chunk in timed])
        self._agenda.at(now_s + seconds, self._finish_step, step, step.repeats)

    def _cut_jump_short(self, step: Step, now_s: float) -> None:
        """A newcomer waits only for the pass that is running."""
        elapsed_s, repeats = now_s - self._started_s, 1
        for _ in range(2):
            mean_s = decode_seconds(self._times, len(step.chunks), self._context_tokens, repeats) / repeats
            repeats = max(1, math.ceil(elapsed_s / mean_s))
        if repeats < self._repeats:
            self._repeats = repeats
            seconds = decode_seconds(self._times, len(step.chunks), self._context_tokens, repeats)
            self._agenda.at(max(now_s, self._started_s + seconds), self._finish_step, step, repeats)

    def _finish_step(self, step: Step, repeats: int) -> None:
        if step is not self._step or repeats != self._repeats:
            return
        now_s, self._step = self._agenda.now_s, None
        self.engine.complete(step, now_s, repeats)
        for chunk in step.chunks:
            request = chunk.request
            if request.output_tokens == 1 and chunk.samples and (on_first_token := self._legs[request].on_first_token):
                on_first_token()
            if request.phase is Phase.FINISHED:
                leg = self._legs.pop(request)
                leg.on_end(request.report(now_s, leg.pulled_bytes))
        self._poke()

    def _start_pull(self, pull: Fetch) -> None:
        leg = self._legs[pull.request]
        source = leg.source
        assert source is not None
        lent = source.engine.tiers.lend(pull.keys, leg.hold_id)
        block_count = max(0, lent.tip.end_block - pull.first_block)
        sent_blocks = lent.tip.end_block if self.model.pulls_whole_prompts else block_count
        leg.pulled_bytes = sent_blocks and (sent_blocks + len(pull.state)) * self.model.page_bytes
        ready_s = self._agenda.now_s + self.model.profile.link_latency_s
        from_host = [Wire(source.model.profile.host_bytes_per_s)] * (lent.cache.tier is Tier.HOST)
        ended_s = carry(0 if leg.is_free else leg.pulled_bytes, ready_s, source._outward, self._inward, *from_host)
        self._agenda.at(ended_s, self._finish_pull, pull, source, lent, block_count)

    def _finish_pull(self, pull: Fetch, source: "VirtualWorker", lent: Lent, block_count: int) -> None:
        request = pull.request
        source.engine.tiers.give_back(lent, request.session if self._legs[request].drops_source else None)
        self.engine.finish_fetch(pull, 0 if source._is_lost else block_count, self._agenda.now_s)
        source._poke()
        self._poke()

    def _finish_move(self, move: Move) -> None:
        self.engine.finish_move(move, self._agenda.now_s)
        self._poke()
