"""A mixture of experts on a GPU. Its launches depend on the batch's size alone, so that it fits in a CUDA graph.

A pair is a token and one of its experts. Pairs are sorted by expert, and a program takes some pairs of one expert.
"""

import torch
import triton
import triton.language as tl
from torch import Tensor

from warmturn.worker.model.layers import Experts


def mix_experts(experts: Experts, hidden: Tensor, chosen: Tensor, shares: Tensor) -> Tensor:
    expert_count, hidden_size, inner_size = experts.down.shape
    pair_count = chosen.numel()
    sorted_experts, pairs = chosen.flatten().int().sort()
    ends = torch.searchsorted(sorted_experts, torch.arange(expert_count + 1, device=hidden.device), out_int32=True)
    # With few pairs to an expert, the time goes to reading weights, and small tiles waste less.
    is_dense = pair_count > 32 * expert_count and hidden.element_size() == 2
    rows, columns, depth, warps = (128, 128, 64, 8) if is_dense else (16, 64, 256 // hidden.element_size(), 4)
    tiles = min(pair_count, pair_count // rows + expert_count)
    inner = hidden.new_empty(pair_count, inner_size)
    outputs = hidden.new_empty(pair_count, hidden_size)
    for source, weights, target, is_first in (
        (hidden, experts.gate_and_up, inner, True),
        (inner, experts.down, outputs, False),
    ):
        width = target.shape[1]
        tile_columns = columns // 2 if is_first else columns
        _multiply[triton.cdiv(width, tile_columns), tiles](
            source, weights, target, pairs, ends, shares, experts.per_token, expert_count,
            triton.next_power_of_2(expert_count), source.shape[1], width, rows, tile_columns, depth, is_first,
            num_warps=warps, num_stages=3,
        )  # fmt: skip
    return outputs.view(len(hidden), experts.per_token, hidden_size).sum(1)


@triton.jit
def _multiply(
    source: tl.tensor, weights: tl.tensor, target: tl.tensor, pairs: tl.tensor, ends: tl.tensor, shares: tl.tensor,
    per_token: tl.constexpr, expert_count: tl.constexpr, padded_experts: tl.constexpr, inputs: tl.constexpr,
    outputs: tl.constexpr, tile_rows: tl.constexpr, tile_columns: tl.constexpr, tile_depth: tl.constexpr,
    is_first: tl.constexpr,
) -> None:  # fmt: skip
    """The first product gates its halves. The second weighs each pair by its share."""
    every = tl.arange(0, padded_experts)
    counts = tl.load(ends + every + 1, mask=every < expert_count, other=0) - tl.load(
        ends + every, mask=every < expert_count, other=0
    )
    tile_counts = tl.cdiv(counts, tile_rows)
    is_before = tl.cumsum(tile_counts, 0) <= tl.program_id(1)
    expert = tl.sum(is_before.to(tl.int32))
    if expert >= expert_count:
        return
    own_tile = tl.program_id(1) - tl.sum(tl.where(is_before, tile_counts, 0))
    places = tl.load(ends + expert) + own_tile * tile_rows + tl.arange(0, tile_rows)
    live = (places < tl.load(ends + expert + 1))[:, None]
    pair = tl.load(pairs + places[:, None], mask=live, other=0)
    columns = tl.program_id(0) * tile_columns + tl.arange(0, tile_columns)[None, :]
    depths = tl.arange(0, tile_depth)
    left = source + (pair // per_token if is_first else pair) * inputs + depths[None, :]
    right = weights + (expert.to(tl.int64) * (2 if is_first else 1) * outputs + columns) * inputs + depths[:, None]
    total = tl.zeros([tile_rows, tile_columns], tl.float32)
    up = tl.zeros([tile_rows, tile_columns], tl.float32)
    for start in range(0, inputs, tile_depth):
        operand = tl.load(left + start, mask=live & (start + depths < inputs)[None, :], other=0.0)
        inside = (columns < outputs) & (start + depths < inputs)[:, None]
        total = tl.dot(operand, tl.load(right + start, mask=inside, other=0.0), total, input_precision="ieee")
        if is_first:
            up_weights = tl.load(right + outputs * inputs + start, mask=inside, other=0.0)
            up = tl.dot(operand, up_weights, up, input_precision="ieee")
    total *= tl.sigmoid(total) * up if is_first else tl.load(shares + pair, mask=live)
    tl.store(target + pair * outputs + columns, total, mask=live & (columns < outputs))
