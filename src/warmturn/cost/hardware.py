"""What a device achieves in a forward pass, as opposed to what its data sheet says."""

from dataclasses import dataclass


@dataclass(frozen=True)
class Hardware:
    name: str
    # For 16-bit operands; wider ones run proportionally slower.
    matmul_flops: float
    attention_flops: float
    weight_bytes_per_s: float
    kv_bytes_per_s: float
    # Launching one layer's operations, whatever their size.
    layer_overhead_s: float


H100 = Hardware("H100", 600e12, 330e12, 2.7e12, 2.5e12, 35e-6)
H100_MEMORY_BYTES = 80 * 10**9
# Between two workers over RDMA, as timed workers model it.
LINK_BYTES_PER_S = 25e9
# Between a GPU and pinned host memory.
HOST_BYTES_PER_S = 40e9

_CORES_TO_SATURATE_MEMORY = 4
# An estimate, from a 2 GHz Xeon.
_OLDER_CPU_SPEED = 0.6


def cpu(core_count: int, is_recent: bool = True) -> Hardware:
    """Cores of an x86 server. A recent one has instructions for bfloat16."""
    speed = 1.0 if is_recent else _OLDER_CPU_SPEED
    cores, streams = speed * core_count, speed * min(core_count, _CORES_TO_SATURATE_MEMORY)
    return Hardware("CPU", 190e9 * cores, 65e9 * cores, 15e9 * streams, 3e9 * streams, 250e-6 / speed)
