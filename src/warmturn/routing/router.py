"""The routing core. The gateway drives it in real time, and a simulation in virtual time.

For each turn a driver calls `route`, then `admit` if it has asked the worker, `prefilled` when a prefill leg has
answered, `started` at the first token, and `finished` however the turn ends.
"""

from collections.abc import Collection, Mapping, Sequence
from dataclasses import dataclass

from msgspec.structs import replace

from warmturn.routing.admission import Room
from warmturn.routing.ledger import Losses
from warmturn.routing.liveness import Liveness
from warmturn.routing.loads import Charge, Loads, WorkerLoad
from warmturn.routing.model import NoRoute, Prompt, Route, RouteKind, WorkerSpec
from warmturn.routing.plans import Planner, Turn
from warmturn.routing.policies.base import Candidate, Situation
from warmturn.routing.policies.cost import Cost
from warmturn.routing.residency import TieredResidency
from warmturn.routing.roster import Answerers, Roster
from warmturn.routing.sessions import Sessions
from warmturn.routing.settings import Mechanism, RoutingSettings
from warmturn.routing.speeds import Speeds
from warmturn.wire.kv import REWRITE_SHARE, Admission

# Estimates of tokens are rough, and engines count whole blocks. Only a gross shortfall says that a prefix is gone.
_LEAST_EXPECTED_TOKENS = 512
_LEAST_SHARE_FOUND = 0.6


@dataclass(slots=True)
class _Flight:
    turn: Turn
    # For a direct turn that should hit: when its worker last used that prefix.
    used_at: int | None
    # When it left, if its first leg met no queue, and once that is known how long the leg took to its first token.
    departed_s: float | None
    ttft_s: float | None = None
    has_started: bool = False

    def note_first_token(self, now_s: float) -> None:
        if self.departed_s is not None and self.ttft_s is None:
            self.ttft_s = now_s - self.departed_s


class Router:
    def __init__(self, workers: Sequence[WorkerSpec], settings: RoutingSettings) -> None:
        self._mechanism = settings.only_mechanism()
        self.roster = Roster(self._mechanism)
        self.loads = Loads()
        self._threshold_tokens = settings.direct_max_uncached_tokens()
        self._prefill_policy, self._answer_policy = settings.new_policy(), settings.new_policy()
        self.speeds = Speeds()
        self._prices_prefills = settings.prices_prefills and self._mechanism is Mechanism.KVCACHE_CENTRIC
        self._planner = Planner(settings, self.speeds, self._answer_policy.drops)
        self._liveness = Liveness()
        self._residency = TieredResidency()
        self._sessions = Sessions()
        self._flights: dict[Route, _Flight] = {}
        for worker in workers:
            self.add_worker(worker)

    def add_worker(self, spec: WorkerSpec) -> None:
        """A worker that is added again has restarted or been flushed, so its cache is taken to be empty."""
        self.roster.add(spec)
        self.loads.setdefault(spec.name, WorkerLoad())
        self._residency.track_tiers(spec)
        self._sessions.note_empty(spec.name)

    def remove_worker(self, name: str) -> None:
        assert self.loads[name].requests == 0, "its turns end first"
        self.roster.remove(name)
        self._residency.forget(name)
        del self.loads[name]

    def recall(self, worker: str, resident_tokens: Mapping[str, int], now_s: float) -> None:
        """Learn the sessions that a worker has from before this router's start."""
        only_prefills = self.roster.only_prefills(self.roster.specs[worker])
        for session_id, tokens in resident_tokens.items():
            if tokens <= 0 or (session := self._sessions.recall(session_id, now_s)) is None:
                continue
            if only_prefills:
                session.recalled_tokens = session.recalled_tokens or 1
                self._sessions.assign(session, session.home, worker)
            elif tokens > session.recalled_tokens:
                session.recalled_tokens = tokens
                self._sessions.assign(session, worker, session.prefill_worker)

    def note_losses(self, worker: str, losses: Losses) -> None:
        for session_id, lost_tokens in losses.items():
            if (session := self._sessions.get(session_id)) and session.home == worker:
                session.lost_tokens = lost_tokens

    def route(
        self,
        prompt: Prompt,
        session_id: str | None,
        now_s: float,
        target: str | None = None,
        avoid: Collection[str] = (),
    ) -> Route:
        """`target` is the worker to answer, where the client has chosen one. `avoid` cannot have this turn."""
        prefillers, answerers = self.roster.usable(avoid)
        answerers = Answerers(spec for spec in answerers if spec.name == target) if target else answerers
        if not answerers:
            raise NoRoute(self.roster.why_no_route(avoid))
        matches = self._residency.matches(prompt)
        session_id = session_id or self._sessions.recognise(prompt, matches[-1][0] if matches else 0)
        session = self._sessions.begin_turn(session_id, now_s)
        cached = dict.fromkeys(self.loads, 0)
        for key_count, holders in matches:
            cached.update(dict.fromkeys(holders, prompt.tokens_in(key_count)))
        if session.home and session.home in cached:
            at_home = max((key_count for key_count, holders in matches if session.home in holders), default=0)
            cached[session.home] = session.cached_at_home(prompt, at_home)
        if session.answered_s is not None:
            self._liveness.note_pause(now_s - session.answered_s)
        self._liveness.remove(session_id)
        self._liveness.expire(now_s)
        self.speeds.note_prompt(prompt.tokens)
        turn = Turn(prompt, session_id, replace(session), cached, self._residency.host_only_tokens(prompt, matches))
        situation = self._situation(turn, prefillers, answerers, now_s)
        candidates = self._candidates(self._preferred(answerers, turn, bool(prefillers)), turn, answerers, now_s)
        worker = self.roster.specs[self._answer_policy.pick(candidates, situation).name]
        return self._depart(turn, worker, prefillers, answerers, None, situation, now_s)

    def admit(self, route: Route, answer: Admission, now_s: float, avoid: Collection[str] = ()) -> Route:
        """The route to take instead, now that its worker has said how it stands."""
        turn, worker = self._flights[route].turn, self.roster.specs[route.worker]
        prefillers, answerers = self.roster.usable(avoid)
        if worker not in answerers:
            return route
        self.loads.charge(route, [], now_s)
        del self._flights[route]
        # Workers may have joined meanwhile.
        turn.cached.update(dict.fromkeys(self.loads.keys() - turn.cached.keys(), 0))
        resident, session = answer.resident_tokens, turn.session
        is_expected = resident is not None and session.is_kept and session.home == worker.name
        if is_expected and (resident or 0) < _LEAST_SHARE_FOUND * session.answered_tokens(turn.prompt):
            turn.cached[worker.name] = min(turn.cached[worker.name], resident or 0)
        chosen = [spec for spec in prefillers if spec.name == route.prefill_worker]
        situation = self._situation(turn, chosen or prefillers, answerers, now_s)
        return self._depart(turn, worker, chosen or prefillers, answerers, answer, situation, now_s)

    def prefilled(self, route: Route, now_s: float, is_timely: bool = True) -> None:
        assert route.prefill_worker is not None
        if is_timely:
            self._flights[route].note_first_token(now_s)
        if not route.prefill_evicts_first:
            self._residency.add(route.prefill_worker, route.prompt)
        self.loads.charge(route, [Charge(route.worker, 0, route.prompt.tokens)], now_s)

    def started(self, route: Route, now_s: float, is_timely: bool = True) -> None:
        """Speeds are learnt only where `now_s` is truly that of a first token, which for a whole answer it is not."""
        flight = self._flights[route]
        flight.has_started = True
        if is_timely:
            flight.note_first_token(now_s)
        self._sessions.note_start(route.session_id, route.turn, route.prompt, route.is_kept)
        if route.is_kept:
            is_as_long = route.prompt.tokens >= REWRITE_SHARE * flight.turn.session.answered_tokens(route.prompt)
            is_rewrite = is_as_long and self.roster.specs[route.worker].evicts_on_hint
            self._residency.add(route.worker, route.prompt, route.session_id, is_rewrite)
        if route.source in self.loads and route.drop_source:
            self._residency.drop(route.source or "", route.session_id)
        self.loads.charge(route, [Charge(route.worker, 0, route.prompt.tokens)], now_s)

    def finished(self, route: Route, now_s: float, output_tokens: int | None, cached_tokens: int | None = None) -> None:
        """`output_tokens` is None for a turn that failed or was abandoned. `cached_tokens` is the worker's count."""
        self.loads.charge(route, [], now_s)
        flight = self._flights.pop(route)
        if output_tokens is not None:
            self._sessions.note_answer(route.session_id, route.turn, route.prompt, output_tokens, now_s)
            if route.is_kept:
                self._liveness.place(route.session_id, route.worker, route.prompt.tokens + output_tokens, now_s)
            self._learn(route, flight, cached_tokens)
        elif not flight.has_started:
            self._sessions.take_back_turn(route.session_id, flight.turn.session)
            self._liveness.remove(route.session_id)
        if flight.used_at is not None and cached_tokens is not None:
            is_hit = cached_tokens >= _LEAST_SHARE_FOUND * flight.turn.cached[route.worker]
            self._residency.note_hit(route.worker, flight.used_at, is_hit)

    def known_keys(self, prompt: Prompt) -> int:
        """How many of a prompt's leading keys have been sent to any worker, as far as is remembered."""
        return max((key_count for key_count, _ in self._residency.matches(prompt)), default=0)

    def _learn(self, route: Route, flight: _Flight, counted_tokens: int | None) -> None:
        if flight.ttft_s is None:
            return
        worker, turn, tokens = route.prefill_worker or route.worker, flight.turn, route.prompt.tokens
        own, believed = turn.cached[worker], max(turn.cached[worker], turn.cached[route.source or worker])
        cached = min(believed if counted_tokens is None else counted_tokens, tokens)
        restored = min(turn.on_host.get(worker, 0), cached)
        self.speeds.observe(
            cached, tokens - cached, max(0, cached - own) if route.source else 0, restored, flight.ttft_s
        )

    def _situation(self, turn: Turn, prefillers: list[WorkerSpec], answerers: Answerers, now_s: float) -> Situation:
        can_pull = self._mechanism is Mechanism.KVCACHE_CENTRIC and answerers.all_pull
        can_drop = can_pull and answerers.all_drop
        situation = Situation(turn.prompt.tokens, turn.session.turn == 1, self.speeds, can_pull, can_drop)
        if prefillers and self._prices_prefills and isinstance(self._answer_policy, Cost):
            candidates = self._candidates(prefillers, turn, answerers, now_s)
            return replace(situation, prefiller=self._answer_policy.pick_prefiller(candidates, situation))
        return situation

    def _depart(
        self,
        turn: Turn,
        worker: WorkerSpec,
        prefillers: list[WorkerSpec],
        answerers: Answerers,
        answer: Admission | None,
        situation: Situation,
        now_s: float,
    ) -> Route:
        def pick_prefiller() -> WorkerSpec:
            chosen = situation.prefiller or self._prefill_policy.pick(
                self._candidates(prefillers, turn, answerers, now_s), situation
            )
            return self.roster.specs[chosen.name]

        is_cheaper_direct = None
        if situation.prefiller and isinstance(self._answer_policy, Cost):
            (candidate,) = self._candidates([worker], turn, answerers, now_s)
            is_cheaper_direct = self._answer_policy.skips_prefiller(candidate, situation)
        room = Room.on(worker, self.loads[worker.name], turn.prompt, answer)
        holder, pick = self._holder(turn, worker, answerers), pick_prefiller if prefillers else None
        route, charges = self._planner.plan(turn, worker, holder, room, pick, is_cheaper_direct)
        meets_queue = self.loads[route.prefill_worker or route.worker].queued_prefill_tokens or not room.has_room
        self.loads.charge(route, charges, now_s)
        should_hit = route.kind is RouteKind.DIRECT and turn.cached[worker.name] >= _LEAST_EXPECTED_TOKENS
        used_at = self._residency.last_use(worker.name, turn.prompt) if should_hit else None
        self._flights[route] = _Flight(turn, used_at, None if meets_queue else now_s)
        self._liveness.place(turn.session_id, worker.name, turn.prompt.tokens, now_s)
        if session := self._sessions.get(turn.session_id):
            self._sessions.assign(session, worker.name, route.prefill_worker or turn.session.prefill_worker)
        return route

    def _preferred(self, answerers: Answerers, turn: Turn, has_prefiller: bool) -> list[WorkerSpec]:
        if self._mechanism is Mechanism.PD_DISAGGREGATION and has_prefiller:
            return [spec for spec in answerers if spec.takes_handoff] or answerers
        if answerers.all_serve_alone:
            return answerers
        # Where decode workers cannot prefill, only the others can take a small append as it is.
        least_cached = turn.prompt.tokens - self._threshold_tokens
        return [spec for spec in answerers if spec.serves_alone and turn.cached[spec.name] >= least_cached] or answerers

    def _holder(self, turn: Turn, worker: WorkerSpec, answerers: Answerers) -> WorkerSpec:
        """Where the most of a prompt can be had from. Another session's worker must save a large prefill."""
        if not worker.pulls or self._mechanism is Mechanism.PD_COLO:
            return worker
        cached, home = turn.cached, self.roster.specs.get(turn.session.home or "")
        nearest = worker
        # Whatever the home is believed to have. Asking costs little, and it is how the home learns to drop.
        if (
            home
            and home.pulls
            and self.roster.is_reachable(home.name)
            and (home.drops or cached[home.name] > cached[worker.name])
        ):
            nearest = home
        at_hand = max(cached[nearest.name], cached[worker.name])
        if max(cached.values()) - at_hand <= self._threshold_tokens:
            return nearest
        richest = self.roster.specs[max(answerers.pulling_names, key=cached.__getitem__)]
        return richest if cached[richest.name] - at_hand > self._threshold_tokens else nearest

    def _candidates(self, specs: list[WorkerSpec], turn: Turn, answerers: Answerers, now_s: float) -> list[Candidate]:
        """`specs` all answer, or all only prefill."""
        are_prefillers, session, tokens, cached = (
            self.roster.only_prefills(specs[0]),
            turn.session,
            turn.prompt.tokens,
            turn.cached,
        )
        familiar, richest = session.prefill_worker if are_prefillers else session.home, 0
        if self._mechanism is Mechanism.KVCACHE_CENTRIC or are_prefillers:
            richest = max(map(cached.__getitem__, answerers.pulling_names), default=0)
        loads, sessions, live = self.loads, self._sessions.per_worker, self._liveness.tokens
        return [
            Candidate(
                name := spec.name,
                own := cached[name],
                tokens - own,
                turn.on_host.get(name, 0),
                richest - own if spec.pulls and richest > own else 0,
                name == familiar,
                (load := loads[name]).requests,
                load.queued_prefill_tokens,
                load.queued_prefill_s(now_s),
                load.context_tokens,
                load.awaited_tokens,
                load.awaited_requests,
                sessions.get(name, 0),
                live.get(name, 0),
                spec.capacity_tokens,
                spec.total_capacity_tokens,
            )
            for spec in specs
        ]
