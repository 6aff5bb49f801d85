"""What the worker needs from whatever runs its steps."""

from collections.abc import Callable, Sequence
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass, field
from typing import Protocol, TypeAlias

import numpy as np
from numpy.typing import NDArray

from warmturn.engine.limits import EngineLimits
from warmturn.engine.pages import PageIds
from warmturn.engine.work import StatePages
from warmturn.transfer.transports.base import Memory
from warmturn.wire.info import StepTimes
from warmturn.worker.generation_config import GenerationDefaults
from warmturn.worker.overrun import ModelledTimes
from warmturn.worker.page_layout import PageLayout
from warmturn.worker.tokenizer import Tokenizer

TokenIds: TypeAlias = NDArray[np.int32]


@dataclass(frozen=True, slots=True)
class History:
    token_ids: TokenIds
    prompt_tokens: int


@dataclass(frozen=True, slots=True)
class SamplingRule:
    temperature: float = 0.0
    top_p: float = 1.0
    top_k: int = 0
    min_p: float = 0.0
    # The first looks at the prompt and the answer, and the other two at the answer alone.
    repetition_penalty: float = 1.0
    presence_penalty: float = 0.0
    frequency_penalty: float = 0.0
    seed: int = 0
    # Report the chosen token's log-probability, and this many of the likeliest.
    logprobs: int | None = None
    banned_ids: tuple[int, ...] = ()
    # The sequence so far, where there is a penalty.
    history: History | None = None

    @property
    def has_penalty(self) -> bool:
        return self.repetition_penalty != 1 or self.presence_penalty != 0 or self.frequency_penalty != 0

    @property
    def is_plain(self) -> bool:
        """A device can follow it without the host."""
        return self.logprobs is None and not self.banned_ids and not self.has_penalty


@dataclass(frozen=True, slots=True)
class Work:
    """Consecutive tokens of one sequence, and how to choose the next if this reaches its end."""

    token_ids: TokenIds
    first_position: int
    pages: PageIds
    sampling: SamplingRule | None
    state: StatePages | None = None
    # How many decode steps to take at once, up to the model's `max_repeats`.
    repeats: int = 1
    # Its one token is not known yet. It is what the batch before is choosing in the same row.
    follows: bool = False

    @property
    def end_position(self) -> int:
        return self.first_position + len(self.token_ids)


@dataclass(frozen=True, slots=True)
class Sampled:
    token_id: int
    logprob: float | None = None
    likeliest: Sequence[tuple[int, float]] = ()


class Runner(Protocol):
    def begin(self, batch: Sequence[Work]) -> Callable[[], list[Sampled]]:
        """Start what takes no waiting, and return the rest, which blocks until the batch's KV is in its pages.

        That gives a token for each work that samples and each repeat.
        """

    def can_be_followed(self, batch: Sequence[Work]) -> bool:
        """Whether a batch that follows this one may begin before it has ended."""


def new_step_thread() -> ThreadPoolExecutor:
    return ThreadPoolExecutor(1, "step")


@dataclass(frozen=True, kw_only=True)
class LoadedModel:
    engine_id: str
    runner: Runner
    layout: PageLayout
    memory: Memory
    tokenizer: Tokenizer
    vocab_size: int
    context_tokens: int
    limits: EngineLimits
    # Equal only where the same tokens give the same KV.
    fingerprint: bytes
    estimated_step_times: StepTimes
    hardware_name: str
    placement: str
    versions: dict[str, str]
    defaults: GenerationDefaults = field(default_factory=GenerationDefaults)
    # Without logits, no penalty can be applied.
    has_logits: bool = True
    # A runner that computes nothing can take so many decode steps at once.
    max_repeats: int = 1
    # Only such a runner has these.
    modelled_times: ModelledTimes | None = None
    # Libraries keep their plans for each thread, so a runner is warmed up on the one that it steps on.
    step_thread: ThreadPoolExecutor = field(default_factory=new_step_thread)

    @property
    def max_model_len(self) -> int:
        return min(self.context_tokens, self.limits.capacity_tokens)


def blank_work(limits: EngineLimits, tokens: int, sampling: SamplingRule | None = None, cached_tokens: int = 0) -> Work:
    """For warming up, while every page is still free."""
    pages = np.arange(limits.state_pages + -(-(cached_tokens + tokens) // limits.block_tokens), dtype=np.int32)
    state = StatePages(pages[:0], pages[: limits.state_pages]) if limits.state_pages else None
    return Work(np.zeros(tokens, np.int32), cached_tokens, pages[limits.state_pages :], sampling, state)
