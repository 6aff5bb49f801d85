"""Ends of the connector for tests, in this process or in one of their own."""

import ctypes
import multiprocessing
import os
import signal
import threading
import time
from contextlib import ExitStack, contextmanager
from itertools import count
from pathlib import Path

import numpy as np

from warmturn.common.network import listen
from warmturn.connector import HostMemory, Lease, Loan, Rank, Reader, Source, TransferError
from warmturn.transfer.protocol.channel import Channel

_processes = multiprocessing.get_context("forkserver")
_processes.set_forkserver_preload(["warmturn.connector", "pytest"])


def memory_with(layout, regions, device="cpu"):
    if device == "cuda":
        import torch

        from warmturn.connector import DeviceMemory

        return DeviceMemory(layout, [torch.from_numpy(region).cuda() for region in regions])
    memory = HostMemory(layout)
    for region, content in zip(memory.regions, regions, strict=True):
        region[:] = content
    return memory


def bytes_of(memory):
    return [np.array(region) if isinstance(region, np.ndarray) else region.cpu().numpy() for region in memory.regions]


class Shelf:
    """Lends the same pages to everyone, and notes how each loan ended."""

    def __init__(self, end_token, tables, on_return=lambda: None):
        self.loans, self.drops = 0, []
        self._loan, self._on_return, self._lock = Loan(end_token, tables, self._give_back), on_return, threading.Lock()

    @property
    def pins(self):
        return self.loans - len(self.drops)

    def lend(self, keys, hold_id):
        with self._lock:
            self.loans += 1
        return self._loan

    def _give_back(self, drop):
        self._on_return()
        self.drops.append(drop)


class Child:
    def __init__(self, process, pipe):
        self.process, self.send = process, pipe.send
        self._pipe = pipe

    def receive(self):
        assert self._pipe.poll(120), "the child says nothing"
        return self._pipe.recv()

    def ask(self, message=None):
        self.send(message)
        return self.receive()

    def signal(self, number):
        os.kill(self.process.pid, number)


@contextmanager
def child(main, *arguments, **options):
    """Runs `main(pipe, ...)` in a process, on the network of the calling thread."""
    ours, theirs = _processes.Pipe()
    network = Path(f"/proc/{threading.get_native_id()}/ns/net")
    process = _processes.Process(target=_enter, args=(network, main, theirs, *arguments), kwargs=options)
    process.start()
    theirs.close()
    try:
        yield Child(process, ours)
    finally:
        process.kill()
        process.join()


def _enter(network, main, *arguments, **options):
    if not network.samefile("/proc/self/ns/net"):
        assert ctypes.CDLL(None).setns(os.open(network, os.O_RDONLY), 0) == 0
    # NIXL would otherwise read its neighbour's memory directly.
    os.environ["UCX_TLS"] = "tcp"
    main(*arguments, **options)


def serve_pages(pipe, terms, layout, regions, end_token, tables, backend="auto", fault=None):
    """A whole source. It poisons its pages once they are given back, and answers each message with its pins."""
    inject(pipe, fault)
    memory = memory_with(layout, regions)
    shelf = Shelf(end_token, tables, lambda: fault and memory.regions[0].fill(0x7F))
    with Source(terms, listen("127.0.0.1", 0), lend=shelf.lend, rank=Rank(memory, backend)) as source:
        pipe.send(source.address)
        while True:
            pipe.recv()
            pipe.send(shelf.pins)


def pull_pages(pipe, terms, layout, source, keys, tables, backend, fault):
    inject(pipe, fault)
    memory = HostMemory(layout)
    try:
        Reader(terms, Rank(memory, backend)).pull(source, keys, tables)
    except TransferError as error:
        pipe.send(error)
    else:
        pipe.send(bytes_of(memory))
    pipe.recv()


def run_rank(pipe, terms, layout, regions, lender, backend, index, device):
    """One of several. It serves its bytes, and reads under each ticket that it is sent."""
    with ExitStack() as stack:
        rank = Rank(memory_with(layout, regions, device), backend, index=index)
        reader = stack.enter_context(Reader(terms, rank))
        pipe.send(stack.enter_context(Source(terms, listen("127.0.0.1", 0), rank=rank, lender=lender)).card)
        while True:
            pipe.send((reader.read(*pipe.recv()), bytes_of(rank.memory)))


def read_from_stricken(pipe, terms, layout, tables, backend):
    """Is sent a source, its process and a signal for it. Says what failed, and whether bytes landed after that."""
    memory = HostMemory(layout)
    reader, region = Reader(terms, Rank(memory, backend)), memory.regions[0]
    while True:
        source, pid, number = pipe.recv()
        reader.pull(source, b"", tables)
        arrived, failure = region.copy(), None
        region.fill(0)
        with Lease(terms, source, b"") as lease:
            os.kill(pid, number)
            try:
                reader.read(lease.ticket, tables)
            except TransferError as error:
                failure = str(error)
            region.fill(0)
            if number == signal.SIGSTOP:
                os.kill(pid, signal.SIGCONT)
        time.sleep(0.5)
        pipe.send((arrived, failure, bool(region.any())))


def inject(pipe, fault):
    """`fault` is what goes wrong, and at which of the things that this process sends. It says `reached` first."""
    sends, send_bytes = count(), Channel.send_bytes

    def faulty(channel, batches):
        kind, step = fault
        if next(sends) != step:
            return send_bytes(channel, batches)
        content = memoryview(b"".join(bytes(buffer) for batch in batches for buffer in batch))
        pipe.send("reached")
        if kind in ("drop", "repeat"):
            return send_bytes(channel, [[content] for _ in range(2 * (kind == "repeat"))])
        send_bytes(channel, [[content[: len(content) // 2]]])
        if kind == "hang-up":
            channel.hang_up()
        else:
            signal.raise_signal(signal.SIGKILL if kind == "kill" else signal.SIGSTOP)
        return send_bytes(channel, [[content[len(content) // 2 :]]])

    if fault:
        Channel.send_bytes = faulty
