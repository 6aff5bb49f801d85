"""One core moves a few GB/s, through a socket or between scattered pages. So a large read is shared among several."""

import os
import threading
from collections.abc import Callable, Sequence
from concurrent.futures import ThreadPoolExecutor
from contextlib import ExitStack

from warmturn.transfer.plan.ranges import Copies

COPY_THREADS = min(8, os.cpu_count() or 1)

# For the whole process, so that many reads at once take no more cores and buffers than they would unshared.
_spare_threads = threading.Semaphore(COPY_THREADS - 1)


def in_shares(plan: Sequence[Copies], carry_out: Callable[[Sequence[Copies]], None], least_bytes: int) -> None:
    """Each share has about so many bytes or more. Once this has returned or raised, every share has ended."""
    total_bytes = sum(copies.source.total_bytes for copies in plan)
    most_shares = min(total_bytes // least_bytes, max((len(copies.source.bases) for copies in plan), default=0))
    with ExitStack() as taken:
        count = 1
        while count < most_shares and _spare_threads.acquire(blocking=False):
            taken.callback(_spare_threads.release)
            count += 1
        if count == 1:
            carry_out(plan)
            return
        shares = [_share_of(plan, index, count) for index in range(count)]
        with ThreadPoolExecutor(count, "kv-copy") as threads:
            # Taking the results raises any share's error.
            list(threads.map(carry_out, shares))


def _share_of(plan: Sequence[Copies], index: int, count: int) -> list[Copies]:
    share = [copies.share(index, count) for copies in plan]
    return [copies for copies in share if len(copies.source.bases)]
