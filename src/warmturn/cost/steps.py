"""An analytic model of a forward pass: operations over rates, plus bytes over bandwidths."""

from collections.abc import Iterable

from warmturn.cost.hardware import Hardware
from warmturn.cost.shapes import ModelShape
from warmturn.wire.info import StepTimes


def estimate_step_times(shape: ModelShape, hardware: Hardware, element_bytes: int) -> StepTimes:
    slowdown = element_bytes / 2
    weight_bytes = (shape.active_parameters + shape.embedding_parameters) * element_bytes
    pair_flops = 4 * shape.attention_layers * shape.num_attention_heads * shape.head_width
    return StepTimes(
        fixed_s=weight_bytes / hardware.weight_bytes_per_s + shape.num_hidden_layers * hardware.layer_overhead_s,
        per_token_s=2 * shape.active_parameters / hardware.matmul_flops * slowdown,
        per_attended_pair_s=pair_flops / hardware.attention_flops * slowdown,
        per_context_token_s=shape.kv_elements_per_token * element_bytes / hardware.kv_bytes_per_s,
    )


def chunk_seconds(times: StepTimes, cached_tokens: int, new_tokens: int) -> float:
    """What one request's tokens add to a pass. Attention is bound by arithmetic or by memory, not by both."""
    arithmetic_s = times.per_attended_pair_s * new_tokens * (cached_tokens + new_tokens / 2)
    return times.per_token_s * new_tokens + max(arithmetic_s, times.per_context_token_s * cached_tokens)


def step_seconds(times: StepTimes, chunks: Iterable[tuple[int, int]]) -> float:
    """A pass over pairs of cached and new token counts."""
    return times.fixed_s + sum(chunk_seconds(times, cached, new) for cached, new in chunks)


def prefill_seconds(times: StepTimes, cached_tokens: int, new_tokens: int) -> float:
    return step_seconds(times, [(cached_tokens, new_tokens)])
