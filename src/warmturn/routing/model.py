"""What the router is told, and what it answers."""

import dataclasses
from collections.abc import Iterable
from dataclasses import dataclass, field
from enum import StrEnum
from typing import Any

from msgspec import Struct
from msgspec.structs import asdict, astuple, replace
from numpy.typing import NDArray

from warmturn.common.chains import KeyChain
from warmturn.routing.capabilities import BUILTIN, Capabilities
from warmturn.routing.config import Mechanism
from warmturn.wire.kv import SessionTurn


class Role(StrEnum):
    PREFILL = "prefill"
    DECODE = "decode"
    DIRECT = "direct"

    def worker_name(self, index: int) -> str:
        return f"{self}-{index}"


class State(StrEnum):
    UP = "up"
    # It finishes the turns that it has, and gets no more.
    DRAINING = "draining"
    DOWN = "down"


class KvFormat(Struct, frozen=True, kw_only=True, cache_hash=True):
    """What two workers must agree on for one to use the other's KV. None is unknown, and agrees with anything."""

    engine: str | None = None
    connector: str | None = None
    engine_release: str | None = None
    weights: str | None = None
    data_type: str | None = None
    block_size: int | None = None

    def differences(self, other: "KvFormat") -> list[str]:
        """Returns the fields on which the two disagree, in words."""
        return [
            name.replace("_", " ")
            for name, ours, theirs in zip(self.__struct_fields__, astuple(self), astuple(other), strict=True)
            if ours and theirs and ours != theirs
        ]

    def completed_from(self, earlier: "KvFormat") -> "KvFormat":
        return replace(earlier, **{name: value for name, value in asdict(self).items() if value})


@dataclass(frozen=True, slots=True)
class WorkerSpec:
    name: str
    role: Role
    capacity_tokens: int
    capabilities: Capabilities = BUILTIN
    # Its host tier holds what the device does, and older prefixes besides.
    host_capacity_tokens: int = 0
    adapters: frozenset[str] = frozenset()
    # Its disk tier holds what the device does too. No peer can pull from it, and nothing in it is dropped.
    disk_capacity_tokens: int = 0
    kv_format: KvFormat = field(default_factory=KvFormat)
    # The size of its largest tier in memory, and of its largest of all. Stored, since policies read them so often.
    total_capacity_tokens: int = field(init=False)
    any_tier_capacity_tokens: int = field(init=False)

    def __post_init__(self) -> None:
        object.__setattr__(self, "total_capacity_tokens", max(self.capacity_tokens, self.host_capacity_tokens))
        object.__setattr__(self, "any_tier_capacity_tokens", max(self.total_capacity_tokens, self.disk_capacity_tokens))

    def completed_from(self, earlier: "WorkerSpec") -> "WorkerSpec":
        """Fills in what the worker has left out now with what it said before."""
        return dataclasses.replace(
            self,
            host_capacity_tokens=self.host_capacity_tokens or earlier.host_capacity_tokens,
            disk_capacity_tokens=self.disk_capacity_tokens or earlier.disk_capacity_tokens,
            kv_format=self.kv_format.completed_from(earlier.kv_format),
        )

    def shares_kv_format(self, other: "WorkerSpec") -> bool:
        """Only then may a pull, a hand-off or a move pass between the two."""
        return self.kv_format == other.kv_format or not self.kv_format.differences(other.kv_format)

    @property
    def serves_alone(self) -> bool:
        return self.capabilities.any_role_serves_alone or self.role is Role.DIRECT

    @property
    def takes_handoff(self) -> bool:
        return self.capabilities.any_role_takes_handoff or self.role is Role.DECODE


class Prompt(Struct, frozen=True, eq=False):
    """A prompt as a chain of keys over parts of it. These are the router's own, not a worker's."""

    keys: KeyChain
    tokens: int
    # Where the length is an estimate: the tokens up to the end of each key's part. Otherwise the parts are equal.
    estimated_ends: NDArray[Any] | None = None
    # What the client has said of the rest of the turn, and of the session.
    max_output_tokens: int = 0
    is_only_turn: bool = False

    def tokens_in(self, key_count: int) -> int:
        if not key_count:
            return 0
        if self.estimated_ends is None:
            return self.tokens * key_count // len(self.keys)
        return int(self.estimated_ends.item(key_count - 1))

    def corrected(self, key_count: int, counted_tokens: int) -> "Prompt":
        """Returns the prompt with a worker's count in place of the estimate for its leading keys."""
        estimated_tokens = self.tokens_in(key_count)
        if self.estimated_ends is None or not estimated_tokens:
            return self
        ends = self.estimated_ends * (counted_tokens / estimated_tokens)
        ends[key_count:] = self.estimated_ends[key_count:] + (counted_tokens - estimated_tokens)
        return replace(self, tokens=self.tokens + counted_tokens - estimated_tokens, estimated_ends=ends)


class RouteKind(StrEnum):
    # The worker appends. Nothing moves.
    DIRECT = "direct"
    # A prefill worker pulls what exists, computes the rest and holds it; the worker pulls what it lacks.
    PREFILL = "prefill"
    # The worker pulls from another. If that was the conversation's home, it then drops its copy.
    MOVE = "move"


class Reason(StrEnum):
    """Why a route was taken. docs/routing.md explains each."""

    SMALL_APPEND = "small-append"
    DIRECT_WORKER = "direct-worker"
    NO_PREFILL_WORKER = "no-prefill-worker"
    REBALANCE = "rebalance"
    SHARED_PREFIX = "shared-prefix"
    SEED = "seed"
    RESEED = "reseed"
    LARGE_APPEND = "large-append"
    ALWAYS_PREFILL = "always-prefill"
    DECODE_CANNOT_PREFILL = "decode-cannot-prefill"
    NO_ROOM = "no-room"
    TRANSFER_QUEUE = "transfer-queue"
    UNSEEDED_TOO_LONG = "unseeded-too-long"
    UNSEEDED_LONG_OUTPUT = "unseeded-long-output"
    UNSEEDED_EARLY_TURN = "unseeded-early-turn"
    UNSEEDED_ONLY_TURN = "unseeded-only-turn"
    UNSEEDED_BUSY = "unseeded-busy"
    UNSEEDED_TRANSFER_QUEUE = "unseeded-transfer-queue"
    UNSEEDED_NO_ROOM = "unseeded-no-room"


class Route(Struct, frozen=True, kw_only=True, gc=False):
    kind: RouteKind
    reason: Reason
    # What workers are told that the turn belongs to.
    conversation: SessionTurn
    # The worker that generates the answer.
    worker: str
    prefill_worker: str | None = None
    # Whom the first leg pulls from, and whether that worker then drops the conversation.
    source: str | None = None
    drop_source: bool = False
    # False for an unseeded turn, which the worker need not keep.
    is_kept: bool = True
    # What the prefill worker is told of its copy: to evict it first, and at what priority to keep it.
    prefill_evicts_first: bool = False
    prefill_priority: int | None = None
    # Conversations that have been replaced, and that `worker` is told to free.
    retired: tuple[SessionTurn, ...] = ()

    @property
    def first_worker(self) -> str:
        """The one that computes the prompt."""
        return self.prefill_worker or self.worker


class Outcome(StrEnum):
    OK = "ok"
    # The worker answered with a 4xx.
    REFUSED = "refused"
    FAILED = "failed"
    # The client left.
    ABANDONED = "abandoned"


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
