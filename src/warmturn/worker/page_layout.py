"""How the built-in worker lays out its pages."""

from collections.abc import Iterator
from dataclasses import dataclass

from warmturn.wire.layouts import Blocks, Heads, Layout, Shard, Strides

STATE = "state"

ELEMENT_BYTES = {"float32": 4, "bfloat16": 2, "float16": 2}


@dataclass(frozen=True)
class PageLayout:
    """A page is one block of all attention layers, as `[kv_heads, layers, K and V, block_tokens, head_dim]`.

    Or it is any part of a recurrent state's bytes.
    """

    kv_heads: int
    layers: int
    block_tokens: int
    head_dim: int
    dtype: str
    state_bytes: int = 0

    @property
    def element_bytes(self) -> int:
        return ELEMENT_BYTES[self.dtype]

    @property
    def bytes_per_token(self) -> int:
        return self.kv_heads * self.layers * 2 * self.head_dim * self.element_bytes

    @property
    def page_bytes(self) -> int:
        return self.bytes_per_token * self.block_tokens

    @property
    def state_pages(self) -> int:
        return -(-self.state_bytes // self.page_bytes)

    def of_pool(self, page_count: int) -> Layout:
        """As the connector describes it."""
        cell_bytes = self.head_dim * self.element_bytes
        strides = Strides(
            kernel_slots=self.block_tokens,
            kernel_bytes=self.page_bytes,
            head_bytes=self.page_bytes // self.kv_heads,
            slot_bytes=cell_bytes,
        )
        names = [f"layers.{layer}.{part}" for layer in range(self.layers) for part in ("keys", "values")]
        shards = (
            Shard(
                name=name,
                encoding=self.dtype,
                cell_bytes=cell_bytes,
                heads=Heads.of_rank(self.kv_heads),
                blocks=Blocks(tokens=self.block_tokens),
                strides=strides,
                offset_bytes=index * self.block_tokens * cell_bytes,
            )
            for index, name in enumerate(names)
        )
        return Layout((page_count * self.page_bytes,), (*shards, *self._state_shards()))

    def _state_shards(self) -> Iterator[Shard]:
        if self.state_pages:
            yield Shard(
                name=STATE,
                encoding=f"pages of {self.dtype}",
                cell_bytes=self.page_bytes,
                heads=Heads.of_rank(1),
                blocks=Blocks(tokens=self.block_tokens, slots=1, group=STATE, state_slots=self.state_pages),
                strides=Strides(kernel_slots=1, kernel_bytes=self.page_bytes, head_bytes=0, slot_bytes=0),
            )
