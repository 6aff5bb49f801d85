"""Gated delta layers on a GPU. The kernels read and write states in their pages, so no state is ever copied.

`sequences` has four integers for each sequence:

0. its first row in the batch;
1. where in `tables` the pages of its state before this step are, or -1 for a state of zeros;
2. where in `tables` its stops are;
3. how many stops it has.

A stop is a point at which the state is saved: a checkpoint, or the sequence's last row. It is two integers: the count
of rows before it, and where in `tables` the pages are that get the state.
"""

import torch
import triton
import triton.language as tl
from torch import Tensor

from warmturn.worker.model.decoder import Decoder
from warmturn.worker.model.layers import GatedDelta

SEQUENCE_FIELDS = 4
# A kernel can read a global only as a constexpr.
_SEQUENCE_FIELDS = tl.constexpr(SEQUENCE_FIELDS)

_TILE_ROWS = 64
_TILE_CHANNELS = 64
# Columns of one head's matrix that one warp keeps in its registers.
_TILE_VALUES = 8


def recur(
    decoder: Decoder, layer: GatedDelta, projected: Tensor, sequences: Tensor, tables: Tensor, pool: Tensor
) -> Tensor:
    shape = decoder.shape
    sequence_count = len(sequences) // SEQUENCE_FIELDS
    taps = len(layer.convolution)
    channels = shape.convolved_width
    heads = shape.linear_num_value_heads
    value_dim = shape.linear_value_head_dim

    convolved = projected.new_empty(len(projected), channels, dtype=torch.float32)
    # A state holds every layer's matrices, and then every layer's last inputs.
    inputs_start = shape.state_matrix_bytes // pool.element_size() + layer.index * (taps - 1) * channels
    _convolve[triton.cdiv(channels, _TILE_CHANNELS), sequence_count](
        projected=projected,
        weights=layer.convolution,
        convolved=convolved,
        sequences=sequences,
        tables=tables,
        pool=pool,
        inputs_start=inputs_start,
        page_size=pool.stride(0),
        row_stride=projected.stride(0),
        channels=channels,
        taps=taps,
        padded_kept=triton.next_power_of_2(taps - 1),
        tile_rows=_TILE_ROWS,
        tile_channels=_TILE_CHANNELS,
    )

    outputs = convolved.new_empty(len(projected), shape.delta_value_width)
    float32_pool = pool.view(torch.float32)
    _advance[value_dim // _TILE_VALUES, heads, sequence_count](
        convolved=convolved,
        rates=projected[:, -2 * heads :],
        fade_rates=layer.fade_rate,
        fade_biases=layer.fade_bias,
        outputs=outputs,
        sequences=sequences,
        tables=tables,
        pool=float32_pool,
        layer=layer.index,
        page_size=float32_pool.stride(0),
        row_stride=projected.stride(0),
        key_heads=shape.linear_num_key_heads,
        heads=heads,
        key_dim=shape.linear_key_head_dim,
        value_dim=value_dim,
        tile_values=_TILE_VALUES,
        num_warps=1,
    )

    gated = projected.new_empty(outputs.shape)
    _norm_and_gate[len(projected), heads](
        outputs=outputs,
        gates=projected[:, channels:],
        weight=layer.norm,
        gated=gated,
        epsilon=decoder.epsilon,
        row_stride=projected.stride(0),
        value_dim=value_dim,
        num_warps=1,
    )
    return gated


@triton.jit
def _in_pages(pool: tl.tensor, table: tl.tensor, at: tl.tensor, live: tl.tensor, page_size: tl.constexpr) -> tl.tensor:
    """Pointers to the elements `at` of the state whose pages `table` lists."""
    pages = tl.load(table + at // page_size, mask=live, other=0).to(tl.int64)
    return pool + pages * page_size + at % page_size


@triton.jit
def _inputs_at(
    offsets: tl.tensor,
    live: tl.tensor,
    rows: tl.tensor,
    pool: tl.tensor,
    tables: tl.tensor,
    before: tl.tensor,
    kept_end: tl.tensor,
    page_size: tl.constexpr,
    row_stride: tl.constexpr,
    channels: tl.constexpr,
) -> tl.tensor:
    """A sequence's inputs by offset from its first row. Negative offsets count back from `kept_end` in its state."""
    is_kept = live & (offsets < 0) & (before >= 0)
    in_state = _in_pages(pool, tables + before, kept_end + offsets * channels, is_kept, page_size)
    kept = tl.load(in_state, mask=is_kept, other=0.0)
    # Each element is zero in at least one of the two terms.
    return kept + tl.load(rows + offsets.to(tl.int64) * row_stride, mask=live & (offsets >= 0), other=0.0)


@triton.jit(do_not_specialize=["inputs_start"])
def _convolve(
    projected: tl.tensor,
    weights: tl.tensor,
    convolved: tl.tensor,
    sequences: tl.tensor,
    tables: tl.tensor,
    pool: tl.tensor,
    inputs_start: int,
    page_size: tl.constexpr,
    row_stride: tl.constexpr,
    channels: tl.constexpr,
    taps: tl.constexpr,
    padded_kept: tl.constexpr,
    tile_rows: tl.constexpr,
    tile_channels: tl.constexpr,
) -> None:
    """Grid: (tiles of channels, sequences). A causal convolution and SiLU. Each stop keeps `taps - 1` inputs."""
    sequence = sequences + tl.program_id(1) * _SEQUENCE_FIELDS
    first_row = tl.load(sequence).to(tl.int64)
    before = tl.load(sequence + 1)
    stops = tables + tl.load(sequence + 2)
    stop_count = tl.load(sequence + 3)
    columns = tl.program_id(0) * tile_channels + tl.arange(0, tile_channels)[None, :]
    rows = projected + first_row * row_stride + columns
    kept_end = inputs_start + (taps - 1) * channels + columns
    # The last stop follows the last row. A sequence that only pads a CUDA graph's batch has none.
    row_count = tl.load(stops + 2 * stop_count - 2, mask=stop_count > 0, other=0)
    for start in range(0, row_count, tile_rows):
        offsets = start + tl.arange(0, tile_rows)[:, None]
        live = (offsets < row_count) & (columns < channels)
        total = tl.zeros([tile_rows, tile_channels], tl.float32)
        for tap in tl.static_range(taps):
            inputs = _inputs_at(
                offsets=offsets + tap - (taps - 1),
                live=live,
                rows=rows,
                pool=pool,
                tables=tables,
                before=before,
                kept_end=kept_end,
                page_size=page_size,
                row_stride=row_stride,
                channels=channels,
            )
            total += inputs.to(tl.float32) * tl.load(weights + tap * channels + columns, mask=columns < channels)
        tl.store(convolved + (first_row + offsets) * channels + columns, total * tl.sigmoid(total), mask=live)

    back = tl.arange(0, padded_kept)[:, None] - (taps - 1)
    is_kept = (back < 0) & (columns < channels)
    for stop in range(stop_count):
        last_inputs = _inputs_at(
            offsets=tl.load(stops + 2 * stop) + back,
            live=is_kept,
            rows=rows,
            pool=pool,
            tables=tables,
            before=before,
            kept_end=kept_end,
            page_size=page_size,
            row_stride=row_stride,
            channels=channels,
        )
        # The last stop may write where other threads have yet to read.
        tl.debug_barrier()
        table = tables + tl.load(stops + 2 * stop + 1)
        in_state = _in_pages(pool, table, kept_end + back * channels, is_kept, page_size)
        tl.store(in_state, last_inputs, mask=is_kept)


@triton.jit(do_not_specialize=["layer"])
def _advance(
    convolved: tl.tensor,
    rates: tl.tensor,
    fade_rates: tl.tensor,
    fade_biases: tl.tensor,
    outputs: tl.tensor,
    sequences: tl.tensor,
    tables: tl.tensor,
    pool: tl.tensor,
    layer: int,
    page_size: tl.constexpr,
    row_stride: tl.constexpr,
    key_heads: tl.constexpr,
    heads: tl.constexpr,
    key_dim: tl.constexpr,
    value_dim: tl.constexpr,
    tile_values: tl.constexpr,
) -> None:
    """Grid: (tiles of a matrix's columns, value heads, sequences). The delta rule, one token at a time.

    A row of `rates` holds how far each head's matrix moves, and then how fast each fades.
    """
    head = tl.program_id(1)
    sequence = sequences + tl.program_id(2) * _SEQUENCE_FIELDS
    first_row = tl.load(sequence).to(tl.int64)
    before = tl.load(sequence + 1)
    stops = tables + tl.load(sequence + 2)
    stop_count = tl.load(sequence + 3)
    # Several value heads share a key head.
    key_at = head // (heads // key_heads) * key_dim + tl.arange(0, key_dim)
    columns = tl.program_id(0) * tile_values + tl.arange(0, tile_values)
    at = ((layer * heads + head) * key_dim + tl.arange(0, key_dim)[:, None]) * value_dim + columns[None, :]
    # `at >= 0` always holds. It only gives a mask the tile's shape.
    has_state = (at >= 0) & (before >= 0)
    state_before = _in_pages(pool, tables + before, at, has_state, page_size)
    matrix = tl.load(state_before, mask=has_state, other=0.0)
    fade_rate = tl.load(fade_rates + head)
    fade_bias = tl.load(fade_biases + head)
    for stop in range(stop_count):
        # Read again, since Triton 3.6 does not carry a variable that only bounds an inner loop.
        start = tl.load(stops + 2 * stop - 2, mask=stop > 0, other=0)
        for offset in range(start, tl.load(stops + 2 * stop)):
            row = first_row + offset
            operands = convolved + row * (2 * key_heads * key_dim + heads * value_dim)
            query = tl.load(operands + key_at)
            key = tl.load(operands + key_heads * key_dim + key_at)
            value = tl.load(operands + 2 * key_heads * key_dim + head * value_dim + columns)
            move = tl.sigmoid(tl.load(rates + row * row_stride + head).to(tl.float32))
            fade = tl.load(rates + row * row_stride + heads + head).to(tl.float32) + fade_bias
            # Softplus, with PyTorch's threshold against overflow.
            matrix *= tl.exp(-fade_rate * tl.where(fade > 20, fade, tl.log(1 + tl.exp(fade))))
            key *= tl.rsqrt(tl.sum(key * key) + 1e-6)
            # Move what the matrix recalls for this key toward the value.
            matrix += key[:, None] * (move * (value - tl.sum(matrix * key[:, None], 0)))[None, :]
            # The L2 norm and attention's `1 / sqrt(key_dim)` in one step.
            query *= tl.rsqrt((tl.sum(query * query) + 1e-6) * key_dim)
            tl.store(outputs + (row * heads + head) * value_dim + columns, tl.sum(matrix * query[:, None], 0))
        table = tables + tl.load(stops + 2 * stop + 1)
        tl.store(_in_pages(pool, table, at, at >= 0, page_size), matrix)


@triton.jit
def _norm_and_gate(
    outputs: tl.tensor,
    gates: tl.tensor,
    weight: tl.tensor,
    gated: tl.tensor,
    epsilon: float,
    row_stride: tl.constexpr,
    value_dim: tl.constexpr,
) -> None:
    """Grid: (rows, value heads). Each head's RMS norm, times the SiLU of its gate."""
    row = tl.program_id(0).to(tl.int64)
    head = tl.program_id(1)
    columns = tl.arange(0, value_dim)
    at = (row * tl.num_programs(1) + head) * value_dim + columns
    values = tl.load(outputs + at)
    gate = tl.load(gates + row * row_stride + head * value_dim + columns).to(tl.float32)
    scale = tl.rsqrt(tl.sum(values * values) / value_dim + epsilon)
    tl.store(gated + at, values * scale * tl.load(weight + columns) * gate * tl.sigmoid(gate))
