"""Which part of a KV cache a rank owns, and where in its memory that lies.

A cache is a set of named tensors, each an array of cells by slot and head. A slot is a token, several tokens of a
compressed cache, or a row of a recurrent state. `Heads` and `Blocks` say which cells a rank owns, and `Strides` where.
"""

from msgspec import Struct

_MAX_COUNT = 2**24
_MAX_BYTES = 2**48
# Times any count, it still fits 64 bits.
_MAX_CELL_STRIDE_BYTES = 2**37
_MAX_CP_SIZE = 1024


def _require_within(least: int, most: int, **values: int | None) -> None:
    for name, value in values.items():
        if value is not None and not least <= value <= most:
            raise ValueError(f"{name} must be from {least} to {most}, not {value}")


# The block table of a model that has only one.
ATTENTION = "attention"


class Heads(Struct, frozen=True, array_like=True):
    """A range of the model's heads, or of any other axis that tensor parallelism splits."""

    total: int
    first: int
    count: int

    def __post_init__(self) -> None:
        _require_within(1, _MAX_COUNT, total=self.total, count=self.count)
        _require_within(0, self.total - self.count, first=self.first)

    @classmethod
    def of_rank(cls, total: int, tp_size: int = 1, tp_rank: int = 0) -> "Heads":
        """With more ranks than heads, neighbours are replicas. An MLA latent is one head."""
        if total % tp_size and tp_size % total:
            raise ValueError(f"{total} heads cannot be split among {tp_size} ranks")
        return cls(total, tp_rank * total // tp_size, max(1, total // tp_size))

    @property
    def owned(self) -> range:
        return range(self.first, self.first + self.count)


class Blocks(Struct, frozen=True, kw_only=True, omit_defaults=True):
    """How slots fall into the entries of a block table."""

    tokens: int
    # Fewer than its tokens where the cache is compressed, or where a block cannot be cut. 0 means one for each token.
    slots: int = 0
    # The table's name.
    group: str = ATTENTION
    # Block b is on rank `b % cp_size`, in entry `b // cp_size`.
    cp_size: int = 1
    cp_rank: int = 0
    # Only so many of the last tokens are needed.
    window_tokens: int | None = None
    # Only the tokens since the last multiple of this are needed.
    chunk_tokens: int | None = None
    # A recurrent state has this many slots whatever its position, and is on the rank that has the last block.
    state_slots: int | None = None

    def __post_init__(self) -> None:
        _require_within(1, _MAX_COUNT, tokens=self.tokens, slots=self.slot_count, state_slots=self.state_slots)
        _require_within(1, _MAX_BYTES, window_tokens=self.window_tokens, chunk_tokens=self.chunk_tokens)
        _require_within(1, _MAX_CP_SIZE, cp_size=self.cp_size)
        _require_within(0, self.cp_size - 1, cp_rank=self.cp_rank)
        if not self.state_slots and self.tokens % self.slot_count:
            raise ValueError(f"a block of {self.tokens} tokens cannot have {self.slots} slots")

    @property
    def slot_count(self) -> int:
        return self.slots or self.tokens

    @property
    def slot_tokens(self) -> int | None:
        return None if self.state_slots else self.tokens // self.slot_count

    @property
    def are_all_needed(self) -> bool:
        return not (self.window_tokens or self.chunk_tokens or self.state_slots)

    def first_needed_token(self, end_token: int) -> int:
        """To go on from `end_token`."""
        if self.chunk_tokens:
            return end_token - end_token % self.chunk_tokens
        return max(0, end_token - self.window_tokens) if self.window_tokens else 0


class Strides(Struct, frozen=True, kw_only=True, array_like=True):
    """Block b of s kernel blocks is kernel blocks `b * s` to `b * s + s - 1`. Gaps between cells are not touched."""

    kernel_slots: int
    kernel_bytes: int
    head_bytes: int
    slot_bytes: int

    def __post_init__(self) -> None:
        _require_within(1, _MAX_COUNT, kernel_slots=self.kernel_slots)
        _require_within(1, _MAX_BYTES, kernel_bytes=self.kernel_bytes)
        _require_within(0, _MAX_CELL_STRIDE_BYTES, head_bytes=self.head_bytes, slot_bytes=self.slot_bytes)


class Shard(Struct, frozen=True, kw_only=True, omit_defaults=True):
    """One rank's part of one tensor."""

    # The same on every rank of every worker, such as `layers.3.keys`.
    name: str
    # The data type and any device format. Nothing is converted, so both sides must say the same.
    encoding: str
    cell_bytes: int
    heads: Heads
    blocks: Blocks
    strides: Strides
    region: int = 0
    offset_bytes: int = 0

    def __post_init__(self) -> None:
        _require_within(1, _MAX_BYTES, cell_bytes=self.cell_bytes)
        _require_within(0, _MAX_BYTES, offset_bytes=self.offset_bytes)
        if self.blocks.slot_count % self.strides.kernel_slots:
            raise ValueError(f"{self.name}: a block is not a whole number of kernel blocks")


class Layout(Struct, frozen=True, cache_hash=True):
    """All that one rank holds. A region is one allocation."""

    region_bytes: tuple[int, ...]
    shards: tuple[Shard, ...]

    def __post_init__(self) -> None:
        for size in self.region_bytes:
            _require_within(1, _MAX_BYTES, region_bytes=size)
        for shard in self.shards:
            _require_within(0, len(self.region_bytes) - 1, region=shard.region)
        if len({shard.name for shard in self.shards}) < len(self.shards):
            raise ValueError("two shards have the same name")
