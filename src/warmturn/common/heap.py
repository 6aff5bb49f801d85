"""Keeping the cycle collector away from large structures that have no cycles."""

import gc
from collections.abc import Iterator
from contextlib import contextmanager


@contextmanager
def collector_paused() -> Iterator[None]:
    """While a trace is built, each collection would walk all of it that exists so far."""
    was_enabled = gc.isenabled()
    gc.disable()
    try:
        yield
    finally:
        if was_enabled:
            gc.enable()


@contextmanager
def heap_frozen() -> Iterator[None]:
    """A full collection over what is there already would hold up every request in flight."""
    gc.freeze()
    try:
        yield
    finally:
        gc.unfreeze()
