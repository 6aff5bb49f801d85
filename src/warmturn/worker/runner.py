"""What the worker needs from whatever runs its steps."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Protocol, TypeAlias

import numpy as np
from numpy.typing import NDArray

from warmturn.common.errors import require
from warmturn.common.units import format_bytes
from warmturn.cost.hardware import Hardware
from warmturn.cost.shapes import ModelShape
from warmturn.engine.core import EngineLimits
from warmturn.engine.pages import PageIds
from warmturn.transfer.transports.base import Memory
from warmturn.worker.page_layout import PageLayout
from warmturn.worker.settings import BLOCK_TOKENS, WorkerSettings
from warmturn.worker.tokenizer import Tokenizer

TokenIds: TypeAlias = NDArray[np.int32]

GPU_STEP_TOKENS = 8192
CPU_STEP_TOKENS = 256


@dataclass(frozen=True, slots=True)
class SamplingRule:
    temperature: float = 0.0
    top_p: float = 1.0
    top_k: int = 0
    seed: int = 0
    # Report the chosen token's log-probability, and this many of the likeliest.
    logprobs: int | None = None
    banned_ids: tuple[int, ...] = ()


@dataclass(frozen=True, slots=True)
class Work:
    """Consecutive tokens of one sequence, and how to choose the next if this reaches its end."""

    token_ids: TokenIds
    first_position: int
    pages: PageIds
    sampling: SamplingRule | None

    @property
    def end_position(self) -> int:
        return self.first_position + len(self.token_ids)


@dataclass(frozen=True, slots=True)
class Sampled:
    token_id: int
    logprob: float | None = None
    likeliest: Sequence[tuple[int, float]] = ()


class Runner(Protocol):
    def run(self, batch: Sequence[Work]) -> list[Sampled]:
        """Block until the batch's KV is in its pages. Returns a token for each work that samples, in order."""


@dataclass(frozen=True, kw_only=True)
class LoadedModel:
    engine_id: str
    runner: Runner
    layout: PageLayout
    memory: Memory
    tokenizer: Tokenizer
    shape: ModelShape
    limits: EngineLimits
    # Equal only where the same tokens give the same KV.
    fingerprint: bytes
    dtype: str
    hardware: Hardware
    hardware_name: str
    placement: str
    versions: dict[str, str]

    @property
    def max_model_len(self) -> int:
        return min(self.shape.max_position_embeddings, self.limits.capacity_tokens)


def page_layout(shape: ModelShape, dtype: str) -> PageLayout:
    return PageLayout(shape.kv_heads, shape.num_hidden_layers, BLOCK_TOKENS, shape.head_width, dtype)


def engine_limits(layout: PageLayout, cache_bytes: int, settings: WorkerSettings, step_tokens: int) -> EngineLimits:
    require(
        cache_bytes >= layout.page_bytes,
        f"a KV cache of {format_bytes(max(cache_bytes, 0))} cannot hold one page of "
        f"{format_bytes(layout.page_bytes)}: raise --kv-cache-bytes, or free some memory",
    )
    page_count = cache_bytes // layout.page_bytes
    if settings.max_cache_tokens:
        page_count = min(page_count, max(1, settings.max_cache_tokens // layout.block_tokens))
    return EngineLimits(
        page_count=page_count,
        block_tokens=layout.block_tokens,
        max_step_tokens=settings.max_step_tokens or step_tokens,
        max_running_requests=settings.max_running_requests,
    )
