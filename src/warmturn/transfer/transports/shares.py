"""One core moves a few GB/s, through a socket or between scattered pages. So a large read is shared among several."""

import os
from collections.abc import Callable, Sequence
from concurrent.futures import ThreadPoolExecutor

from warmturn.transfer.plan.ranges import Copies

COPY_THREADS = min(8, os.cpu_count() or 1)


def in_shares(plan: Sequence[Copies], carry_out: Callable[[Sequence[Copies]], None], least_bytes: int) -> None:
    """Each share has at least so many bytes. Once this has returned or raised, every share has ended."""
    total_bytes = sum(copies.source.total_bytes for copies in plan)
    count = min(COPY_THREADS, total_bytes // least_bytes, max(len(copies.source.bases) for copies in plan))
    if count < 2:
        carry_out(plan)
        return
    shares = [[copies.share(index, count) for copies in plan] for index in range(count)]
    with ThreadPoolExecutor(count, "kv-copy") as threads:
        list(threads.map(carry_out, ([copies for copies in share if len(copies.source.bases)] for share in shares)))
