"""The gateway in virtual time. It tells the routing core only what the real one does, when that does."""

from collections.abc import Callable
from dataclasses import dataclass, field
from functools import partial

from warmturn.common.chains import KeyChain
from warmturn.cost.steps import prefill_seconds
from warmturn.engine.eviction import Retention
from warmturn.engine.prefix_cache import Removed, Stored
from warmturn.engine.request import Request
from warmturn.routing.gate import Patience, Verdict
from warmturn.routing.kv_events import KvEventIndex
from warmturn.routing.model import Outcome, Prompt, Route, State
from warmturn.routing.router import Router
from warmturn.routing.seeding import backpressure_s
from warmturn.routing.turn import Turn
from warmturn.sim.event_queue import EventQueue
from warmturn.sim.fleet import FleetModel
from warmturn.sim.worker import Leg, VirtualWorker
from warmturn.wire.apis import Usage
from warmturn.wire.kv import LegReport

_USUAL_RETENTION = Retention()
_UNSEEDED = Retention(goes_first=True)


@dataclass(slots=True, eq=False)
class SimulatedTurn:
    """One request on its way. `on_end` gets it back with its route, legs and times filled in."""

    keys: KeyChain
    prompt: Prompt
    output_tokens: int
    on_end: Callable[["SimulatedTurn"], None]
    # It stands for turns from before the run, so its prompt takes no time.
    is_free: bool = False
    # If the gate refuses it, this gets the seconds after which it may be sent again.
    on_refused: Callable[[int], None] = field(init=False)

    turn: Turn = field(init=False)
    # At the gate, since it was last sent.
    waited_s: float = field(default=0.0, init=False)
    route: Route = field(init=False)
    legs: list[LegReport] = field(default_factory=list, init=False)
    first_token_s: float = field(init=False)
    cached_tokens: int = field(init=False)


class VirtualGateway:
    def __init__(self, fleet: FleetModel, events: EventQueue) -> None:
        self.router = Router([model.spec for model in fleet.workers], fleet.routing.config())
        self.gate = fleet.new_gate(self.router) if self.router.config.has_gate else None
        self.workers = {}
        for model in fleet.workers:
            listener = partial(self._note_kv_event, model.spec.name, KvEventIndex()) if fleet.has_events else None
            self.workers[model.spec.name] = VirtualWorker(model, events, listener)
        self._events = events
        self._block_tokens = fleet.block_tokens
        self._open: dict[Turn, SimulatedTurn] = {}
        self._alarm_s: float | None = None

    def send(
        self,
        sent: SimulatedTurn,
        session: str | None,
        parent_session: str | None = None,
        patience: Patience = Patience.WAITS,
    ) -> None:
        now_s = self._events.now_s
        sent.turn = self.router.identify(sent.prompt, session, now_s)
        self._open[sent.turn] = sent
        verdict = self.gate.arrive(sent.turn, now_s, parent_session, patience) if self.gate else Verdict(sent.turn)
        if verdict:
            self._apply_verdict(verdict)
        self._set_alarm()

    def lose(self, worker: str) -> None:
        """Fails a worker. Its turns are sent again, as by the gateway before a first token and by clients after it."""
        assert not self.router.workers.has_prefill_workers, "a hand-off to a lost worker is not modelled"
        self.workers[worker].lose()
        self.router.workers.set_state(worker, State.DOWN)
        self.router.note_emptied(worker)
        for turn, sent in list(self._open.items()):
            if turn.reservation and turn.route.worker == worker:
                self.router.release(turn, Outcome.FAILED, self._events.now_s, failed_worker=worker)
                self._finish(sent)
                self._events.at(self._events.now_s, self.send, sent, turn.conversation.session.name)

    def _set_alarm(self) -> None:
        """Makes sure that the gate is asked again when it next has something to decide."""
        due_s = self.gate.next_decision_s if self.gate else None
        if due_s is not None and due_s != self._alarm_s:
            self._alarm_s = due_s
            self._events.at(max(due_s, self._events.now_s), self._decide, due_s)

    def _decide(self, due_s: float) -> None:
        # Events cannot be withdrawn, so an alarm that has been moved still rings.
        if self.gate is None or due_s != self._alarm_s:
            return
        self._alarm_s = None
        for verdict in self.gate.decide(self._events.now_s):
            self._apply_verdict(verdict)
        self._set_alarm()

    def _apply_verdict(self, verdict: Verdict) -> None:
        sent = self._open[verdict.turn]
        sent.waited_s = verdict.waited_s
        if verdict.retry_after_s is not None:
            self._finish(sent)
            sent.on_refused(verdict.retry_after_s)
            return
        sent.route = self.router.reserve(sent.turn, self._events.now_s)
        if self.router.config.asks_worker_first:
            self._ask_worker(sent, 0.0)
        else:
            self._dispatch(sent)

    def _ask_worker(self, sent: SimulatedTurn, waited_s: float) -> None:
        now_s = self._events.now_s
        worker = self.workers[sent.route.worker]
        backlog_s = partial(prefill_seconds, worker.model.profile.step_times, 0)
        answer = worker.scheduler.admission(sent.route.conversation.session_id, sent.prompt.tokens, backlog_s)
        if pause_s := backpressure_s(self.router.config, answer, waited_s):
            self._events.at(now_s + pause_s, self._ask_worker, sent, waited_s + pause_s)
            return
        if self.router.config.asks_for_admission:
            sent.route = self.router.admit(sent.turn, answer, now_s)
        self._dispatch(sent)

    def _dispatch(self, sent: SimulatedTurn) -> None:
        route = sent.route
        source = self.workers[route.source] if route.source else None
        if route.prefill_worker is None:
            self._answer(sent, source, hold_id=None, drops_source=route.drop_source)
            return
        retention = Retention(route.prefill_priority or 0, route.prefill_evicts_first)
        request = self._request(sent, output_tokens=1, source=source, retention=retention)
        request.hold_id = f"{route.conversation.session_id}/{route.conversation.turn}"
        on_end = partial(self._hand_off, sent, request.hold_id)
        leg = Leg(request, on_end, source=source, drops_source=route.drop_source, is_free=sent.is_free)
        self.workers[route.prefill_worker].receive(leg)

    def _hand_off(self, sent: SimulatedTurn, hold_id: str, report: LegReport) -> None:
        sent.legs.append(report)
        self.router.note_prefilled(sent.turn, self._events.now_s, is_timed=not sent.is_free)
        self._answer(sent, self.workers[sent.route.first_worker], hold_id, drops_source=False)

    def _answer(
        self, sent: SimulatedTurn, source: VirtualWorker | None, hold_id: str | None, drops_source: bool
    ) -> None:
        retention = _USUAL_RETENTION if sent.route.is_kept else _UNSEEDED
        request = self._request(sent, sent.output_tokens, source, retention)
        request.retires = sent.route.retired
        leg = Leg(
            request,
            on_end=partial(self._end, sent),
            on_first_token=partial(self._note_first_token, sent),
            source=source,
            hold_id=hold_id,
            drops_source=drops_source,
            is_free=sent.is_free,
        )
        self.workers[sent.route.worker].receive(leg)

    def _request(
        self, sent: SimulatedTurn, output_tokens: int, source: VirtualWorker | None, retention: Retention
    ) -> Request:
        return Request(
            sent.keys,
            sent.prompt.tokens,
            output_tokens,
            session=sent.route.conversation,
            wants_pull=source is not None,
            retention=retention,
        )

    def _note_first_token(self, sent: SimulatedTurn) -> None:
        sent.first_token_s = self._events.now_s
        self.router.note_first_token(sent.turn, sent.first_token_s, is_timed=not sent.is_free)

    def _end(self, sent: SimulatedTurn, report: LegReport) -> None:
        sent.legs.append(report)
        # Tokens that a prefill worker has just computed are no hit.
        reused_tokens = min(sent.legs[0].reused_tokens, report.reused_tokens)
        sent.cached_tokens = sent.prompt.tokens if sent.is_free else reused_tokens
        usage = Usage(sent.prompt.tokens, sent.output_tokens, sent.cached_tokens)
        self.router.release(sent.turn, Outcome.OK, self._events.now_s, usage)
        self._finish(sent)
        sent.on_end(sent)

    def _finish(self, sent: SimulatedTurn) -> None:
        del self._open[sent.turn]
        if self.gate:
            self.gate.leave(sent.turn, self._events.now_s)
            self._set_alarm()
        self.router.finish(sent.turn, self._events.now_s)

    def _note_kv_event(self, worker: str, index: KvEventIndex, event: Stored | Removed) -> None:
        keys = event.keys.tolist()
        if isinstance(event, Stored):
            losses = index.store(event.session_id, event.parent_key, keys, self._block_tokens, event.tier)
        else:
            losses = index.remove(keys, event.tier)
        self.router.note_losses(worker, losses)
