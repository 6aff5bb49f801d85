"""Causal attention that reads keys and values straight from their pages, for decodes and prefill chunks alike.

A tile is some consecutive tokens of one sequence. One program takes a tile and one KV head, with all the query
heads of that head's group as rows, so each key is read once. When tiles are too few to fill the GPU, the
context is split among several programs and a second kernel joins their results.
"""

import math
from dataclasses import dataclass

import torch
import triton
import triton.language as tl
from torch import Tensor

# A tile's description: its first row in the batch, its tokens, its first position, where its block table starts,
# and how many of its keys `far_attention` has attended to already.
TILE_FIELDS = 5
# A kernel can read a global only as a constexpr.
_TILE_FIELDS = tl.constexpr(TILE_FIELDS)

_MAX_SPLITS = 32
_LOG2_E = tl.constexpr(math.log2(math.e))


@dataclass(frozen=True)
class Tiling:
    rows: int
    keys: int
    warps: int
    stages: int
    # Programs wanted on each multiprocessor before the context is left whole.
    occupancy: int


def decode_tiling(group: int, head_bytes: int) -> Tiling:
    rows = max(16, triton.next_power_of_2(group))
    keys = 64 if head_bytes <= 256 else 32
    return Tiling(rows=rows, keys=keys, warps=4, stages=3, occupancy=4)


def prefill_tiling(group: int, head_bytes: int, shared_memory_bytes: int) -> Tiling:
    if head_bytes <= 256 and shared_memory_bytes >= 160 * 2**10:
        keys = 128 if shared_memory_bytes >= 228 * 2**10 else 64
        return Tiling(rows=128, keys=keys, warps=8, stages=3, occupancy=1)
    rows = max(32, triton.next_power_of_2(group))
    return Tiling(rows=rows, keys=32, warps=4, stages=2, occupancy=1)


def attend_tiles(
    qkv: Tensor,
    attended: Tensor,
    layer_pool: Tensor,
    tiles: Tensor,
    tables: Tensor,
    tiling: Tiling,
    multiprocessors: int,
    far_log_sums: Tensor | None = None,
) -> None:
    """Fill `attended`, which is `[tokens, query_heads, head_dim]` and covers the same rows as `qkv`.

    Where a tile has far keys, `attended` and `far_log_sums` come in with the result over those.
    """
    tokens, query_heads, head_dim = attended.shape
    _, kv_heads, _, block_tokens, _ = layer_pool.shape
    tile_count = len(tiles) // TILE_FIELDS
    wanted_programs = tiling.occupancy * multiprocessors
    splits = min(_MAX_SPLITS, max(1, wanted_programs // (tile_count * kv_heads)))
    parts = attended
    log_sums = None
    if splits > 1:
        parts = attended.new_empty((tokens, query_heads, splits, head_dim), dtype=torch.float32)
        log_sums = parts.new_empty((tokens, query_heads, splits))
    _attend[kv_heads, tile_count, splits](
        qkv=qkv,
        layer_pool=layer_pool,
        tiles=tiles,
        tables=tables,
        parts=parts,
        log_sums=log_sums,
        far=attended,
        far_log_sums=far_log_sums,
        scale=math.log2(math.e) / math.sqrt(head_dim),
        row_stride=qkv.stride(0),
        page_stride=layer_pool.stride(0),
        head_stride=layer_pool.stride(1),
        block_tokens=block_tokens,
        head_dim=head_dim,
        query_heads=query_heads,
        group=query_heads // kv_heads,
        tile_rows=tiling.rows,
        tile_keys=tiling.keys,
        num_warps=tiling.warps,
        num_stages=tiling.stages,
    )
    if splits > 1:
        _join_splits[(tokens * query_heads,)](
            parts=parts, log_sums=log_sums, attended=attended, splits=splits, head_dim=head_dim, max_splits=_MAX_SPLITS
        )


@triton.jit
def _attend(
    qkv: tl.tensor,
    layer_pool: tl.tensor,
    tiles: tl.tensor,
    tables: tl.tensor,
    parts: tl.tensor,
    log_sums: tl.tensor,
    far: tl.tensor,
    far_log_sums: tl.tensor,
    scale: float,
    row_stride: tl.constexpr,
    page_stride: tl.constexpr,
    head_stride: tl.constexpr,
    block_tokens: tl.constexpr,
    head_dim: tl.constexpr,
    query_heads: tl.constexpr,
    group: tl.constexpr,
    tile_rows: tl.constexpr,
    tile_keys: tl.constexpr,
) -> None:
    """Grid: (KV heads, tiles, splits of the context). Writes each split's result to `parts`."""
    kv_head = tl.program_id(0)
    split = tl.program_id(2)
    splits = tl.num_programs(2)
    # Later tiles have longer contexts, so they start first.
    tile = tiles + (tl.num_programs(1) - 1 - tl.program_id(1)) * _TILE_FIELDS
    first_row = tl.load(tile)
    token_count = tl.load(tile + 1)
    first_position = tl.load(tile + 2)
    table = tables + tl.load(tile + 3)
    far_keys = tl.load(tile + 4)

    # Each row of the products is one query head of one token.
    tokens = tl.arange(0, tile_rows) // group
    heads = kv_head * group + tl.arange(0, tile_rows) % group
    live = tokens < token_count
    rows = (first_row + tokens).to(tl.int64)
    dims = tl.arange(0, head_dim)[None, :]
    queries = tl.load(qkv + (rows * row_stride + heads * head_dim)[:, None] + dims, mask=live[:, None], other=0.0)

    # The keys after the far ones are shared among the splits, in multiples of `tile_keys`.
    context = first_position + token_count
    span = tl.cdiv(tl.cdiv(context - far_keys, splits), tile_keys) * tile_keys
    start = tl.multiple_of(far_keys + split * span, tile_keys)
    end = tl.minimum(start + span, context)
    # Up to here every row sees every key, so the loop needs no mask.
    unmasked_end = tl.maximum(start, tl.minimum(end, (first_position + 1) // tile_keys * tile_keys))

    head_pool = layer_pool + kv_head * head_stride
    positions = first_position + tokens
    # The running softmax: each row's highest score, its sum of shares, and its sum of values times shares.
    # The peak starts finite, so that a row that sees nothing in its split stays free of NaN.
    peak = tl.full([tile_rows], -1e30, tl.float32)
    total = tl.zeros([tile_rows], tl.float32)
    weighted = tl.zeros([tile_rows, head_dim], tl.float32)
    if far_log_sums is not None:
        # The first split goes on from the far result, as if that were one key whose score is its log-sum.
        goes_on = live & (far_keys > 0) & (split == 0)
        far_at = rows * query_heads + heads
        peak = tl.load(far_log_sums + far_at, mask=goes_on, other=-1e30) * _LOG2_E
        total = goes_on.to(tl.float32)
        weighted = tl.load(far + far_at[:, None] * head_dim + dims, mask=goes_on[:, None], other=0.0).to(tl.float32)
    peak, total, weighted = _sweep(
        queries=queries,
        positions=positions,
        head_pool=head_pool,
        table=table,
        start=start,
        end=unmasked_end,
        peak=peak,
        total=total,
        weighted=weighted,
        scale=scale,
        page_stride=page_stride,
        block_tokens=block_tokens,
        head_dim=head_dim,
        tile_keys=tile_keys,
        masked=False,
    )
    peak, total, weighted = _sweep(
        queries=queries,
        positions=positions,
        head_pool=head_pool,
        table=table,
        start=unmasked_end,
        end=end,
        peak=peak,
        total=total,
        weighted=weighted,
        scale=scale,
        page_stride=page_stride,
        block_tokens=block_tokens,
        head_dim=head_dim,
        tile_keys=tile_keys,
        masked=True,
    )

    # A row that saw no key would divide by zero.
    total = tl.maximum(total, 1e-30)
    at = (rows * query_heads + heads) * splits + split
    tl.store(parts + at[:, None] * head_dim + dims, weighted / total[:, None], mask=live[:, None])
    if log_sums is not None:
        tl.store(log_sums + at, peak + tl.log2(total), mask=live)


@triton.jit
def _sweep(
    queries: tl.tensor,
    positions: tl.tensor,
    head_pool: tl.tensor,
    table: tl.tensor,
    start: int,
    end: int,
    peak: tl.tensor,
    total: tl.tensor,
    weighted: tl.tensor,
    scale: float,
    page_stride: tl.constexpr,
    block_tokens: tl.constexpr,
    head_dim: tl.constexpr,
    tile_keys: tl.constexpr,
    masked: tl.constexpr,
) -> tuple[tl.tensor, tl.tensor, tl.tensor]:
    """Fold the keys from `start` to `end` into a running softmax, in base 2."""
    offsets = tl.arange(0, tile_keys)
    within_page = (offsets % block_tokens * head_dim)[:, None] + tl.arange(0, head_dim)[None, :]
    for first_key in range(start, end, tile_keys):
        at = first_key + offsets
        if masked:
            pages = tl.load(table + at // block_tokens, mask=at < end, other=0)
            slots = head_pool + (pages.to(tl.int64) * page_stride)[:, None] + within_page
            keys = tl.load(slots, mask=(at < end)[:, None], other=0.0)
            values = tl.load(slots + block_tokens * head_dim, mask=(at < end)[:, None], other=0.0)
        else:
            pages = tl.load(table + at // block_tokens)
            slots = head_pool + (pages.to(tl.int64) * page_stride)[:, None] + within_page
            keys = tl.load(slots)
            values = tl.load(slots + block_tokens * head_dim)
        scores = tl.dot(queries, tl.trans(keys), input_precision="ieee")
        if masked:
            scores = tl.where(at[None, :] <= positions[:, None], scores, float("-inf"))
        new_peak = tl.maximum(peak, tl.max(scores, axis=1) * scale)
        shares = tl.exp2(scores * scale - new_peak[:, None])
        # What is summed so far was relative to the old peak.
        fade = tl.exp2(peak - new_peak)
        total = total * fade + tl.sum(shares, axis=1)
        weighted = tl.dot(shares.to(values.dtype), values, weighted * fade[:, None], input_precision="ieee")
        peak = new_peak
    return peak, total, weighted


@triton.jit(do_not_specialize=["splits"])
def _join_splits(
    parts: tl.tensor,
    log_sums: tl.tensor,
    attended: tl.tensor,
    splits: int,
    head_dim: tl.constexpr,
    max_splits: tl.constexpr,
) -> None:
    """Grid: (tokens times query heads). The mean of the splits' results, weighted by their sums of shares."""
    row = tl.program_id(0).to(tl.int64)
    live = tl.arange(0, max_splits) < splits
    at = row * splits + tl.arange(0, max_splits)
    dims = tl.arange(0, head_dim)
    logs = tl.load(log_sums + at, mask=live, other=float("-inf"))
    shares = tl.exp2(logs - tl.max(logs))
    results = tl.load(parts + at[:, None] * head_dim + dims[None, :], mask=live[:, None], other=0.0)
    tl.store(attended + row * head_dim + dims, tl.sum(results * shares[:, None], axis=0) / tl.sum(shares))
