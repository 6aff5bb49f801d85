"""Drives the models' gates in real time: it holds the turns that must wait, and answers those that are refused."""

import asyncio
import time

from warmturn.gateway.accounts import Accounts
from warmturn.gateway.limits import Limits, shutting_down
from warmturn.gateway.parsing import ParsedRequest
from warmturn.routing.gate import Gate, Patience, Verdict
from warmturn.routing.teams import EVERYONE
from warmturn.routing.turn import Turn
from warmturn.wire import headers
from warmturn.wire.errors import ApiError

# The loop's timers count whole milliseconds, and one that fired early would find nothing to decide.
_TIMER_SLACK_S = 0.001


class Gating:
    def __init__(self, limits: Limits, accounts: Accounts) -> None:
        self._limits = limits
        self._accounts = accounts
        # A turn gets None if the router stops first.
        self._held: dict[Turn, asyncio.Future[Verdict | None]] = {}
        self._is_closed = False
        # For each gate that holds a turn, with when it is due.
        self._timers: dict[Gate, tuple[float, asyncio.TimerHandle]] = {}

    @property
    def held_count(self) -> int:
        return len(self._held)

    async def enter(self, request: ParsedRequest, turn: Turn, now_s: float) -> float:
        """Returns the seconds for which the turn was held, or raises its refusal. `leave` follows either way."""
        if (gate := request.pool.gate) is None:
            return 0.0
        team = request.caller.team if request.caller else EVERYONE
        verdict = gate.arrive(turn, now_s, request.parent_session, self._patience(request), team)
        self._set_timer(gate)
        if verdict is None:
            verdict = await self._hold(request, turn, now_s)
        if verdict.retry_after_s is not None:
            raise self._note_refusal(request, turn, verdict.waited_s, _fleet_full(verdict.retry_after_s))
        self._accounts.note_admitted(request, verdict.waited_s)
        return verdict.waited_s

    def leave(self, request: ParsedRequest, turn: Turn, now_s: float) -> None:
        if gate := request.pool.gate:
            gate.leave(turn, now_s)
            self._set_timer(gate)

    def close(self) -> None:
        """Those that are held are told to try again, which takes them to another router or to this one's successor."""
        self._is_closed = True
        for decided in self._held.values():
            if not decided.done():
                decided.set_result(None)

    def _patience(self, request: ParsedRequest) -> Patience:
        if self._is_closed or not request.is_patient:
            return Patience.LEAVES
        # A held turn keeps its place and its body, so held turns may take only half. The rest is for running ones.
        if self._limits.requests.is_over_half(request.team_name) or request.body.is_budget_over_half:
            return Patience.RETRIES
        return Patience.WAITS

    async def _hold(self, request: ParsedRequest, turn: Turn, since_s: float) -> Verdict:
        self._held[turn] = asyncio.get_running_loop().create_future()
        try:
            verdict = await self._held[turn]
        except asyncio.CancelledError:
            self._accounts.note_unserved(request, turn, time.monotonic() - since_s, retry_after_s=None)
            raise
        finally:
            del self._held[turn]
        if verdict is None:
            raise self._note_refusal(request, turn, time.monotonic() - since_s, shutting_down())
        return verdict

    def _note_refusal(self, request: ParsedRequest, turn: Turn, waited_s: float, refusal: ApiError) -> ApiError:
        self._accounts.note_unserved(request, turn, waited_s, refusal.retry_after_s)
        return refusal.with_headers(headers.waited(waited_s))

    def _set_timer(self, gate: Gate) -> None:
        due_s = gate.next_decision_s
        timer_due_s, timer = self._timers.get(gate, (None, None))
        if due_s == timer_due_s:
            return
        if timer:
            timer.cancel()
            del self._timers[gate]
        if due_s is not None:
            delay_s = due_s - time.monotonic() + _TIMER_SLACK_S
            self._timers[gate] = due_s, asyncio.get_running_loop().call_later(delay_s, self._decide, gate)

    def _decide(self, gate: Gate) -> None:
        del self._timers[gate]
        for verdict in gate.decide(time.monotonic()):
            decided = self._held[verdict.turn]
            # Its client may have left, and its handler not yet have run.
            if not decided.done():
                decided.set_result(verdict)
        self._set_timer(gate)


def _fleet_full(retry_after_s: int) -> ApiError:
    """Codex retries a 503 six times as often as a 429. Claude Code and OpenCode treat the two alike."""
    message = f"The fleet is full; try again in {retry_after_s} s"
    return ApiError(message, status=503, code="fleet_full", retry_after_s=retry_after_s)
