"""A long prefill's attention to the context far behind it, by cuDNN, which is about half as fast again as our kernel.

cuDNN takes no block table, and builds a plan for each new shape. So it only ever gets one shape: a piece of the
queries and a segment of the context, with no mask. Our kernel goes on from its result, over the keys that remain.
"""

import torch
from torch import Tensor

SEGMENT_TOKENS = 8192
_PIECE_TOKENS = 1024


def is_supported(pool: Tensor) -> bool:
    is_hopper_or_later = torch.cuda.get_device_properties(pool.device).major >= 9
    return is_hopper_or_later and pool.element_size() == 2 and pool.shape[-1] in (64, 128)


def far_tokens(cached_tokens: int, new_tokens: int) -> int:
    """A piece that is mostly padding gains nothing."""
    return cached_tokens - cached_tokens % SEGMENT_TOKENS if new_tokens > _PIECE_TOKENS // 2 else 0


def attend_far(queries: Tensor, attended: Tensor, log_sums: Tensor, layer_pool: Tensor, pages: Tensor) -> None:
    """Fill `attended` and `log_sums`, which start as `[tokens, query_heads]`, from whole segments of `pages`."""
    _, kv_heads, _, block_tokens, head_dim = layer_pool.shape
    padded = queries.new_zeros(-(-len(queries) // _PIECE_TOKENS), _PIECE_TOKENS, *queries.shape[1:])
    padded.flatten(0, 1)[: len(queries)] = queries
    pieces = list(zip(padded, attended.split(_PIECE_TOKENS), log_sums.split(_PIECE_TOKENS), strict=True))
    # Indexing is several times faster on wide elements.
    by_head = layer_pool.view(torch.int64).permute(2, 1, 0, 3, 4)
    for index, segment in enumerate(pages.split(SEGMENT_TOKENS // block_tokens)):
        keys, values = by_head[:, :, segment].contiguous().view(queries.dtype).view(2, 1, kv_heads, -1, head_dim)
        for piece, so_far, log_sum in pieces:
            part, part_log_sum, *_ = torch.ops.aten._scaled_dot_product_cudnn_attention(
                piece.transpose(0, 1)[None], keys, values, None, True
            )
            part = part[0].transpose(0, 1)[: len(so_far)]
            part_log_sum = part_log_sum.view(-1, _PIECE_TOKENS).T[: len(so_far)]
            if index == 0:
                so_far.copy_(part)
                log_sum.copy_(part_log_sum)
            else:
                so_far.lerp_(part, (part_log_sum - log_sum).sigmoid_().to(part.dtype)[:, :, None])
                torch.logaddexp(log_sum, part_log_sum, out=log_sum)
