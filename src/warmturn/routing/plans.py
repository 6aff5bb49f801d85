"""From a turn and the worker that is to answer it, to a route and what that adds to each worker's load."""

from collections.abc import Callable

from msgspec import Struct
from msgspec.structs import replace

from warmturn.common.errors import given_or
from warmturn.routing.admission import Room, why_not_direct, why_not_kept, why_not_seeded_on
from warmturn.routing.loads import Charge
from warmturn.routing.model import Prompt, Route, RouteKind, WorkerSpec
from warmturn.routing.sessions import Session
from warmturn.routing.settings import Mechanism, RoutingSettings
from warmturn.routing.speeds import Speeds

# After these the session is expected to go direct.
_SEEDS = ("seed", "reseed", "large-append")


class Turn(Struct, frozen=True):
    """What is known of a turn while it is being routed."""

    prompt: Prompt
    session_id: str
    # As the turn found it.
    session: Session
    # Tokens of this prompt on each worker, by the router's belief.
    cached: dict[str, int]
    # Of those, the ones that only its host tier has.
    on_host: dict[str, int]


class Planner:
    def __init__(self, settings: RoutingSettings, speeds: Speeds, drops: bool) -> None:
        self._speeds = speeds
        self._drops = drops
        self._settings = settings
        self._mechanism = settings.only_mechanism()
        self._threshold_tokens = settings.direct_max_uncached_tokens()

    def plan(
        self,
        turn: Turn,
        worker: WorkerSpec,
        holder: WorkerSpec,
        room: Room,
        pick_prefiller: Callable[[], WorkerSpec] | None,
        is_cheaper_direct: bool | None,
    ) -> tuple[Route, list[Charge]]:
        """`holder` is where the most of the prompt can be had from. Without a price, the threshold decides."""
        prompt, cached = turn.prompt, turn.cached
        pulls = holder is not worker and self._mechanism is Mechanism.KVCACHE_CENTRIC
        leaves_home, uncached = (
            pulls and holder.name == turn.session.home,
            prompt.tokens - max(cached[holder.name], cached[worker.name]),
        )
        drops = leaves_home and holder.drops and self._drops
        is_small = uncached <= self._threshold_tokens if is_cheaper_direct is None else is_cheaper_direct
        is_direct, reason = (
            self._reason(turn, worker, room, uncached, is_small) if pick_prefiller else (True, "no-prefill-worker")
        )
        route = Route(RouteKind.DIRECT, reason, prompt, turn.session_id, turn.session.turn, worker.name)
        if pick_prefiller and not is_direct:
            prefiller = pick_prefiller()
            route = self._through(prefiller, route)
            has_source = (
                prefiller.pulls and holder.pulls and (leaves_home or cached[holder.name] > cached[prefiller.name])
            )
            if has_source:
                route = replace(route, source=holder.name, drop_source=drops)
            to_compute = prompt.tokens - max(cached[holder.name] if has_source else 0, cached[prefiller.name])
            return route, [
                Charge(worker.name, 0, prompt.tokens, is_awaited=True),
                self._charge(prefiller, prompt, to_compute),
            ]
        if pulls:
            route = replace(route, kind=RouteKind.MOVE, reason="rebalance" if leaves_home else "shared-prefix")
            route = replace(route, source=holder.name, drop_source=drops)
            return route, [self._charge(worker, prompt, uncached)]
        return route, [self._charge(worker, prompt, prompt.tokens - cached[worker.name])]

    def _charge(self, worker: WorkerSpec, prompt: Prompt, new_tokens: int) -> Charge:
        prefill_s = self._speeds.prefill_s(prompt.tokens - new_tokens, new_tokens) if new_tokens else 0.0
        return Charge(worker.name, new_tokens, prompt.tokens, prefill_s)

    def _reason(
        self, turn: Turn, worker: WorkerSpec, room: Room, uncached_tokens: int, is_small: bool
    ) -> tuple[bool, str]:
        """Whether a turn skips the prefill workers, and why or why not."""
        settings, prompt, session = self._settings, turn.prompt, turn.session
        if not worker.takes_handoff:
            return True, "direct-worker"
        if self._mechanism is Mechanism.PD_DISAGGREGATION:
            return False, "always-prefill"
        if is_small:
            refusal = why_not_direct(settings, room) if worker.serves_alone else "decode-cannot-prefill"
            return refusal is None, refusal or "small-append"
        if refusal := why_not_kept(settings, prompt, session.turn):
            return False, refusal
        # If more is missing than the prompt has grown by, the history was evicted or rewritten.
        missing_tokens = min(session.answered_tokens(prompt), prompt.tokens) - (prompt.tokens - uncached_tokens)
        if session.is_kept and missing_tokens <= self._threshold_tokens:
            return False, "large-append"
        return False, why_not_seeded_on(settings, room) or ("reseed" if session.is_kept else "seed")

    def _through(self, prefiller: WorkerSpec, route: Route) -> Route:
        settings, seeds = self._settings, route.reason in _SEEDS
        priority = given_or(settings.kvcache_prefill_normal_priority, 100)
        if seeds:
            priority = given_or(settings.kvcache_prefill_direct_priority, -100)
        keeps_backup = settings.kvcache_prefill_backup_policy == "capacity-backup"
        return replace(
            route,
            kind=RouteKind.PREFILL,
            prefill_worker=prefiller.name,
            is_kept=not route.reason.startswith("unseeded"),
            prefill_evicts_first=seeds and prefiller.evicts_on_hint and not keeps_backup,
            prefill_priority=priority if settings.kvcache_prefill_priority_eviction else None,
        )
