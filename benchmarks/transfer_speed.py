"""Pulls of scattered blocks between two processes, over each transport, and the time that planning takes.

python benchmarks/transfer_speed.py cpu     # Mooncake listens on every interface: run it in a network namespace
python benchmarks/transfer_speed.py cuda
"""

import multiprocessing
import os
import socket
import statistics
import sys
import time
from concurrent.futures import ProcessPoolExecutor, ThreadPoolExecutor
from contextlib import ExitStack
from dataclasses import dataclass, replace
from functools import partial

import numpy as np

from warmturn import connector
from warmturn.connector import Blocks, BlockTable, Heads, Layout, Loan, Rank, Reader, Shard, Source, Strides, Terms
from warmturn.transfer.plan.planner import plan_copies
from warmturn.transfer.transports.shares import COPY_THREADS

TERMS = Terms("benchmark", timeout_s=120)
BLOCK_TOKENS, CELL_BYTES = 16, 256
PROCESSES = multiprocessing.get_context("spawn")


@dataclass(frozen=True)
class Cache:
    """A pool of twice as many blocks as the prompt has, of which it takes a random half."""

    tokens: int
    layers: int
    heads: int
    tp_size: int = 1
    # `page` is the built-in worker's, with all layers in one piece. The others have a tensor a layer, as in vLLM.
    order: str = "page"

    def layout(self, tp_rank=0):
        heads, slab_bytes = Heads.of_rank(self.heads, self.tp_size, tp_rank), BLOCK_TOKENS * CELL_BYTES
        parts, pages = 2 * self.layers, 2 * self.tokens // BLOCK_TOKENS
        if self.order == "page":
            regions, head_bytes, slot_bytes, part_bytes = 1, parts * slab_bytes, CELL_BYTES, slab_bytes
        elif self.order == "head-major":
            regions, head_bytes, slot_bytes, part_bytes = self.layers, slab_bytes, CELL_BYTES, heads.count * slab_bytes
        else:
            regions, head_bytes, part_bytes = self.layers, CELL_BYTES, heads.count * slab_bytes
            slot_bytes = heads.count * CELL_BYTES
        block_bytes = parts // regions * heads.count * slab_bytes
        strides = Strides(
            kernel_slots=BLOCK_TOKENS, kernel_bytes=block_bytes, head_bytes=head_bytes, slot_bytes=slot_bytes
        )
        common = {"encoding": "bfloat16", "cell_bytes": CELL_BYTES, "heads": heads, "strides": strides}
        places = (divmod(part, parts // regions) for part in range(parts))
        shards = (
            Shard(
                name=str(part),
                blocks=Blocks(tokens=BLOCK_TOKENS),
                region=region,
                offset_bytes=index * part_bytes,
                **common,
            )
            for part, (region, index) in enumerate(places)
        )
        return Layout((pages * block_bytes,) * regions, tuple(shards))

    def tables(self, seed):
        blocks = self.tokens // BLOCK_TOKENS
        return {"attention": BlockTable(np.random.default_rng(seed).permutation(2 * blocks)[:blocks])}

    def memory(self, device, tp_rank=0):
        layout = self.layout(tp_rank)
        if device == "cuda":
            import torch

            regions = [torch.zeros(size, dtype=torch.uint8, device=device) for size in layout.region_bytes]
            return connector.DeviceMemory(layout, regions)
        return connector.HostMemory(layout)

    def marks(self, memory, seed):
        """For each head of the prompt's blocks: its bytes, and a mark for each block that tells both apart."""
        pages, heads = self.tables(seed)["attention"].pages, memory.layout.shards[0].heads
        outer = {"page": 1, "head-major": 2, "token-major": 2 * BLOCK_TOKENS}[self.order]
        for region in memory.regions:
            blocks = region.reshape(2 * len(pages), outer, heads.count, -1)
            for head in heads.owned:
                marks = ((np.arange(len(pages)) + 31 * head) % 255 + 1).astype(np.uint8)[:, None, None]
                is_array = isinstance(region, np.ndarray)
                yield blocks[:, :, head - heads.first], pages, marks if is_array else region.new_tensor(marks)

    def filled(self, device, tp_rank):
        memory = self.memory(device, tp_rank)
        for blocks, pages, marks in self.marks(memory, seed=0):
            blocks[pages] = marks
            assert blocks[pages[-1]].all(), "which also waits for a GPU"
        return memory


def median_seconds(work, repeats=9):
    """After one call that warms up."""
    times_s = []
    for _ in range(repeats + 1):
        started_s = time.perf_counter()
        work()
        times_s.append(time.perf_counter() - started_s)
    return statistics.median(times_s[1:])


def serve(pipe, cache, device, backend):
    listening, loan = socket.create_server(("127.0.0.1", 0)), Loan(cache.tokens, cache.tables(0), lambda drop: None)
    with ExitStack() as stack:
        ranks = (Rank(cache.filled(device, tp_rank), backend) for tp_rank in range(cache.tp_size))
        sources = (
            Source(TERMS, socket.create_server(("127.0.0.1", 0)), rank=rank, lender=listening.getsockname())
            for rank in ranks
        )
        cards = [stack.enter_context(source).card for source in sources]
        pipe.send(stack.enter_context(Source(TERMS, listening, lend=lambda *_: loan, cards=cards)).address)
        pipe.recv()


def pull_seconds(cache, device, backend, environment, repeats):
    """From the first message to the last, in a process of its own, since the libraries read their settings once."""
    os.environ.update(environment)
    ours, theirs = PROCESSES.Pipe()
    source = PROCESSES.Process(target=serve, args=(theirs, cache, device, backend))
    source.start()
    theirs.close()
    try:
        address, memory, tables = ours.recv(), replace(cache, tp_size=1).memory(device), cache.tables(1)
        with Reader(TERMS, Rank(memory, backend)) as reader:
            seconds = median_seconds(lambda: reader.pull(address, b"", tables), repeats)
        for blocks, pages, marks in cache.marks(memory, seed=1):
            assert (blocks[pages] == marks).all() and int(blocks.any(2).any(1).sum()) == len(pages)
        return seconds
    finally:
        source.kill()
        source.join()


def measure(cache, device, backend, repeats=9, **environment):
    with ProcessPoolExecutor(1, PROCESSES) as process:
        return process.submit(pull_seconds, cache, device, backend, environment, repeats).result()


def report(name, cache, seconds, flat_s):
    byte_count = cache.tokens * cache.layers * 2 * cache.heads * CELL_BYTES
    print(f"{name:44} {seconds * 1e3:8.1f} ms {byte_count / seconds / 1e9:8.2f} GB/s {flat_s / seconds:5.0%} of flat")


def on_cpu():
    cache, (source, target) = Cache(tokens=2**17, layers=2, heads=2), np.ones((2, 2**28), np.uint8)
    pull = partial(measure, cache, "cpu")
    segments = {"UCX_TCP_TX_SEG_SIZE": "1M", "UCX_TCP_RX_SEG_SIZE": "1M"}
    threads, shares = (
        ThreadPoolExecutor(COPY_THREADS),
        [np.array_split(side, COPY_THREADS) for side in (target, source)],
    )
    cases = {
        f"a flat copy, on {COPY_THREADS} threads as for shm": partial(
            median_seconds, lambda: [*threads.map(np.copyto, *shares)]
        ),
        "a flat copy, on one thread": partial(median_seconds, lambda: np.copyto(target, source)),
        "shm (target: 60% of flat)": partial(pull, "shm"),
        "tcp (target: twice each below)": partial(pull, "tcp"),
        "mooncake over TCP": partial(pull, "mooncake", MC_FORCE_TCP="1", GLOG_minloglevel="2"),
        "nixl over TCP": partial(pull, "nixl", UCX_TLS="tcp"),
        "nixl over TCP, with segments of 1 MiB": partial(pull, "nixl", UCX_TLS="tcp", **segments),
    }
    # In rounds, so that a machine whose speed drifts favours none.
    medians_s = np.median([[case() for case in cases.values()] for _ in range(3)], axis=0)
    print("256 MiB in blocks of 32 KiB")
    for name, seconds in zip(cases, medians_s, strict=True):
        report(name, cache, seconds, medians_s[0])

    print("Planning 131,072 tokens of 48 layers, from TP8 to one rank of TP2 (target: 10 ms)")
    for order in ("page", "head-major", "token-major"):
        there, here = (Cache(2**17, 48, 8, tp_size, order) for tp_size in (8, 2))
        job = list(map(there.layout, range(8))), there.tables(0), here.layout(), here.tables(1), range(2**17)
        started_s = time.perf_counter()
        plan_copies(*job)
        first_s, later_s = time.perf_counter() - started_s, median_seconds(lambda job=job: plan_copies(*job))
        print(f"{order:12} {later_s * 1e3:5.1f} ms, and {first_s * 1e3:5.1f} ms the first time that the layouts meet")


def on_gpu():
    import torch

    cache = Cache(tokens=2**15, layers=36, heads=8)
    source, target = torch.ones((2, cache.layout().region_bytes[0] // 2), dtype=torch.uint8, device="cuda")
    flat_s = median_seconds(lambda: (target.copy_(source), torch.cuda.synchronize()))
    print(f"{torch.cuda.get_device_name()}, 32,768 tokens of Qwen3-8B. A flat copy: {flat_s * 1e3:.1f} ms")
    print("Targets: 15 ms, and a quarter more where heads are resharded")
    for order, tp_sizes in {"page": (1, 2, 8), "head-major": (1, 2, 8), "token-major": (1, 8)}.items():
        for tp_size in tp_sizes:
            case = replace(cache, tp_size=tp_size, order=order)
            report(f"cuda-ipc, {order}, TP{tp_size} to TP1", case, measure(case, "cuda", "cuda-ipc", 21), flat_s)
    report("tcp, page, TP1 to TP1", cache, measure(cache, "cuda", "tcp", 3), flat_s)


if __name__ == "__main__":
    {"cpu": on_cpu, "cuda": on_gpu}[sys.argv[1]]()
