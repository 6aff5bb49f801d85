"""Triton kernels for the small steps between matrix products. Each makes one pass."""

import torch
import triton
import triton.language as tl
from torch import Tensor
from torch.nn import functional

from warmturn.worker.model.decoder import Decoder
from warmturn.worker.model.expert_kernels import mix_experts
from warmturn.worker.model.layers import Attention, Experts, Linear

_GATE_TILE = 2048


class CudaOperations:
    def linear(self, weight: Tensor, bias: Tensor | None) -> Linear:
        return lambda hidden: functional.linear(hidden, weight, bias)

    def add_and_norm(self, residual: Tensor, update: Tensor, weight: Tensor, epsilon: float) -> Tensor:
        rows, width = residual.shape
        normed = torch.empty_like(residual)
        _add_and_norm[(rows,)](
            residual=residual,
            update=update,
            weight=weight,
            normed=normed,
            epsilon=epsilon,
            width=width,
            padded_width=triton.next_power_of_2(width),
            num_warps=8,
        )
        return normed

    def gate(self, gate_and_up: Tensor) -> Tensor:
        rows = len(gate_and_up)
        width = gate_and_up.shape[1] // 2
        gated = gate_and_up.new_empty(rows, width)
        grid = (rows, triton.cdiv(width, _GATE_TILE))
        _gate[grid](gate_and_up=gate_and_up, gated=gated, width=width, tile_columns=_GATE_TILE, num_warps=8)
        return gated

    def mix_experts(self, experts: Experts, hidden: Tensor, chosen: Tensor, shares: Tensor) -> Tensor:
        return mix_experts(experts, hidden, chosen, shares)


def rotate_and_store(
    decoder: Decoder, layer: Attention, qkv: Tensor, positions: Tensor, pages: Tensor, pool: Tensor
) -> None:
    """Rotate queries in place, and put each token's rotated key and its value into its page."""
    _, kv_heads, _, _, block_tokens, head_dim = pool.shape
    query_heads = decoder.shape.num_attention_heads
    _rotate_and_store[(len(qkv),)](
        qkv=qkv,
        query_norm=layer.query_norm,
        key_norm=layer.key_norm,
        cos_table=decoder.cos,
        sin_table=decoder.sin,
        positions=positions,
        pages=pages,
        layer_pool=pool[:, :, layer.index],
        epsilon=decoder.epsilon,
        page_stride=pool.stride(0),
        head_stride=pool.stride(1),
        block_tokens=block_tokens,
        head_dim=head_dim,
        rotated_pairs=decoder.cos.shape[1],
        query_heads=query_heads,
        padded_query_heads=triton.next_power_of_2(query_heads),
        kv_heads=kv_heads,
        padded_kv_heads=triton.next_power_of_2(kv_heads),
    )


@triton.jit
def _add_and_norm(
    residual: tl.tensor,
    update: tl.tensor,
    weight: tl.tensor,
    normed: tl.tensor,
    epsilon: float,
    width: tl.constexpr,
    padded_width: tl.constexpr,
) -> None:
    """Grid: (rows). Adds `update` to `residual` in place, and writes the sum's RMS norm to `normed`."""
    columns = tl.arange(0, padded_width)
    inside = columns < width
    at = tl.program_id(0).to(tl.int64) * width + columns
    total = tl.load(residual + at, mask=inside, other=0.0) + tl.load(update + at, mask=inside, other=0.0)
    tl.store(residual + at, total, mask=inside)
    total_float32 = total.to(tl.float32)
    scale = tl.rsqrt(tl.sum(total_float32 * total_float32) / width + epsilon)
    tl.store(normed + at, total_float32 * scale * tl.load(weight + columns, mask=inside), mask=inside)


@triton.jit
def _gate(gate_and_up: tl.tensor, gated: tl.tensor, width: tl.constexpr, tile_columns: tl.constexpr) -> None:
    """Grid: (rows, tiles of columns). Writes `silu(gate) * up`, where a row holds its gate and then its up."""
    row = tl.program_id(0).to(tl.int64)
    columns = tl.program_id(1) * tile_columns + tl.arange(0, tile_columns)
    inside = columns < width
    gate = tl.load(gate_and_up + row * 2 * width + columns, mask=inside).to(tl.float32)
    up = tl.load(gate_and_up + (row * 2 + 1) * width + columns, mask=inside)
    tl.store(gated + row * width + columns, gate * tl.sigmoid(gate) * up, mask=inside)


@triton.jit
def _rotate_and_store(
    qkv: tl.tensor,
    query_norm: tl.tensor,
    key_norm: tl.tensor,
    cos_table: tl.tensor,
    sin_table: tl.tensor,
    positions: tl.tensor,
    pages: tl.tensor,
    layer_pool: tl.tensor,
    epsilon: float,
    page_stride: tl.constexpr,
    head_stride: tl.constexpr,
    block_tokens: tl.constexpr,
    head_dim: tl.constexpr,
    rotated_pairs: tl.constexpr,
    query_heads: tl.constexpr,
    padded_query_heads: tl.constexpr,
    kv_heads: tl.constexpr,
    padded_kv_heads: tl.constexpr,
) -> None:
    """Grid: (tokens). A row of `qkv` holds the query heads, then the key heads, then the value heads."""
    token = tl.program_id(0)
    position = tl.load(positions + token)
    page = tl.load(pages + token)
    half = tl.arange(0, head_dim // 2)[None, :]
    # Pairs past `rotated_pairs` turn by an angle of zero.
    cos = tl.load(cos_table + position * rotated_pairs + half, mask=half < rotated_pairs, other=1.0).to(tl.float32)
    sin = tl.load(sin_table + position * rotated_pairs + half, mask=half < rotated_pairs, other=0.0).to(tl.float32)
    row = qkv + token.to(tl.int64) * ((query_heads + 2 * kv_heads) * head_dim)

    heads = tl.arange(0, padded_query_heads)[:, None]
    queries = row + heads * head_dim + half
    _rotate(
        source=queries,
        target=queries,
        live=heads < query_heads,
        norm=query_norm,
        cos=cos,
        sin=sin,
        epsilon=epsilon,
        head_dim=head_dim,
    )

    heads = tl.arange(0, padded_kv_heads)[:, None]
    # Rows that only pad a CUDA graph's batch have no page.
    stored = (heads < kv_heads) & (page >= 0)
    slot = layer_pool + page.to(tl.int64) * page_stride + heads * head_stride + position % block_tokens * head_dim
    keys = row + (query_heads + heads) * head_dim + half
    _rotate(
        source=keys,
        target=slot + half,
        live=stored,
        norm=key_norm,
        cos=cos,
        sin=sin,
        epsilon=epsilon,
        head_dim=head_dim,
    )

    whole = tl.arange(0, head_dim)[None, :]
    values = tl.load(row + (query_heads + kv_heads + heads) * head_dim + whole, mask=stored)
    # In a page, a head's values follow its block of keys.
    tl.store(slot + block_tokens * head_dim + whole, values, mask=stored)


@triton.jit
def _rotate(
    source: tl.tensor,
    target: tl.tensor,
    live: tl.tensor,
    norm: tl.tensor,
    cos: tl.tensor,
    sin: tl.tensor,
    epsilon: float,
    head_dim: tl.constexpr,
) -> None:
    """Applies the RMS norm, if any, and RoPE. `source` and `target` point at the first half of each head."""
    first = tl.load(source, mask=live, other=0.0).to(tl.float32)
    second = tl.load(source + head_dim // 2, mask=live, other=0.0).to(tl.float32)
    if norm is not None:
        half = tl.arange(0, head_dim // 2)[None, :]
        scale = tl.rsqrt(tl.sum(first * first + second * second, axis=1) / head_dim + epsilon)[:, None]
        first = first * scale * tl.load(norm + half)
        second = second * scale * tl.load(norm + head_dim // 2 + half)
    tl.store(target, first * cos - second * sin, mask=live)
    tl.store(target + head_dim // 2, second * cos + first * sin, mask=live)
