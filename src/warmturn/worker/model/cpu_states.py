"""Gated delta layers on a CPU. A batch's states are gathered from their pages once, and put back once."""

from collections.abc import Sequence
from itertools import accumulate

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
        taps = shape.linear_conv_kernel_dim - 1
        self.matrices = matrices.view(torch.float32).view(
            -1, heads, shape.linear_key_head_dim, shape.linear_value_head_dim
        )
        self.inputs = inputs[: shape.recurrent_layers * taps * shape.convolved_width].view(
            -1, taps, shape.convolved_width
        )


class BatchStates:
    def __init__(self, shape: ModelShape, epsilon: float, pages: Tensor, batch: Sequence[Work]) -> None:
        """`pages` has a row for each page."""
        self._shape = shape
        self._epsilon = epsilon
        self._pages = pages
        self._row_ends = list(accumulate(len(work.token_ids) for work in batch))
        # For each sequence, its state before, and those to be kept after so many of its rows. The last is the first.
        self._stops: list[tuple[_RecurrentState, list[tuple[int, PageIds, _RecurrentState]]]] = []
        for work in batch:
            assert work.state is not None
            before = torch.from_numpy(work.state.before)
            size = (len(work.state.after), pages.shape[1])
            state = _RecurrentState(shape, pages.index_select(0, before) if len(before) else pages.new_zeros(size))
            stops = [
                (position - work.first_position, kept, _RecurrentState(shape, pages.new_zeros(size)))
                for position, kept in work.state.checkpoints
            ]
            self._stops.append((state, [*stops, (len(work.token_ids), work.state.after, state)]))

    def put_back(self) -> None:
        for _, stops in self._stops:
            for _, pages, state in stops:
                self._pages.index_copy_(0, torch.from_numpy(pages).long(), state.content)

    def recur(self, layer: GatedDelta, projected: Tensor) -> Tensor:
        shape = self._shape
        heads = self._shape.linear_num_value_heads
        inputs, gates, moves, fades = projected.split([shape.convolved_width, shape.delta_value_width, heads, heads], 1)
        moves = moves.float().sigmoid()
        fades = -layer.fade_rate * functional.softplus(fades.float() + layer.fade_bias)
        outputs = []
        for first, end, (state, stops) in zip([0, *self._row_ends], self._row_ends, self._stops, strict=False):
            history = torch.cat([state.inputs[layer.index], inputs[first:end]])
            convolved = sum(
                history[tap : tap + end - first] * weight for tap, weight in enumerate(layer.convolution.float())
            )
            assert isinstance(convolved, Tensor)
            operands = *self._heads(functional.silu(convolved)), moves[first:end].T, fades[first:end].T
            matrix = state.matrices[layer.index]
            done = 0
            for stop, _, kept in stops:
                for start in range(done, stop, _GROUP_TOKENS):
                    outputs.append(
                        _advance(matrix, *(each[:, start : min(stop, start + _GROUP_TOKENS)] for each in operands))
                    )
                kept.matrices[layer.index] = matrix
                kept.inputs[layer.index] = history[stop : stop + len(layer.convolution) - 1]
                done = stop
        normed = functional.rms_norm(
            torch.cat(outputs, 1).transpose(0, 1), layer.norm.shape, layer.norm.float(), self._epsilon
        )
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
