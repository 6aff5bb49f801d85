"""The gateway in virtual time. It tells the routing core only what the real one does, when that does."""

from collections.abc import Callable
from functools import partial

from warmturn.common.chains import KeyChain
from warmturn.cost.steps import prefill_seconds
from warmturn.engine.eviction import Retention
from warmturn.engine.prefix_cache import Removed, Stored
from warmturn.engine.request import Request
from warmturn.routing.ledger import Ledger
from warmturn.routing.model import Prompt, Route
from warmturn.routing.router import Router
from warmturn.sim.agenda import Agenda
from warmturn.sim.fleet import FleetModel
from warmturn.sim.worker import Leg, VirtualWorker
from warmturn.wire.kv import LegReport, SessionTurn

_USUAL_RETENTION, _UNSEEDED = Retention(), Retention(goes_first=True)


class Turn:
    """One request on its way. `on_end` gets it back with its route, legs and times filled in."""

    __slots__ = (
        "cached_tokens",
        "first_token_s",
        "is_free",
        "keys",
        "legs",
        "on_end",
        "output_tokens",
        "prompt",
        "route",
    )
    route: Route
    first_token_s: float
    cached_tokens: int

    def __init__(self, keys: KeyChain, prompt: Prompt, output_tokens: int, on_end: Callable[["Turn"], None]) -> None:
        self.keys = keys
        self.prompt = prompt
        self.output_tokens = output_tokens
        self.on_end = on_end
        self.legs: list[LegReport] = []
        self.is_free = False


class Dispatcher:
    def __init__(self, fleet: FleetModel, agenda: Agenda) -> None:
        self.router = Router([each.spec for each in fleet.workers], fleet.routing)
        self.workers = {
            each.spec.name: VirtualWorker(
                each, agenda, partial(self._note_change, each.spec.name, Ledger()) if fleet.has_events else None
            )
            for each in fleet.workers
        }
        self._agenda = agenda
        self._routing = fleet.routing
        self._block_tokens = fleet.block_tokens
        self._asks_first = fleet.routing.asks_for_admission or fleet.routing.enable_backpressure

    def send(self, turn: Turn, session_id: str | None) -> None:
        turn.route = self.router.route(turn.prompt, session_id, self._agenda.now_s)
        if self._asks_first:
            self._ask_for_admission(turn, self._routing.longest_pause_s)
        else:
            self._depart(turn)

    def _ask_for_admission(self, turn: Turn, most_pause_s: float) -> None:
        route, worker, now_s = turn.route, self.workers[turn.route.worker], self._agenda.now_s
        backlog_s = partial(prefill_seconds, worker.model.profile.step_times, 0)
        answer = worker.engine.admission(route.session_id, route.prompt.tokens, backlog_s)
        if (pause_s := min(answer.recommended_pause_ms / 1000, most_pause_s)) >= 0.001:
            self._agenda.at(now_s + pause_s, self._ask_for_admission, turn, most_pause_s - pause_s)
            return
        if self._routing.asks_for_admission:
            turn.route = self.router.admit(route, answer, now_s)
        self._depart(turn)

    def _depart(self, turn: Turn) -> None:
        route = turn.route
        source = self.workers[route.source] if route.source else None
        if route.prefill_worker is None:
            self._answer(turn, source, None, route.drop_source)
            return
        retention = Retention(route.prefill_priority or 0, route.prefill_evicts_first)
        request = self._request(turn, 1, source, retention)
        request.hold_id = f"{route.session_id}/{route.turn}"
        leg = Leg(
            request, partial(self._hand_off, turn, request.hold_id), None, source, None, route.drop_source, turn.is_free
        )
        self.workers[route.prefill_worker].receive(leg)

    def _hand_off(self, turn: Turn, hold_id: str, report: LegReport) -> None:
        turn.legs.append(report)
        self.router.prefilled(turn.route, self._agenda.now_s, is_timely=not turn.is_free)
        self._answer(turn, self.workers[turn.route.prefill_worker or ""], hold_id, drops_source=False)

    def _answer(self, turn: Turn, source: VirtualWorker | None, hold_id: str | None, drops_source: bool) -> None:
        request = self._request(turn, turn.output_tokens, source, _USUAL_RETENTION if turn.route.is_kept else _UNSEEDED)
        leg = Leg(
            request, partial(self._end, turn), partial(self._start, turn), source, hold_id, drops_source, turn.is_free
        )
        self.workers[turn.route.worker].receive(leg)

    def _request(self, turn: Turn, output_tokens: int, source: VirtualWorker | None, retention: Retention) -> Request:
        session = SessionTurn(turn.route.session_id, turn.route.turn)
        return Request(turn.keys, turn.prompt.tokens, output_tokens, session, 0, source is not None, None, retention)

    def _start(self, turn: Turn) -> None:
        turn.first_token_s = self._agenda.now_s
        self.router.started(turn.route, turn.first_token_s, is_timely=not turn.is_free)

    def _end(self, turn: Turn, report: LegReport) -> None:
        turn.legs.append(report)
        # Tokens that a prefill worker has just computed are no hit.
        turn.cached_tokens = (
            turn.prompt.tokens if turn.is_free else min(turn.legs[0].reused_tokens, report.reused_tokens)
        )
        self.router.finished(turn.route, self._agenda.now_s, turn.output_tokens, turn.cached_tokens)
        turn.on_end(turn)

    def _note_change(self, worker: str, ledger: Ledger, change: Stored | Removed) -> None:
        keys = change.keys.tolist()
        if isinstance(change, Stored):
            losses = ledger.store(change.session_id, change.parent_key, keys, self._block_tokens, change.tier)
        else:
            losses = ledger.remove(keys, change.tier)
        self.router.note_losses(worker, losses)
