"""Matrix products by oneDNN. PyTorch's default library takes up to 2.5 times as long on AMD's processors."""

import os
import platform

import torch
from torch import Tensor

# oneDNN and PyTorch each keep the kernels of the last 1,024 shapes, which is over 600 MB, since attention's shapes
# seldom recur. These many still cover one step, whose layers all have the same shapes.
_KEPT_KERNELS = 128
for _variable in ("ONEDNN_PRIMITIVE_CACHE_CAPACITY", "LRU_CACHE_CAPACITY"):
    os.environ.setdefault(_variable, str(_KEPT_KERNELS))


def has_bfloat16_instructions() -> bool:
    return bool(torch.cpu._is_avx512_bf16_supported())


def has_onednn(dtype: torch.dtype) -> bool:
    is_fast = dtype == torch.float32 or (dtype == torch.bfloat16 and has_bfloat16_instructions())
    return is_fast and platform.machine() == "x86_64" and bool(torch.backends.mkldnn.is_available())


def packed(weight: Tensor) -> Tensor:
    """With weights already in oneDNN's own order, small batches run about twice as fast."""
    reordered: Tensor = torch.ops.mkldnn._reorder_linear_weight(weight)
    return reordered


def multiply(hidden: Tensor, weight: Tensor, bias: Tensor | None = None) -> Tensor:
    """As `functional.linear`."""
    product: Tensor = torch.ops.mkldnn._linear_pointwise.default(hidden, weight, bias, "none", [], "")
    return product
