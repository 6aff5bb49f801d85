"""One reference cache, and its slices on the ranks of any parallel layout.

Cells are placed by plain loops that share nothing with the planner, so the two check each other.
"""

import random
import zlib
from dataclasses import dataclass
from itertools import accumulate, product

import numpy as np

from warmturn.connector import Blocks, BlockTable, Heads, Layout, Shard, Strides
from warmturn.transfer.plan.planner import plan_copies

POISON = 0xEE


@dataclass(frozen=True)
class Tensor:
    name: str = "keys"
    layer: int = 0
    heads: int = 1
    cell_bytes: int = 4
    slot_tokens: int = 1
    window_tokens: int | None = None
    state_slots: int | None = None
    group: str = "attention"
    # Whole on every context-parallel rank, as a sparse indexer is.
    is_replicated: bool = False

    def cell(self, slot, head):
        """Never the poison."""
        generator = random.Random(zlib.crc32(f"{self.name} {self.layer} {slot} {head}".encode()))
        return [byte & 0x7F for byte in generator.randbytes(self.cell_bytes)]

    def slots(self, tokens):
        if not tokens or self.state_slots:
            return range(self.state_slots if tokens else 0)
        first = max(tokens.start, tokens.stop - self.window_tokens) if self.window_tokens else tokens.start
        return range(first // self.slot_tokens, (tokens.stop - 1) // self.slot_tokens + 1)


@dataclass(frozen=True)
class Parallel:
    tp: int = 1
    # Layers in each stage.
    stages: tuple = (99,)
    pcp: int = 1
    dcp: int = 1
    block_slots: int = 16
    kernels: int = 1
    is_token_major: bool = False
    padding_bytes: int = 0
    has_one_region: bool = False
    pages: int = 512

    def ranks(self, tensors):
        """In the order of stage, prefill context rank, tensor rank."""
        ends = list(accumulate(self.stages))
        places = product(zip([0, *ends], ends, strict=False), range(self.pcp), range(self.tp))
        return [
            Slice(self, [each for each in tensors if first <= each.layer < end], pcp_rank, tp_rank)
            for (first, end), pcp_rank, tp_rank in places
        ]


class Slice:
    """What one rank holds."""

    def __init__(self, parallel, tensors, pcp_rank, tp_rank):
        self.parallel, self.tensors = parallel, tensors
        self.cp_size, self.cp_rank = parallel.pcp * parallel.dcp, pcp_rank * parallel.dcp + tp_rank % parallel.dcp
        self._head_rank = tp_rank // parallel.dcp
        sizes, shards = [0], []
        for tensor in tensors:
            if sizes[-1] and not parallel.has_one_region:
                sizes.append(0)
            shards.append(shard := self._shard(tensor, len(sizes) - 1, sizes[-1] + parallel.padding_bytes))
            kernels = shard.blocks.slot_count // shard.strides.kernel_slots
            sizes[-1] = shard.offset_bytes + parallel.pages * kernels * shard.strides.kernel_bytes
        self.layout = Layout(tuple(size or 1 for size in sizes), tuple(shards))

    def poisoned(self):
        return [np.full(size, POISON, np.uint8) for size in self.layout.region_bytes]

    def filled(self, tables, tokens):
        """Poison everywhere but in this rank's cells of these tokens."""
        regions = self.poisoned()
        for tensor, shard in zip(self.tensors, self.layout.shards, strict=True):
            table, strides = tables[tensor.group], shard.strides
            for slot in tensor.slots(tokens):
                if (kernel := self._kernel(tensor, table, slot, tokens.stop)) is not None:
                    start = shard.offset_bytes + kernel * strides.kernel_bytes
                    start += slot % strides.kernel_slots * strides.slot_bytes
                    for index, head in enumerate(shard.heads.owned):
                        at = start + index * strides.head_bytes
                        regions[shard.region][at : at + tensor.cell_bytes] = tensor.cell(slot, head)
        return regions

    def _kernel(self, tensor, table, slot, end_token):
        parallel, size = self.parallel, self.cp_size
        if tensor.state_slots:
            return int(table.pages[0]) if (end_token - 1) // parallel.block_slots % size == self.cp_rank else None
        block, within = divmod(slot, parallel.block_slots)
        if block % size != self.cp_rank and not tensor.is_replicated:
            return None
        page = int(table.pages[block // size - table.first_entry])
        page = page * size + block % size if tensor.is_replicated else page
        return page * parallel.kernels + within // (parallel.block_slots // parallel.kernels)

    def _shard(self, tensor, region, offset_bytes):
        parallel, padding = self.parallel, self.parallel.padding_bytes
        heads = Heads.of_rank(tensor.heads, parallel.tp // parallel.dcp, self._head_rank)
        slots = tensor.state_slots or parallel.block_slots * (self.cp_size if tensor.is_replicated else 1)
        blocks = Blocks(
            tokens=parallel.block_slots if tensor.state_slots else slots * tensor.slot_tokens,
            slots=slots,
            group=tensor.group,
            window_tokens=tensor.window_tokens,
            state_slots=tensor.state_slots,
            **({} if tensor.is_replicated else {"cp_size": self.cp_size, "cp_rank": self.cp_rank}),
        )
        kernel_slots = tensor.state_slots or parallel.block_slots // parallel.kernels
        if parallel.is_token_major:
            head_bytes, slot_bytes = tensor.cell_bytes, heads.count * tensor.cell_bytes + padding
        else:
            head_bytes, slot_bytes = kernel_slots * tensor.cell_bytes + padding, tensor.cell_bytes
        kernel_bytes = max(heads.count * head_bytes, kernel_slots * slot_bytes) + padding
        return Shard(
            name=f"layers.{tensor.layer}.{tensor.name}",
            encoding="bytes",
            cell_bytes=tensor.cell_bytes,
            heads=heads,
            blocks=blocks,
            strides=Strides(
                kernel_slots=kernel_slots, kernel_bytes=kernel_bytes, head_bytes=head_bytes, slot_bytes=slot_bytes
            ),
            region=region,
            offset_bytes=offset_bytes,
        )


def recurrent_layer(layer, heads=8):
    """A gated delta net's state. The three parts of its convolution are sharded apart."""
    parts = {"conv.q": (heads // 2, 6, 3), "conv.k": (heads // 2, 6, 3), "conv.v": (heads, 4, 3), "ssm": (heads, 24, 1)}
    return [
        Tensor(name, layer, count, cell_bytes, state_slots=rows, group="state")
        for name, (count, cell_bytes, rows) in parts.items()
    ]


def scattered_tables(tensors, parallel, end_token, seed):
    generator = np.random.default_rng(seed)
    return {
        group: BlockTable(generator.permutation(parallel.pages), position=end_token)
        for group in sorted({tensor.group for tensor in tensors})
    }


def plan_for(target, sources, source_tables, target_tables, tokens, replica=0):
    layouts = [source.layout for source in sources]
    return plan_copies(layouts, source_tables, target.layout, target_tables, tokens, replica)


def copies_of(plan, max_count=2**20, max_bytes=2**40):
    """Each as source rank, source region, source offset, target region, target offset and length."""
    return [
        (rank, copies.source.region, start, copies.target.region, end, length)
        for rank, each in plan.items()
        for copies in each
        for batch in copies.descriptors(max_count, max_bytes)
        for start, end, length in zip(*(column.tolist() for column in batch), strict=True)
    ]


def assert_same_bytes(found, expected):
    for here, there in zip(found, expected, strict=True):
        np.testing.assert_array_equal(here, there)
