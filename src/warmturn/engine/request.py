"""A request as the engine sees it, and the work that the engine hands out."""

from dataclasses import dataclass, field
from enum import Enum, auto

from warmturn.common.chains import KeyChain
from warmturn.engine.eviction import Retention
from warmturn.engine.pages import NO_PAGES, PageIds
from warmturn.engine.prefix_cache import Run
from warmturn.wire.kv import LegReport, SessionTurn


class Phase(Enum):
    WAITING = auto()
    PULLING = auto()
    RUNNING = auto()
    FINISHED = auto()


@dataclass(eq=False, slots=True)
class Tally:
    """What a request has cost so far, and when it reached each stage."""

    arrived_s: float = 0.0
    admitted_s: float | None = None
    ready_s: float | None = None
    started_s: float | None = None
    first_token_s: float | None = None
    cached_tokens: int = 0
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
    # On finishing, keep the blocks for a reader under a lease of this name.
    hold_id: str | None = None
    retention: Retention = field(default_factory=Retention)

    phase: Phase = field(default=Phase.WAITING, init=False)
    arrival_index: int = field(default=0, init=False)
    output_tokens: int = field(default=0, init=False)
    computed_tokens: int = field(default=0, init=False)
    # The block table. Pages up to `pinned.end_block` belong to the cache, the rest to this request.
    pages: PageIds = field(default_factory=lambda: NO_PAGES, init=False)
    pinned: Run | None = field(default=None, init=False)
    abandoned: bool = field(default=False, init=False)
    tally: Tally = field(default_factory=Tally, init=False)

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
    def rank(self) -> tuple[int, int]:
        return self.priority, self.arrival_index

    def report(self, finished_s: float, page_bytes_per_token: int) -> LegReport:
        tally = self.tally
        assert tally.admitted_s is not None and tally.ready_s is not None
        assert tally.started_s is not None and tally.first_token_s is not None
        return LegReport(
            cached_tokens=tally.cached_tokens,
            pulled_tokens=tally.pulled_tokens,
            pulled_bytes=tally.pulled_tokens * page_bytes_per_token,
            computed_tokens=tally.prefilled_tokens,
            preemptions=tally.preemptions,
            admission_wait_s=tally.admitted_s - tally.arrived_s,
            pull_s=tally.ready_s - tally.admitted_s,
            compute_wait_s=tally.started_s - tally.ready_s,
            prefill_s=tally.first_token_s - tally.started_s,
            decode_s=finished_s - tally.first_token_s,
        )


@dataclass(frozen=True, slots=True)
class Chunk:
    """Consecutive tokens of one request to compute in a step."""

    request: Request
    first_token: int
    token_count: int
    # The chunk reaches the last known token, so its logits give the next one.
    samples: bool


@dataclass(frozen=True, slots=True)
class Step:
    """One forward pass, decodes first. A step of decodes alone has the pages to run `repeats` times."""

    chunks: list[Chunk]
    repeats: int = 1


@dataclass(frozen=True, slots=True)
class Pull:
    """Fetch the blocks of `keys` from `first_block` on into `pages`, which stay pinned until `finish_pull`."""

    request: Request
    keys: KeyChain
    first_block: int
    pages: PageIds
