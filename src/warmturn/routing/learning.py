"""What an attempt's end teaches: whether a cache was where it was expected, and how fast the fleet is."""

from warmturn.routing.caches import CacheLookup, Caches, ExpectedHit
from warmturn.routing.latency_model import Fetched, LatencyModel
from warmturn.routing.model import Outcome, Prompt, Route
from warmturn.routing.policies.base import TurnEnd
from warmturn.routing.turn import Reservation, Turn
from warmturn.wire.apis import Usage

# Estimates of tokens are rough, and engines count whole blocks. Only a gross shortfall says that a prefix is gone.
LEAST_SHARE_FOUND = 0.6
_LEAST_EXPECTED_TOKENS = 512
# A prefill shares its steps with others' decoding, and the estimate is rough. Neither is a queue.
_OWN_PREFILL_MARGIN = 1.5


def expected_hit(caches: Caches, route: Route, lookup: CacheLookup, prompt: Prompt) -> ExpectedHit | None:
    is_on_disk = lookup.read_from_disk(route.worker, route.source) > 0
    holder = route.worker if is_on_disk else route.source or route.worker
    tokens = (lookup.on_disk if is_on_disk else lookup.ready).get(holder, 0)
    if route.prefill_worker or tokens < _LEAST_EXPECTED_TOKENS:
        return None
    return caches.expected_hit(holder, tokens, prompt, is_on_disk)


def learn(latency: LatencyModel, turn: Turn, reservation: Reservation, usage: Usage) -> None:
    """Corrects the prefix index and the latency model by a turn that succeeded, and sets its `queued_s`."""
    route = reservation.route
    lookup = reservation.lookup
    if (expected := reservation.expected_hit) and usage.cached_tokens is not None:
        expected.note_outcome(is_hit=usage.cached_tokens >= LEAST_SHARE_FOUND * expected.tokens)
    if reservation.first_leg_s is None:
        return
    worker = route.first_worker
    cached_tokens = usage.cached_tokens
    if cached_tokens is None:
        in_memory = max(lookup.ready.get(worker, 0), lookup.ready.get(route.source or worker, 0))
        cached_tokens = max(in_memory, lookup.on_disk.get(worker, 0))
    prompt_tokens = max(usage.prompt_tokens or turn.prompt.tokens, cached_tokens)
    fetched = _fetched(route, lookup, cached_tokens)
    if reservation.ttft_s is not None and latency.has_learnt:
        own_s = latency.prefill_s(cached_tokens, prompt_tokens - cached_tokens)
        own_s += latency.disk_read_s(fetched.from_disk)
        turn.queued_s = reservation.ttft_s - _OWN_PREFILL_MARGIN * own_s
    if reservation.is_unqueued:
        latency.observe(cached_tokens, prompt_tokens - cached_tokens, fetched, reservation.first_leg_s)


def _fetched(route: Route, lookup: CacheLookup, cached_tokens: int) -> Fetched:
    """Where the tokens that the first leg reused are believed to have come from."""
    worker = route.first_worker
    if disk_tokens := lookup.read_from_disk(worker, route.source):
        return Fetched(from_disk=min(disk_tokens, cached_tokens))
    restored_tokens = min(lookup.on_host.get(worker, 0), cached_tokens)
    pulled_tokens = max(0, cached_tokens - lookup.ready.get(worker, 0)) if route.source else 0
    if route.source and lookup.on_host.get(route.source):
        return Fetched(from_host=restored_tokens, from_peer_host=pulled_tokens)
    return Fetched(from_host=restored_tokens, from_peer=pulled_tokens)


def turn_end_of(turn: Turn, reservation: Reservation, outcome: Outcome, now_s: float) -> TurnEnd:
    return TurnEnd(
        session=turn.conversation.session.name,
        conversation=turn.conversation.name,
        worker=reservation.route.worker,
        prefill_worker=reservation.route.prefill_worker,
        outcome=outcome,
        prompt_tokens=turn.usage.prompt_tokens or turn.prompt.tokens,
        cached_tokens=turn.usage.cached_tokens,
        output_tokens=turn.usage.output_tokens,
        ttft_s=reservation.ttft_s,
        latency_s=now_s - reservation.routed_s,
    )
