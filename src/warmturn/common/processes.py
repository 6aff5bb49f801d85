"""Work that needs only a core, on all of them."""

import multiprocessing
import os
import signal
import threading
from collections.abc import Callable, Iterable, Iterator
from concurrent.futures import ProcessPoolExecutor
from contextlib import contextmanager
from typing import Any, TypeVar

Shared = TypeVar("Shared")
Job = TypeVar("Job")
Result = TypeVar("Result")

_own_work: list[Any] = []


@contextmanager
def process_pool(
    work: Callable[[Shared, Job], Result], shared: Shared, process_count: int | None
) -> Iterator[Callable[[Iterable[Job]], Iterator[Result]]]:
    """Gives a map of `work` over jobs. `shared` is sent to each process once. None outlives this one."""
    cores = len(os.sched_getaffinity(0)) if hasattr(os, "sched_getaffinity") else os.cpu_count()
    if (process_count or cores) == 1:
        yield lambda jobs: (work(shared, job) for job in jobs)
        return
    others = set(multiprocessing.active_children())
    with ProcessPoolExecutor(
        process_count or cores, multiprocessing.get_context("spawn"), _start, (work, shared)
    ) as pool:
        try:
            yield lambda jobs: pool.map(_do, jobs)
        except BaseException:
            for child in set(multiprocessing.active_children()) - others:
                child.kill()
            raise


def _start(*work_and_shared: Any) -> None:
    _own_work[:] = work_and_shared
    signal.signal(signal.SIGINT, signal.SIG_IGN)
    threading.Thread(target=_end_with_parent, daemon=True).start()


def _end_with_parent() -> None:
    if parent := multiprocessing.parent_process():
        parent.join()
        os._exit(1)


def _do(job: Any) -> Any:
    work, shared = _own_work
    return work(shared, job)
