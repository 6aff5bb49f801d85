"""Lets vLLM's disk connector and Mooncake store run on a CPU: `--worker-extension-cls support.cudaless_stores.Loaded`.

Their indexes, threads and files are their own. Only CUDA's streams, events and copies are stood in for.
"""

import ctypes
from types import SimpleNamespace

import torch
from vllm.v1.simple_kv_offload import disk_backend, worker


class Done:
    """A stream or an event whose work is over as soon as it is given."""

    def __init__(self, priority=0):
        pass

    @staticmethod
    def priority_range():
        return 0, 0

    def query(self, *arguments):
        return True

    record = synchronize = wait_event = query


def paired(sources, targets, stream, src_access_order):
    return [(source, targets[name]) for name, source in sources.items()]


def copy_blocks(source_blocks, target_blocks, pairs):
    for source, target in pairs:
        for read, written in zip(source_blocks, target_blocks, strict=True):
            ctypes.memmove(target[written].data_ptr(), source[read].data_ptr(), source[read].nbytes)


cuda = SimpleNamespace(Stream=Done, current_stream=Done)
for module in (disk_backend, worker):
    module.torch = SimpleNamespace(**vars(torch) | {"cuda": cuda, "Event": Done})
torch.cuda.Event = Done
disk_backend.build_params = paired
disk_backend.copy_blocks = copy_blocks
disk_backend.pin_tensor = lambda tensor: None
disk_backend.current_platform = SimpleNamespace(set_device=lambda device: None)


class Loaded:
    pass
