"""The KV transfer protocol. One connection carries one pull, as length-prefixed MessagePack:

    reader                         source
    Ask     keys              ->
                              <-   Offer    leased pages (or a Refusal)
    Read    byte ranges       ->            only over TCP; the raw bytes come back
    Done                      ->
                              <-   Receipt  whether the lease held throughout

The bytes count only with a good receipt. A closed connection ends the lease.

A reader that has mapped a source's pool also keeps a connection open with one Watch, to see the source go.
"""

from typing import TypeAlias

from msgspec import Struct

from warmturn.wire.kv import Name, SessionTurn

PROTOCOL_VERSION = 1
# A block's key in NumPy's terms: 128 opaque bits.
KEY_DTYPE = "V16"


class PageLayout(Struct, frozen=True):
    """A page is one block of all layers, as `[kv_heads, layers, K and V, block_tokens, head_dim]`."""

    kv_heads: int
    layers: int
    block_tokens: int
    head_dim: int
    element_bytes: int

    @property
    def bytes_per_token(self) -> int:
        return self.kv_heads * self.layers * 2 * self.head_dim * self.element_bytes

    @property
    def page_bytes(self) -> int:
        return self.bytes_per_token * self.block_tokens


class SharedMemoryHandle(Struct, frozen=True, tag="shm"):
    pid: int
    descriptor: int


class CudaIpcHandle(Struct, frozen=True, tag="cuda-ipc"):
    handle: bytes
    # The handle names a whole allocation, of which the pool may be a part.
    offset_bytes: int


class ModelledHandle(Struct, frozen=True, tag="modelled"):
    """A timed worker's pool, which has pages but no bytes."""


PoolHandle: TypeAlias = SharedMemoryHandle | CudaIpcHandle | ModelledHandle


class Ask(Struct, frozen=True, tag=True):
    version: int
    fingerprint: bytes
    # From the first block of the prompt, whatever the reader already has.
    keys: bytes
    first_block: int
    # The hold that this pull takes over.
    hold_id: Name | None = None


class Offer(Struct, frozen=True, tag=True):
    # New at every start, so a restarted source is never read through an old mapping.
    engine_id: str
    layout: PageLayout
    page_count: int
    handle: PoolHandle | None
    # Little-endian int32 ids, from `first_block` to the end of the match.
    pages: bytes


class Refusal(Struct, frozen=True, tag=True):
    reason: str


class Read(Struct, frozen=True, tag=True):
    # Little-endian int64 arrays.
    offsets: bytes
    lengths: bytes


class Done(Struct, frozen=True, tag=True):
    drop: SessionTurn | None = None


class Receipt(Struct, frozen=True, tag=True):
    lease_held: bool


class Watch(Struct, frozen=True, tag=True):
    pass


Message: TypeAlias = Ask | Offer | Refusal | Read | Done | Receipt | Watch
