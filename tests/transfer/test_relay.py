"""From one process's host tier to another's GPU."""

from contextlib import ExitStack

import numpy as np
import pytest
from support.peers import Shelf, bytes_of, child, memory_with

from warmturn.common.network import listen
from warmturn.connector import BlockTable, Rank, Reader, Source, Terms
from warmturn.transfer.tiers import PageCopier, packed_for_host
from warmturn.worker.page_layout import PageLayout

# Several slots full, and the last one not.
PAGE, PAGES, LENT = PageLayout(kv_heads=8, layers=16, block_tokens=16, head_dim=128, dtype="float16"), 400, 150
LAYOUT, TERMS = PAGE.of_pool(PAGES), Terms("weights", timeout_s=60)
THERE, HERE = (np.random.default_rng(seed).permutation(PAGES) for seed in range(2))


def content():
    return np.random.default_rng(0).integers(1, 255, LAYOUT.region_bytes[0], np.uint8)


def empty_gpu():
    return memory_with(LAYOUT, [np.zeros(LAYOUT.region_bytes[0], np.uint8)], "cuda")


def serve_host_tier(pipe):
    memory = empty_gpu()
    host = PageCopier(memory, packed_for_host(LAYOUT, PAGES)).host
    host.regions[0][:] = content()
    shelf = Shelf(16 * LENT, {"host/attention": BlockTable(THERE[:LENT])})
    with Source(TERMS, listen("127.0.0.1", 0), lend=shelf.lend, rank=Rank(memory).with_memory(host)) as source:
        pipe.send(source.address)
        pipe.recv()


def pull_and_compare(pipe, address, first_page):
    memory = empty_gpu()
    expected = np.zeros((PAGES, PAGE.kv_heads, 2 * PAGE.layers, 16 * 256), np.uint8)
    # The tier has heads within layers, and the built-in worker layers within heads.
    held = content().reshape(PAGES, 2 * PAGE.layers, PAGE.kv_heads, -1).swapaxes(1, 2)
    expected[HERE[first_page:LENT]] = held[THERE[first_page:LENT]]
    with Reader(TERMS, Rank(memory)) as reader:
        pipe.send("ready")
        pipe.recv()
        pulls = [reader.pull(address, b"", {"attention": BlockTable(HERE)}, 16 * first_page) for _ in range(10)]
    pipe.send((pulls[-1].transport, pulls[-1].byte_count, np.array_equal(bytes_of(memory)[0], expected.ravel())))


@pytest.mark.usefixtures("gpu")
def test_readers_that_come_at_once_each_get_their_pages():
    with child(serve_host_tier) as source, ExitStack() as stack:
        address = source.receive()
        readers = {first: stack.enter_context(child(pull_and_compare, address, first)) for first in (0, 20, 149)}
        assert {reader.receive() for reader in readers.values()} == {"ready"}
        for reader in readers.values():
            reader.send("go")
        for first, reader in readers.items():
            assert reader.receive() == ("cuda-relay", (LENT - first) * PAGE.page_bytes, True)
