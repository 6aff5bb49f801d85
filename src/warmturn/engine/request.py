"""A request as the engine sees it."""

from dataclasses import dataclass, field
from enum import Enum, auto

from warmturn.common.chains import KeyChain
from warmturn.engine.eviction import Retention
from warmturn.engine.pages import NO_PAGES, PageIds
from warmturn.engine.radix_node import RadixNode
from warmturn.wire.kv import LegReport, SessionTurn


class Phase(Enum):
    WAITING = auto()
    FETCHING = auto()
    RUNNING = auto()
    FINISHED = auto()


@dataclass(eq=False, slots=True)
class RequestStats:
    """What a request has cost so far, and when it reached each stage."""

    arrived_s: float = 0.0
    admitted_s: float | None = None
    ready_s: float | None = None
    started_s: float | None = None
    first_token_s: float | None = None
    matched_tokens: int = 0
    cached_tokens: int = 0
    restored_tokens: int = 0
    disk_tokens: int = 0
    pulled_tokens: int = 0
    prefilled_tokens: int = 0
    preemptions: int = 0


@dataclass(eq=False, slots=True)
class Request:
    # Keys of the full blocks known so far. The driver lengthens the chain as generated tokens fill blocks.
    keys: KeyChain
    prompt_tokens: int
    max_output_tokens: int
    session: SessionTurn | None = None
    # Lower goes first, as in vLLM.
    priority: int = 0
    # Ask a peer for the missing prefix before computing.
    wants_pull: bool = False
    # What that peer is known to have. The disk tier is read only if it has more.
    offered_blocks: int = 0
    # On finishing, keep the blocks for a reader under a lease of this name.
    hold_id: str | None = None
    retention: Retention = field(default_factory=Retention)
    # Conversations that have been replaced. They are freed at its end, when what it shares with them is its own.
    retires: tuple[SessionTurn, ...] = ()

    phase: Phase = field(default=Phase.WAITING, init=False)
    arrival_index: int = field(default=0, init=False)
    output_tokens: int = field(default=0, init=False)
    computed_tokens: int = field(default=0, init=False)
    # The block table. Pages up to `pinned.end_block` belong to the cache, the rest to this request.
    pages: PageIds = field(default_factory=lambda: NO_PAGES, init=False)
    pinned: RadixNode | None = field(default=None, init=False)
    # How far the cache has the same blocks. Without a checkpoint there, that is more than the request can use.
    matched_blocks: int = field(default=0, init=False)
    # A hybrid model's running state, and whether that has yet been written since the request took `pinned`'s.
    state: PageIds = field(default_factory=lambda: NO_PAGES, init=False)
    is_state_current: bool = field(default=False, init=False)
    # By block, those that the cache has not been given yet, each with whether it is spare.
    checkpoints: dict[int, tuple[PageIds, bool]] = field(default_factory=dict, init=False)
    abandoned: bool = field(default=False, init=False)
    stats: RequestStats = field(default_factory=RequestStats, init=False)

    @property
    def known_tokens(self) -> int:
        return self.prompt_tokens + self.output_tokens

    @property
    def is_decoding(self) -> bool:
        return self.output_tokens > 0 and self.computed_tokens == self.known_tokens - 1

    @property
    def shared_blocks(self) -> int:
        return self.pinned.end_block if self.pinned else 0

    @property
    def current_state(self) -> PageIds:
        return self.pinned.state_pages if self.pinned and not self.is_state_current else self.state

    @property
    def own_page_count(self) -> int:
        checkpoint_pages = sum(len(pages) for pages, _ in self.checkpoints.values())
        return len(self.pages) - self.shared_blocks + len(self.state) + checkpoint_pages

    @property
    def rank(self) -> tuple[int, int]:
        return self.priority, self.arrival_index

    def report(self, finished_s: float, pulled_bytes: int) -> LegReport:
        stats = self.stats
        assert stats.admitted_s is not None and stats.ready_s is not None
        assert stats.started_s is not None and stats.first_token_s is not None
        return LegReport(
            cached_tokens=stats.cached_tokens,
            pulled_tokens=stats.pulled_tokens,
            pulled_bytes=pulled_bytes,
            computed_tokens=stats.prefilled_tokens,
            preemptions=stats.preemptions,
            admission_wait_s=stats.admitted_s - stats.arrived_s,
            pull_s=stats.ready_s - stats.admitted_s,
            compute_wait_s=stats.started_s - stats.ready_s,
            prefill_s=stats.first_token_s - stats.started_s,
            decode_s=finished_s - stats.first_token_s,
            restored_tokens=stats.restored_tokens,
            disk_tokens=stats.disk_tokens,
            matched_tokens=stats.matched_tokens,
        )
