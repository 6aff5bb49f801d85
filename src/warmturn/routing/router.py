"""The routing core. The gateway drives it in real time, and a simulation in virtual time.

For each turn a driver calls `route`, then `admit` if it has asked the worker, `prefilled` when a prefill leg has
answered, `started` at the first token, and `finished` however the turn ends.
"""

from collections.abc import Collection, Mapping, Sequence
from dataclasses import dataclass

from msgspec.structs import replace

from warmturn.routing.admission import Room
from warmturn.routing.ledger import Losses
from warmturn.routing.loads import Charge, Loads, WorkerLoad
from warmturn.routing.model import NoRoute, Prompt, Route, RouteKind, WorkerSpec
from warmturn.routing.plans import Planner, Turn
from warmturn.routing.policies import POLICIES, Candidate, Policy
from warmturn.routing.residency import TieredResidency
from warmturn.routing.roster import Roster
from warmturn.routing.sessions import Sessions
from warmturn.routing.settings import Mechanism, RoutingSettings
from warmturn.wire.kv import Admission

# Estimates of tokens are rough, and engines count whole blocks. Only a gross shortfall says that a prefix is gone.
_LEAST_EXPECTED_TOKENS = 512
_LEAST_SHARE_FOUND = 0.6


@dataclass(slots=True)
class _Flight:
    turn: Turn
    # For a direct turn that should hit: when its worker last used that prefix.
    used_at: int | None
    has_started: bool = False


class Router:
    def __init__(self, workers: Sequence[WorkerSpec], settings: RoutingSettings) -> None:
        self._mechanism = settings.only_mechanism()
        self.roster = Roster(self._mechanism)
        self.loads = Loads()
        self._threshold_tokens = settings.direct_max_uncached_tokens()
        self._planner = Planner(settings)
        self._prefill_policy, self._answer_policy = POLICIES[settings.policy_name](), POLICIES[settings.policy_name]()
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
        answerers = [spec for spec in answerers if spec.name == target] if target else answerers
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
        turn = Turn(prompt, session_id, replace(session), cached, self._residency.host_only_tokens(prompt, matches))
        worker = self._pick(self._answer_policy, self._preferred(answerers, turn, bool(prefillers)), turn, session.home)
        return self._depart(turn, worker, prefillers, answerers, None)

    def admit(self, route: Route, answer: Admission, avoid: Collection[str] = ()) -> Route:
        """The route to take instead, now that its worker has said how it stands."""
        turn, worker = self._flights[route].turn, self.roster.specs[route.worker]
        prefillers, answerers = self.roster.usable(avoid)
        if worker not in answerers:
            return route
        self.loads.charge(route, [])
        del self._flights[route]
        # Workers may have joined meanwhile.
        turn.cached.update(dict.fromkeys(self.loads.keys() - turn.cached.keys(), 0))
        resident, session = answer.resident_tokens, turn.session
        is_expected = resident is not None and session.is_kept and session.home == worker.name
        if is_expected and (resident or 0) < _LEAST_SHARE_FOUND * session.answered_tokens(turn.prompt):
            turn.cached[worker.name] = min(turn.cached[worker.name], resident or 0)
        chosen = [spec for spec in prefillers if spec.name == route.prefill_worker]
        return self._depart(turn, worker, chosen or prefillers, answerers, answer)

    def prefilled(self, route: Route) -> None:
        assert route.prefill_worker is not None
        if not route.prefill_evicts_first:
            self._residency.add(route.prefill_worker, route.prompt)
        self.loads.charge(route, [Charge(route.worker, 0, route.prompt.tokens)])

    def started(self, route: Route) -> None:
        self._flights[route].has_started = True
        self._sessions.note_start(route.session_id, route.turn, route.prompt, route.is_kept)
        if route.is_kept:
            self._residency.add(route.worker, route.prompt)
        if route.source and route.drop_source:
            self._residency.drop(route.source, route.prompt)
        self.loads.charge(route, [Charge(route.worker, 0, route.prompt.tokens)])

    def finished(self, route: Route, output_tokens: int | None, cached_tokens: int | None = None) -> None:
        """`output_tokens` is None for a turn that failed or was abandoned. `cached_tokens` is the worker's count."""
        self.loads.charge(route, [])
        flight = self._flights.pop(route)
        if output_tokens is not None:
            self._sessions.note_answer(route.session_id, route.turn, route.prompt, output_tokens)
        elif not flight.has_started:
            self._sessions.take_back_turn(route.session_id, flight.turn.session)
        if flight.used_at is not None and cached_tokens is not None:
            is_hit = cached_tokens >= _LEAST_SHARE_FOUND * flight.turn.cached[route.worker]
            self._residency.note_hit(route.worker, flight.used_at, is_hit)

    def known_keys(self, prompt: Prompt) -> int:
        """How many of a prompt's leading keys have been sent to any worker, as far as is remembered."""
        return max((key_count for key_count, _ in self._residency.matches(prompt)), default=0)

    def _depart(
        self,
        turn: Turn,
        worker: WorkerSpec,
        prefillers: list[WorkerSpec],
        answerers: list[WorkerSpec],
        answer: Admission | None,
    ) -> Route:
        def pick_prefiller() -> WorkerSpec:
            return self._pick(self._prefill_policy, prefillers, turn, turn.session.prefill_worker)

        room = Room.on(worker, self.loads[worker.name], turn.prompt, answer)
        holder = self._holder(turn, worker, answerers)
        route, charges = self._planner.plan(turn, worker, holder, room, pick_prefiller if prefillers else None)
        self.loads.charge(route, charges)
        should_hit = route.kind is RouteKind.DIRECT and turn.cached[worker.name] >= _LEAST_EXPECTED_TOKENS
        self._flights[route] = _Flight(turn, self._residency.last_use(worker.name, turn.prompt) if should_hit else None)
        if session := self._sessions.get(turn.session_id):
            self._sessions.assign(session, worker.name, route.prefill_worker or turn.session.prefill_worker)
        return route

    def _preferred(self, answerers: list[WorkerSpec], turn: Turn, has_prefiller: bool) -> list[WorkerSpec]:
        if self._mechanism is Mechanism.PD_DISAGGREGATION and has_prefiller:
            return [spec for spec in answerers if spec.takes_handoff] or answerers
        if all(spec.serves_alone for spec in answerers):
            return answerers
        # Where decode workers cannot prefill, only the others can take a small append as it is.
        least_cached = turn.prompt.tokens - self._threshold_tokens
        return [spec for spec in answerers if spec.serves_alone and turn.cached[spec.name] >= least_cached] or answerers

    def _holder(self, turn: Turn, worker: WorkerSpec, answerers: list[WorkerSpec]) -> WorkerSpec:
        """Where the most of a prompt can be had from. Another session's worker must save a large prefill."""
        if not worker.pulls or self._mechanism is Mechanism.PD_COLO:
            return worker
        cached, home = turn.cached, self.roster.specs.get(turn.session.home or "")
        nearest = worker
        if home and home.pulls and self.roster.is_reachable(home.name) and cached[home.name] > cached[worker.name]:
            nearest = home
        if max(cached.values()) - cached[nearest.name] <= self._threshold_tokens:
            return nearest
        richest = self.roster.specs[max([spec.name for spec in answerers if spec.pulls], key=cached.__getitem__)]
        return richest if cached[richest.name] - cached[nearest.name] > self._threshold_tokens else nearest

    def _pick(self, policy: Policy, specs: list[WorkerSpec], turn: Turn, familiar: str | None) -> WorkerSpec:
        loads, sessions, tokens, cached = self.loads, self._sessions.per_worker, turn.prompt.tokens, turn.cached
        candidates = [
            Candidate(
                name,
                cached[name],
                tokens - cached[name],
                name == familiar,
                (load := loads[name]).requests,
                load.queued_prefill_tokens,
                load.context_tokens,
                sessions.get(name, 0),
                turn.on_host.get(name, 0),
            )
            for name in [spec.name for spec in specs]
        ]
        return self.roster.specs[policy.pick(candidates, starts_session=turn.session.turn == 1).name]
