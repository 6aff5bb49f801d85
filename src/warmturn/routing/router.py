"""The routing core. The gateway drives it in real time, and a simulation in virtual time.

For each turn a driver calls `route`, then `prefilled` when a prefill leg has answered, `started` at the
first token, and `finished` however the turn ends. Load is the sum over turns in flight, so it cannot drift.
"""

from collections.abc import Collection, Sequence
from dataclasses import dataclass, replace

from warmturn.routing.model import NoRoute, Prompt, Route, RouteKind, WorkerSpec
from warmturn.routing.policies import POLICIES, Candidate, Policy
from warmturn.routing.residency import Residency
from warmturn.routing.roster import Roster
from warmturn.routing.sessions import Session, Sessions
from warmturn.routing.settings import Mechanism, PolicyName


@dataclass(slots=True)
class WorkerLoad:
    requests: int = 0
    queued_prefill_tokens: int = 0
    context_tokens: int = 0


@dataclass(frozen=True, slots=True)
class _Charge:
    """What one leg of a turn in flight adds to a worker's load."""

    worker: str
    prefill_tokens: int
    context_tokens: int


@dataclass(frozen=True, slots=True)
class _Turn:
    """What is known of a turn while it is being routed."""

    prompt: Prompt
    session: Session
    # Tokens of this prompt on each worker, by the router's belief.
    cached: dict[str, int]


class Router:
    def __init__(
        self,
        workers: Sequence[WorkerSpec],
        mechanism: Mechanism,
        policy: PolicyName,
        direct_max_uncached_tokens: int,
    ) -> None:
        self.roster = Roster(mechanism)
        self.loads: dict[str, WorkerLoad] = {}
        self._mechanism = mechanism
        self._direct_max_uncached_tokens = direct_max_uncached_tokens
        self._prefill_policy, self._answer_policy = POLICIES[policy](), POLICIES[policy]()
        self._residency = Residency({})
        self._sessions = Sessions()
        self._charges: dict[Route, list[_Charge]] = {}
        # For each turn that has not begun, the workers that its session had before it.
        self._former_workers: dict[Route, tuple[str | None, str | None]] = {}
        for worker in workers:
            self.add_worker(worker)

    def add_worker(self, spec: WorkerSpec) -> None:
        """A worker that is added again has restarted, so its cache is taken to be empty."""
        self.roster.add(spec)
        self.loads.setdefault(spec.name, WorkerLoad())
        self._residency.forget(spec.name)
        self._residency.track(spec.name, spec.capacity_tokens)

    def remove_worker(self, name: str) -> None:
        assert self.loads[name].requests == 0, "its turns end first"
        self.roster.remove(name)
        self._residency.forget(name)
        del self.loads[name]

    def route(
        self,
        prompt: Prompt,
        session_id: str | None,
        now_s: float,
        target: str | None = None,
        avoid: Collection[str] = (),
    ) -> Route:
        """`target` is the worker to answer, where the client has chosen one. `avoid` have just failed this turn."""
        prefillers, answerers = self.roster.usable(avoid)
        answerers = [spec for spec in answerers if target in (None, spec.name)]
        if not answerers:
            raise NoRoute(self._why_no_route(avoid))
        matched = self._residency.matched_keys(prompt)
        session_id = session_id or self._sessions.recognise(prompt, max(matched.values(), default=0))
        session = self._sessions.begin_turn(session_id, now_s)
        cached = {name: prompt.tokens_in(matched[name]) if name in matched else 0 for name in self.loads}
        if session.home in cached and session.home:
            cached[session.home] = session.cached_at_home(prompt, matched.get(session.home, 0))
        turn = _Turn(prompt, session, cached)

        worker = self._pick(self._answer_policy, self._preferred(answerers, turn, bool(prefillers)), turn, session.home)
        route, charges = self._plan(turn, session_id, worker, prefillers, self._holder(turn, worker, answerers))
        self._recharge(route, charges)
        self._former_workers[route] = session.home, session.prefill_worker
        self._sessions.assign(session, worker.name, route.prefill_worker or session.prefill_worker)
        return route

    def prefilled(self, route: Route) -> None:
        assert route.prefill_worker is not None
        self._residency.add(route.prefill_worker, route.prompt)
        self._recharge(route, self._charges[route][:1])

    def started(self, route: Route) -> None:
        self._former_workers.pop(route, None)
        self._sessions.note_start(route.session_id, route.turn, route.prompt)
        self._residency.add(route.worker, route.prompt)
        if route.source and route.drop_source:
            self._residency.drop(route.source, route.prompt)
        self._recharge(route, [_Charge(route.worker, 0, route.prompt.tokens)])

    def finished(self, route: Route, output_tokens: int | None) -> None:
        """`output_tokens` is None for a turn that failed or was abandoned."""
        self._recharge(route, [])
        former_workers = self._former_workers.pop(route, None)
        if former_workers and output_tokens is None:
            self._sessions.take_back_turn(route.session_id, route.turn, *former_workers)
        if output_tokens is not None:
            self._sessions.note_answer(route.session_id, route.turn, route.prompt, output_tokens)

    def known_keys(self, prompt: Prompt) -> int:
        """How many of a prompt's leading keys have been sent to any worker, as far as is remembered."""
        return max(self._residency.matched_keys(prompt).values(), default=0)

    def _preferred(self, answerers: list[WorkerSpec], turn: _Turn, has_prefiller: bool) -> list[WorkerSpec]:
        if self._mechanism is Mechanism.PD_DISAGGREGATION and has_prefiller:
            return [spec for spec in answerers if spec.takes_handoff] or answerers
        if all(spec.serves_alone for spec in answerers):
            return answerers
        # Where decode workers cannot prefill, only the others can take a small append as it is.
        least_cached = turn.prompt.tokens - self._direct_max_uncached_tokens
        return [spec for spec in answerers if spec.serves_alone and turn.cached[spec.name] >= least_cached] or answerers

    def _holder(self, turn: _Turn, worker: WorkerSpec, answerers: list[WorkerSpec]) -> str:
        """Where the most of a prompt can be had from. Another session's worker must save a large prefill."""
        if not worker.pulls or self._mechanism is Mechanism.PD_COLO:
            return worker.name
        cached, home = turn.cached, self.roster.specs.get(turn.session.home or "")
        nearest = worker.name
        if home and self.roster.is_reachable(home.name) and cached[home.name] > cached[nearest]:
            nearest = home.name
        richest = max((spec.name for spec in answerers), key=cached.__getitem__)
        return richest if cached[richest] - cached[nearest] > self._direct_max_uncached_tokens else nearest

    def _plan(
        self, turn: _Turn, session_id: str, worker: WorkerSpec, prefillers: list[WorkerSpec], holder: str
    ) -> tuple[Route, list[_Charge]]:
        prompt, session, cached = turn.prompt, turn.session, turn.cached
        pulls = holder != worker.name and self._mechanism is Mechanism.KVCACHE_CENTRIC
        leaves_home, uncached = pulls and holder == session.home, prompt.tokens - cached[holder]
        goes_through_prefill, reason = self._reason(turn, worker, bool(prefillers), uncached)
        route = Route(RouteKind.DIRECT, reason, prompt, session_id, session.turn, worker.name)
        if goes_through_prefill:
            prefiller = self._pick(self._prefill_policy, prefillers, turn, session.prefill_worker)
            has_source = prefiller.pulls and (leaves_home or cached[holder] > cached[prefiller.name])
            route = replace(route, kind=RouteKind.PREFILL, prefill_worker=prefiller.name)
            route = replace(route, source=holder, drop_source=leaves_home) if has_source else route
            to_compute = prompt.tokens - max(cached[holder] if has_source else 0, cached[prefiller.name])
            return route, [_Charge(worker.name, 0, prompt.tokens), _Charge(prefiller.name, to_compute, prompt.tokens)]
        if pulls:
            reason = "rebalance" if leaves_home else "shared-prefix"
            route = replace(route, kind=RouteKind.MOVE, reason=reason, source=holder, drop_source=leaves_home)
            return route, [_Charge(worker.name, uncached, prompt.tokens)]
        return route, [_Charge(worker.name, prompt.tokens - cached[worker.name], prompt.tokens)]

    def _reason(self, turn: _Turn, worker: WorkerSpec, has_prefiller: bool, uncached_tokens: int) -> tuple[bool, str]:
        """Whether a turn goes through a prefill worker, and why or why not."""
        session, threshold = turn.session, self._direct_max_uncached_tokens
        if not has_prefiller:
            return False, "no-prefill-worker"
        if not worker.takes_handoff:
            return False, "direct-worker"
        if self._mechanism is Mechanism.PD_DISAGGREGATION:
            return True, "always-prefill"
        if uncached_tokens <= threshold:
            return (False, "small-append") if worker.serves_alone else (True, "decode-cannot-prefill")
        if session.home is None:
            return True, "seed"
        # More is missing than the prompt has grown by: the history was evicted or rewritten.
        missing_tokens = min(session.answered_tokens, turn.prompt.tokens) - (turn.prompt.tokens - uncached_tokens)
        return True, "reseed" if missing_tokens > threshold else "large-append"

    def _pick(self, policy: Policy, specs: list[WorkerSpec], turn: _Turn, familiar: str | None) -> WorkerSpec:
        loads, sessions, tokens, cached = self.loads, self._sessions.per_worker, turn.prompt.tokens, turn.cached
        candidates = [
            Candidate(
                name=name,
                cached_tokens=cached[name],
                uncached_tokens=tokens - cached[name],
                is_familiar=name == familiar,
                requests=loads[name].requests,
                queued_prefill_tokens=loads[name].queued_prefill_tokens,
                context_tokens=loads[name].context_tokens,
                sessions=sessions.get(name, 0),
            )
            for name in (spec.name for spec in specs)
        ]
        return self.roster.specs[policy.pick(candidates, starts_session=turn.session.turn == 1).name]

    def _why_no_route(self, avoid: Collection[str]) -> str:
        waiting = [spec for spec in self.roster.in_service(avoid) if not self.roster.only_prefills(spec)]
        if waiting and not any(spec.serves_alone for spec in waiting):
            return "no prefill worker is up, and this engine's decode workers cannot prefill"
        return "no worker that could answer is up"

    def _recharge(self, route: Route, charges: list[_Charge]) -> None:
        """Replace what a turn adds to the load."""
        for sign, changed in ((-1, self._charges.pop(route, [])), (1, charges)):
            for charge in changed:
                load = self.loads[charge.worker]
                load.requests += sign
                load.queued_prefill_tokens += sign * charge.prefill_tokens
                load.context_tokens += sign * charge.context_tokens
        if charges:
            self._charges[route] = charges
