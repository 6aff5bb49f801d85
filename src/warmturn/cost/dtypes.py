"""The data types that a worker runs in, as its flags name them and as the cost model counts them."""

from dataclasses import dataclass
from typing import Literal

from msgspec import Struct

Dtype = Literal["auto", "bfloat16", "float16", "float32"]

# The values of `--quantization`, by the width of the weights.
_8_BIT_METHODS = ("fp8", "modelopt_fp8", "mxfp8", "w8a8_fp8", "w8a8_int8", "fbgemm_fp8")
_4_BIT_METHODS = ("modelopt_fp4", "mxfp4", "awq", "awq_marlin", "w4afp8")
_ANY_WIDTH_METHODS = ("modelopt", "modelopt_mixed", "compressed-tensors", "quark", "gptq", "gptq_marlin", "moe_wna16")
QUANTIZATIONS = (*_8_BIT_METHODS, *_4_BIT_METHODS, *_ANY_WIDTH_METHODS)

_ELEMENT_BYTES = {
    "float32": 4,
    **dict.fromkeys(("bfloat16", "bf16", "float16"), 2),
    **dict.fromkeys(("fp8", "fp8_e4m3", "fp8_e5m2", "fp8_inc", "int8"), 1),
}


@dataclass(frozen=True)
class Precision:
    """The bytes of one element of each."""

    activations: int = 2
    weights: float = 2
    kv: int = 2

    def __str__(self) -> str:
        return f"{8 * self.weights:g}-bit weights and {8 * self.kv}-bit KV"


def element_bytes_of(dtype: str) -> int | None:
    """None for a type whose size we do not know, such as one that keeps a scale beside each token."""
    return _ELEMENT_BYTES.get(dtype)


def weight_bits_of(method: str) -> int | None:
    """Takes a value of `--quantization`. Returns None where the checkpoint decides the width."""
    if method in _ANY_WIDTH_METHODS:
        return None
    # A running server may report a method that is not listed here, which is taken for 8 bits.
    return 4 if method in _4_BIT_METHODS else 8


class DataTypes(Struct, frozen=True, kw_only=True, forbid_unknown_fields=True):
    """The values of the flags that start such a worker."""

    # `auto` stands for either 16-bit type.
    dtype: Dtype = "auto"
    # Only what the server does to the weights as it loads them. A quantised checkpoint needs no flag.
    quantization: str | None = None
    kv_cache_dtype: str = "auto"

    def __post_init__(self) -> None:
        if self.kv_cache_dtype != "auto" and not element_bytes_of(self.kv_cache_dtype):
            raise ValueError(f"the cost model knows 32-, 16- and 8-bit KV, not {self.kv_cache_dtype!r}")

    @property
    def precision(self) -> Precision:
        """What the flags alone imply. `weights.widths_of` also looks at the checkpoint."""
        activations = element_bytes_of(self.dtype) or 2
        weight_bits = weight_bits_of(self.quantization) if self.quantization else None
        return Precision(
            activations=activations,
            weights=weight_bits / 8 if weight_bits else activations,
            kv=element_bytes_of(self.kv_cache_dtype) or activations,
        )

    def __str__(self) -> str:
        dtype = "16-bit" if self.dtype == "auto" else self.dtype
        kv_dtype = dtype if self.kv_cache_dtype == "auto" else self.kv_cache_dtype
        return f"{self.quantization or dtype} weights and {kv_dtype} KV"


def types_of_kv_size(element_bytes: float) -> DataTypes:
    """What the size of a KV element implies, for a file that names no types."""
    if element_bytes == 1:
        return DataTypes(kv_cache_dtype="fp8")
    if element_bytes == 4:
        return DataTypes(dtype="float32")
    return DataTypes()
