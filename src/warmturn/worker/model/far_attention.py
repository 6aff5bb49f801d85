"""A long prefill's attention to the context far behind it, by cuDNN, which is nearly twice as fast as our kernel.

cuDNN takes no block table, and builds a plan for each new shape. So it gets the queries and up to a segment of the
context in whole pieces, and with no mask. Our kernel goes on from its result, over the other keys.
"""

from collections.abc import Sequence
from dataclasses import dataclass

import torch
import triton
import triton.language as tl
from torch import Tensor

SEGMENT_TOKENS = 8192
PIECE_TOKENS = 1024
_JOINED_ROWS = 16


@dataclass(frozen=True)
class Far:
    """One long prefill."""

    rows: slice
    # For each piece of those rows, how many keys are far behind it.
    keys: Sequence[int]
    pages: Tensor


def is_supported(pool: Tensor) -> bool:
    is_hopper_or_later = torch.cuda.get_device_properties(pool.device).major >= 9
    return is_hopper_or_later and pool.element_size() == 2 and pool.shape[-1] in (64, 128)


def far_tokens(first_position: int, piece_tokens: int) -> int:
    """A piece that is mostly padding gains nothing, and nor does a short context."""
    if piece_tokens <= PIECE_TOKENS // 2 or first_position < 2 * PIECE_TOKENS:
        return 0
    return first_position - first_position % PIECE_TOKENS


def attend_far(far: Far, queries: Tensor, attended: Tensor, log_sums: Tensor, layer_pool: Tensor) -> None:
    """Fill the prefill's rows of `attended`, and of `log_sums`, which is `[tokens, query_heads]`."""
    queries = _padded(queries[far.rows], len(far.keys) * PIECE_TOKENS)
    attended = attended[far.rows]
    log_sums = log_sums[far.rows]
    segment_pages = SEGMENT_TOKENS // layer_pool.shape[3]
    for index, pages in enumerate(far.pages.split(segment_pages)):
        segment = _gathered(layer_pool, pages)
        key_counts = [min(far_keys - index * SEGMENT_TOKENS, SEGMENT_TOKENS) for far_keys in far.keys]
        for rows, key_count in _calls(key_counts):
            keys, values = segment[:, :, :, :key_count]
            by_head = queries[rows].transpose(0, 1)[None]
            part, part_log_sum, *_ = torch.ops.aten._scaled_dot_product_cudnn_attention(
                by_head, keys, values, attn_bias=None, compute_log_sumexp=True
            )
            _join(part[0].transpose(0, 1), part_log_sum, attended[rows], log_sums[rows], is_first=index == 0)


def _calls(key_counts: Sequence[int]) -> list[tuple[slice, int]]:
    """The rows and the keys of each call for one segment, from the keys that each piece has in it."""
    if len(key_counts) * PIECE_TOKENS == min(key_counts) == SEGMENT_TOKENS:
        # The usual chunk over a whole segment is worth a plan of its own.
        return [(slice(SEGMENT_TOKENS), SEGMENT_TOKENS)]
    starts = range(0, len(key_counts) * PIECE_TOKENS, PIECE_TOKENS)
    pieces = [slice(start, start + PIECE_TOKENS) for start in starts]
    return [(rows, key_count) for rows, key_count in zip(pieces, key_counts, strict=True) if key_count > 0]


def _padded(queries: Tensor, tokens: int) -> Tensor:
    """The copy keeps the strides, since cuDNN would build a new plan for others."""
    if len(queries) == tokens:
        return queries
    padded = queries.new_empty_strided((tokens, *queries.shape[1:]), queries.stride())
    padded[: len(queries)] = queries
    padded[len(queries) :] = 0
    return padded


def _gathered(layer_pool: Tensor, pages: Tensor) -> Tensor:
    """The pages' keys and values, at the start of `[2, 1, kv_heads, SEGMENT_TOKENS, head_dim]`."""
    _, kv_heads, _, block_tokens, head_dim = layer_pool.shape
    segment = layer_pool.new_empty(2, 1, kv_heads, SEGMENT_TOKENS, head_dim)
    _gather_pages[len(pages), kv_heads](
        layer_pool=layer_pool,
        pages=pages,
        segment=segment,
        page_stride=layer_pool.stride(0),
        head_stride=layer_pool.stride(1),
        values_offset=segment.stride(0),
        segment_head_stride=segment.stride(2),
        block_elements=block_tokens * head_dim,
    )
    return segment


@triton.jit
def _gather_pages(
    layer_pool: tl.tensor,
    pages: tl.tensor,
    segment: tl.tensor,
    page_stride: tl.constexpr,
    head_stride: tl.constexpr,
    values_offset: tl.constexpr,
    segment_head_stride: tl.constexpr,
    block_elements: tl.constexpr,
) -> None:
    """Grid: (pages, KV heads). Copies one head's block of keys, and the block of values that follows it."""
    index = tl.program_id(0)
    head = tl.program_id(1)
    within = tl.arange(0, block_elements)
    source = layer_pool + tl.load(pages + index).to(tl.int64) * page_stride + head * head_stride + within
    target = segment + head * segment_head_stride + index * block_elements + within
    tl.store(target, tl.load(source))
    tl.store(target + values_offset, tl.load(source + block_elements))


def _join(part: Tensor, part_log_sum: Tensor, so_far: Tensor, log_sum: Tensor, is_first: bool) -> None:
    tokens, heads, head_dim = so_far.shape
    _join_rows[(triton.cdiv(tokens * heads, _JOINED_ROWS),)](
        part=part,
        part_log_sum=part_log_sum,
        so_far=so_far,
        log_sum=log_sum,
        row_count=tokens * heads,
        token_stride=part.stride(0),
        head_stride=part.stride(1),
        heads=heads,
        head_dim=head_dim,
        part_tokens=len(part),
        tile_rows=_JOINED_ROWS,
        is_first=is_first,
    )


@triton.jit(do_not_specialize=["row_count"])
def _join_rows(
    part: tl.tensor,
    part_log_sum: tl.tensor,
    so_far: tl.tensor,
    log_sum: tl.tensor,
    row_count: tl.tensor,
    token_stride: tl.constexpr,
    head_stride: tl.constexpr,
    heads: tl.constexpr,
    head_dim: tl.constexpr,
    part_tokens: tl.constexpr,
    tile_rows: tl.constexpr,
    is_first: tl.constexpr,
) -> None:
    """Grid: (tiles of rows), a row being one head of one token. Folds one segment's result into `so_far`."""
    rows = tl.program_id(0) * tile_rows + tl.arange(0, tile_rows)
    live = rows < row_count
    token = rows // heads
    head = rows % heads
    dims = tl.arange(0, head_dim)[None, :]
    result = tl.load(part + (token * token_stride + head * head_stride)[:, None] + dims, mask=live[:, None])
    total = tl.load(part_log_sum + head * part_tokens + token, mask=live)
    at = so_far + rows[:, None] * head_dim + dims
    if not is_first:
        earlier = tl.load(at, mask=live[:, None]).to(tl.float32)
        earlier_total = tl.load(log_sum + rows, mask=live)
        # Both totals are logarithms, so the sigmoid of their difference is this segment's share of the softmax.
        result = earlier + tl.sigmoid(total - earlier_total)[:, None] * (result.to(tl.float32) - earlier)
        # `log(exp(total) + exp(earlier_total))`, without overflow.
        total = tl.maximum(total, earlier_total) + tl.log(1 + tl.exp(-tl.abs(total - earlier_total)))
        # Several threads read a row's sum, and one writes it.
        tl.debug_barrier()
    tl.store(at, result, mask=live[:, None])
    tl.store(log_sum + rows, total, mask=live)
