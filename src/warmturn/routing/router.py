"""The routing core. The gateway drives it in real time, and a simulation in virtual time.

For each turn a driver calls `route`, then `prefilled` when a prefill leg has answered, `started` at the
first token, and `finished` however the turn ends. Load is the sum over turns in flight, so it cannot drift.
"""

from collections.abc import Sequence
from dataclasses import dataclass

from warmturn.common.errors import UsageError
from warmturn.routing.model import Prompt, Role, Route, RouteKind, WorkerSpec, unmet_need
from warmturn.routing.policies import POLICIES, Candidate
from warmturn.routing.residency import Residency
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


class Router:
    def __init__(
        self,
        workers: Sequence[WorkerSpec],
        mechanism: Mechanism,
        policy: PolicyName,
        direct_max_uncached_tokens: int,
    ) -> None:
        if need := unmet_need(mechanism, (worker.role for worker in workers)):
            raise UsageError(need)
        self.loads = {worker.name: WorkerLoad() for worker in workers}
        self._mechanism = mechanism
        self._direct_max_uncached_tokens = direct_max_uncached_tokens
        has_prefill_role = mechanism is not Mechanism.PD_COLO
        self._prefillers = [worker.name for worker in workers if worker.role is Role.PREFILL and has_prefill_role]
        self.answerers = [worker.name for worker in workers if worker.name not in self._prefillers]
        self._prefill_policy, self._answer_policy = POLICIES[policy](), POLICIES[policy]()
        self._residency = Residency({worker.name: worker.capacity_tokens for worker in workers})
        self._sessions = Sessions()
        self._charges: dict[Route, list[_Charge]] = {}

    def route(self, prompt: Prompt, session_id: str | None, now_s: float, target: str | None = None) -> Route:
        """`target` is the worker to answer, where the client has chosen one."""
        session = self._sessions.begin_turn(session_id, now_s) if session_id else Session()
        matched = self._residency.matched_keys(prompt)
        cached = {name: prompt.tokens_in(matched.get(name, 0)) for name in self.loads}
        if session.home:
            cached[session.home] = session.cached_at_home(prompt, matched.get(session.home, 0))
        candidates = self._candidates(self.answerers, prompt, cached, session.home)
        worker = target or self._answer_policy.pick(candidates, starts_session=session.turn == 1).name
        holder = self._holder(cached, worker, session.home)
        pulls = holder != worker and self._mechanism is Mechanism.KVCACHE_CENTRIC
        leaves_home = pulls and holder == session.home
        uncached = prompt.tokens - cached[holder]

        if reason := self._reason_to_prefill(session, prompt, uncached):
            candidates = self._candidates(self._prefillers, prompt, cached, session.prefill_worker)
            prefiller = self._prefill_policy.pick(candidates, starts_session=session.turn == 1).name
            source = holder if leaves_home or cached[holder] > cached[prefiller] else None
            route = Route(
                RouteKind.PREFILL,
                reason,
                prompt,
                session_id,
                session.turn,
                worker,
                prefiller,
                source,
                leaves_home,
            )
            to_compute = min(uncached, prompt.tokens - cached[prefiller])
            charges = [_Charge(worker, 0, prompt.tokens), _Charge(prefiller, to_compute, prompt.tokens)]
        elif pulls:
            reason = "rebalance" if leaves_home else "shared-prefix"
            route = Route(RouteKind.MOVE, reason, prompt, session_id, session.turn, worker, None, holder, leaves_home)
            charges = [_Charge(worker, uncached, prompt.tokens)]
        else:
            reason = "small-append" if self._prefillers else "no-prefill-worker"
            route = Route(RouteKind.DIRECT, reason, prompt, session_id, session.turn, worker)
            charges = [_Charge(worker, prompt.tokens - cached[worker], prompt.tokens)]

        self._recharge(route, charges)
        if session_id:
            self._sessions.assign(session, worker, route.prefill_worker or session.prefill_worker)
        return route

    def prefilled(self, route: Route) -> None:
        assert route.prefill_worker is not None
        self._residency.add(route.prefill_worker, route.prompt)
        self._recharge(route, self._charges[route][:1])

    def started(self, route: Route) -> None:
        self._residency.add(route.worker, route.prompt)
        if route.source and route.drop_source:
            self._residency.drop(route.source, route.prompt)
        self._recharge(route, [_Charge(route.worker, 0, route.prompt.tokens)])

    def finished(self, route: Route, output_tokens: int | None) -> None:
        """`output_tokens` is None for a turn that failed or was abandoned."""
        self._recharge(route, [])
        session = self._sessions.get(route.session_id)
        if session and output_tokens is not None and session.turn == route.turn:
            session.note_answer(route.prompt, output_tokens)

    def _holder(self, cached: dict[str, int], worker: str, home: str | None) -> str:
        """Where the most of a prompt can be had from. Another session's worker must save a large prefill."""
        nearest = home if home and cached[home] > cached[worker] else worker
        richest = max(self.answerers, key=cached.__getitem__)
        return richest if cached[richest] - cached[nearest] > self._direct_max_uncached_tokens else nearest

    def _reason_to_prefill(self, session: Session, prompt: Prompt, uncached_tokens: int) -> str | None:
        if self._mechanism is Mechanism.PD_DISAGGREGATION:
            return "always-prefill"
        if not self._prefillers or uncached_tokens <= self._direct_max_uncached_tokens:
            return None
        if session.home is None:
            return "seed"
        # More is missing than the prompt has grown by: the history was evicted or rewritten.
        missing_history_tokens = min(session.answered_tokens, prompt.tokens) - (prompt.tokens - uncached_tokens)
        return "reseed" if missing_history_tokens > self._direct_max_uncached_tokens else "large-append"

    def _candidates(
        self, names: list[str], prompt: Prompt, cached: dict[str, int], familiar: str | None
    ) -> list[Candidate]:
        return [
            Candidate(
                name=name,
                uncached_tokens=prompt.tokens - cached[name],
                is_familiar=name == familiar,
                requests=self.loads[name].requests,
                queued_prefill_tokens=self.loads[name].queued_prefill_tokens,
                context_tokens=self.loads[name].context_tokens,
                sessions=self._sessions.per_worker[name],
            )
            for name in names
        ]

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
