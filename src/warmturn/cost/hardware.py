"""What a device achieves in a forward pass, as opposed to what its data sheet says."""

from functools import cache
from pathlib import Path

import msgspec

from warmturn.cost.cards import Card

CONSTANTS_FILE = Path(__file__).with_name("constants.toml")

_CORES_TO_SATURATE_MEMORY = 4
# An estimate, from a 2 GHz Xeon.
_OLDER_CPU_SPEED = 0.6


class Overheads(msgspec.Struct, frozen=True, kw_only=True, forbid_unknown_fields=True):
    """The same on every GPU and for every model."""

    # In a step of decodes, whatever its size: for each mixer or MLP, and further for each of these kinds.
    block_s: float
    latent_s: float = 0.0
    index_s: float = 0.0
    recurrent_s: float = 0.0
    experts_s: float = 0.0
    quantised_s: float = 0.0
    # For each doubling of the ranks.
    all_reduce_s: float = 0.0
    # Launching a block piece by piece, in a step with a prefill.
    prefill_block_s: float = 0.0
    # Sampling and sending one token.
    sequence_s: float = 0.0
    request_s: float = 0.0
    prompt_token_s: float = 0.0
    admitted_token_s: float = 0.0
    # How often a block reads or writes a token's hidden state, on every rank.
    hidden_passes: float = 0.0
    # The same for each expert that a token goes to, as it is sorted, widened and summed.
    expert_passes: float = 0.0
    # How fast experts multiply, beside dense layers.
    expert_speed: float = 1.0
    # Tokens favour the same experts, so each reaches fewer new ones than chance would have it.
    expert_spread: float = 1.0
    # Under expert parallelism, a step waits for the busiest rank.
    expert_imbalance: float = 1.0


class Shares(msgspec.Struct, frozen=True, kw_only=True, forbid_unknown_fields=True):
    """Of a data sheet's figures."""

    weights: float
    kv: float
    # Of that, where the cache has 8 bits.
    narrow_kv: float
    matmul: float
    attention: float
    link: float
    # Of the gain that the data sheet has for narrower operands.
    narrow: float
    # The faster a card, the further short it falls. These are at an H100's figures, and this is the power of its lead.
    memory_falloff: float
    compute_falloff: float


class SglangFactors(msgspec.Struct, frozen=True, kw_only=True, forbid_unknown_fields=True):
    """On vLLM's overheads."""

    prefill_launch: float
    block: float
    sequence: float


class Constants(msgspec.Struct, frozen=True, kw_only=True, forbid_unknown_fields=True):
    """What `benchmarks/fit_constants.py` fits."""

    shares: Shares
    overheads: Overheads
    sglang: SglangFactors


class Hardware(msgspec.Struct, frozen=True, kw_only=True):
    name: str
    # Fitted or estimated, and from what.
    origin: str = "estimated"
    memory_bytes: float = 0
    # By the operands' bits.
    matmul_flops: dict[int, float]
    # For 16-bit operands. Wider ones run proportionally slower.
    attention_flops: float
    weight_bytes_per_s: float
    kv_bytes_per_s: float
    narrow_kv_speed: float = 1.0
    all_reduce_bytes_per_s: float = 300e9
    host_bytes_per_s: float = 40e9
    overheads: Overheads
    # Of the engine and its host. `StepTimes` says what each is.
    echo_share: float = 0.0
    has_async_scheduling: bool = False


_REFERENCE_GB_PER_S, _REFERENCE_TFLOPS = 3350, 989
_MOST_SHARE = 0.95
# Measured on vLLM.
_ECHO_SHARE = 0.5


@cache
def bundled_constants() -> Constants:
    return msgspec.toml.decode(CONSTANTS_FILE.read_bytes(), type=Constants)


def achieved(card: Card, engine: str = "vllm", constants: Constants | None = None) -> Hardware:
    constants = constants or bundled_constants()
    shares, overheads = constants.shares, constants.overheads
    memory_scale = (_REFERENCE_GB_PER_S / card.memory_gb_per_s) ** shares.memory_falloff
    compute_scale = (_REFERENCE_TFLOPS / card.tflops_16_bit) ** shares.compute_falloff

    def memory_rate(share: float) -> float:
        return min(_MOST_SHARE, share * memory_scale) * card.memory_gb_per_s * 1e9

    def compute_rate(share: float) -> float:
        return min(_MOST_SHARE, share * compute_scale) * card.tflops_16_bit * 1e12

    peaks = {16: card.tflops_16_bit, 8: card.tflops_8_bit, 4: card.tflops_4_bit}
    gains = {bits: (peak / card.tflops_16_bit) ** shares.narrow for bits, peak in peaks.items() if peak}
    if engine == "sglang":
        overheads = msgspec.structs.replace(
            overheads,
            block_s=overheads.block_s * constants.sglang.block,
            sequence_s=overheads.sequence_s * constants.sglang.sequence,
            prefill_block_s=overheads.prefill_block_s * constants.sglang.prefill_launch,
        )
    return Hardware(
        name=card.name,
        origin="fitted to measured runs of vLLM and SGLang" if card.is_checked else "unchecked: from its data sheet",
        memory_bytes=card.memory_bytes,
        matmul_flops={bits: compute_rate(shares.matmul) * gain for bits, gain in gains.items()},
        attention_flops=compute_rate(shares.attention),
        weight_bytes_per_s=memory_rate(shares.weights),
        kv_bytes_per_s=memory_rate(shares.kv),
        narrow_kv_speed=shares.narrow_kv,
        all_reduce_bytes_per_s=shares.link * card.link_gb_per_s * 1e9,
        host_bytes_per_s=card.host_gb_per_s * 1e9,
        overheads=overheads,
        echo_share=_ECHO_SHARE,
        has_async_scheduling=True,
    )


def cpu(core_count: int, is_recent: bool = True) -> Hardware:
    """Cores of an x86 server. A recent one has instructions for bfloat16."""
    speed = 1.0 if is_recent else _OLDER_CPU_SPEED
    cores, streams = speed * core_count, speed * min(core_count, _CORES_TO_SATURATE_MEMORY)
    return Hardware(
        name="CPU",
        matmul_flops={16: 190e9 * cores},
        attention_flops=65e9 * cores,
        weight_bytes_per_s=15e9 * streams,
        kv_bytes_per_s=3e9 * streams,
        overheads=Overheads(block_s=125e-6 / speed, expert_speed=0.6),
    )
