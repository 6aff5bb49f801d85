"""A source and a reader on real sockets."""

import random
import socket
import threading
import time
from pathlib import Path

import numpy as np
import pytest
from support.http import eventually

from warmturn.common.network import listen, port_of
from warmturn.transfer.channel import Channel
from warmturn.transfer.host import HostStorage
from warmturn.transfer.planner import TransferError
from warmturn.transfer.reader import PullOrder, Reader
from warmturn.transfer.source import Source
from warmturn.wire.kv import SessionTurn
from warmturn.wire.transfer import KEY_DTYPE, PROTOCOL_VERSION, Ask, Offer, PageLayout, Read

LAYOUT = PageLayout(kv_heads=2, layers=2, block_tokens=16, head_dim=32, element_bytes=2)
PAGES = 3000
KEYS = np.zeros(PAGES, KEY_DTYPE)


class Shelf:
    """Offers fixed pages, and notes how each lease ended."""

    def __init__(self, engine_id="first", port=0):
        self.storage = HostStorage(LAYOUT, PAGES, engine_id)
        self.storage.bytes[:] = np.random.default_rng(len(engine_id)).integers(1, 255, len(self.storage.bytes))
        self.pages = np.random.default_rng(0).permutation(PAGES)[:1500].astype(np.int32)
        self.lease_holds, self.drops, self.ended = True, [], threading.Event()
        listener = listen("127.0.0.1", port)
        self.address = "127.0.0.1", port_of(listener)
        self.source = Source(listener, self.storage, self, engine_id, b"weights")

    def lease(self, lease_id, keys, first_block, hold_id):
        return self.pages[first_block : len(keys)]

    def end_lease(self, lease_id, drop):
        self.drops.append(drop)
        self.ended.set()
        return self.lease_holds


@pytest.fixture
def shelf():
    started = Shelf()
    yield started
    started.source.close()


def pages_of(storage):
    return storage.bytes.reshape(PAGES, -1)


def pull(shelf, backend="auto", fingerprint=b"weights", drop=None):
    reader = Reader(HostStorage(LAYOUT, PAGES, "reader"), fingerprint, backend)
    return reader.pull(PullOrder(shelf.address, drop=drop), KEYS[:2], 0, np.arange(2, dtype=np.int32))


@pytest.mark.parametrize("backend", ["tcp", "shm"])
def test_the_missing_pages_arrive_and_nothing_else_is_written(shelf, backend):
    storage = HostStorage(LAYOUT, PAGES, "reader")
    targets = np.random.default_rng(1).permutation(PAGES)[:2000].astype(np.int32)
    pulled = Reader(storage, b"weights", backend).pull(PullOrder(shelf.address), KEYS[:2100], 100, targets)

    assert (pulled.block_count, pulled.transport) == (1400, backend)
    expected = np.zeros_like(pages_of(storage))
    expected[targets[:1400]] = pages_of(shelf.storage)[shelf.pages[100:]]
    assert np.array_equal(pages_of(storage), expected)


def test_a_source_on_another_host_is_read_over_tcp_or_refused(shelf):
    # Its numbers name a file here too, but not its pool.
    unrelated = HostStorage(LAYOUT, PAGES, "unrelated")
    shelf.storage.handle = unrelated.handle
    assert pull(shelf).transport == "tcp"
    with pytest.raises(TransferError, match="out of reach for shm"):
        pull(shelf, "shm", drop=SessionTurn("s", 1))
    assert SessionTurn("s", 1) not in shelf.drops, "a drop follows only a pull that succeeded"


def test_a_restarted_source_is_mapped_afresh(shelf):
    storage = HostStorage(LAYOUT, PAGES, "reader")
    reader, target = Reader(storage, b"weights", "shm"), np.zeros(1, np.int32)
    reader.pull(PullOrder(shelf.address), KEYS[:1], 0, target)
    shelf.source.close()
    restarted = Shelf("restarted", shelf.address[1])
    reader.pull(PullOrder(shelf.address), KEYS[:1], 0, target)
    restarted.source.close()
    assert np.array_equal(pages_of(storage)[0], pages_of(restarted.storage)[restarted.pages[0]])


def test_bytes_read_under_a_lapsed_lease_do_not_count(shelf):
    shelf.lease_holds = False
    with pytest.raises(TransferError, match="lease ran out"):
        pull(shelf)


def test_other_weights_are_refused(shelf):
    with pytest.raises(TransferError, match="different weights"):
        pull(shelf, fingerprint=b"fine-tuned")


def test_a_frozen_source_costs_only_the_timeout():
    reader, started_s = Reader(HostStorage(LAYOUT, 1, "reader"), b"weights", "auto", timeout_s=0.1), time.monotonic()
    with listen("127.0.0.1", 0) as frozen, pytest.raises(TransferError, match="timed out"):
        reader.pull(PullOrder(("127.0.0.1", port_of(frozen))), KEYS[:1], 0, np.zeros(1, np.int32))
    assert time.monotonic() - started_s < 10


def ask(shelf, version=PROTOCOL_VERSION):
    connection = socket.create_connection(shelf.address)
    channel = Channel(connection, 10)
    channel.send(Ask(version, b"weights", KEYS[:1].tobytes(), 0))
    return connection, channel


def test_a_reader_that_vanishes_ends_its_lease(shelf):
    connection, channel = ask(shelf)
    channel.expect(Offer)
    connection.close()
    assert shelf.ended.wait(10)


def test_a_reader_gets_only_the_pages_offered(shelf):
    connection, channel = ask(shelf)
    channel.expect(Offer)
    channel.send(Read((shelf.pages[1:2].astype("<i8") * LAYOUT.page_bytes).tobytes(), np.int64(16).tobytes()))
    with connection, pytest.raises(TransferError, match="outside the pages offered"):
        channel.receive()


def test_another_protocol_version_is_refused(shelf):
    connection, channel = ask(shelf, version=99)
    with connection, pytest.raises(TransferError, match="protocol version 99"):
        channel.receive()


def test_random_bytes_leave_the_listener_serving(shelf):
    generator = random.Random(0)
    for size in (0, 3, 50, 5000):
        for prefix in (b"", size.to_bytes(4, "little")):
            with socket.create_connection(shelf.address) as connection:
                connection.sendall(prefix + generator.randbytes(size))
    assert pull(shelf).block_count == 2


def test_a_pool_is_unmapped_when_its_source_goes():
    def mappings():
        return Path("/proc/self/maps").read_text().count("memfd:warmturn-leaving")

    shelf, reader = Shelf("leaving"), Reader(HostStorage(LAYOUT, PAGES, "reader"), b"weights", "shm")
    reader.pull(PullOrder(shelf.address), KEYS[:2], 0, np.arange(2, dtype=np.int32))
    assert mappings() == 2
    shelf.source.close()
    eventually(lambda: mappings() == 1)
