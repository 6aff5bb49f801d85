"""What a device achieves in a forward pass, as opposed to what its data sheet says."""

from functools import cache
from pathlib import Path

import msgspec

from warmturn.cost.cards import Card

CONSTANTS_FILE = Path(__file__).with_name("constants.toml")

_H100_TFLOPS = 989
_MAX_EFFICIENCY = 0.95
# Bytes a second from an 8-bit cache, over those from a 16-bit one. It is not fitted: the measured runs do not say
# which type their caches had, so a fit would use it to explain their other errors.
_KV_8_BIT_SPEED = 0.75
# Measured on vLLM.
_ECHO_SHARE = 0.5

_CORES_TO_SATURATE_MEMORY = 4
# An estimate, from a 2 GHz Xeon.
_OLDER_CPU_SPEED = 0.6


class Overheads(msgspec.Struct, frozen=True, kw_only=True, forbid_unknown_fields=True):
    """Costs that a data sheet does not show. They are the same on every GPU and for every model.

    A block is half of a layer: its mixer, such as attention, or its MLP.
    """

    # What each block's small kernels take in any step, however few its tokens.
    block_s: float
    # More of that, for a block with MLA, a sparse index, a recurrent state, experts or quantised activations.
    latent_s: float = 0.0
    index_s: float = 0.0
    recurrent_s: float = 0.0
    experts_s: float = 0.0
    quantised_s: float = 0.0
    # The latency of a block's all-reduce, for each doubling of the ranks.
    all_reduce_s: float = 0.0
    # A step with a prefill is not one CUDA graph, so the host takes this long to launch each block.
    prefill_block_s: float = 0.0
    # To sample and send one token.
    sequence_s: float = 0.0
    # The API server's time for a request, and for each token of its prompt.
    request_s: float = 0.0
    prompt_token_s: float = 0.0
    # The scheduler's time for each token of a new prompt.
    admitted_token_s: float = 0.0
    # How often a block reads or writes a token's hidden state, on every rank.
    hidden_passes: float = 0.0
    # The same for each expert that a token goes to, as it is sorted, widened and summed.
    expert_passes: float = 0.0
    # The experts' FLOPs a second, over those of dense layers.
    expert_speed: float = 1.0
    # Under expert parallelism a step waits for the busiest rank, which has this many times the mean work.
    expert_imbalance: float = 1.0


class Efficiencies(msgspec.Struct, frozen=True, kw_only=True, forbid_unknown_fields=True):
    """The shares of a data sheet's figures that engines reach."""

    # Of the memory's bandwidth.
    weights: float
    kv: float
    # Of the 16-bit FLOPs, on an H100.
    matmul: float
    attention: float
    # Of the link's bandwidth.
    all_reduce: float
    # Where the data sheet has x times the FLOPs in 8 or 4 bits, engines gain x to this power.
    low_precision_power: float
    # On a card with x times an H100's FLOPs, `matmul` and `attention` are divided by x to this power.
    falloff_power: float


class SglangFactors(msgspec.Struct, frozen=True, kw_only=True, forbid_unknown_fields=True):
    """SGLang's overheads, as multiples of vLLM's."""

    prefill_block: float
    sequence: float


class Constants(msgspec.Struct, frozen=True, kw_only=True, forbid_unknown_fields=True):
    """What `benchmarks/fit_constants.py` fits."""

    efficiencies: Efficiencies
    overheads: Overheads
    sglang: SglangFactors


class Hardware(msgspec.Struct, frozen=True, kw_only=True):
    """The rates that one engine reaches on one device."""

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
    kv_8_bit_speed: float = 1.0
    all_reduce_bytes_per_s: float = 300e9
    host_bytes_per_s: float = 40e9
    overheads: Overheads
    # Of the engine and its host. `StepTimes` says what each is.
    echo_share: float = 0.0
    has_async_scheduling: bool = False


@cache
def bundled_constants() -> Constants:
    return msgspec.toml.decode(CONSTANTS_FILE.read_bytes(), type=Constants)


def achieved(card: Card, engine: str = "vllm", constants: Constants | None = None) -> Hardware:
    """What this engine makes of a card's data sheet."""
    constants = constants or bundled_constants()
    efficiencies = constants.efficiencies
    falloff = (_H100_TFLOPS / card.tflops_16_bit) ** efficiencies.falloff_power
    peak_flops = card.tflops_16_bit * 1e12
    peak_bytes_per_s = card.memory_gb_per_s * 1e9
    matmul_16_bit_flops = _reached(peak_flops, efficiencies.matmul * falloff)
    gains = _gains_by_bits(card, efficiencies.low_precision_power)
    return Hardware(
        name=card.name,
        origin="fitted to measured runs of vLLM and SGLang" if card.is_checked else "unchecked: from its data sheet",
        memory_bytes=card.memory_bytes,
        matmul_flops={bits: matmul_16_bit_flops * gain for bits, gain in gains.items()},
        attention_flops=_reached(peak_flops, efficiencies.attention * falloff),
        weight_bytes_per_s=_reached(peak_bytes_per_s, efficiencies.weights),
        kv_bytes_per_s=_reached(peak_bytes_per_s, efficiencies.kv),
        kv_8_bit_speed=_KV_8_BIT_SPEED,
        all_reduce_bytes_per_s=efficiencies.all_reduce * card.link_gb_per_s * 1e9,
        host_bytes_per_s=card.host_gb_per_s * 1e9,
        overheads=_overheads_of(engine, constants),
        echo_share=_ECHO_SHARE,
        has_async_scheduling=True,
    )


def cpu(core_count: int, is_recent: bool = True) -> Hardware:
    """Cores of an x86 server. A recent one has instructions for bfloat16."""
    speed = 1.0 if is_recent else _OLDER_CPU_SPEED
    computing_cores = speed * core_count
    reading_cores = speed * min(core_count, _CORES_TO_SATURATE_MEMORY)
    return Hardware(
        name="CPU",
        matmul_flops={16: 190e9 * computing_cores},
        attention_flops=65e9 * computing_cores,
        weight_bytes_per_s=15e9 * reading_cores,
        kv_bytes_per_s=3e9 * reading_cores,
        overheads=Overheads(block_s=125e-6 / speed, expert_speed=0.6),
    )


def _reached(peak: float, efficiency: float) -> float:
    return peak * min(efficiency, _MAX_EFFICIENCY)


def _gains_by_bits(card: Card, power: float) -> dict[int, float]:
    """How many times as fast as in 16 bits the card multiplies, in each width that it has arithmetic for."""
    peaks = {16: card.tflops_16_bit, 8: card.tflops_8_bit, 4: card.tflops_4_bit}
    return {bits: (peak / card.tflops_16_bit) ** power for bits, peak in peaks.items() if peak}


def _overheads_of(engine: str, constants: Constants) -> Overheads:
    overheads = constants.overheads
    if engine != "sglang":
        return overheads
    return msgspec.structs.replace(
        overheads,
        sequence_s=overheads.sequence_s * constants.sglang.sequence,
        prefill_block_s=overheads.prefill_block_s * constants.sglang.prefill_block,
    )
