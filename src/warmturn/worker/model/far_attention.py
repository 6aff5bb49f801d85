"""A long prefill's attention to the context far behind it, by cuDNN, which is nearly twice as fast as our kernel.

cuDNN takes no block table, and builds a plan for each new shape. So it only ever gets a piece of the queries and up to
a segment of the context, in whole pieces and with no mask. Our kernel goes on from its result, over the other keys.
"""

from collections.abc import Sequence
from dataclasses import dataclass

import torch
import triton
import triton.language as tl
from torch import Tensor
from torch.nn import functional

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
    """Fill its rows of `attended` and `log_sums`, which start as `[tokens, query_heads]`."""
    _, kv_heads, _, block_tokens, head_dim = layer_pool.shape
    queries, attended, log_sums = queries[far.rows], attended[far.rows], log_sums[far.rows]
    padded = queries.new_zeros(len(far.keys), PIECE_TOKENS, *queries.shape[1:])
    padded.flatten(0, 1)[: len(queries)] = queries
    pieces = list(zip(padded, attended.split(PIECE_TOKENS), log_sums.split(PIECE_TOKENS), far.keys, strict=True))
    # Indexing is several times faster on wide elements.
    by_head = layer_pool.view(torch.int64).permute(2, 1, 0, 3, 4)
    # Every segment is whole, since a plan is for its strides too.
    segment_pages = SEGMENT_TOKENS // block_tokens
    segments = functional.pad(far.pages, (0, -len(far.pages) % segment_pages)).split(segment_pages)
    for index, segment in enumerate(segments):
        both = by_head[:, :, segment].contiguous().view(queries.dtype).view(2, 1, kv_heads, -1, head_dim)
        for piece, so_far, log_sum, far_keys in pieces:
            if (key_count := far_keys - index * SEGMENT_TOKENS) > 0:
                keys, values = both[:, :, :, :key_count]
                part, part_log_sum, *_ = torch.ops.aten._scaled_dot_product_cudnn_attention(
                    piece.transpose(0, 1)[None], keys, values, None, True
                )
                _join(part[0].transpose(0, 1), part_log_sum, so_far, log_sum, is_first=index == 0)


def _join(part: Tensor, part_log_sum: Tensor, so_far: Tensor, log_sum: Tensor, is_first: bool) -> None:
    tokens, heads, head_dim = so_far.shape
    _join_rows[(triton.cdiv(tokens * heads, _JOINED_ROWS),)](
        part, part_log_sum, so_far, log_sum, tokens * heads,
        part.stride(0), part.stride(1), heads, head_dim, PIECE_TOKENS, _JOINED_ROWS, is_first,
    )  # fmt: skip


@triton.jit(do_not_specialize=["row_count"])
def _join_rows(
    part: tl.tensor, part_log_sum: tl.tensor, so_far: tl.tensor, log_sum: tl.tensor, row_count: tl.tensor,
    token_stride: tl.constexpr, head_stride: tl.constexpr, heads: tl.constexpr, head_dim: tl.constexpr,
    piece_tokens: tl.constexpr, tile_rows: tl.constexpr, is_first: tl.constexpr,
) -> None:  # fmt: skip
    """A row is one head of one token."""
    rows = tl.program_id(0) * tile_rows + tl.arange(0, tile_rows)
    live, token, head, dims = rows < row_count, rows // heads, rows % heads, tl.arange(0, head_dim)[None, :]
    result = tl.load(part + (token * token_stride + head * head_stride)[:, None] + dims, mask=live[:, None])
    total = tl.load(part_log_sum + head * piece_tokens + token, mask=live)
    at = so_far + rows[:, None] * head_dim + dims
    if not is_first:
        earlier, earlier_total = tl.load(at, mask=live[:, None]).to(tl.float32), tl.load(log_sum + rows, mask=live)
        result = earlier + tl.sigmoid(total - earlier_total)[:, None] * (result.to(tl.float32) - earlier)
        total = tl.maximum(total, earlier_total) + tl.log(1 + tl.exp(-tl.abs(total - earlier_total)))
        # Several threads read a row's sum, and one writes it.
        tl.debug_barrier()
    tl.store(at, result, mask=live[:, None])
    tl.store(log_sum + rows, total, mask=live)
