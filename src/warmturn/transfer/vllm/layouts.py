"""vLLM's KV tensors as a layout. Each is `[kernel blocks, heads, slots, content]`, with strides of its own."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

import torch
from msgspec.structs import replace

from warmturn.common.errors import require
from warmturn.transfer.transports.base import Memory
from warmturn.transfer.transports.host import HostMemory
from warmturn.wire.layouts import Blocks, Heads, Layout, Shard, Strides


@dataclass(frozen=True)
class LayerCache:
    name: str
    tensor: torch.Tensor
    # vLLM's description of it, and the attention backend that writes it.
    spec: Any
    group: Blocks
    is_plain_attention: bool
    backend: str
    # The model's KV heads over all ranks, if this layer is sure to have as many.
    model_heads: int | None


def memory_of(layers: Sequence[LayerCache], block_count: int, tp_size: int, tp_rank: int) -> Memory:
    regions: dict[int, torch.Tensor] = {}
    shards = []
    for layer in layers:
        storage = layer.tensor.untyped_storage()
        regions.setdefault(storage.data_ptr(), layer.tensor.new_empty(0, dtype=torch.uint8).set_(storage))
        shards.append(_shard(layer, block_count, tp_size, tp_rank, list(regions).index(storage.data_ptr())))
    tensors = list(regions.values())
    layout = Layout(tuple(len(tensor) for tensor in tensors), tuple(shards))
    if tensors[0].is_cpu:
        return HostMemory(layout, [tensor.numpy() for tensor in tensors])
    require(tensors[0].is_cuda, f"our plug-in moves KV on a CPU or a CUDA GPU, not on {tensors[0].device.type}")
    # It imports Triton, which a CPU build lacks.
    from warmturn.transfer.device.memory import DeviceMemory

    return DeviceMemory(layout, tensors)


def _shard(layer: LayerCache, block_count: int, tp_size: int, tp_rank: int, region: int) -> Shard:
    tensor = layer.tensor
    spec = layer.spec
    require(
        tensor.dim() == 4 and tensor.stride(3) == 1 and len(tensor) % block_count == 0,
        f"our plug-in does not know the KV layout of {layer.name}: {tuple(tensor.shape)}",
    )
    kernel_count, head_count, slot_count, width = tensor.shape
    kernel_bytes, head_bytes, slot_bytes, _ = (stride * tensor.element_size() for stride in tensor.stride())
    cell_bytes = width * tensor.element_size()
    encoding = f"{tensor.dtype} by {layer.backend} on {tensor.device.type}"
    if slot_bytes == cell_bytes:
        # Backends order such a slab as they like, whatever its shape says. So it moves whole, as one slot.
        cell_bytes *= slot_count
        slot_count = 1
        slot_bytes = 0
    else:
        encoding += ", token by token"
    if shapes := getattr(spec, "shapes", None):
        # The tensor of a recurrent state is bytes, and says nothing of what lies where.
        encoding += f", as {shapes} of {spec.dtypes}"
    if total_heads := _total_heads(layer, tp_size):
        heads = Heads.of_rank(total_heads, tp_size, tp_rank)
    else:
        # Only the same rank of a worker of the same size has these bytes.
        heads = Heads.of_rank(head_count * tp_size, tp_size, tp_rank)
        encoding += f", packed for TP {tp_size}"
    return Shard(
        name=layer.name,
        encoding=encoding,
        cell_bytes=cell_bytes,
        heads=heads,
        blocks=replace(layer.group, slots=kernel_count // block_count * slot_count),
        strides=Strides(
            kernel_slots=slot_count, kernel_bytes=kernel_bytes, head_bytes=head_bytes, slot_bytes=slot_bytes
        ),
        region=region,
        offset_bytes=int(tensor.storage_offset()) * tensor.element_size(),
    )


def _total_heads(layer: LayerCache, tp_size: int) -> int | None:
    """None unless the second axis is surely the model's heads, each of which holds all that belongs to it."""
    spec = layer.spec
    own_heads = layer.tensor.shape[1]
    if not layer.is_plain_attention or spec.num_head_slots is not None:
        return None
    if spec.kv_quant_mode.name not in ("NONE", "FP8_PER_TENSOR"):
        return None
    if spec.max_tp_shards or own_heads > 1 or tp_size == 1:
        return own_heads * min(tp_size, int(spec.max_tp_shards or tp_size))
    # A rank's only head may be a replica.
    return layer.model_heads if layer.model_heads and layer.model_heads <= tp_size else None
