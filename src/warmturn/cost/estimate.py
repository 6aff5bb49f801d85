"""One worker's speeds and room, from a model's shape and a device's rates."""

from warmturn.common.errors import require
from warmturn.common.units import format_bytes
from warmturn.cost.dtypes import Precision as Precision
from warmturn.cost.hardware import Hardware
from warmturn.cost.profile import CostProfile
from warmturn.cost.shapes import ModelShape
from warmturn.wire.info import StepTimes

# The rest of a card is for activations and the driver.
USABLE_MEMORY_SHARE = 0.85


def why_not_split(shape: ModelShape, tp_size: int) -> str | None:
    kv_heads = shape.kv_heads
    if shape.num_attention_heads % tp_size or (kv_heads % tp_size and tp_size % kv_heads):
        return f"{shape.num_attention_heads} heads and {kv_heads} KV heads cannot be split among {tp_size} ranks"
    return None


def estimate_step_times(shape: ModelShape, hardware: Hardware, precision: Precision, tp_size: int = 1) -> StepTimes:
    slowdown, layers = precision.activations / 2, shape.num_hidden_layers
    matmul_flops = (
        tp_size * hardware.matmul_flops * (hardware.eight_bit_speed if precision.weights == 1 else 1) / slowdown
    )
    attention_flops, weight_rate = tp_size * hardware.attention_flops / slowdown, tp_size * hardware.weight_bytes_per_s
    active_experts = shape.num_experts_per_tok * shape.parameters_per_expert
    # Twice in each layer, every rank sends and receives all but its own share of the hidden states.
    reduced_bytes = 2 * layers * 2 * (tp_size - 1) / tp_size * shape.hidden_size * precision.activations
    kv_read_s = shape.kv_elements_per_token * precision.kv / (hardware.kv_bytes_per_s * min(tp_size, shape.kv_heads))
    head_bytes = shape.embedding_parameters * precision.activations
    return StepTimes(
        fixed_s=layers * (hardware.layer_s + 2 * hardware.all_reduce_s * (tp_size > 1)),
        weights_s=(shape.common_parameters * precision.weights + head_bytes) / weight_rate,
        experts_s=shape.experts * shape.parameters_per_expert * precision.weights / weight_rate,
        expert_share=shape.num_experts_per_tok / shape.experts if shape.experts else 0.0,
        per_token_s=2 * (shape.common_parameters + active_experts / hardware.expert_speed) / matmul_flops
        + reduced_bytes / hardware.all_reduce_bytes_per_s,
        # A state is read and written in every step.
        per_sequence_s=hardware.sequence_s
        + 2 * shape.state_bytes(precision.activations) / (tp_size * hardware.kv_bytes_per_s),
        per_attended_pair_s=shape.prefill_pair_flops / attention_flops,
        per_context_token_s=max(kv_read_s, shape.decode_pair_flops / attention_flops),
        least_prefill_s=layers * hardware.prefill_layer_s,
        request_s=hardware.request_s,
        per_prompt_token_s=hardware.prompt_token_s,
        echo_share=hardware.echo_share,
        per_admitted_token_s=hardware.admitted_token_s,
        has_async_scheduling=hardware.has_async_scheduling,
    )


def estimate_profile(
    model_path: str, shape: ModelShape, hardware: Hardware, precision: Precision, tp_size: int = 1
) -> CostProfile:
    require(not (cause := why_not_split(shape, tp_size)), f"{model_path}: {cause}")
    weight_bytes = shape.layer_parameters * precision.weights + 2 * shape.embedding_parameters * precision.activations
    spare_bytes = tp_size * hardware.memory_bytes * USABLE_MEMORY_SHARE - weight_bytes
    require(
        spare_bytes > 0,
        f"{model_path} has {format_bytes(weight_bytes)} of weights, which do not fit on {tp_size} {hardware.name}: "
        "raise the TP size",
    )
    return CostProfile(
        model=model_path,
        hardware=hardware.name,
        origin=hardware.origin,
        tp_size=tp_size,
        step_times=estimate_step_times(shape, hardware, precision, tp_size),
        context_tokens=shape.max_position_embeddings,
        kv_bytes_per_token=shape.kv_elements_per_token * precision.kv,
        kv_copies=max(1, tp_size // shape.kv_heads),
        state_bytes=shape.state_bytes(precision.activations),
        cache_bytes=int(spare_bytes),
        host_bytes_per_s=tp_size * hardware.host_bytes_per_s,
    )
