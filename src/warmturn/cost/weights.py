"""How wide each part of a model's weights is, by its checkpoint or by the server's `--quantization`."""

from dataclasses import dataclass
from typing import Any

from warmturn.common.errors import require
from warmturn.cost.architecture.parts import Architecture
from warmturn.cost.dtypes import DataTypes, weight_bits_of
from warmturn.cost.quantization import Quantization, activation_bits_of, quantization_of

# For each 4-bit weight. NVFP4 has a byte of scale for 16 weights, and other formats one for 32 or more.
_NVFP4_SCALE_BITS = 0.5
_USUAL_SCALE_BITS = 0.25


@dataclass(frozen=True)
class Width:
    # Of a weight, with its share of a scale.
    stored_bits: float
    # Of what it is multiplied by.
    activation_bits: int

    def bytes_of(self, parameters: float) -> float:
        return parameters * self.stored_bits / 8


@dataclass(frozen=True)
class Widths:
    mixers: Width
    common_mlps: Width
    experts: Width
    embedding: Width

    def layer_bytes(self, model: Architecture) -> float:
        """Of what every token is multiplied by."""
        return self.mixers.bytes_of(model.mixer_parameters) + self.common_mlps.bytes_of(model.common_mlp_parameters)

    def total_bytes(self, model: Architecture, dp_size: int = 1) -> float:
        """Data-parallel ranks share only the experts."""
        own_bytes = self.layer_bytes(model) + self.embedding.bytes_of(model.embedding_parameters)
        return dp_size * own_bytes + self.experts.bytes_of(model.expert_parameters)


def widths_of(model: Architecture, config: dict[str, Any], types: DataTypes, model_path: str) -> Widths:
    dtype_bits = 8 * types.precision.activations
    wide = Width(dtype_bits, dtype_bits)
    found = _quantization(model, quantization_of(config), types.quantization, model_path)
    if found is None or found.bits == 16:
        return Widths(mixers=wide, common_mlps=wide, experts=wide, embedding=wide)
    require(
        found.bits in (4, 8),
        f"{model_path} is quantised by {found.quant_method}, and the cost model knows 16-, 8- and 4-bit weights",
    )
    narrow = _width(found.bits or 0, found)
    return Widths(
        mixers=wide if found.has_wide_mixers else narrow,
        common_mlps=wide if found.has_wide_common_mlps else narrow,
        experts=_width(found.expert_bits, found) if found.expert_bits else narrow,
        embedding=wide,
    )


def _quantization(
    model: Architecture, declared: Quantization | None, flag: str | None, model_path: str
) -> Quantization | None:
    """A flag of another width than the checkpoint's stands for the same model's checkpoint in that width."""
    if flag is None:
        return declared
    bits = weight_bits_of(flag)
    if declared and declared.bits != 16 and bits in (None, declared.bits, declared.expert_bits):
        return declared
    require(bits is not None, f"--quantization {flag} takes its width from the checkpoint, and {model_path} has none")
    # Such checkpoints of models with experts nearly all leave attention alone.
    has_wide_mixers = bits == 4 and bool(model.expert_parameters)
    return Quantization(
        quant_method=flag, bits=bits, activation_bits=activation_bits_of(flag), has_wide_mixers=has_wide_mixers
    )


def _width(bits: int, found: Quantization) -> Width:
    if bits == 8:
        return Width(8, max(8, found.activation_bits))
    is_nvfp4 = any(name in found.quant_method.lower() for name in ("nvfp4", "modelopt", "mixed"))
    scale_bits = _NVFP4_SCALE_BITS if is_nvfp4 else _USUAL_SCALE_BITS
    return Width(bits + scale_bits, found.activation_bits)
