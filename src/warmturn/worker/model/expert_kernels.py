"""A mixture of experts on a GPU. Its launches depend on the batch's size alone, so that it fits in a CUDA graph.

A pair is a token and one of its experts. Pairs are sorted by expert, and a program takes some pairs of one expert.
"""

from dataclasses import dataclass

import torch
import triton
import triton.language as tl
from torch import Tensor

from warmturn.worker.model.layers import Experts


@dataclass(frozen=True)
class _ExpertTiling:
    rows: int
    columns: int
    depth: int
    warps: int


def _tiling_for(pair_count: int, expert_count: int, element_bytes: int) -> _ExpertTiling:
    if pair_count > 32 * expert_count and element_bytes == 2:
        return _ExpertTiling(rows=128, columns=128, depth=64, warps=8)
    # With few pairs to an expert, the time goes to reading weights, and small tiles waste less.
    return _ExpertTiling(rows=16, columns=64, depth=256 // element_bytes, warps=4)


def mix_experts(experts: Experts, hidden: Tensor, chosen: Tensor, shares: Tensor) -> Tensor:
    expert_count, hidden_size, inner_size = experts.down.shape
    pair_count = chosen.numel()
    sorted_experts, pairs = chosen.flatten().int().sort()
    # Expert `e` has `pairs[bounds[e] : bounds[e + 1]]`.
    bounds = torch.searchsorted(sorted_experts, torch.arange(expert_count + 1, device=hidden.device), out_int32=True)
    tiling = _tiling_for(pair_count, expert_count, hidden.element_size())
    # The true count is known only on the device. Each expert has at most one tile that is not full.
    most_tiles = min(pair_count, pair_count // tiling.rows + expert_count)

    def multiply(source: Tensor, weights: Tensor, width: int, is_gate_and_up: bool) -> Tensor:
        target = hidden.new_empty(pair_count, width)
        # The gate and the up each keep a sum in registers.
        tile_columns = tiling.columns // 2 if is_gate_and_up else tiling.columns
        _multiply[triton.cdiv(width, tile_columns), most_tiles](
            source=source,
            weights=weights,
            target=target,
            pairs=pairs,
            bounds=bounds,
            shares=shares,
            per_token=experts.per_token,
            expert_count=expert_count,
            padded_experts=triton.next_power_of_2(expert_count),
            inputs=source.shape[1],
            outputs=width,
            tile_rows=tiling.rows,
            tile_columns=tile_columns,
            tile_depth=tiling.depth,
            is_gate_and_up=is_gate_and_up,
            num_warps=tiling.warps,
            num_stages=3,
        )
        return target

    inner = multiply(hidden, experts.gate_and_up, inner_size, is_gate_and_up=True)
    outputs = multiply(inner, experts.down, hidden_size, is_gate_and_up=False)
    return outputs.view(len(hidden), experts.per_token, hidden_size).sum(1)


@triton.jit
def _multiply(
    source: tl.tensor,
    weights: tl.tensor,
    target: tl.tensor,
    pairs: tl.tensor,
    bounds: tl.tensor,
    shares: tl.tensor,
    per_token: tl.constexpr,
    expert_count: tl.constexpr,
    padded_experts: tl.constexpr,
    inputs: tl.constexpr,
    outputs: tl.constexpr,
    tile_rows: tl.constexpr,
    tile_columns: tl.constexpr,
    tile_depth: tl.constexpr,
    is_gate_and_up: tl.constexpr,
) -> None:
    """Grid: (tiles of columns, tiles of pairs). Writes a row of `target` for each pair.

    The gate and up product reads a row for each token, and writes `silu(gate) * up`. The down product reads a row for
    each pair, and weighs its result by the pair's share.
    """
    # Tiles are numbered through all experts in turn. Find whose this one is.
    experts = tl.arange(0, padded_experts)
    ends = tl.load(bounds + experts + 1, mask=experts < expert_count, other=0)
    starts = tl.load(bounds + experts, mask=experts < expert_count, other=0)
    tile_counts = tl.cdiv(ends - starts, tile_rows)
    is_before = tl.cumsum(tile_counts, 0) <= tl.program_id(1)
    expert = tl.sum(is_before.to(tl.int32))
    if expert >= expert_count:
        return
    own_tile = tl.program_id(1) - tl.sum(tl.where(is_before, tile_counts, 0))
    places = tl.load(bounds + expert) + own_tile * tile_rows + tl.arange(0, tile_rows)
    live = (places < tl.load(bounds + expert + 1))[:, None]
    pair = tl.load(pairs + places[:, None], mask=live, other=0)

    columns = tl.program_id(0) * tile_columns + tl.arange(0, tile_columns)[None, :]
    depths = tl.arange(0, tile_depth)
    source_rows = pair // per_token if is_gate_and_up else pair
    left = source + source_rows * inputs + depths[None, :]
    # An expert's up matrix follows its gate matrix.
    matrices: tl.constexpr = 2 if is_gate_and_up else 1
    right = weights + (expert.to(tl.int64) * matrices * outputs + columns) * inputs + depths[:, None]
    total = tl.zeros([tile_rows, tile_columns], tl.float32)
    up = tl.zeros([tile_rows, tile_columns], tl.float32)
    for start in range(0, inputs, tile_depth):
        operand = tl.load(left + start, mask=live & (start + depths < inputs)[None, :], other=0.0)
        inside = (columns < outputs) & (start + depths < inputs)[:, None]
        tile_weights = tl.load(right + start, mask=inside, other=0.0)
        total = tl.dot(operand, tile_weights, total, input_precision="ieee")
        if is_gate_and_up:
            up_weights = tl.load(right + outputs * inputs + start, mask=inside, other=0.0)
            up = tl.dot(operand, up_weights, up, input_precision="ieee")
    if is_gate_and_up:
        total *= tl.sigmoid(total) * up
    else:
        total *= tl.load(shares + pair, mask=live)
    tl.store(target + pair * outputs + columns, total, mask=live & (columns < outputs))
