"""The forward pass on a CPU, in plain PyTorch."""

import platform
from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np
import torch
from torch import Tensor
from torch.nn import functional

from warmturn.worker.model.cpu_states import BatchStates
from warmturn.worker.model.decoder import Decoder
from warmturn.worker.model.layers import Attention, Experts, GatedDelta, Linear
from warmturn.worker.page_layout import PageLayout
from warmturn.worker.runner import Work


def has_bfloat16_instructions() -> bool:
    return bool(torch.cpu._is_avx512_bf16_supported())


class CpuOperations:
    def linear(self, weight: Tensor, bias: Tensor | None) -> Linear:
        packable = weight.dtype == torch.float32 or (weight.dtype == torch.bfloat16 and has_bfloat16_instructions())
        if not (packable and platform.machine() == "x86_64" and torch.backends.mkldnn.is_available()):
            return lambda hidden: functional.linear(hidden, weight, bias)
        # With weights already in oneDNN's own order, small batches run about twice as fast.
        packed = torch.ops.mkldnn._reorder_linear_weight(weight)
        return lambda hidden: torch.ops.mkldnn._linear_pointwise(hidden, packed, bias, "none", [], "")

    def add_and_norm(self, residual: Tensor, update: Tensor, weight: Tensor, epsilon: float) -> Tensor:
        return functional.rms_norm(residual.add_(update), weight.shape, weight, epsilon)

    def gate(self, gate_and_up: Tensor) -> Tensor:
        gate, up = gate_and_up.chunk(2, dim=-1)
        return functional.silu(gate).mul_(up)

    def mix_experts(self, experts: Experts, hidden: Tensor, chosen: Tensor, shares: Tensor) -> Tensor:
        mixed = torch.zeros_like(hidden, dtype=torch.float32)
        for expert in chosen.unique().tolist():
            tokens, places = torch.where(chosen == expert)
            inner = self.gate(functional.linear(hidden[tokens], experts.gate_and_up[expert]))
            mixed.index_add_(0, tokens, functional.linear(inner, experts.down[expert]) * shares[tokens, places, None])
        return mixed.to(hidden.dtype)


class CpuForward:
    def __init__(self, decoder: Decoder, pool: Tensor, layout: PageLayout) -> None:
        self._decoder = decoder
        self._pool = pool
        self._layout = layout

    def __call__(self, batch: Sequence[Work]) -> Tensor:
        token_ids = torch.from_numpy(np.concatenate([work.token_ids for work in batch]))
        last_rows = torch.tensor([len(work.token_ids) for work in batch]).cumsum(0) - 1
        context = _Context(self._decoder, self._pool, self._layout, batch)
        logits = self._decoder.logits(token_ids, last_rows, context)
        context.states.put_back()
        return logits


@dataclass(frozen=True)
class _Sequence:
    rows: slice
    length: int
    # The slabs of layer 0 that hold its context, as [K and V, kv_heads, blocks], flattened.
    slabs: Tensor
    mask: Tensor | None


class _Context:
    """One batch's attention and states. A slab is the K or the V of one head, layer and page."""

    def __init__(self, decoder: Decoder, pool: Tensor, layout: PageLayout, batch: Sequence[Work]) -> None:
        self._decoder = decoder
        self._layout = layout
        self._slabs = pool.view(-1, layout.block_tokens * layout.head_dim)
        within_page = torch.arange(2)[:, None, None] + torch.arange(layout.kv_heads)[:, None] * layout.layers * 2
        self._sequences = []
        positions, slots, first_row = [], [], 0
        for work in batch:
            pages = torch.from_numpy(work.pages[: -(-work.end_position // layout.block_tokens)]).long()
            slabs = within_page + pages * (layout.kv_heads * layout.layers * 2)
            new = torch.arange(work.first_position, work.end_position)
            positions.append(new)
            slots.append(slabs[:, :, new // layout.block_tokens] * layout.block_tokens + new % layout.block_tokens)
            rows = slice(first_row, first_row + len(new))
            self._sequences.append(_Sequence(rows, work.end_position, slabs.flatten(), _causal_mask(work, pool.dtype)))
            first_row = rows.stop
        self._slots = torch.cat(slots, dim=2).permute(2, 0, 1).flatten()
        unturned = (0, layout.head_dim // 2 - decoder.cos.shape[1])
        cos = functional.pad(decoder.cos[torch.cat(positions), None], unturned, value=1)
        sin = functional.pad(decoder.sin[torch.cat(positions), None], unturned)
        self._cos, self._sin = torch.cat([cos, cos], -1), torch.cat([-sin, sin], -1)
        pages = pool.view(-1, layout.page_bytes // layout.element_bytes)
        self.states = BatchStates(decoder.shape, decoder.epsilon, pages, batch if layout.state_bytes else ())

    def recur(self, layer: GatedDelta, projected: Tensor) -> Tensor:
        return self.states.recur(layer, projected)

    def attend(self, layer: Attention, qkv: Tensor) -> Tensor:
        layout, query_heads = self._layout, self._decoder.shape.num_attention_heads
        heads = qkv.view(len(qkv), -1, layout.head_dim)
        self._norm(heads[:, :query_heads], layer.query_norm)
        self._norm(heads[:, query_heads : -layout.kv_heads], layer.key_norm)
        rotated = heads[:, : -layout.kv_heads]
        swapped = rotated.roll(layout.head_dim // 2, dims=-1)
        rotated.mul_(self._cos).addcmul_(swapped, self._sin)
        slabs = self._slabs[2 * layer.index :]
        slabs.view(-1, layout.head_dim).index_copy_(0, self._slots, heads[:, query_heads:].flatten(0, 1))
        return torch.cat([self._attend(heads[each.rows, :query_heads], slabs, each) for each in self._sequences])

    def _norm(self, heads: Tensor, weight: Tensor | None) -> None:
        if weight is not None:
            heads.copy_(functional.rms_norm(heads, weight.shape, weight, self._decoder.epsilon))

    def _attend(self, queries: Tensor, slabs: Tensor, sequence: _Sequence) -> Tensor:
        kv_heads, head_dim = self._layout.kv_heads, self._layout.head_dim
        context = slabs.index_select(0, sequence.slabs).view(2, 1, kv_heads, -1, head_dim)
        keys, values = context[:, :, :, : sequence.length]
        if len(queries) == 1:
            # A group's query heads act as rows of one head, so that its keys are read once.
            grouped = queries.view(1, kv_heads, -1, head_dim)
            return functional.scaled_dot_product_attention(grouped, keys, values).reshape(1, -1)
        attended = functional.scaled_dot_product_attention(
            queries.transpose(0, 1)[None],
            keys,
            values,
            sequence.mask,
            is_causal=sequence.mask is None,
            enable_gqa=True,
        )
        return attended[0].transpose(0, 1).flatten(1)


def _causal_mask(work: Work, dtype: torch.dtype) -> Tensor | None:
    """PyTorch's own causal option counts from the first key, which is right only with nothing cached."""
    if len(work.token_ids) == 1 or work.first_position == 0:
        return None
    return torch.full((len(work.token_ids), work.end_position), -torch.inf, dtype=dtype).triu_(work.first_position + 1)
