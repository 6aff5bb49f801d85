"""Naming blocks by content: a chain of 128-bit hashes over the weights' fingerprint, a salt and the tokens."""

from collections import OrderedDict

import numpy as np
import xxhash

from warmturn.common.chains import KeyChain
from warmturn.worker.runner import TokenIds

# 128 opaque bits, in NumPy's terms.
KEY_DTYPE = "V16"
NO_KEYS: KeyChain = np.empty(0, KEY_DTYPE)

_MAX_REMEMBERED_TOKENS = 2**24
_MAX_REMEMBERED_SESSIONS = 4096


class BlockHasher:
    """Remembers each session's last chain, so that a turn costs hashing only for what is new in it."""

    def __init__(self, fingerprint: bytes, block_tokens: int) -> None:
        self._fingerprint = fingerprint
        self._block_tokens = block_tokens
        self._last_chains: OrderedDict[tuple[str, str], tuple[TokenIds, KeyChain]] = OrderedDict()
        self._remembered_tokens = 0

    def chain(self, token_ids: TokenIds, salt: str, session_id: str | None) -> KeyChain:
        last = self._last_chains.get((session_id, salt)) if session_id else None
        if last is None:
            return self.extend(NO_KEYS, token_ids, salt)
        last_ids, last_keys = last
        compared = min(len(last_ids), len(token_ids))
        differences = np.flatnonzero(last_ids[:compared] != token_ids[:compared])
        same_tokens = int(differences[0]) if len(differences) else compared
        return self.extend(last_keys[: same_tokens // self._block_tokens], token_ids, salt)

    def extend(self, keys: KeyChain, token_ids: TokenIds, salt: str) -> KeyChain:
        """Add the keys of the full blocks of `token_ids` that `keys` does not cover yet."""
        first = len(keys)
        end = len(token_ids) // self._block_tokens
        if first == end:
            return keys
        key = keys[-1].item() if first else xxhash.xxh3_128_digest(self._fingerprint + salt.encode())
        content = token_ids[first * self._block_tokens : end * self._block_tokens].astype("<i4").tobytes()
        block_bytes = 4 * self._block_tokens
        added = bytearray()
        for start in range(0, len(content), block_bytes):
            key = xxhash.xxh3_128_digest(key + content[start : start + block_bytes])
            added += key
        return np.concatenate([keys, np.frombuffer(added, KEY_DTYPE)])

    def remember(self, token_ids: TokenIds, keys: KeyChain, salt: str, session_id: str) -> None:
        if replaced := self._last_chains.pop((session_id, salt), None):
            self._remembered_tokens -= len(replaced[0])
        self._last_chains[session_id, salt] = token_ids.copy(), keys
        self._remembered_tokens += len(token_ids)
        while self._remembered_tokens > _MAX_REMEMBERED_TOKENS or len(self._last_chains) > _MAX_REMEMBERED_SESSIONS:
            _, (oldest_ids, _) = self._last_chains.popitem(last=False)
            self._remembered_tokens -= len(oldest_ids)
