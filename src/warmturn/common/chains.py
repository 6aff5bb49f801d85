"""Key chains: arrays in which each key stands for one block and everything before it."""

from bisect import bisect_left
from typing import Any, TypeAlias

import numpy as np
from numpy.typing import NDArray

# Any element type with a hashable `.item()`: 128-bit digests on a worker, integers in a simulation.
KeyChain: TypeAlias = NDArray[Any]


def shared_length(left: KeyChain, right: KeyChain) -> int:
    """Count the leading keys in common. Chains that differ once differ from there on, so bisection finds it."""
    limit = min(len(left), len(right))
    if limit == 0 or left[limit - 1] == right[limit - 1]:
        return limit
    return bisect_left(range(limit), True, key=lambda index: bool(left[index] != right[index]))


def scramble(values: NDArray[np.uint64]) -> NDArray[np.uint64]:
    """Hash every element at once, with the SplitMix64 finaliser. Not for secrets."""
    values = (values ^ (values >> np.uint64(30))) * np.uint64(0xBF58476D1CE4E5B9)
    values = (values ^ (values >> np.uint64(27))) * np.uint64(0x94D049BB133111EB)
    return values ^ (values >> np.uint64(31))
