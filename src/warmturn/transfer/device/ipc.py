"""CUDA IPC through the driver.

PyTorch's own sharing counts references in a file under /dev/shm, which a killed worker would leave behind.
"""

import ctypes
import weakref

from msgspec import Struct

from warmturn.transfer.device.driver import driver

_HANDLE_BYTES = 64
_ENABLE_PEER_ACCESS = 1


class CudaIpcHandle(Struct, frozen=True):
    handle: bytes
    # The handle names a whole allocation, of which a region may be a part.
    offset_bytes: int


class _MemoryHandle(ctypes.Structure):
    _fields_ = (("reserved", ctypes.c_ubyte * _HANDLE_BYTES),)


class MappedAllocation:
    """A peer's device memory, mapped into this process for as long as the object lives."""

    def __init__(self, base_address: int, offset_bytes: int) -> None:
        self.address = base_address + offset_bytes
        context = ctypes.c_void_p()
        driver().cuCtxGetCurrent(ctypes.byref(context))
        weakref.finalize(self, _unmap, context, base_address).atexit = False


def export_allocation(address: int) -> CudaIpcHandle | None:
    """None for memory that cannot be shared, such as PyTorch's expandable segments."""
    base = ctypes.c_uint64()
    size = ctypes.c_size_t()
    handle = _MemoryHandle()
    if driver().cuMemGetAddressRange_v2(ctypes.byref(base), ctypes.byref(size), ctypes.c_uint64(address)):
        return None
    if driver().cuIpcGetMemHandle(ctypes.byref(handle), base):
        return None
    return CudaIpcHandle(bytes(handle), address - base.value)


def map_allocation(exported: CudaIpcHandle, size_bytes: int) -> MappedAllocation | None:
    """None where the driver cannot reach it, as from another host, or it is smaller than claimed."""
    if len(exported.handle) != _HANDLE_BYTES:
        return None
    base = ctypes.c_uint64()
    size = ctypes.c_size_t()
    handle = _MemoryHandle.from_buffer_copy(exported.handle)
    if driver().cuIpcOpenMemHandle_v2(ctypes.byref(base), handle, _ENABLE_PEER_ACCESS):
        return None
    mapped = MappedAllocation(base.value, exported.offset_bytes)
    driver().cuMemGetAddressRange_v2(None, ctypes.byref(size), base)
    return mapped if 0 <= exported.offset_bytes <= size.value - size_bytes else None


def _unmap(context: ctypes.c_void_p, base_address: int) -> None:
    # Any thread may drop the last reference, and a thread starts without a context.
    driver().cuCtxPushCurrent_v2(context)
    driver().cuIpcCloseMemHandle(ctypes.c_uint64(base_address))
    driver().cuCtxPopCurrent_v2(None)
