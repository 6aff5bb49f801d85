"""The forward pass on a CPU, in plain PyTorch."""

from collections.abc import Sequence
from functools import partial

import numpy as np
import torch
from torch import Tensor
from torch.nn import functional

from warmturn.worker.model.cpu_attention import attention_calls, slabs_of
from warmturn.worker.model.cpu_states import BatchStates
from warmturn.worker.model.decoder import Decoder
from warmturn.worker.model.layers import Attention, Experts, GatedDelta, Linear
from warmturn.worker.model.onednn import has_onednn, multiply, packed
from warmturn.worker.page_layout import PageLayout
from warmturn.worker.runner import Work


class CpuOperations:
    def linear(self, weight: Tensor, bias: Tensor | None) -> Linear:
        if has_onednn(weight.dtype):
            return partial(multiply, weight=packed(weight), bias=bias)
        return partial(functional.linear, weight=weight, bias=bias)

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
        context = _CpuContext(self._decoder, self._pool, self._layout, batch)
        logits = self._decoder.logits(token_ids, last_rows, context)
        context.states.put_back()
        return logits


class _CpuContext:
    """One batch's attention and states."""

    def __init__(self, decoder: Decoder, pool: Tensor, layout: PageLayout, batch: Sequence[Work]) -> None:
        self._decoder = decoder
        self._layout = layout
        self._slabs = pool.view(-1, layout.block_tokens * layout.head_dim)
        self._calls = list(attention_calls(batch, layout, pool.dtype))
        spans = [np.arange(work.first_position, work.end_position) for work in batch]
        positions = torch.from_numpy(np.concatenate(spans))
        own_pages = [work.pages[span // layout.block_tokens] for work, span in zip(batch, spans, strict=True)]
        slabs = slabs_of(torch.from_numpy(np.concatenate(own_pages)).long(), layout)
        # In the order of `qkv`: by token, its keys' heads and then its values'.
        self._slots = (slabs * layout.block_tokens + positions % layout.block_tokens).permute(2, 0, 1).flatten()
        # Pairs that RoPE leaves alone turn by an angle of zero.
        unturned = (0, layout.head_dim // 2 - decoder.cos.shape[1])
        cos = functional.pad(decoder.cos[positions, None], unturned, value=1)
        sin = functional.pad(decoder.sin[positions, None], unturned)
        self._cos = torch.cat([cos, cos], -1)
        self._sin = torch.cat([-sin, sin], -1)
        pages = pool.view(-1, layout.page_bytes // layout.element_bytes)
        self.states = BatchStates(decoder.shape, decoder.epsilon, pages, batch if layout.state_bytes else ())

    def recur(self, layer: GatedDelta, projected: Tensor) -> Tensor:
        return self.states.recur(layer, projected)

    def attend(self, layer: Attention, qkv: Tensor) -> Tensor:
        layout = self._layout
        query_heads = self._decoder.shape.num_attention_heads
        heads = qkv.view(len(qkv), -1, layout.head_dim)
        self._norm(heads[:, :query_heads], layer.query_norm)
        self._norm(heads[:, query_heads : -layout.kv_heads], layer.key_norm)
        rotated = heads[:, : -layout.kv_heads]
        swapped = rotated.roll(layout.head_dim // 2, dims=-1)
        rotated.mul_(self._cos).addcmul_(swapped, self._sin)
        # Slabs and slots are numbered for layer 0, so the view starts at this layer's.
        slabs = self._slabs[2 * layer.index :]
        slabs.view(-1, layout.head_dim).index_copy_(0, self._slots, heads[:, query_heads:].flatten(0, 1))
        queries = heads[:, :query_heads]
        attended = torch.empty_like(queries)
        for call in self._calls:
            attended[call.rows] = call.attend(queries[call.rows], slabs)
        return attended.flatten(1)

    def _norm(self, heads: Tensor, weight: Tensor | None) -> None:
        if weight is not None:
            heads.copy_(functional.rms_norm(heads, weight.shape, weight, self._decoder.epsilon))
