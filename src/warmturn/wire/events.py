"""KV events as vLLM, SGLang and the built-in worker publish them: `[topic, sequence, batch]` over ZeroMQ.

Token ids are left undecoded, so prompts stay out of the reader's memory.
"""

from msgspec import Struct

END_OF_REPLAY = (-1).to_bytes(8, "big", signed=True)


class KvEvent(Struct, frozen=True):
    # `BlockStored`, `BlockRemoved` or `AllBlocksCleared`.
    type: str
    block_hashes: list[int | bytes] = []
    parent_block_hash: int | bytes | None = None
    block_size: int = 0
    medium: str | None = None
    group_idx: int | None = None
    session_id: str | None = None


class KvEventBatch(Struct, frozen=True, array_like=True):
    sent_unix: float
    events: list[KvEvent]
