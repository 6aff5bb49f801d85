"""What the router is told, and what it answers."""

from collections.abc import Hashable, Iterable
from dataclasses import dataclass
from enum import StrEnum
from functools import cached_property

from msgspec import Struct

from warmturn.common.chains import CHAIN_PART_BYTES, KeyChain
from warmturn.routing.settings import Mechanism


class Role(StrEnum):
    PREFILL = "prefill"
    DECODE = "decode"
    DIRECT = "direct"

    def worker_name(self, index: int) -> str:
        return f"{self}-{index}"


class RouteKind(StrEnum):
    # The worker appends. Nothing moves.
    DIRECT = "direct"
    # A prefill worker pulls what exists, computes the rest and holds it; the worker pulls what it lacks.
    PREFILL = "prefill"
    # The worker pulls from another. If that was the session's home, it then drops its copy.
    MOVE = "move"


class State(StrEnum):
    UP = "up"
    # It finishes the turns that it has, and gets no more.
    DRAINING = "draining"
    DOWN = "down"


class NoRoute(Exception):
    """No worker can take a turn just now. The message says why."""


@dataclass(frozen=True)
class WorkerSpec:
    name: str
    role: Role
    capacity_tokens: int
    # What its engine can do: answer a plain request, be the reader of a hand-off, pull any prefix from a worker
    # that can too, drop a session, and be told what to evict first.
    serves_alone: bool = True
    takes_handoff: bool = True
    pulls: bool = True
    drops: bool = True
    evicts_on_hint: bool = True
    # Its host tier holds what the device does, and older prefixes besides.
    host_capacity_tokens: int = 0

    @cached_property
    def total_capacity_tokens(self) -> int:
        return max(self.capacity_tokens, self.host_capacity_tokens)


class Prompt(Struct, frozen=True, eq=False):
    """A prompt as a chain of keys over equal parts of it. These are the router's own, not a worker's."""

    keys: KeyChain
    tokens: int
    # What the keys were made from, where there is such a thing.
    content: bytes = b""
    # For text, what the usual estimate of its tokens was multiplied by.
    scale: float = 1.0
    # What the client has said of the rest of the turn, and of the session.
    max_output_tokens: int = 0
    is_only_turn: bool = False

    def place_after(self, key_count: int) -> tuple[Hashable, bytes]:
        """A key and the bytes that follow it, up to a part's length. They tell apart what keys are too coarse for."""
        start = key_count * CHAIN_PART_BYTES
        return self.keys.item(key_count - 1) if key_count else None, self.content[start : start + CHAIN_PART_BYTES]

    def tokens_in(self, key_count: int) -> int:
        return self.tokens * key_count // max(len(self.keys), 1)


class Route(Struct, frozen=True, eq=False):
    kind: RouteKind
    reason: str
    prompt: Prompt
    session_id: str
    turn: int
    # The worker that generates the answer.
    worker: str
    prefill_worker: str | None = None
    # Whom the first leg pulls from, and whether that worker then drops the session.
    source: str | None = None
    drop_source: bool = False
    # False for an unseeded turn, which the worker need not keep.
    is_kept: bool = True
    # What the prefill worker is told of its copy: to evict it first, and at what priority to keep it.
    prefill_evicts_first: bool = False
    prefill_priority: int | None = None


def unmet_need(mechanism: Mechanism, roles: Iterable[Role]) -> str | None:
    """Why workers in these roles cannot run the mechanism, if they cannot."""
    present = set(roles)
    if not present:
        return "a fleet needs at least one worker"
    if mechanism is not Mechanism.PD_COLO and present == {Role.PREFILL}:
        return f"{mechanism} needs a decode or direct worker"
    if mechanism is Mechanism.PD_DISAGGREGATION and Role.PREFILL not in present:
        return f"{mechanism} needs a prefill worker"
    return None


def without_decode_prefill(has_direct_workers: bool) -> str:
    """What becomes of kvcache-centric where decode workers cannot prefill."""
    if has_direct_workers:
        return "decode workers cannot prefill, so only sessions on direct workers skip the prefill worker"
    return "decode workers cannot prefill, so every turn goes through its session's prefill worker"
