"""The replayer in virtual time. It writes the records that the real one does."""

from collections import Counter, deque
from collections.abc import Callable, Iterable
from functools import partial

from msgspec.structs import replace

from warmturn.common.heap import collector_paused
from warmturn.measure.families import DueTurn
from warmturn.measure.records import Record, Unsent
from warmturn.measure.schedule import Schedule
from warmturn.measure.settings import TargetSettings
from warmturn.measure.workload import Workload
from warmturn.routing.gate import Patience
from warmturn.routing.model import Prompt
from warmturn.sim.event_queue import EventQueue
from warmturn.sim.fleet import FleetModel
from warmturn.sim.gateway import SimulatedTurn, VirtualGateway
from warmturn.sim.keys import TraceKeys


class Simulation:
    def __init__(self, fleet: FleetModel, workload: Workload, on_record: Callable[[Record], None]) -> None:
        trace = workload.trace
        # Turns that were longer than the context.
        self.skipped = 0
        self.events = EventQueue()
        self.gateway = VirtualGateway(fleet, self.events)
        self.schedule = Schedule(workload, fleet.workers[-1].profile.step_times)
        # Called when the gate holds or refuses a turn's first send.
        self.on_wait: Callable[[], None] | None = None
        # Sessions that are under way pay for their first prompts, as they do live.
        self.starts_cold = False
        self._on_record = on_record
        self._pacing = workload.pacing
        self._block_tokens = fleet.block_tokens
        self._context_tokens = fleet.context_tokens
        self._keys = TraceKeys(trace, fleet.block_tokens)
        self._names_sessions = trace.origin.sessions != "unknown"
        has_oracle = fleet.routing.kvcache_seed_only_multiturn_sessions
        # Only that oracle may tell the router that a session has no other turn.
        self._turn_counts = Counter(request.session_id for request in trace.requests) if has_oracle else Counter[str]()
        self._in_flight = 0
        # Turns that are due, and wait for a place under the limit on requests in flight.
        self._held_back: deque[DueTurn] = deque()

    @collector_paused()
    def run(self) -> None:
        self._enqueue(self.schedule.start())
        self.events.run()

    def unsent(self, targets: TargetSettings) -> Unsent:
        return self.schedule.unsent(targets)

    def _enqueue(self, turns: Iterable[DueTurn]) -> None:
        for turn in turns:
            self.events.at(turn.due_s, self._note_due, turn)

    def _note_due(self, turn: DueTurn) -> None:
        request = turn.request
        if request.input_length + request.output_length <= self._context_tokens:
            self._held_back.append(turn)
            self._fill_slots()
            return
        # It is longer than the context, and is skipped. Later turns may still start from its keys.
        if self.schedule.is_wanted(turn):
            self._keys.take(request, turn.family.round_number)
            if turn.due_s >= self._pacing.recorded_from_s:
                self.skipped += 1
            self.schedule.note_skipped(turn)
        self._enqueue(self.schedule.end(turn, self.events.now_s))

    def _fill_slots(self) -> None:
        while self._held_back and self._in_flight != self._pacing.most_in_flight:
            turn = self._held_back.popleft()
            if not self.schedule.is_wanted(turn):
                self.schedule.end(turn, self.events.now_s)
                continue
            if self._pacing.time_scale is None:
                # Unpaced, there is no schedule to fall behind: the limit is the load.
                turn.due_s = self.events.now_s
            self._in_flight += 1
            sent = self._new_simulated_turn(turn)
            self._send(turn, sent)
            if self.on_wait and sent.turn.reservation is None:
                self.on_wait()

    def _new_simulated_turn(self, turn: DueTurn) -> SimulatedTurn:
        request = turn.request
        keys = self._keys.take(request, turn.family.round_number)
        prompt = Prompt(
            keys[: request.input_length // self._block_tokens],
            request.input_length,
            max_output_tokens=request.output_length,
            is_only_turn=self._turn_counts.get(request.session_id) == 1,
        )
        sent = SimulatedTurn(keys, prompt, request.output_length, partial(self._note_answered, turn))
        # A session that was under way when the run began would have had its cache.
        is_resumed = turn.is_opening and request.turn > 1 and turn.due_s < self._pacing.recorded_from_s
        sent.is_free = is_resumed and not self.starts_cold
        return sent

    def _send(self, turn: DueTurn, sent: SimulatedTurn) -> None:
        may_wait = turn.may_wait
        self.schedule.note_sent(turn)
        turn.attempts.note_sent(self.events.now_s)
        sent.on_refused = partial(self._note_refused, turn, sent)
        session = turn.session_id if self._names_sessions else None
        parent = turn.parent_session_id if self._names_sessions else None
        self.gateway.send(sent, session, parent, Patience.WAITS if may_wait else Patience.LEAVES)
        if not may_wait and not turn.attempts.has_given_up:
            turn.family.is_admitted = True

    def _note_refused(self, turn: DueTurn, sent: SimulatedTurn, retry_after_s: int) -> None:
        now_s = self.events.now_s
        # The two refer to each other, and the collector is paused.
        del sent.on_refused
        if self.schedule.note_refused(turn, retry_after_s, now_s):
            self.events.at(now_s + retry_after_s, self._retry, turn, sent)
            return
        # Its family is over before anything else is sent, and the gateway is not called from within itself.
        self._end(turn, None)
        self.events.at(now_s, self._fill_slots)

    def _retry(self, turn: DueTurn, sent: SimulatedTurn) -> None:
        if self.schedule.is_wanted(turn):
            self._send(turn, sent)
            return
        turn.attempts.give_up(self.events.now_s)
        self._end(turn, None)
        self._fill_slots()

    def _note_answered(self, turn: DueTurn, sent: SimulatedTurn) -> None:
        del sent.on_refused
        self.schedule.note_answered(turn, sent.waited_s)
        self._end(turn, sent)
        self._fill_slots()

    def _end(self, turn: DueTurn, answered: SimulatedTurn | None) -> None:
        self._in_flight -= 1
        if answered is None:
            self._keys.forget(turn.request, turn.family.round_number)
        self._enqueue(self.schedule.end(turn, self.events.now_s))
        if self.schedule.is_recorded(turn):
            self._on_record(self._record(turn, answered))

    def _record(self, turn: DueTurn, answered: SimulatedTurn | None) -> Record:
        now_s = self.events.now_s
        sent_s = turn.attempts.first_sent_s
        record = replace(
            self.schedule.record_of(turn), latency_s=now_s - sent_s, latency_from_schedule_s=now_s - turn.due_s
        )
        if answered is None:
            return replace(record, error="refused by the gate, until the client gave up")
        route = answered.route
        output_tokens = record.output_length
        return replace(
            record,
            route=route.kind.value,
            reason=route.reason,
            worker=route.worker,
            prefill_worker=route.prefill_worker,
            source_worker=route.source,
            prompt_tokens=record.input_length,
            output_tokens=output_tokens,
            cached_tokens=answered.cached_tokens,
            ttft_s=answered.first_token_s - sent_s,
            time_to_content_s=answered.first_token_s - sent_s,
            tpot_s=(now_s - answered.first_token_s) / (output_tokens - 1) if output_tokens > 1 else None,
            legs=answered.legs,
        )
