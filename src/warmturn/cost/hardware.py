"""What a device achieves in a forward pass, as opposed to what its data sheet says."""

from functools import cache
from pathlib import Path

import msgspec


class Hardware(msgspec.Struct, frozen=True, kw_only=True, forbid_unknown_fields=True):
    name: str
    # Measured, fitted to published figures, or estimated, and from what.
    origin: str = "estimated"
    memory_bytes: float = 0
    # For 16-bit operands. Wider ones run proportionally slower.
    matmul_flops: float
    attention_flops: float
    # How much faster 8-bit weights and activations multiply, and how much slower experts do.
    eight_bit_speed: float = 1.6
    expert_speed: float = 0.6
    weight_bytes_per_s: float
    kv_bytes_per_s: float
    # Launching one layer's operations, whatever their size: in a step of decodes, and in one with a prefill.
    layer_s: float
    prefill_layer_s: float = 0.0
    # Sampling and sending one token.
    sequence_s: float = 0.0
    # The engine and its host. `StepTimes` says what each is.
    request_s: float = 0.0
    prompt_token_s: float = 0.0
    echo_share: float = 0.0
    admitted_token_s: float = 0.0
    has_async_scheduling: bool = False
    # Between the ranks of one worker.
    all_reduce_s: float = 8e-6
    all_reduce_bytes_per_s: float = 300e9
    host_bytes_per_s: float = 40e9


_CORES_TO_SATURATE_MEMORY = 4
# An estimate, from a 2 GHz Xeon.
_OLDER_CPU_SPEED = 0.6


@cache
def bundled_hardware() -> dict[str, Hardware]:
    return msgspec.toml.decode(Path(__file__).with_name("hardware.toml").read_bytes(), type=dict[str, Hardware])


def cpu(core_count: int, is_recent: bool = True) -> Hardware:
    """Cores of an x86 server. A recent one has instructions for bfloat16."""
    speed = 1.0 if is_recent else _OLDER_CPU_SPEED
    cores, streams = speed * core_count, speed * min(core_count, _CORES_TO_SATURATE_MEMORY)
    return Hardware(
        name="CPU",
        matmul_flops=190e9 * cores,
        attention_flops=65e9 * cores,
        weight_bytes_per_s=15e9 * streams,
        kv_bytes_per_s=3e9 * streams,
        layer_s=250e-6 / speed,
    )
