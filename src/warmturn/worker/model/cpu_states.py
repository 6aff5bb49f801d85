"""Gated delta layers on a CPU. A batch's states are gathered from their pages once, and put back once."""

from collections.abc import Sequence
from dataclasses import dataclass

import torch
from torch import Tensor
from torch.nn import functional

from warmturn.engine.pages import PageIds
from warmturn.worker.model.layers import GatedDelta
from warmturn.worker.model.shape import ModelShape
from warmturn.worker.runner import Work

# Tokens that go through a state together, as matrix products.
_GROUP_TOKENS = 64


class _RecurrentState:
    def __init__(self, shape: ModelShape, content: Tensor) -> None:
        self.content = content
        matrices, inputs = content.flatten().tensor_split([shape.state_matrix_bytes // content.element_size()])
        heads = shape.linear_num_value_heads
        matrix_shape = (heads, shape.linear_key_head_dim, shape.linear_value_head_dim)
        self.matrices = matrices.view(torch.float32).view(-1, *matrix_shape)
        kept_inputs = shape.linear_conv_kernel_dim - 1
        # The rest of the last page is padding.
        inputs = inputs[: shape.recurrent_layers * kept_inputs * shape.convolved_width]
        self.inputs = inputs.view(-1, kept_inputs, shape.convolved_width)


@dataclass(frozen=True)
class _StateStop:
    """After `row_count` of a sequence's rows, its state is kept in `state`, which goes to `pages`."""

    row_count: int
    pages: PageIds
    state: _RecurrentState


@dataclass(frozen=True)
class _RecurrentSequence:
    rows: slice
    # Advanced in place, so it is also the last stop's.
    state: _RecurrentState
    stops: list[_StateStop]


class BatchStates:
    def __init__(self, shape: ModelShape, epsilon: float, pages: Tensor, batch: Sequence[Work]) -> None:
        """`pages` has a row for each page."""
        self._shape = shape
        self._epsilon = epsilon
        self._pages = pages
        self._sequences: list[_RecurrentSequence] = []
        first_row = 0
        for work in batch:
            assert work.state is not None
            before = torch.from_numpy(work.state.before)
            size = (len(work.state.after), pages.shape[1])
            state = _RecurrentState(shape, pages.index_select(0, before) if len(before) else pages.new_zeros(size))
            stops = [
                _StateStop(position - work.first_position, kept, _RecurrentState(shape, pages.new_zeros(size)))
                for position, kept in work.state.checkpoints
            ]
            row_count = len(work.token_ids)
            stops.append(_StateStop(row_count, work.state.after, state))
            self._sequences.append(_RecurrentSequence(slice(first_row, first_row + row_count), state, stops))
            first_row += row_count

    def put_back(self) -> None:
        for sequence in self._sequences:
            for stop in sequence.stops:
                self._pages.index_copy_(0, torch.from_numpy(stop.pages).long(), stop.state.content)

    def recur(self, layer: GatedDelta, projected: Tensor) -> Tensor:
        shape = self._shape
        heads = self._shape.linear_num_value_heads
        inputs, gates, moves, fades = projected.split([shape.convolved_width, shape.delta_value_width, heads, heads], 1)
        moves = moves.float().sigmoid()
        fades = -layer.fade_rate * functional.softplus(fades.float() + layer.fade_bias)
        outputs = []
        for sequence in self._sequences:
            rows = sequence.rows
            history = torch.cat([sequence.state.inputs[layer.index], inputs[rows]])
            queries, keys, values = self._heads(_convolve(history, layer.convolution))
            operands = (queries, keys, values, moves[rows].T, fades[rows].T)
            matrix = sequence.state.matrices[layer.index]
            done = 0
            for stop in sequence.stops:
                for start in range(done, stop.row_count, _GROUP_TOKENS):
                    group = slice(start, min(stop.row_count, start + _GROUP_TOKENS))
                    outputs.append(_advance(matrix, *(each[:, group] for each in operands)))
                done = stop.row_count
                stop.state.matrices[layer.index] = matrix
                stop.state.inputs[layer.index] = history[done : done + len(layer.convolution) - 1]
        by_token = torch.cat(outputs, 1).transpose(0, 1)
        normed = functional.rms_norm(by_token, layer.norm.shape, layer.norm.float(), self._epsilon)
        return (normed.flatten(1) * functional.silu(gates.float())).to(projected.dtype)

    def _heads(self, convolved: Tensor) -> tuple[Tensor, Tensor, Tensor]:
        """Queries, keys and values, each as [value heads, tokens, width]."""
        shape = self._shape
        width = self._shape.linear_key_head_dim
        pairs, values = convolved.tensor_split([2 * shape.delta_key_width], 1)
        pairs = pairs.unflatten(1, (-1, width))
        pairs = pairs * (pairs.square().sum(-1, keepdim=True) + 1e-6).rsqrt()
        group = shape.linear_num_value_heads // shape.linear_num_key_heads
        queries, keys = pairs.repeat_interleave(group, 1).transpose(0, 1).chunk(2)
        return queries * width**-0.5, keys, values.unflatten(1, (shape.linear_num_value_heads, -1)).transpose(0, 1)


def _convolve(history: Tensor, taps: Tensor) -> Tensor:
    """A causal convolution and SiLU. `history` starts with the `len(taps) - 1` inputs before the first new one."""
    row_count = len(history) - len(taps) + 1
    convolved = sum(history[tap : tap + row_count] * weight for tap, weight in enumerate(taps.float()))
    assert isinstance(convolved, Tensor)
    return functional.silu(convolved)


def _advance(matrix: Tensor, queries: Tensor, keys: Tensor, values: Tensor, moves: Tensor, fades: Tensor) -> Tensor:
    """Put some tokens through each head's matrix, in place. `fades` are logarithms.

    What a token writes depends on what those before it wrote, which makes a triangular system.
    """
    so_far = fades.cumsum(1)[:, :, None]
    # From each token to each later one, and from the start to each.
    between = (so_far - so_far.mT).tril().exp().tril()
    from_start = so_far.exp()
    wanted = moves[:, :, None] * (values - from_start * (keys @ matrix))
    overlaps = moves[:, :, None] * (keys @ keys.mT) * between
    written = torch.linalg.solve_triangular(overlaps, wanted, upper=False, unitriangular=True)
    outputs: Tensor = from_start * (queries @ matrix) + ((queries @ keys.mT) * between) @ written
    matrix.mul_(from_start[:, -1:]).baddbmm_((keys * between[:, -1, :, None]).mT, written)
    return outputs
