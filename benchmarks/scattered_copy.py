"""A scattered device copy beside a flat one. Needs a GPU.

python benchmarks/scattered_copy.py
"""

import statistics
import time

import numpy as np
import torch
from warmturn.transfer.planner import CopyPlan

from warmturn.transfer.device.copy import ScatteredCopy

PAYLOAD_BYTES = 2 * 2**30
TARGET_SHARE = 0.8


def median_seconds(work, repeats=30):
    times_s = []
    for _ in range(repeats):
        torch.cuda.synchronize()
        started_s = time.perf_counter()
        work()
        torch.cuda.synchronize()
        times_s.append(time.perf_counter() - started_s)
    return statistics.median(times_s)


def measure(piece_bytes, source, target):
    generator, count = np.random.default_rng(0), PAYLOAD_BYTES // piece_bytes
    source_pieces, target_pieces = (generator.permutation(len(source) // piece_bytes)[:count] for _ in range(2))
    plan = CopyPlan(source_pieces * piece_bytes, target_pieces * piece_bytes, np.full(count, piece_bytes))

    def prepare():
        return ScatteredCopy(plan, source.data_ptr(), target.data_ptr(), source.device)

    target.zero_()
    kernel_s, whole_s = median_seconds(prepare().launch), median_seconds(lambda: prepare().launch())
    copied = target.view(-1, piece_bytes)[target_pieces], source.view(-1, piece_bytes)[source_pieces]
    assert torch.equal(*copied), "the copy is wrong"
    return count * piece_bytes / kernel_s, count * piece_bytes / whole_s


def main():
    piece_sizes = (4 * 2**10, 16 * 2**10, 2 * 2**20)
    source = torch.randint(1, 255, (2 * PAYLOAD_BYTES,), dtype=torch.uint8, device="cuda")
    target = torch.empty_like(source)
    flat = PAYLOAD_BYTES / median_seconds(lambda: target[:PAYLOAD_BYTES].copy_(source[:PAYLOAD_BYTES]))
    print(f"{torch.cuda.get_device_name()}, 2 GiB of payload. Flat copy: {flat / 1e9:.0f} GB/s")
    for piece_bytes in piece_sizes:
        kernel, whole = measure(piece_bytes, source, target)
        print(
            f"{piece_bytes >> 10:5} KiB pieces: {kernel / 1e9:5.0f} GB/s ({kernel / flat:.0%} of flat); "
            f"{whole / 1e9:5.0f} GB/s ({whole / flat:.0%}) with the plan's upload"
        )
    print(f"Target: {TARGET_SHARE:.0%} of flat at 16 KiB")


if __name__ == "__main__":
    main()
