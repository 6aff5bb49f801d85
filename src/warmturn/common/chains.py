"""Key chains: arrays in which each key stands for one block and everything before it."""

from collections.abc import Iterable
from typing import Any, TypeAlias

import numpy as np
from numpy.typing import NDArray

# Any element type with a hashable `.item()`: 128-bit digests on a worker, integers in a simulation.
KeyChain: TypeAlias = NDArray[Any]

CHAIN_PART_BYTES = 64
# The estimate wherever text has to be counted without a tokenizer.
TEXT_BYTES_PER_TOKEN = 4
# An image's or a file's tokens have nothing to do with the length of its encoding.
ATTACHMENT_TOKENS = 1500

_MIX_ROUNDS = ((np.uint64(30), np.uint64(0xBF58476D1CE4E5B9)), (np.uint64(27), np.uint64(0x94D049BB133111EB)))
_LAST_SHIFT = np.uint64(31)


def shared_length(left: KeyChain, right: KeyChain) -> int:
    """Counts the leading keys in common. Chains that differ once differ from there on, so bisection finds it."""
    low = 0
    high = min(len(left), len(right)) - 1
    if high < 0 or left.item(high) == right.item(high):
        return high + 1
    while low < high:
        middle = (low + high) // 2
        if left.item(middle) == right.item(middle):
            low = middle + 1
        else:
            high = middle
    return low


def scramble(values: NDArray[np.uint64]) -> NDArray[np.uint64]:
    """Hashes every element at once, with the SplitMix64 finaliser. It is not for secrets."""
    for shift, factor in _MIX_ROUNDS:
        values = values ^ (values >> shift)
        values *= factor
    values ^= values >> _LAST_SHIFT
    return values


def counters(count: int, start: int = 0) -> NDArray[np.uint64]:
    return np.arange(start, start + count, dtype=np.uint64)


def chain_of_ids(block_ids: Iterable[int]) -> KeyChain:
    return _chain(scramble(np.array([block_id % 2**64 for block_id in block_ids], np.uint64)))


def chain_of_bytes(content: bytes, salt: int = 0) -> KeyChain:
    """Returns a key for each whole part of `CHAIN_PART_BYTES`."""
    part_words = CHAIN_PART_BYTES // 8
    word_count = len(content) // CHAIN_PART_BYTES * part_words
    words = np.frombuffer(content, np.uint64, word_count).reshape(-1, part_words)
    # A weighted sum reads the bytes once and copies none. It can miss a change, rarely, in two words' last bytes alone.
    return _chain(words @ _WORD_WEIGHTS + np.uint64(salt))


def chain_of_digests(digests: NDArray[np.uint64], salt: int = 0) -> KeyChain:
    """Digests are well mixed already, so an odd weight for each place is enough to tell their order."""
    weights = np.arange(1, 2 * len(digests), 2, dtype=np.uint64)
    return ((digests + np.uint64(salt)) * weights).cumsum()


def _chain(parts: NDArray[np.uint64]) -> KeyChain:
    # A running sum makes each key stand for all the parts before it, with no loop in Python.
    return scramble(parts + counters(len(parts), start=1)).cumsum()


_WORD_WEIGHTS = scramble(counters(CHAIN_PART_BYTES // 8, start=1)) | np.uint64(1)
