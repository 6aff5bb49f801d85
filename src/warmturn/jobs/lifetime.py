"""What every job needs around it: a folder, and an orderly end on a signal."""

import asyncio
import signal
import time
from collections.abc import Coroutine
from contextlib import suppress
from itertools import count
from pathlib import Path
from typing import Any, TypeVar

import uvloop

Result = TypeVar("Result")


def run_interruptibly(job: Coroutine[Any, Any, Result]) -> Result:
    """Ctrl-C and SIGTERM cancel the job, which unwinds and stops its processes; then KeyboardInterrupt is raised."""

    async def cancellable() -> Result:
        task = asyncio.create_task(job)
        for number in (signal.SIGINT, signal.SIGTERM):
            asyncio.get_running_loop().add_signal_handler(number, task.cancel)
        return await task

    try:
        return uvloop.run(cancellable())
    except asyncio.CancelledError:
        raise KeyboardInterrupt from None
    except ExceptionGroup as failures:
        # Tasks that run side by side fail alike, as on a full disk, and one of them says it all.
        first: Exception = failures
        while isinstance(first, ExceptionGroup):
            first = first.exceptions[0]
        raise first from None


def new_run_folder(root: Path) -> Path:
    root.mkdir(parents=True, exist_ok=True)
    stamp = time.strftime("%Y%m%d-%H%M%S")
    for attempt in count(1):
        folder = root / (stamp if attempt == 1 else f"{stamp}-{attempt}")
        with suppress(FileExistsError):
            folder.mkdir()
            break
    return folder
