"""The parts that a layer is made of, and what each device has to do for them."""

from collections.abc import Callable
from dataclasses import dataclass
from typing import Protocol

from torch import Tensor

Linear = Callable[[Tensor], Tensor]


class Operations(Protocol):
    """What needs nothing but its operands."""

    def linear(self, weight: Tensor, bias: Tensor | None) -> Linear: ...

    def add_and_norm(self, residual: Tensor, update: Tensor, weight: Tensor, epsilon: float) -> Tensor:
        """Add `update` to `residual` in place, and return the sum's RMS norm."""

    def gate(self, gate_and_up: Tensor) -> Tensor: ...

    def mix_experts(self, experts: "Experts", hidden: Tensor, chosen: Tensor, shares: Tensor) -> Tensor:
        """For each token, the sum over its chosen experts of their outputs times their shares."""


class Context(Protocol):
    """What needs one batch's sequences, and their pages."""

    def attend(self, layer: "Attention", qkv: Tensor) -> Tensor:
        """Rotate queries and keys, store keys and values in their pages, and attend."""

    def recur(self, layer: "GatedDelta", projected: Tensor) -> Tensor:
        """Convolve, put each sequence through its state, and norm and gate what comes out."""


@dataclass(frozen=True)
class Attention:
    # Among the attention layers.
    index: int
    qkv: Linear
    query_norm: Tensor | None
    key_norm: Tensor | None
    output_gate: Linear | None
    output: Linear

    def __call__(self, hidden: Tensor, context: Context) -> Tensor:
        attended = context.attend(self, self.qkv(hidden))
        if self.output_gate:
            attended.mul_(self.output_gate(hidden).sigmoid_())
        return self.output(attended)


@dataclass(frozen=True)
class GatedDelta:
    """Each value head has a matrix S. For a token, S fades, moves `S^T key` toward the value, and gives `S^T query`."""

    # Among the recurrent layers.
    index: int
    # To queries, keys, values, the output's gate, and for each head how far S moves and how fast it fades.
    project: Linear
    # As [taps, channels], the oldest tap first.
    convolution: Tensor
    # In float32. S fades by `exp(-fade_rate * softplus(projected + fade_bias))`.
    fade_rate: Tensor
    fade_bias: Tensor
    norm: Tensor
    output: Linear

    def __call__(self, hidden: Tensor, context: Context) -> Tensor:
        return self.output(context.recur(self, self.project(hidden)))


@dataclass(frozen=True)
class GatedMlp:
    gate_and_up: Linear
    down: Linear

    def __call__(self, hidden: Tensor, operations: Operations) -> Tensor:
        return self.down(operations.gate(self.gate_and_up(hidden)))


@dataclass(frozen=True)
class Experts:
    router: Linear
    # Each as [experts, outputs, inputs].
    gate_and_up: Tensor
    down: Tensor
    per_token: int
    # The chosen experts' shares add up to one.
    is_normalised: bool

    def __call__(self, hidden: Tensor, operations: Operations) -> Tensor:
        scores = self.router(hidden).float()
        if self.is_normalised:
            best_scores, chosen = scores.topk(self.per_token, sorted=False)
            shares = best_scores.softmax(-1)
        else:
            shares, chosen = scores.softmax(-1).topk(self.per_token, sorted=False)
        return operations.mix_experts(self, hidden, chosen, shares)


@dataclass(frozen=True)
class Layer:
    mixer_norm: Tensor
    mixer: Attention | GatedDelta
    mlp_norm: Tensor
    mlp: GatedMlp | Experts
