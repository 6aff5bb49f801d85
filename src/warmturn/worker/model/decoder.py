"""The Llama and Qwen decoder, over a flat batch of tokens from many sequences."""

from collections.abc import Callable
from dataclasses import dataclass
from typing import Protocol

import torch
from torch import Tensor
from transformers import PreTrainedConfig
from transformers.models.llama.modeling_llama import LlamaRotaryEmbedding

from warmturn.cost.shapes import ModelShape
from warmturn.worker.model.checkpoint import Weights

Linear = Callable[[Tensor], Tensor]


class Operations(Protocol):
    """The parts of a layer that each device does in its own way."""

    def linear(self, weight: Tensor, bias: Tensor | None) -> Linear: ...

    def add_and_norm(self, residual: Tensor, update: Tensor, weight: Tensor, epsilon: float) -> Tensor:
        """Add `update` to `residual` in place, and return the sum's RMS norm."""

    def gate(self, gate_and_up: Tensor) -> Tensor: ...


@dataclass(frozen=True)
class Layer:
    index: int
    attention_norm: Tensor
    qkv: Linear
    query_norm: Tensor | None
    key_norm: Tensor | None
    attention_out: Linear
    mlp_norm: Tensor
    gate_and_up: Linear
    down: Linear


# Rotates a layer's queries and keys, stores its keys and values in their pages, and attends.
Attend = Callable[[Layer, Tensor], Tensor]


class Decoder:
    def __init__(self, config: PreTrainedConfig, shape: ModelShape, weights: Weights, operations: Operations) -> None:
        self.shape = shape
        self.epsilon = float(config.rms_norm_eps)
        self._operations = operations
        self._embedding = weights.take("model.embed_tokens.weight", shape.vocab_size, shape.hidden_size)
        self._layers = [
            _load_layer(config, shape, weights, operations, index) for index in range(shape.num_hidden_layers)
        ]
        self._final_norm = weights.take("model.norm.weight", shape.hidden_size)
        head = self._embedding if config.tie_word_embeddings else weights.take("lm_head.weight", *self._embedding.shape)
        self._head = operations.linear(head, None)
        self.cos, self.sin = _rotation_tables(config, shape, self._embedding)

    def logits(self, token_ids: Tensor, last_rows: Tensor, attend: Attend) -> Tensor:
        """Run every token, and return next-token logits for the rows in `last_rows`."""
        add_and_norm, epsilon = self._operations.add_and_norm, self.epsilon
        update = self._embedding.index_select(0, token_ids)
        residual = torch.zeros_like(update)
        for layer in self._layers:
            hidden = add_and_norm(residual, update, layer.attention_norm, epsilon)
            update = layer.attention_out(attend(layer, layer.qkv(hidden)))
            hidden = add_and_norm(residual, update, layer.mlp_norm, epsilon)
            update = layer.down(self._operations.gate(layer.gate_and_up(hidden)))
        residual, update = residual.index_select(0, last_rows), update.index_select(0, last_rows)
        return self._head(add_and_norm(residual, update, self._final_norm, epsilon))


def _load_layer(
    config: PreTrainedConfig, shape: ModelShape, weights: Weights, operations: Operations, index: int
) -> Layer:
    prefix = f"model.layers.{index}"

    def fused(module: str, inputs: int, has_bias: bool, **outputs: int) -> Linear:
        """Projections of one input, as one matrix product."""
        names = {f"{prefix}.{module}.{name}_proj": size for name, size in outputs.items()}
        weight = torch.cat([weights.take(f"{name}.weight", size, inputs) for name, size in names.items()])
        bias = torch.cat([weights.take(f"{name}.bias", size) for name, size in names.items()]) if has_bias else None
        return operations.linear(weight, bias)

    def head_norm(name: str) -> Tensor | None:
        is_normed = config.model_type == "qwen3"
        return weights.take(f"{prefix}.self_attn.{name}.weight", shape.head_width) if is_normed else None

    hidden, inner = shape.hidden_size, shape.intermediate_size
    query_size, kv_size = shape.num_attention_heads * shape.head_width, shape.kv_heads * shape.head_width
    attention_bias, mlp_bias = getattr(config, "attention_bias", False), getattr(config, "mlp_bias", False)
    return Layer(
        index=index,
        attention_norm=weights.take(f"{prefix}.input_layernorm.weight", hidden),
        qkv=fused(
            "self_attn",
            hidden,
            attention_bias or config.model_type == "qwen2",
            q=query_size,
            k=kv_size,
            v=kv_size,
        ),
        query_norm=head_norm("q_norm"),
        key_norm=head_norm("k_norm"),
        attention_out=fused("self_attn", query_size, attention_bias, o=hidden),
        mlp_norm=weights.take(f"{prefix}.post_attention_layernorm.weight", hidden),
        gate_and_up=fused("mlp", hidden, mlp_bias, gate=inner, up=inner),
        down=fused("mlp", inner, mlp_bias, down=hidden),
    )


def _rotation_tables(config: PreTrainedConfig, shape: ModelShape, like: Tensor) -> tuple[Tensor, Tensor]:
    """Cosines and sines by position, from transformers, which knows every family's scaling."""
    positions = torch.arange(shape.max_position_embeddings)[None]
    cos, sin = LlamaRotaryEmbedding(config)(torch.empty(0), positions)  # type: ignore[arg-type]
    return cos[0].to(like), sin[0].to(like)
