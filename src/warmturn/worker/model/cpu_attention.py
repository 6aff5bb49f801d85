"""Attention on a CPU. A slab is the K or the V of one head, layer and page."""

from collections.abc import Iterator, Sequence

import numpy as np
import torch
from torch import Tensor
from torch.nn import functional

from warmturn.worker.model.onednn import has_onednn, multiply
from warmturn.worker.page_layout import PageLayout
from warmturn.worker.runner import Work

# Queries of one product. More would push their scores out of the processor's cache, and compute more that is masked.
_TILE_TOKENS = 128
# Padding that costs a decode less than a call of its own.
_MOST_PADDING_TOKENS = 128
_MOST_GATHERED_BYTES = 2**20


def slabs_of(pages: Tensor, layout: PageLayout) -> Tensor:
    """The numbers of these pages' slabs in layer 0, as [K and V, *pages.shape[:-1], kv_heads, pages]."""
    heads = pages[..., None, :] * layout.kv_heads + torch.arange(layout.kv_heads)[:, None]
    return torch.stack([heads * layout.layers * 2, heads * layout.layers * 2 + 1])


def _pages(work: Work, layout: PageLayout) -> Tensor:
    return torch.from_numpy(work.pages[: -(-work.end_position // layout.block_tokens)]).long()


class AttentionChunk:
    """Several new tokens of one sequence."""

    def __init__(self, work: Work, first_row: int, layout: PageLayout, dtype: torch.dtype) -> None:
        count = len(work.token_ids)
        self.rows = slice(first_row, first_row + count)
        self._layout = layout
        self._work = work
        self._slabs = slabs_of(_pages(work, layout), layout).flatten()
        # PyTorch's own attention is the faster only where it can use AMX.
        self._is_tiled = has_onednn(dtype) and not torch.cpu._is_amx_tile_supported()
        if self._is_tiled:
            self._mask = torch.full((_TILE_TOKENS, _TILE_TOKENS), -torch.inf).triu_(1)
        else:
            self._mask = torch.full((count, work.end_position), -torch.inf, dtype=dtype).triu_(work.first_position + 1)

    def attend(self, queries: Tensor, slabs: Tensor) -> Tensor:
        context = slabs.index_select(0, self._slabs).view(2, self._layout.kv_heads, -1, self._layout.head_dim)
        keys, values = context[:, :, : self._work.end_position]
        if self._is_tiled:
            return self._attend_in_tiles(queries, keys, values)
        by_head = queries.transpose(0, 1)[None]
        attended = functional.scaled_dot_product_attention(
            by_head, keys[None], values[None], self._mask, enable_gqa=True
        )
        return attended[0].transpose(0, 1)

    def _attend_in_tiles(self, queries: Tensor, keys: Tensor, values: Tensor) -> Tensor:
        """Scores are in float32, since bfloat16 would round a large one by more than its rivals differ."""
        count, _, head_dim = queries.shape
        grouped = (queries.float() * head_dim**-0.5).view(count, len(keys), -1, head_dim)
        attended = torch.empty_like(grouped, dtype=queries.dtype)
        for head, head_keys in enumerate(keys.float()):
            for first in range(0, count, _TILE_TOKENS):
                tile = grouped[first : first + _TILE_TOKENS, head].contiguous()
                size = len(tile)
                end = self._work.first_position + first + len(tile)
                scores = multiply(tile, head_keys[:end])
                scores[:, :, -size:].add_(self._mask[:size, None, :size])
                shares = torch.softmax(scores, -1, out=scores).to(values.dtype)
                attended[first : first + size, head] = multiply(shares, values[head, :end].T)
        return attended.flatten(1, 2)


class Decodes:
    """One new token each of sequences of about one length, padded to the longest."""

    def __init__(self, by_row: dict[int, Work], layout: PageLayout, dtype: torch.dtype) -> None:
        self.rows = torch.tensor(list(by_row))
        self._layout = layout
        pages = [_pages(work, layout) for work in by_row.values()]
        slabs = slabs_of(torch.nn.utils.rnn.pad_sequence(pages, batch_first=True), layout)
        self._slabs = slabs.flatten()
        lengths = torch.tensor([work.end_position for work in by_row.values()])
        is_padding = torch.arange(slabs.shape[-1] * layout.block_tokens) >= lengths[:, None, None]
        self._mask = torch.where(is_padding, -torch.inf, 0).to(dtype)[:, None]
        self._padding = is_padding.expand(2, -1, layout.kv_heads, -1).flatten().nonzero()[:, 0]

    def attend(self, queries: Tensor, slabs: Tensor) -> Tensor:
        count = len(queries)
        kv_heads = self._layout.kv_heads
        head_dim = self._layout.head_dim
        # Padding is whatever its page last held, and a mask does not hide a NaN.
        context = slabs.index_select(0, self._slabs).view(-1, head_dim).index_fill_(0, self._padding, 0)
        keys, values = context.view(2, count, kv_heads, -1, head_dim)
        # A group's query heads act as rows of one head, so that its keys are read once.
        grouped = queries.view(count, kv_heads, -1, head_dim)
        return functional.scaled_dot_product_attention(grouped, keys, values, self._mask).flatten(1, 2)


def attention_calls(
    batch: Sequence[Work], layout: PageLayout, dtype: torch.dtype
) -> Iterator[AttentionChunk | Decodes]:
    first_rows = np.cumsum([0] + [len(work.token_ids) for work in batch[:-1]]).tolist()
    token_bytes = 2 * layout.kv_heads * layout.head_dim * layout.element_bytes
    alike: dict[int, Work] = {}
    for row, work in sorted(zip(first_rows, batch, strict=True), key=lambda each: each[1].end_position):
        if len(work.token_ids) > 1:
            yield AttentionChunk(work, row, layout, dtype)
            continue
        if alike and not _may_join(work, alike, token_bytes):
            yield Decodes(alike, layout, dtype)
            alike = {}
        alike[row] = work
    if alike:
        yield Decodes(alike, layout, dtype)


def _may_join(work: Work, alike: dict[int, Work], token_bytes: int) -> bool:
    """`alike` is in order of length, and `work` is the longest yet."""
    shortest = next(iter(alike.values()))
    padding_tokens = work.end_position - shortest.end_position
    gathered_bytes = (len(alike) + 1) * work.end_position * token_bytes
    return padding_tokens <= _MOST_PADDING_TOKENS and gathered_bytes <= _MOST_GATHERED_BYTES
