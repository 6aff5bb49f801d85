"""From the eligible workers to a route, in stages: the prefill worker, the answering worker, and then the source.

Each stage is linear in the workers. Merely listing every combination for 256 of them would take 3 ms.
"""

from itertools import repeat
from operator import attrgetter, eq

from msgspec.structs import replace

from warmturn.routing.caches import CacheLookup
from warmturn.routing.config import Mechanism, RouterConfig
from warmturn.routing.health import Health
from warmturn.routing.latency_model import LatencyModel
from warmturn.routing.load import Loads
from warmturn.routing.model import KvFormat, Reason, Route, RouteKind, State, WorkerSpec
from warmturn.routing.policies.base import Candidate, PrefixHit, Situation, TurnEnd
from warmturn.routing.seeding import DIRECT_REASONS, SEED_REASONS, UNSEEDED_REASONS, Room, reason_for
from warmturn.routing.turn import Turn
from warmturn.routing.workers import Eligible, Workers
from warmturn.wire.kv import Admission, SessionTurn

_name_of = attrgetter("name")
_pulls = attrgetter("capabilities.pulls")


class Options:
    """What one turn has to choose from, at one moment."""

    def __init__(self, turn: Turn, eligible: Eligible, lookup: CacheLookup, now_s: float) -> None:
        self.turn = turn
        self.eligible = eligible
        self.lookup = lookup
        self.now_s = now_s
        # The peer that the most of the prompt could be pulled from.
        ready_tokens = list(map(lookup.ready.get, map(_name_of, eligible.sources), repeat(0)))
        self.richest_tokens = max(ready_tokens, default=0)
        self.richest = eligible.sources[ready_tokens.index(self.richest_tokens)] if ready_tokens else None
        # A pull is served whole from the tier that has more.
        self.is_richest_on_host = bool(self.richest and lookup.on_host.get(self.richest.name))

    def among_partners_of(self, worker: WorkerSpec) -> "Options":
        return Options(self.turn, self.eligible.partners_of(worker), self.lookup, self.now_s)


class RouteChooser:
    def __init__(
        self, config: RouterConfig, workers: Workers, loads: Loads, health: Health, latency: LatencyModel
    ) -> None:
        self._config = config
        self._workers = workers
        self._loads = loads
        self._health = health
        self._latency = latency
        self._policy = config.new_policy()
        self._prefill_policy = config.new_policy()
        self._may_move = config.mechanism is Mechanism.KVCACHE_CENTRIC

    def choose(self, options: Options) -> Route:
        if options.eligible.has_mixed_kv:
            return self._choose_among_kv_formats(options)
        situation = self._situation(options)
        candidates = self._candidates(self._preferred_to_answer(options), options)
        return self._route_to(self._policy.pick(candidates, situation), situation, options, None)

    def choose_again(self, worker: WorkerSpec, options: Options, answer: Admission | None) -> Route:
        """Chooses the rest of a route whose answering worker is settled. `answer` is what that has reported."""
        (candidate,) = self._candidates([worker], options)
        return self._route_to(candidate, self._situation(options), options, answer)

    def tell_policies(self, ended: TurnEnd) -> None:
        self._policy.on_turn_end(ended)
        if ended.prefill_worker:
            self._prefill_policy.on_turn_end(ended)

    def _choose_among_kv_formats(self, options: Options) -> Route:
        """Each worker is priced by what its own partners have. The rest of the route is then made from those."""
        by_format: dict[KvFormat, list[WorkerSpec]] = {}
        for spec in self._preferred_to_answer(options):
            by_format.setdefault(spec.kv_format, []).append(spec)
        candidates = []
        for alike in by_format.values():
            candidates += self._candidates(alike, options.among_partners_of(alike[0]))
        worker = self._policy.pick(candidates, self._situation(options)).spec
        return self.choose_again(worker, options.among_partners_of(worker), None)

    def _situation(self, options: Options) -> Situation:
        """Returns what the policy is shown of the turn, with the prefill worker if the policy picks that first."""
        turn = options.turn
        can_pull = self._may_move and options.eligible.all_pull
        situation = Situation(
            prompt_tokens=turn.prompt.tokens,
            opening_tokens=turn.opening_tokens,
            session=turn.conversation.session.name,
            conversation=turn.conversation.name,
            starts_session=turn.number_in_session == 1,
            starts_conversation=turn.number == 1,
            speeds=self._latency,
            can_pull=can_pull,
            can_drop=can_pull and options.eligible.all_drop,
            can_skip_prefill_worker=self._may_move and self._config.policy_skips_prefill,
        )
        if not options.eligible.prefill_workers:
            return situation
        candidates = self._candidates(options.eligible.prefill_workers, options)
        return replace(situation, prefill_worker=self._policy.pick_prefill_worker(candidates, situation))

    def _preferred_to_answer(self, options: Options) -> list[WorkerSpec]:
        eligible = options.eligible
        if self._config.mechanism is Mechanism.PD_DISAGGREGATION and eligible.prefill_workers:
            return [spec for spec in eligible.answering if spec.takes_handoff] or eligible.answering
        if eligible.all_serve_alone:
            return eligible.answering
        # Where decode workers cannot prefill, only the others can take a small append as it is.
        least_cached = options.turn.prompt.tokens - self._config.direct_max_uncached_tokens
        alone = [spec for spec in eligible.answering if spec.serves_alone]
        return [spec for spec in alone if options.lookup.cached(spec.name) >= least_cached] or eligible.answering

    def _route_to(self, chosen: Candidate, situation: Situation, options: Options, answer: Admission | None) -> Route:
        turn = options.turn
        worker = chosen.spec
        source = self._source_for(worker, options)
        route = Route(
            kind=RouteKind.DIRECT,
            reason=self._reason(chosen, source, situation, options, answer),
            conversation=SessionTurn(turn.conversation.name, turn.number),
            worker=worker.name,
        )
        leaves_home = self._may_move and source is not worker and source.name == turn.conversation.home
        # A conversation from before the router's start is only guessed at, and so is not dropped yet.
        drops = leaves_home and source.capabilities.drops and self._policy.drops and bool(turn.conversation.last)
        if route.reason not in DIRECT_REASONS:
            prefill_worker = self._prefill_worker(situation, options)
            route = self._via_prefill_worker(prefill_worker, route)
            can_pull = prefill_worker.capabilities.pulls and source.capabilities.pulls
            has_more = options.lookup.is_worth_pulling(source.name, prefill_worker.name)
            if can_pull and (leaves_home or has_more):
                return replace(route, source=source.name, drop_source=drops)
            return route
        if self._may_move and source is not worker:
            reason = Reason.REBALANCE if leaves_home else Reason.SHARED_PREFIX
            return replace(route, kind=RouteKind.MOVE, reason=reason, source=source.name, drop_source=drops)
        return route

    def _source_for(self, worker: WorkerSpec, options: Options) -> WorkerSpec:
        """Where the most of the prompt can be had from, which may be the worker itself."""
        if not worker.capabilities.pulls or self._config.mechanism is Mechanism.PD_COLO:
            return worker
        lookup = options.lookup
        source = worker
        home = self._workers.specs.get(options.turn.home or "")
        if home and home.capabilities.pulls and home.shares_kv_format(worker) and self.can_be_read(home.name):
            # A pull is how the home learns to drop, so it is asked however little it is believed to have.
            conversation = options.turn.conversation
            must_drop = home.capabilities.drops and conversation.home and not conversation.is_lost
            if must_drop or lookup.is_worth_pulling(home.name, worker.name):
                source = home
        # A pull from another conversation's worker is worth it only if it saves a large prefill.
        own_tokens = max(lookup.cached(worker.name), lookup.ready.get(source.name, 0))
        saves_much = options.richest_tokens > own_tokens + self._config.direct_max_uncached_tokens
        if options.richest and saves_much and lookup.is_worth_pulling(options.richest.name, worker.name):
            return options.richest
        return source

    def can_be_read(self, worker: str) -> bool:
        """A draining worker can, and so can one that fails its turns. A pull from a stalled one would stall too."""
        return self._workers.states[worker] is not State.DOWN and not self._health.is_stalled(worker)

    def _reason(
        self, chosen: Candidate, source: WorkerSpec, situation: Situation, options: Options, answer: Admission | None
    ) -> Reason:
        if not options.eligible.prefill_workers:
            return Reason.NO_PREFILL_WORKER if self._workers.has_prefill_workers else Reason.DIRECT_WORKER
        prompt = options.turn.prompt
        cached_tokens = max(chosen.cached_tokens, options.lookup.ready.get(source.name, 0))
        if situation.can_skip_prefill_worker:
            is_small = self._policy.skips_prefill_worker(chosen, situation)
        else:
            is_small = prompt.tokens - cached_tokens <= self._config.direct_max_uncached_tokens
        room = Room.on(chosen.spec, chosen.load, prompt, answer)
        return reason_for(self._config, options.turn, chosen.spec, room, cached_tokens, is_small)

    def _prefill_worker(self, situation: Situation, options: Options) -> WorkerSpec:
        if situation.prefill_worker:
            return situation.prefill_worker.spec
        return self._prefill_policy.pick(self._candidates(options.eligible.prefill_workers, options), situation).spec

    def _via_prefill_worker(self, prefill_worker: WorkerSpec, route: Route) -> Route:
        seeding = self._config.seeding
        seeds = route.reason in SEED_REASONS
        can_let_go = prefill_worker.capabilities.evicts_on_hint and not seeding.prefill_keeps_backup
        return replace(
            route,
            kind=RouteKind.PREFILL,
            prefill_worker=prefill_worker.name,
            is_kept=route.reason not in UNSEEDED_REASONS,
            prefill_evicts_first=seeds and can_let_go,
            prefill_priority=seeding.seeded_priority if seeds else seeding.unseeded_priority,
        )

    def _candidates(self, specs: list[WorkerSpec], options: Options) -> list[Candidate]:
        """Returns what the policy is shown of each worker. `specs` all answer, or all only prefill."""
        turn = options.turn
        lookup = options.lookup
        are_prefill_workers = self._workers.only_prefills(specs[0])
        familiar = turn.familiar_prefill_worker if are_prefill_workers else turn.familiar_worker
        peer_tokens = options.richest_tokens if self._may_move or are_prefill_workers else 0
        # This runs for each worker and turn, so the loops are left to `map`, which takes a third of the time.
        names = list(map(_name_of, specs))
        counts = zip(
            map(lookup.ready.get, names, repeat(0)),
            map(lookup.on_host.get, names, repeat(0)),
            map(lookup.pending.get, names, repeat(0)),
            map(lookup.on_disk.get, names, repeat(0)),
            map(_pulls, specs),
            strict=True,
        )
        hits = map(_Hits(turn.prompt.tokens, peer_tokens, options.is_richest_on_host).__getitem__, counts)
        loads = map(self._loads.__getitem__, names)
        return list(map(Candidate, specs, loads, hits, map(eq, names, repeat(familiar)), repeat(options.now_s)))


class _Hits(dict[tuple[int, int, int, int, bool], PrefixHit]):
    """In a large fleet nearly all workers have the same of a prompt, and they share one hit."""

    def __init__(self, prompt_tokens: int, peer_tokens: int, is_peer_on_host: bool) -> None:
        self._prompt_tokens = prompt_tokens
        self._peer_tokens = peer_tokens
        self._is_peer_on_host = is_peer_on_host

    def __missing__(self, counts: tuple[int, int, int, int, bool]) -> PrefixHit:
        hit = self._hit(*counts)
        self[counts] = hit
        return hit

    def _hit(self, ready_tokens: int, host_tokens: int, pending_tokens: int, on_disk: int, pulls: bool) -> PrefixHit:
        cached_tokens = ready_tokens + pending_tokens
        host_tokens = min(host_tokens, ready_tokens)
        pullable_tokens = max(0, self._peer_tokens - cached_tokens) if pulls else 0
        if on_disk > cached_tokens + pullable_tokens:
            # The longest hit is loaded whole, so nothing comes from the host tier or from a peer.
            on_device = ready_tokens - host_tokens
            return PrefixHit(
                cached_tokens=on_disk, uncached_tokens=self._prompt_tokens - on_disk, disk_tokens=on_disk - on_device
            )
        return PrefixHit(
            cached_tokens=cached_tokens,
            uncached_tokens=self._prompt_tokens - cached_tokens,
            host_tokens=host_tokens,
            pending_tokens=pending_tokens,
            pullable_tokens=pullable_tokens,
            pulls_from_host=self._is_peer_on_host and pullable_tokens > 0,
        )
