"""How the built-in worker lays out its pages."""

from dataclasses import dataclass

from warmturn.wire.layouts import Blocks, Heads, Layout, Shard, Strides

ATTENTION = "attention"

_ELEMENT_BYTES = {"float32": 4, "bfloat16": 2, "float16": 2}


@dataclass(frozen=True)
class PageLayout:
    """A page is one block of all layers, as `[kv_heads, layers, K and V, block_tokens, head_dim]`."""

    kv_heads: int
    layers: int
    block_tokens: int
    head_dim: int
    dtype: str

    @property
    def element_bytes(self) -> int:
        return _ELEMENT_BYTES[self.dtype]

    @property
    def bytes_per_token(self) -> int:
        return self.kv_heads * self.layers * 2 * self.head_dim * self.element_bytes

    @property
    def page_bytes(self) -> int:
        return self.bytes_per_token * self.block_tokens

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
                blocks=Blocks(tokens=self.block_tokens, group=ATTENTION),
                strides=strides,
                offset_bytes=index * self.block_tokens * cell_bytes,
            )
            for index, name in enumerate(names)
        )
        return Layout((page_count * self.page_bytes,), tuple(shards))
