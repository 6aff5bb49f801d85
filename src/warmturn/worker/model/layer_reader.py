"""From a checkpoint's tensors to our layers."""

import torch
from torch import Tensor
from transformers import PreTrainedConfig

from warmturn.worker.model.checkpoint import Weights
from warmturn.worker.model.layers import Attention, Experts, GatedDelta, GatedMlp, Layer, Linear, Operations
from warmturn.worker.model.shape import ModelShape


class LayerReader:
    def __init__(
        self, config: PreTrainedConfig, shape: ModelShape, weights: Weights, operations: Operations, rotated_pairs: int
    ) -> None:
        self._config = config
        self._shape = shape
        self._take = weights.take
        self._linear = operations.linear
        # A head's elements turn in pairs, half a head apart. Where only the first few turn, queries and keys are
        # put in an order that makes this so. Their products stay the same.
        first, second, rest = torch.arange(shape.head_width).tensor_split([rotated_pairs, 2 * rotated_pairs])
        self._head_order = torch.cat([first, rest[: len(rest) // 2], second, rest[len(rest) // 2 :]])

    def layer(self, index: int) -> Layer:
        shape = self._shape
        prefix = f"model.layers.{index}"
        recurrent_before = sum(map(shape.is_recurrent, range(index)))
        # Seeded weights and the fingerprint depend on the order in which tensors are taken.
        mixer_norm = self.norm(f"{prefix}.input_layernorm", shape.hidden_size)
        mixer: Attention | GatedDelta
        if shape.is_recurrent(index):
            mixer = self._gated_delta(f"{prefix}.linear_attn", recurrent_before)
        else:
            mixer = self._attention(f"{prefix}.self_attn", index - recurrent_before)
        mlp_norm = self.norm(f"{prefix}.post_attention_layernorm", shape.hidden_size)
        mlp = self._experts(f"{prefix}.mlp") if shape.has_experts(index) else self._mlp(f"{prefix}.mlp")
        return Layer(mixer_norm=mixer_norm, mixer=mixer, mlp_norm=mlp_norm, mlp=mlp)

    def norm(self, name: str, size: int) -> Tensor:
        """Qwen3.5 saves how far each scale is from one."""
        weight = self._take(f"{name}.weight", size)
        return weight + 1 if self._shape.is_qwen3_5 else weight

    def _attention(self, prefix: str, index: int) -> Attention:
        shape = self._shape
        order = self._head_order
        has_bias = getattr(self._config, "attention_bias", False)
        heads = shape.num_attention_heads
        width = shape.head_width
        is_normed = shape.model_type.startswith("qwen3")

        def rows(kind: str, *inputs: int) -> tuple[Tensor, Tensor]:
            """Of queries, keys and values, and of the output's gate, which is saved head by head with the queries."""

            def by_head(name: str, count: int) -> Tensor:
                return self._take(f"{prefix}.{name}.{kind}", count * width, *inputs).view(count, width, *inputs)

            if shape.is_qwen3_5:
                queries, gates = by_head("q_proj", 2 * heads).unflatten(0, (heads, 2)).unbind(1)
            else:
                queries = by_head("q_proj", heads)
                gates = queries[:0]
            keys = by_head("k_proj", shape.kv_heads)
            values = by_head("v_proj", shape.kv_heads)
            qkv = torch.cat([queries[:, order], keys[:, order], values])
            return qkv.flatten(0, 1), gates.flatten(0, 1).contiguous()

        weight, gate_weight = rows("weight", shape.hidden_size)
        bias, gate_bias = rows("bias") if has_bias or shape.model_type == "qwen2" else (None, None)
        return Attention(
            index=index,
            qkv=self._linear(weight, bias),
            query_norm=self.norm(f"{prefix}.q_norm", width)[order] if is_normed else None,
            key_norm=self.norm(f"{prefix}.k_norm", width)[order] if is_normed else None,
            output_gate=self._linear(gate_weight, gate_bias) if shape.is_qwen3_5 else None,
            output=self._fused(prefix, heads * width, has_bias, o_proj=shape.hidden_size),
        )

    def _gated_delta(self, prefix: str, index: int) -> GatedDelta:
        shape = self._shape
        heads = self._shape.linear_num_value_heads
        taps = self._take(f"{prefix}.conv1d.weight", shape.convolved_width, 1, shape.linear_conv_kernel_dim)
        return GatedDelta(
            index=index,
            project=self._fused(
                prefix,
                shape.hidden_size,
                has_bias=False,
                in_proj_qkv=shape.convolved_width,
                in_proj_z=shape.delta_value_width,
                in_proj_b=heads,
                in_proj_a=heads,
            ),
            convolution=taps[:, 0].T.contiguous(),
            fade_rate=self._take(f"{prefix}.A_log", heads, dtype=torch.float32).exp(),
            fade_bias=self._take(f"{prefix}.dt_bias", heads, dtype=torch.float32),
            norm=self._take(f"{prefix}.norm.weight", shape.linear_value_head_dim),
            output=self._fused(prefix, shape.delta_value_width, has_bias=False, out_proj=shape.hidden_size),
        )

    def _mlp(self, prefix: str) -> GatedMlp:
        hidden = self._shape.hidden_size
        inner = self._shape.intermediate_size
        has_bias = getattr(self._config, "mlp_bias", False)
        gate_and_up = self._fused(prefix, hidden, has_bias, gate_proj=inner, up_proj=inner)
        return GatedMlp(gate_and_up, self._fused(prefix, inner, has_bias, down_proj=hidden))

    def _experts(self, prefix: str) -> Experts:
        shape = self._shape
        hidden = self._shape.hidden_size
        inner = self._shape.moe_intermediate_size
        names = [f"{prefix}.experts.{expert}" for expert in range(shape.experts)]
        halves = [self._take(f"{name}.{half}_proj.weight", inner, hidden) for name in names for half in ("gate", "up")]
        return Experts(
            router=self._fused(prefix, hidden, has_bias=False, gate=shape.experts),
            gate_and_up=torch.stack(halves).view(shape.experts, 2 * inner, hidden),
            down=torch.stack([self._take(f"{name}.down_proj.weight", hidden, inner) for name in names]),
            per_token=shape.num_experts_per_tok,
            is_normalised=self._config.norm_topk_prob,
        )

    def _fused(self, prefix: str, inputs: int, has_bias: bool, **outputs: int) -> Linear:
        """Projections of one input, as one matrix product."""
        weight = torch.cat([self._take(f"{prefix}.{name}.weight", size, inputs) for name, size in outputs.items()])
        biases = [self._take(f"{prefix}.{name}.bias", size) for name, size in outputs.items() if has_bias]
        return self._linear(weight, torch.cat(biases) if biases else None)
