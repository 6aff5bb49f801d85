"""Whether a turn skips the prefill worker, and whether its answering worker should keep it.

A *seed* is a hand-off after which the answering worker keeps the conversation, so that its next turns can go direct.
"""

from msgspec import Struct

from warmturn.routing.config import Mechanism, RouterConfig, SeedingConfig
from warmturn.routing.load import WorkerLoad
from warmturn.routing.model import Prompt, Reason, WorkerSpec
from warmturn.routing.turn import Turn
from warmturn.wire.kv import Admission

DIRECT_REASONS = frozenset({Reason.SMALL_APPEND, Reason.DIRECT_WORKER, Reason.NO_PREFILL_WORKER})
# After these the conversation is expected to go direct.
SEED_REASONS = frozenset({Reason.SEED, Reason.RESEED, Reason.LARGE_APPEND})
UNSEEDED_REASONS = frozenset(
    {Reason.UNSEEDED_ONLY_TURN, Reason.UNSEEDED_EARLY_TURN, Reason.UNSEEDED_LONG_OUTPUT, Reason.UNSEEDED_TOO_LONG}
    | {Reason.UNSEEDED_BUSY, Reason.UNSEEDED_TRANSFER_QUEUE, Reason.UNSEEDED_NO_ROOM}
)

_LEAST_PAUSE_S = 0.001


class Room(Struct, frozen=True, gc=False):
    """A worker as a turn would find it."""

    has_room: bool
    requests: int
    transfer_queue_requests: int = 0

    @classmethod
    def on(cls, worker: WorkerSpec, load: WorkerLoad, prompt: Prompt, answer: Admission | None) -> "Room":
        """Goes by the worker's own answer if there is one, and otherwise by the router's counts."""
        if answer:
            return cls(answer.has_room, load.requests, answer.transfer_queue_requests)
        # Turns that queue elsewhere take no room yet. Counting them would send still more turns to that queue.
        taken_tokens = load.context_tokens - load.awaited_tokens
        # A worker that keeps no cache tells no capacity.
        fits = not worker.capacity_tokens or taken_tokens + prompt.tokens <= worker.capacity_tokens
        return cls(fits or not load.requests, load.requests)


def backpressure_s(config: RouterConfig, answer: Admission, waited_s: float) -> float:
    """How much longer to hold a turn back before its worker is asked again. 0 lets it go."""
    pause_s = min(answer.recommended_pause_ms / 1000, (config.max_pause_s or 0.0) - waited_s)
    return pause_s if pause_s >= _LEAST_PAUSE_S else 0.0


def reason_for(
    config: RouterConfig, turn: Turn, worker: WorkerSpec, room: Room, cached_tokens: int, is_small: bool
) -> Reason:
    """Returns why a turn goes direct or through a prefill worker. `is_small` says that it is not worth one."""
    if not worker.takes_handoff:
        return Reason.DIRECT_WORKER
    if config.mechanism is Mechanism.PD_DISAGGREGATION:
        return Reason.ALWAYS_PREFILL
    if is_small:
        return _why_not_direct(config.seeding, worker, room) or Reason.SMALL_APPEND
    if reason := _why_not_kept(config.seeding, turn):
        return reason
    history = turn.parent or turn.conversation
    # If more is missing than the prompt has grown by, the history was evicted or rewritten.
    missing_tokens = min(history.tokens, turn.prompt.tokens) - cached_tokens
    if history.is_kept and missing_tokens <= config.direct_max_uncached_tokens:
        return Reason.LARGE_APPEND
    was_seeded = any(each.is_kept for each in turn.conversation.session.conversations.values())
    return _why_not_seeded_on(config.seeding, room) or (Reason.RESEED if was_seeded else Reason.SEED)


def _why_not_direct(seeding: SeedingConfig, worker: WorkerSpec, room: Room) -> Reason | None:
    if not worker.serves_alone:
        return Reason.DECODE_CANNOT_PREFILL
    if room.transfer_queue_requests > seeding.direct_max_transfer_queue:
        return Reason.TRANSFER_QUEUE
    return None if room.has_room else Reason.NO_ROOM


def _why_not_kept(seeding: SeedingConfig, turn: Turn) -> Reason | None:
    """Reasons that lie in the turn itself."""
    prompt = turn.prompt
    if prompt.is_only_turn:
        return Reason.UNSEEDED_ONLY_TURN
    if turn.number_in_session < seeding.min_turn:
        return Reason.UNSEEDED_EARLY_TURN
    if prompt.max_output_tokens > seeding.max_output_tokens:
        return Reason.UNSEEDED_LONG_OUTPUT
    if prompt.tokens + prompt.max_output_tokens > seeding.max_resident_tokens:
        return Reason.UNSEEDED_TOO_LONG
    return None


def _why_not_seeded_on(seeding: SeedingConfig, room: Room) -> Reason | None:
    """Reasons that lie in the worker. They do not count against a conversation that is there already."""
    if room.requests > seeding.max_requests:
        return Reason.UNSEEDED_BUSY
    if room.transfer_queue_requests > seeding.max_transfer_queue:
        return Reason.UNSEEDED_TRANSFER_QUEUE
    return None if room.has_room else Reason.UNSEEDED_NO_ROOM
