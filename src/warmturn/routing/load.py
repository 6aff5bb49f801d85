"""Each worker's load. It is the sum over the turns in flight and the conversations at home, so it cannot drift.

What other routers last reported is added to that.
"""

from collections.abc import Hashable, Iterable, Sequence
from copy import copy

from msgspec import Struct
from msgspec.structs import asdict, astuple


class SharedLoad(Struct, gc=False):
    """The part of a worker's load that routers tell each other, and add up."""

    requests: int = 0
    # Their prompts, which every decode step reads.
    context_tokens: int = 0
    # Of those requests and tokens, the ones that are still with a prefill worker.
    awaited_requests: int = 0
    awaited_tokens: int = 0
    # The queued prefills, and what they are expected to take.
    queued_prefill_tokens: int = 0
    prefill_s: float = 0.0
    # The tokens of the conversations that are likely to come back.
    live_tokens: int = 0


class WorkerLoad(SharedLoad):
    # When the last of the queued prefills should end.
    prefills_end_s: float = 0.0
    # The conversations whose home it is.
    conversations: int = 0
    # Turns in a row that it has failed or refused.
    failures: int = 0


def total_of(parts: Iterable[SharedLoad]) -> SharedLoad:
    by_field = zip(*map(astuple, parts), strict=True)
    return SharedLoad(*map(sum, by_field))


_NO_LOAD = SharedLoad()


class Charge(Struct, frozen=True, gc=False):
    """What one leg of a turn in flight adds to a worker's load."""

    worker: str
    context_tokens: int
    prefill_tokens: int = 0
    prefill_s: float = 0.0
    is_awaited: bool = False


class Loads(dict[str, WorkerLoad]):
    def __init__(self) -> None:
        self._charges: dict[Hashable, Sequence[Charge]] = {}
        self._peers_parts: dict[str, SharedLoad] = {}

    def own(self, worker: str) -> SharedLoad:
        """Returns a worker's load without what other routers have put on it."""
        load = self[worker]
        peers_part = asdict(self._peers_parts.get(worker, _NO_LOAD))
        return SharedLoad(*(getattr(load, name) - amount for name, amount in peers_part.items()))

    def set_peers_part(self, worker: str, part: SharedLoad, now_s: float) -> None:
        old = self._peers_parts.get(worker, _NO_LOAD)
        if part == old:
            return
        self._peers_parts[worker] = part
        load = self.edit(worker)
        for name, amount in asdict(part).items():
            setattr(load, name, getattr(load, name) + amount - getattr(old, name))
        if not load.queued_prefill_tokens:
            load.prefill_s = 0.0
            load.prefills_end_s = 0.0
        elif part.queued_prefill_tokens != old.queued_prefill_tokens:
            load.prefills_end_s = now_s + load.prefill_s

    def __delitem__(self, worker: str) -> None:
        super().__delitem__(worker)
        self._peers_parts.pop(worker, None)

    def edit(self, worker: str) -> WorkerLoad:
        """Returns a worker's load for changing. It is a new copy, since a policy may keep the one that it was shown."""
        load = copy(self[worker])
        self[worker] = load
        return load

    def charge(self, turn: Hashable, charges: Sequence[Charge], now_s: float) -> None:
        """Adds these charges, in place of what the turn added before."""
        self.release(turn, now_s)
        for charge in charges:
            self._apply(charge, 1, now_s)
        self._charges[turn] = charges

    def release(self, turn: Hashable, now_s: float) -> None:
        for charge in self._charges.pop(turn, ()):
            self._apply(charge, -1, now_s)

    def _apply(self, charge: Charge, sign: int, now_s: float) -> None:
        load = self.edit(charge.worker)
        load.requests += sign
        load.context_tokens += sign * charge.context_tokens
        if charge.is_awaited:
            load.awaited_requests += sign
            load.awaited_tokens += sign * charge.context_tokens
        if not charge.prefill_tokens:
            return
        joins_queue = sign > 0 and load.queued_prefill_tokens > 0
        load.queued_prefill_tokens += sign * charge.prefill_tokens
        load.prefill_s += sign * charge.prefill_s
        if not load.queued_prefill_tokens:
            load.prefill_s = 0.0
            load.prefills_end_s = 0.0
        elif joins_queue:
            load.prefills_end_s += charge.prefill_s
        else:
            # The first in the queue begins now.
            load.prefills_end_s = now_s + load.prefill_s
