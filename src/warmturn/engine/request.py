"""A request as the scheduler sees it: block keys and lengths, and no token ids."""

from dataclasses import dataclass, field
from enum import Enum, auto
from typing import NamedTuple

from warmturn.common.chains import KeyChain
from warmturn.engine.eviction import Retention
from warmturn.engine.pages import NO_PAGES, PageIds
from warmturn.engine.radix_node import RadixNode
from warmturn.wire.kv import LegReport, SessionTurn


class Phase(Enum):
    WAITING = auto()
    # It has its pages, and a peer or a lower tier is filling them.
    FETCHING = auto()
    RUNNING = auto()
    FINISHED = auto()


class NewCheckpoint(NamedTuple):
    """A state that a request has kept, and has not yet given to the cache."""

    pages: PageIds
    is_spare: bool = False


@dataclass(eq=False, slots=True)
class RequestStats:
    """What a request has cost so far, and when it reached each stage."""

    arrived_s: float = 0.0
    admitted_s: float | None = None
    # Its fetches had ended.
    ready_s: float | None = None
    # Its first chunk was scheduled.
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
    # The block table. Pages up to `last_node` belong to the cache, the rest to this request.
    pages: PageIds = field(default_factory=lambda: NO_PAGES, init=False)
    # The tip of the cached prefix that it has pinned. Only an admitted request has one.
    last_node: RadixNode | None = field(default=None, init=False)
    # How far the cache has the same blocks. Without a checkpoint there, that is more than the request can use.
    matched_blocks: int = field(default=0, init=False)
    # A hybrid model's running state, and whether that has yet been written since the request took `last_node`'s.
    state: PageIds = field(default_factory=lambda: NO_PAGES, init=False)
    is_state_current: bool = field(default=False, init=False)
    # By block.
    checkpoints: dict[int, NewCheckpoint] = field(default_factory=dict, init=False)
    is_aborted: bool = field(default=False, init=False)
    stats: RequestStats = field(default_factory=RequestStats, init=False)

    @property
    def known_tokens(self) -> int:
        return self.prompt_tokens + self.output_tokens

    @property
    def uncomputed_tokens(self) -> int:
        return self.prompt_tokens + self.output_tokens - self.computed_tokens

    @property
    def is_decoding(self) -> bool:
        # After a preemption a request has output, and still has to prefill.
        return self.output_tokens > 0 and self.uncomputed_tokens == 1

    @property
    def shared_blocks(self) -> int:
        """How many of its leading blocks are the cache's."""
        return self.last_node.end_block if self.last_node else 0

    @property
    def current_state(self) -> PageIds:
        """The pages from which its next chunk reads the state."""
        if self.last_node and not self.is_state_current:
            return self.last_node.state_pages
        return self.state

    @property
    def own_page_count(self) -> int:
        checkpoint_pages = sum(len(checkpoint.pages) for checkpoint in self.checkpoints.values())
        return len(self.pages) - self.shared_blocks + len(self.state) + checkpoint_pages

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
