"""Gated delta layers on a GPU. The kernels read and write states in their pages, so no state is ever copied.

A sequence's description is its first row, where in `tables` its state's pages are (or -1 for zeros), where its stops
are, and how many those are. A stop is a count of rows, and where the pages are that get the state after them.
"""

import torch
import triton
import triton.language as tl
from torch import Tensor

from warmturn.worker.model.decoder import Decoder
from warmturn.worker.model.layers import GatedDelta

# The kernels spell this number out.
SEQUENCE_FIELDS = 4

_TILE_ROWS = 64
_TILE_CHANNELS = 64
# Columns of one head's matrix that one warp keeps in its registers.
_TILE_VALUES = 8


def recur(
    decoder: Decoder, layer: GatedDelta, projected: Tensor, sequences: Tensor, tables: Tensor, pool: Tensor
) -> Tensor:
    shape = decoder.shape
    count = len(sequences) // SEQUENCE_FIELDS
    taps = len(layer.convolution)
    channels = shape.convolved_width
    heads = shape.linear_num_value_heads
    value_dim = shape.linear_value_head_dim
    convolved = projected.new_empty(len(projected), channels, dtype=torch.float32)
    inputs_start = shape.state_matrix_bytes // pool.element_size() + layer.index * (taps - 1) * channels
    _convolve[triton.cdiv(channels, _TILE_CHANNELS), count](
        projected, layer.convolution, convolved, sequences, tables, pool, inputs_start, pool.stride(0),
        projected.stride(0), channels, taps, triton.next_power_of_2(taps - 1), _TILE_ROWS, _TILE_CHANNELS,
    )  # fmt: skip
    outputs = convolved.new_empty(len(projected), shape.delta_value_width)
    wide_pool = pool.view(torch.float32)
    _advance[value_dim // _TILE_VALUES, heads, count](
        convolved, projected[:, -2 * heads :], layer.fade_rate, layer.fade_bias, outputs, sequences, tables, wide_pool,
        layer.index, wide_pool.stride(0), projected.stride(0), shape.linear_num_key_heads, heads,
        shape.linear_key_head_dim, value_dim, _TILE_VALUES, num_warps=1,
    )  # fmt: skip
    gated = projected.new_empty(outputs.shape)
    _norm_and_gate[len(projected), heads](
        outputs,
        projected[:, channels:],
        layer.norm,
        gated,
        decoder.epsilon,
        projected.stride(0),
        value_dim,
        num_warps=1,
    )
    return gated


@triton.jit
def _in_pages(pool: tl.tensor, table: tl.tensor, at: tl.tensor, live: tl.tensor, page_size: tl.constexpr) -> tl.tensor:
    """Where these elements of a state are."""
    return pool + tl.load(table + at // page_size, mask=live, other=0).to(tl.int64) * page_size + at % page_size


@triton.jit
def _inputs_at(
    offsets: tl.tensor, live: tl.tensor, rows: tl.tensor, pool: tl.tensor, tables: tl.tensor, before: tl.tensor,
    kept_at: tl.tensor, page_size: tl.constexpr, row_stride: tl.constexpr, channels: tl.constexpr,
) -> tl.tensor:  # fmt: skip
    """A sequence's inputs by offset. Those before its first row are in its state, up to `kept_at`."""
    is_kept = live & (offsets < 0) & (before >= 0)
    kept = tl.load(
        _in_pages(pool, tables + before, kept_at + offsets * channels, is_kept, page_size), mask=is_kept, other=0.0
    )
    return kept + tl.load(rows + offsets.to(tl.int64) * row_stride, mask=live & (offsets >= 0), other=0.0)


@triton.jit(do_not_specialize=["inputs_start"])
def _convolve(
    projected: tl.tensor, weights: tl.tensor, convolved: tl.tensor, sequences: tl.tensor, tables: tl.tensor,
    pool: tl.tensor, inputs_start: int, page_size: tl.constexpr, row_stride: tl.constexpr, channels: tl.constexpr,
    taps: tl.constexpr, padded_kept: tl.constexpr, tile_rows: tl.constexpr, tile_channels: tl.constexpr,
) -> None:  # fmt: skip
    sequence = sequences + tl.program_id(1) * 4
    first_row, before = tl.load(sequence).to(tl.int64), tl.load(sequence + 1)
    stops, stop_count = tables + tl.load(sequence + 2), tl.load(sequence + 3)
    columns = tl.program_id(0) * tile_channels + tl.arange(0, tile_channels)[None, :]
    rows, kept_at = projected + first_row * row_stride + columns, inputs_start + (taps - 1) * channels + columns
    row_count = tl.load(stops + 2 * stop_count - 2, mask=stop_count > 0, other=0)
    for start in range(0, row_count, tile_rows):
        offsets = start + tl.arange(0, tile_rows)[:, None]
        live = (offsets < row_count) & (columns < channels)
        total = tl.zeros([tile_rows, tile_channels], tl.float32)
        for tap in tl.static_range(taps):
            inputs = _inputs_at(
                offsets + tap - (taps - 1), live, rows, pool, tables, before, kept_at, page_size, row_stride, channels
            )
            total += inputs.to(tl.float32) * tl.load(weights + tap * channels + columns, mask=columns < channels)
        tl.store(convolved + (first_row + offsets) * channels + columns, total * tl.sigmoid(total), mask=live)
    back = tl.arange(0, padded_kept)[:, None] - (taps - 1)
    is_kept = (back < 0) & (columns < channels)
    for stop in range(stop_count):
        last_inputs = _inputs_at(
            tl.load(stops + 2 * stop) + back,
            is_kept,
            rows,
            pool,
            tables,
            before,
            kept_at,
            page_size,
            row_stride,
            channels,
        )
        # The last stop may write where other threads have yet to read.
        tl.debug_barrier()
        table = tables + tl.load(stops + 2 * stop + 1)
        tl.store(_in_pages(pool, table, kept_at + back * channels, is_kept, page_size), last_inputs, mask=is_kept)


@triton.jit(do_not_specialize=["layer"])
def _advance(
    convolved: tl.tensor, rates: tl.tensor, fade_rates: tl.tensor, fade_biases: tl.tensor, outputs: tl.tensor,
    sequences: tl.tensor, tables: tl.tensor, pool: tl.tensor, layer: int, page_size: tl.constexpr,
    row_stride: tl.constexpr, key_heads: tl.constexpr, heads: tl.constexpr, key_dim: tl.constexpr,
    value_dim: tl.constexpr, tile_values: tl.constexpr,
) -> None:  # fmt: skip
    head, sequence = tl.program_id(1), sequences + tl.program_id(2) * 4
    first_row, before = tl.load(sequence).to(tl.int64), tl.load(sequence + 1)
    stops, stop_count = tables + tl.load(sequence + 2), tl.load(sequence + 3)
    key_at = head // (heads // key_heads) * key_dim + tl.arange(0, key_dim)
    columns = tl.program_id(0) * tile_values + tl.arange(0, tile_values)
    at = ((layer * heads + head) * key_dim + tl.arange(0, key_dim)[:, None]) * value_dim + columns[None, :]
    has_state = (at >= 0) & (before >= 0)
    matrix = tl.load(_in_pages(pool, tables + before, at, has_state, page_size), mask=has_state, other=0.0)
    fade_rate, fade_bias = tl.load(fade_rates + head), tl.load(fade_biases + head)
    for stop in range(stop_count):
        # Read again, since Triton 3.6 does not carry a variable that only bounds an inner loop.
        start = tl.load(stops + 2 * stop - 2, mask=stop > 0, other=0)
        for offset in range(start, tl.load(stops + 2 * stop)):
            row = first_row + offset
            operands = convolved + row * (2 * key_heads * key_dim + heads * value_dim)
            query, key = tl.load(operands + key_at), tl.load(operands + key_heads * key_dim + key_at)
            value = tl.load(operands + 2 * key_heads * key_dim + head * value_dim + columns)
            move = tl.sigmoid(tl.load(rates + row * row_stride + head).to(tl.float32))
            fade = tl.load(rates + row * row_stride + heads + head).to(tl.float32) + fade_bias
            matrix *= tl.exp(-fade_rate * tl.where(fade > 20, fade, tl.log(1 + tl.exp(fade))))
            key *= tl.rsqrt(tl.sum(key * key) + 1e-6)
            matrix += key[:, None] * (move * (value - tl.sum(matrix * key[:, None], 0)))[None, :]
            query *= tl.rsqrt((tl.sum(query * query) + 1e-6) * key_dim)
            tl.store(outputs + (row * heads + head) * value_dim + columns, tl.sum(matrix * query[:, None], 0))
        tl.store(_in_pages(pool, tables + tl.load(stops + 2 * stop + 1), at, at >= 0, page_size), matrix)


@triton.jit
def _norm_and_gate(
    outputs: tl.tensor, gates: tl.tensor, weight: tl.tensor, gated: tl.tensor, epsilon: float, row_stride: tl.constexpr,
    value_dim: tl.constexpr,
) -> None:  # fmt: skip
    row, head, columns = tl.program_id(0).to(tl.int64), tl.program_id(1), tl.arange(0, value_dim)
    at = (row * tl.num_programs(1) + head) * value_dim + columns
    values = tl.load(outputs + at)
    gate = tl.load(gates + row * row_stride + head * value_dim + columns).to(tl.float32)
    scale = tl.rsqrt(tl.sum(values * values) / value_dim + epsilon)
    tl.store(gated + at, values * scale * tl.load(weight + columns) * gate * tl.sigmoid(gate))
