"""An idle engine runs no connector hook, and a peer's call must not wait for the next request."""

import inspect
from collections.abc import Callable

from vllm.v1.engine import EngineCoreRequestType


def waker() -> Callable[[], None]:
    """To be called while the engine builds its connector. vLLM hands it no reference, so the stack has to."""
    frame = inspect.currentframe()
    while frame:
        if (inputs := getattr(frame.f_locals.get("self"), "input_queue", None)) is not None:
            return lambda: inputs.put_nowait((EngineCoreRequestType.WAKEUP, None))
        frame = frame.f_back
    raise RuntimeError("our plug-in needs an engine in a process of its own, as `vllm serve` starts it")
