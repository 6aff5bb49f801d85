"""The CUDA driver, for what PyTorch does not offer."""

import ctypes
from functools import cache

import numpy as np

from warmturn.common.errors import require
from warmturn.transfer.errors import TransferError
from warmturn.transfer.plan.tables import Integers

_PORTABLE = 1
# One `CUmemcpyAttributes`: sources are read in the stream's order, and there are no hints.
_IN_STREAM_ORDER = np.array([1, 0, 0, 0, 0, 0], np.int32)


@cache
def driver() -> ctypes.CDLL:
    return ctypes.CDLL("libcuda.so.1")


def pin(address: int, size_bytes: int) -> None:
    """Let the copy engines reach this host memory. The calling thread has a context."""
    require(
        hasattr(driver(), "cuMemcpyBatchAsync"), "--host-cache-bytes needs an NVIDIA driver of version 570 or later"
    )
    status = driver().cuMemHostRegister_v2(ctypes.c_void_p(address), ctypes.c_size_t(size_bytes), _PORTABLE)
    require(status == 0, f"the host tier cannot be pinned (CUDA error {status}): lower --host-cache-bytes")


def unpin(address: int) -> None:
    driver().cuMemHostUnregister(ctypes.c_void_p(address))


def copy_batch(sources: Integers, targets: Integers, lengths: Integers, stream: int) -> None:
    """In one call, and on the copy engines. A kernel would take multiprocessors from the forward pass."""
    sources = np.ascontiguousarray(sources, np.int64)
    targets = np.ascontiguousarray(targets, np.int64)
    lengths = np.ascontiguousarray(lengths, np.int64)
    first_index = ctypes.c_size_t(0)
    failed_index = ctypes.c_size_t()
    status = driver().cuMemcpyBatchAsync(
        ctypes.c_void_p(targets.ctypes.data),
        ctypes.c_void_p(sources.ctypes.data),
        ctypes.c_void_p(lengths.ctypes.data),
        ctypes.c_size_t(len(lengths)),
        # The sets of attributes, the first copy that each applies to, and how many sets there are.
        ctypes.c_void_p(_IN_STREAM_ORDER.ctypes.data),
        ctypes.byref(first_index),
        ctypes.c_size_t(1),
        ctypes.byref(failed_index),
        ctypes.c_void_p(stream),
    )
    if status:
        raise TransferError(f"a copy between the device and the host failed with CUDA error {status}")
