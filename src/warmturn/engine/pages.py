"""One pool of equal pages on one free list."""

from typing import TypeAlias

import numpy as np
from numpy.typing import NDArray

PageIds: TypeAlias = NDArray[np.int32]

NO_PAGES: PageIds = np.empty(0, np.int32)


class PagePool:
    def __init__(self, page_count: int) -> None:
        self.page_count = page_count
        self.free_count = page_count
        # A stack with the lowest id on top: fresh pages come out adjacent, so their copies merge.
        self._stack = np.arange(page_count - 1, -1, -1, dtype=np.int32)

    def allocate(self, count: int) -> PageIds:
        assert count <= self.free_count, "the caller evicts first"
        self.free_count -= count
        return self._stack[self.free_count : self.free_count + count][::-1].copy()

    def free(self, pages: PageIds) -> None:
        if count := len(pages):
            self._stack[self.free_count : self.free_count + count] = pages[::-1]
            self.free_count += count

    def free_pages(self) -> PageIds:
        return self._stack[: self.free_count]
