"""What routers and workers tell each other about caches, over HTTP."""

from enum import StrEnum
from typing import Annotated, Literal

from msgspec import Meta, Struct

# Our vLLM plug-in makes itself known to a router by this gauge.
PLUGIN_PORT_METRIC = "vllm:warmturn_kv_port"
PLUGIN_HOST_METRIC = "vllm:warmturn_host_capacity_tokens"
# A prompt that leaves its session's last one has replaced that, if it is at least this share of its length. A shorter
# one may be a side request, after which the session goes on where it was.
REWRITE_SHARE = 0.75
MAX_RETIRED = 64

Name = Annotated[str, Meta(min_length=1, max_length=512)]
PrefillOrder = Literal["arrival", "shortest"]
EngineName = Literal["builtin", "timed", "vllm", "sglang"]
Backend = Literal["auto", "tcp", "shm", "cuda-ipc", "nixl", "mooncake"]
Port = Annotated[int, Meta(ge=1, le=65535)]


class Tier(StrEnum):
    """Spelt as KV events spell their `medium`."""

    DEVICE = "GPU"
    HOST = "CPU"
    DISK = "STORAGE"


class SessionTurn(Struct, frozen=True):
    session_id: Name
    turn: int


class LegReport(Struct, frozen=True, omit_defaults=True):
    """One worker's part in a request. The five durations follow each other without a gap."""

    cached_tokens: int
    pulled_tokens: int
    pulled_bytes: int
    # Prompt tokens put through the model, with any that a preemption made it compute again.
    computed_tokens: int
    preemptions: int
    admission_wait_s: float
    pull_s: float
    compute_wait_s: float
    prefill_s: float
    decode_s: float
    # Of the cached tokens, those that came back from a lower tier, and of those the ones from disk.
    restored_tokens: int = 0
    disk_tokens: int = 0
    # Tokens whose KV was here. A hybrid model can use them only up to a checkpoint, so fewer may count as cached.
    matched_tokens: int = 0
    transport: str | None = None
    # Why a pull brought nothing, so that the worker computed those tokens instead.
    pull_error: str | None = None
    # On a timed worker: how much longer than modelled this request's pull took, and the steps while it was there.
    overrun_s: float | None = None

    @property
    def duration_s(self) -> float:
        return self.admission_wait_s + self.pull_s + self.compute_wait_s + self.prefill_s + self.decode_s

    @property
    def reused_tokens(self) -> int:
        return self.cached_tokens + self.pulled_tokens


class RequestReport(Struct, frozen=True):
    """The `warmturn` field of an answer, or of its finishing event. A prefill leg comes first."""

    completion_tokens: int
    legs: list[LegReport]


class KvTransferParams(Struct, frozen=True, omit_defaults=True):
    """vLLM's field of that name, in both its forms, which also carries our pull, hold, drop and take."""

    # Hold: keep the prompt's blocks for a reader.
    do_remote_decode: bool = False
    # This is the reader's leg of a hand-off.
    do_remote_prefill: bool = False
    # The hold's name, chosen by the router or else by the holder.
    transfer_id: Name | None = None
    remote_request_id: Name | None = None
    # Pull: from this KV listener, or from the one that this URL's `/query` names.
    remote_host: Name | None = None
    remote_port: Port | None = None
    remote_bootstrap_addr: Name | None = None
    remote_engine_id: Name | None = None
    remote_num_tokens: int | None = None
    remote_leg: LegReport | None = None
    # Drop: after a successful pull, the source frees this request's session.
    drop_source: bool = False
    # Conversations that this worker is to free, as if they had been pulled away.
    retire: Annotated[tuple[SessionTurn, ...], Meta(max_length=MAX_RETIRED)] = ()
    # For a worker that does not see the router's headers.
    session: SessionTurn | None = None
    # Take: fetch this session from the source by its name, whatever the request's own prompt is.
    take: SessionTurn | None = None
    # How long this request's blocks are kept: lower priorities go first, and within one these before all others.
    eviction_priority: Annotated[int, Meta(ge=-(2**63), le=2**63 - 1)] = 0
    evict_first: bool = False

    @property
    def names_source(self) -> bool:
        return bool(self.remote_bootstrap_addr or (self.remote_host and self.remote_port))


class Taken(Struct, frozen=True, omit_defaults=True):
    """The answer to a take. With no tokens, no error and room, the source has nothing of that session."""

    taken_tokens: Annotated[int, Meta(ge=0, lt=2**40)]
    has_room: bool = True
    error: str | None = None


class HoldName(Struct, frozen=True):
    transfer_id: Name


class RankAddress(Struct, frozen=True):
    """One value of `GET /query`: listeners by tensor-parallel rank, then by pipeline rank."""

    engine_id: str
    worker_addr: dict[str, dict[str, str]]


class PageCounts(Struct, frozen=True):
    total: int
    free: int
    cached: int
    pinned: int


class PromptTokens(Struct):
    """Since a worker's start. Each is a part of the one before."""

    total: int = 0
    matched: int = 0
    usable: int = 0
    restored: int = 0

    def add(self, total: int, matched: int, usable: int, restored: int) -> None:
        self.total += total
        self.matched += matched
        self.usable += usable
        self.restored += restored


class Load(Struct, frozen=True):
    running_requests: int
    waiting_requests: int
    transfer_queue_requests: int
    queued_prefill_tokens: int
    leases: int


class SessionList(Struct, frozen=True):
    resident_tokens: dict[str, int]


class Admission(Struct, frozen=True):
    """The answer to: could this worker take a turn of this session now?"""

    has_room: bool
    available_tokens: int
    # None where the engine does not know its sessions.
    resident_tokens: int | None
    transfer_queue_requests: int
    recommended_pause_ms: int
