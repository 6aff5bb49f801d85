"""Whether a worker should take an append as it is, and whether it should keep a session."""

from msgspec import Struct

from warmturn.common.errors import given_or
from warmturn.routing.loads import WorkerLoad
from warmturn.routing.model import Prompt, WorkerSpec
from warmturn.routing.settings import RoutingSettings
from warmturn.wire.kv import Admission


class Room(Struct, frozen=True):
    """A worker as a turn would find it."""

    has_room: bool
    requests: int
    transfer_queue_requests: int = 0

    @classmethod
    def on(cls, worker: WorkerSpec, load: WorkerLoad, prompt: Prompt, answer: Admission | None) -> "Room":
        """By the worker's own answer, if there is one."""
        if answer:
            return cls(answer.has_room, load.requests, answer.transfer_queue_requests)
        # Turns that queue elsewhere take no room yet. Counting them would send still more turns to that queue.
        taken_tokens = load.context_tokens - load.awaited_tokens
        # A worker that keeps no cache tells no capacity.
        fits = not worker.capacity_tokens or taken_tokens + prompt.tokens <= worker.capacity_tokens
        return cls(fits or not load.requests, load.requests)


def why_not_direct(settings: RoutingSettings, room: Room) -> str | None:
    if _exceeds(room.transfer_queue_requests, settings.kvcache_direct_max_decode_transfer_queue_reqs):
        return "transfer-queue"
    return None if room.has_room else "no-room"


def why_not_kept(settings: RoutingSettings, prompt: Prompt, turn: int) -> str | None:
    """Reasons that lie in the turn itself."""
    if prompt.is_only_turn:
        return "unseeded-only-turn"
    if turn < given_or(settings.kvcache_seed_min_turn_id, 1):
        return "unseeded-early-turn"
    if _exceeds(prompt.max_output_tokens, settings.kvcache_seed_max_output_tokens):
        return "unseeded-long-output"
    if _exceeds(prompt.tokens + prompt.max_output_tokens, settings.kvcache_seed_max_resident_tokens):
        return "unseeded-too-long"
    return None


def why_not_seeded_on(settings: RoutingSettings, room: Room) -> str | None:
    """Reasons that lie in the worker. They do not count against a session that is there already."""
    if _exceeds(
        room.requests, given_or(settings.kvcache_seed_max_inflight_decode, -1 if settings.policy_name == "cost" else 3)
    ):
        return "unseeded-busy"
    if _exceeds(room.transfer_queue_requests, settings.kvcache_seed_max_decode_transfer_queue_reqs):
        return "unseeded-transfer-queue"
    return None if room.has_room else "unseeded-no-room"


def _exceeds(count: int, limit: int | None) -> bool:
    return limit is not None and 0 <= limit < count
