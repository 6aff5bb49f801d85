"""Work that needs only a core, on all of them."""

import multiprocessing
import os
import signal
import threading
from collections.abc import Callable, Iterable, Iterator
from concurrent.futures import ProcessPoolExecutor
from contextlib import contextmanager
from functools import partial
from typing import Any, TypeVar

Shared = TypeVar("Shared")
Job = TypeVar("Job")
Result = TypeVar("Result")

# In a child process: `work`, with `shared` given already.
_work_on: Callable[[Any], Any]


@contextmanager
def process_pool(
    work: Callable[[Shared, Job], Result], shared: Shared, process_count: int | None
) -> Iterator[Callable[[Iterable[Job]], Iterator[Result]]]:
    """Gives a map of `work` over jobs. `shared` is sent to each process once. No process outlives this one."""
    process_count = process_count or _core_count()
    if process_count == 1:
        yield lambda jobs: (work(shared, job) for job in jobs)
        return
    others = set(multiprocessing.active_children())
    context = multiprocessing.get_context("spawn")
    with ProcessPoolExecutor(process_count, context, initializer=_start, initargs=(partial(work, shared),)) as pool:
        try:
            yield lambda jobs: pool.map(_do, jobs)
        except BaseException:
            # The pool would wait for the jobs that are running, which may take minutes.
            for child in set(multiprocessing.active_children()) - others:
                child.kill()
            raise


def _core_count() -> int | None:
    return len(os.sched_getaffinity(0)) if hasattr(os, "sched_getaffinity") else os.cpu_count()


def _start(work_on: Callable[[Any], Any]) -> None:
    global _work_on
    _work_on = work_on
    # Ctrl-C reaches every process of the group. The parent alone deals with it.
    signal.signal(signal.SIGINT, signal.SIG_IGN)
    threading.Thread(target=_end_with_parent, daemon=True).start()


def _end_with_parent() -> None:
    if parent := multiprocessing.parent_process():
        parent.join()
        os._exit(1)


def _do(job: Any) -> Any:
    return _work_on(job)
