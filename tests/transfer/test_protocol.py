"""A source and a reader on real sockets. Numbers continue those of test_cases.py."""

import random
import socket
import struct
import threading
import time
import tracemalloc
from concurrent.futures import ThreadPoolExecutor
from contextlib import ExitStack, suppress
from dataclasses import replace
from pathlib import Path

import msgspec
import numpy as np
import pytest
from support.http import eventually
from support.peers import Shelf, memory_with

from warmturn.common.errors import UsageError
from warmturn.common.network import listen
from warmturn.connector import BlockTable, HostMemory, Lease, Rank, Reader, SessionTurn, Source, Terms, TransferError
from warmturn.engine.holds import Holds
from warmturn.transfer.protocol import greeting, peers
from warmturn.transfer.protocol.channel import Channel
from warmturn.transfer.protocol.greeting import connect
from warmturn.transfer.transports import shares, tcp
from warmturn.wire.transfer import Ask, Challenge, Hello, PageOffer, Read, Receipt, Selection, Welcome
from warmturn.worker.page_layout import PageLayout

PAGE, PAGES, LENT = PageLayout(kv_heads=2, layers=2, block_tokens=16, head_dim=32, dtype="float16"), 600, 300
LAYOUT, TERMS = PAGE.of_pool(PAGES), Terms("weights", timeout_s=30)
THERE, HERE = (np.random.default_rng(seed).permutation(PAGES) for seed in range(2))
TABLES = {"attention": BlockTable(HERE)}


@pytest.fixture
def start():
    """Starts a source that lends `LENT` scattered pages."""
    with ExitStack() as stack:

        def started(terms=TERMS, port=0, seed=0, host="127.0.0.1"):
            content = np.random.default_rng(seed).integers(1, 255, LAYOUT.region_bytes[0], np.uint8)
            shelf = Shelf(16 * LENT, {"attention": BlockTable(THERE[:LENT])})
            shelf.memory = memory_with(LAYOUT, [content])
            listening = stack.enter_context(listen(host, port))
            shelf.source = stack.enter_context(Source(terms, listening, lend=shelf.lend, rank=Rank(shelf.memory)))
            shelf.address = shelf.source.address
            return shelf

        yield started


@pytest.fixture
def shelf(start):
    return start()


def pages_of(memory):
    return memory.regions[0].reshape(PAGES, -1)


def new_reader(backend="auto", terms=TERMS):
    memory = HostMemory(LAYOUT)
    return Reader(terms, Rank(memory, backend)), memory


def pull(shelf, backend="auto", terms=TERMS, **options):
    with new_reader(backend, terms)[0] as reader:
        return reader.pull(shelf.address, b"", TABLES, **options)


def assert_arrived(memory, shelf, first=0):
    expected = np.zeros_like(pages_of(memory))
    expected[HERE[first:LENT]] = pages_of(shelf.memory)[THERE[first:LENT]]
    assert np.array_equal(pages_of(memory), expected)


def stall_sending(shelf):
    """Reads from it stop half way, until `go` is set."""
    outgoing, shelf.stalled, shelf.go, shelf.reads = shelf.memory.outgoing, threading.Event(), threading.Event(), []

    def stalling(ranges):
        shelf.reads.append(len(ranges.bases))
        for batch in outgoing(ranges):
            yield batch
            shelf.stalled.set()
            shelf.go.wait(60)

    shelf.memory.outgoing = stalling
    return shelf


@pytest.mark.parametrize("backend", ["tcp", "shm"])
def test_the_missing_pages_arrive_and_nothing_else_is_written(shelf, backend):
    reader, memory = new_reader(backend)
    pulled = reader.pull(shelf.address, b"", TABLES, 1600, drop=SessionTurn("s", 1))
    assert (pulled.end_token, pulled.byte_count, pulled.transport) == (16 * LENT, 200 * PAGE.page_bytes, backend)
    assert_arrived(memory, shelf, first=100)
    assert eventually(lambda: shelf.drops) == [SessionTurn("s", 1)]


def test_a_full_hit_moves_nothing_and_still_releases(shelf):
    assert pull(shelf, first_token=16 * LENT).byte_count == 0
    assert (shelf.loans, shelf.pins) == (1, 0)


def test_35_a_release_counts_once_and_may_come_before_its_hold(shelf):
    with Lease(TERMS, shelf.address, b"") as lease:
        for _ in range(3):
            lease.release()
    assert shelf.drops == [None]

    unpinned = []
    holds = Holds(30, unpinned.append)
    holds.grant("known", "pages", 0)
    assert [holds.release(name) for name in ("known", "known", "known", "early")] == [True, False, False, False]
    holds.grant("early", "other pages", 0)
    assert (unpinned, len(holds)) == (["pages", "other pages"], 0)


def test_36_only_the_old_hold_expires():
    unpinned = []
    holds = Holds(30, unpinned.append)
    holds.grant("a", "old", 0)
    holds.grant("b", "new", 100_000)
    holds.expire(100_000)
    assert unpinned == ["old"]


def test_37_a_stalled_peer_keeps_its_order_and_holds_up_no_other(start):
    # Many readers at once wait their turn.
    slow, quick, (reader, _) = stall_sending(start()), start(), new_reader("tcp")
    with ThreadPoolExecutor(128) as threads:
        pulls = [threads.submit(reader.pull, slow.address, b"", TABLES, 16 * (LENT - 1))]
        assert slow.stalled.wait(30)
        (peer,) = reader._peers._known.values()
        queue = peer.result().lanes[0]._thread._work_queue
        for count in range(2, 129):
            pulls.append(threads.submit(reader.pull, slow.address, b"", TABLES, 16 * (LENT - count)))
            eventually(lambda count=count: queue.qsize() == count - 1, interval_s=0.001)
        assert reader.pull(quick.address, b"", TABLES).byte_count == LENT * PAGE.page_bytes
        assert slow.reads == [1]
        slow.go.set()
    assert slow.reads == [each.result().byte_count // PAGE.page_bytes for each in pulls] == list(range(1, 129))
    eventually(lambda: slow.pins == 0)


def test_38_a_fault_on_a_thread_of_the_source_fails_the_pull_and_releases(shelf):
    shelf.memory.outgoing = lambda ranges: 1 / 0
    with pytest.raises(TransferError):
        pull(shelf, "tcp", drop=SessionTurn("s", 1))
    assert eventually(lambda: shelf.drops) == [None], "a drop follows only a pull that succeeded"


def test_39_retries_are_bounded_and_a_failure_leaves_no_mark(start):
    (reader, memory), listening, attempts = new_reader(), listen("127.0.0.1", 0), []
    address = listening.getsockname()

    def hang_up_on_all():
        with suppress(OSError):
            while True:
                with listening.accept()[0]:
                    attempts.append(1)

    threading.Thread(target=hang_up_on_all, daemon=True).start()
    with listening, pytest.raises(TransferError, match="no answer"):
        try:
            reader.pull(address, b"", TABLES)
        finally:
            listening.shutdown(socket.SHUT_RDWR)
    assert len(attempts) == 3
    shelf = start(port=address[1])
    reader.pull(address, b"", TABLES)
    assert_arrived(memory, shelf)


def test_40_each_rank_names_its_own_host_and_port(shelf):
    listening = listen("127.0.0.1", 0)
    rank = Source(TERMS, listen("127.0.0.7", 0), rank=Rank(shelf.memory), lender=listening.getsockname())
    with rank, Source(TERMS, listening, lend=shelf.lend, cards=[rank.card]) as lender:
        reader, memory = new_reader("tcp")
        reader.pull(lender.address, b"", TABLES)
    assert (rank.card.host, rank.card.port) == rank.address
    assert_arrived(memory, shelf)


def test_a_lease_is_renewed_for_as_long_as_its_reader_lives(start):
    shelf, (reader, memory) = start(replace(TERMS, lease_s=1.0)), new_reader()
    with Lease(TERMS, shelf.address, b"") as lease:
        time.sleep(2.2)
        reader.read(lease.ticket, TABLES)
    assert_arrived(memory, shelf)


@pytest.mark.parametrize("backend", ["tcp", "shm"])
def test_bytes_read_after_a_lease_ran_out_do_not_count(start, monkeypatch, backend):
    monkeypatch.setattr(Lease, "_renew", lambda lease: None)
    shelf = start(replace(TERMS, lease_s=0.1))
    with Lease(TERMS, shelf.address, b"") as lease:
        eventually(lambda: shelf.pins == 0)
        with pytest.raises(TransferError, match="lease ran out"):
            new_reader(backend)[0].read(lease.ticket, TABLES)


def test_reads_are_checked_on_one_connection_and_on_a_new_one_once_that_is_cut(shelf, monkeypatch):
    channels = []
    monkeypatch.setattr(peers, "connect", lambda *arguments: channels.append(connect(*arguments)) or channels[-1])
    reader, _ = new_reader("shm")
    with Lease(TERMS, shelf.address, b"") as lease:
        for _ in range(3):
            reader.read(lease.ticket, TABLES)
        # The other one watches the source.
        assert len(channels) == 2
        channels[-1].hang_up()
        assert reader.read(lease.ticket, TABLES).end_token == 16 * LENT
        assert len(channels) == 3
    with pytest.raises(TransferError, match="lease ran out"):
        reader.read(lease.ticket, TABLES)


def test_pages_that_are_being_sent_outlive_their_lease_and_the_read_fails(shelf):
    stall_sending(shelf)
    with ThreadPoolExecutor(1) as thread, Lease(TERMS, shelf.address, b"") as lease:
        read = thread.submit(new_reader("tcp")[0].read, lease.ticket, TABLES)
        assert shelf.stalled.wait(30)
        lease.release()
        assert shelf.pins == 1
        shelf.go.set()
        assert "lease ran out" in str(read.exception())
    eventually(lambda: shelf.pins == 0)


def test_a_source_that_offers_more_than_was_asked_for_is_refused(shelf):
    with pytest.raises(TransferError, match="more than the reader has room for"):
        new_reader()[0].pull(shelf.address, b"", {"attention": BlockTable(HERE[:2])})


def test_a_source_on_another_host_is_read_over_tcp_or_refused(shelf, caplog):
    # Its numbers name a file here too, but not its pool.
    handles = shelf.source.card.handles
    handles["shm"] = msgspec.msgpack.encode(msgspec.msgpack.decode(handles["shm"]) | {"name": "warmturn-far"})
    assert pull(shelf).transport == "tcp"
    assert "shm does not reach 127.0.0.1, so it is read over tcp" in caplog.text
    with pytest.raises(TransferError, match="out of reach for shm"):
        pull(shelf, "shm")


def test_a_pool_that_cannot_be_shared_says_so_at_its_start(caplog):
    memory = HostMemory(LAYOUT, [np.zeros(LAYOUT.region_bytes[0], np.uint8)])
    with pytest.raises(UsageError, match="cannot be shared by shm"):
        Rank(memory, "shm").handles()
    assert (Rank(memory, "tcp").handles(), caplog.text) == ({"tcp": b""}, "")
    Rank(memory).handles()
    assert "peers will read this KV over TCP" in caplog.text


@pytest.mark.parametrize("spare_threads", [0, 6])
def test_a_large_read_takes_a_connection_for_each_thread_that_is_spare(shelf, monkeypatch, spare_threads):
    monkeypatch.setattr(tcp, "_LEAST_SHARE_BYTES", 2 * PAGE.page_bytes)
    monkeypatch.setattr(shares, "_spare_threads", threading.Semaphore(spare_threads))
    stall_sending(shelf).go.set()
    for _ in range(2):
        reader, memory = new_reader("tcp")
        reader.pull(shelf.address, b"", TABLES)
        assert_arrived(memory, shelf)
    assert (len(shelf.reads), sum(shelf.reads)) == (2 * (1 + spare_threads), 2 * LENT)


def test_a_restarted_source_is_mapped_afresh_and_its_old_tickets_are_void(start):
    first, (reader, memory) = start(), new_reader("shm")
    reader.pull(first.address, b"", TABLES)
    ticket = Lease(TERMS, first.address, b"").ticket
    first.source.close()
    second = start(port=first.address[1], seed=1)
    reader.pull(first.address, b"", TABLES)
    assert_arrived(memory, second)
    with pytest.raises(TransferError, match="has restarted"):
        new_reader()[0].read(ticket, TABLES)


def test_a_pool_is_unmapped_when_its_source_goes(shelf):
    def mappings():
        return Path("/proc/self/maps").read_text().count(shelf.memory._files.name)

    reader, _ = new_reader("shm")
    reader.pull(shelf.address, b"", TABLES)
    assert mappings() == 2
    shelf.source.close()
    eventually(lambda: mappings() == 1)


@pytest.mark.parametrize(
    ("change", "cause"), [({"fingerprint": "tuned"}, "different weights"), ({"secret": "guess"}, "WARMTURN_KV_SECRET")]
)
def test_other_terms_are_refused_before_anything_is_lent(start, change, cause):
    shelf = start(terms := replace(TERMS, secret="shared"))
    with pytest.raises(TransferError, match=cause):
        pull(shelf, terms=replace(terms, **change))
    assert shelf.loans == 0 < pull(shelf, terms=terms).byte_count


def test_a_listener_that_lacks_the_secret_is_not_believed(shelf, monkeypatch):
    require_proof = greeting._require_proof
    is_caller = lambda: threading.current_thread().name != "kv-source"  # noqa: E731
    monkeypatch.setattr(greeting, "_require_proof", lambda *proofs: is_caller() and require_proof(*proofs))
    with pytest.raises(TransferError, match="WARMTURN_KV_SECRET"):
        pull(shelf, terms=replace(TERMS, secret="shared"))


def test_beyond_loopback_a_secret_is_required(start):
    with pytest.raises(UsageError, match="beyond loopback: set WARMTURN_KV_SECRET"):
        start(host="0.0.0.0")


def test_another_protocol_version_is_refused(shelf):
    with Channel(socket.create_connection(shelf.address), 30) as channel:
        channel.expect(Challenge)
        with pytest.raises(TransferError, match="protocol version 99"):
            channel.ask(Hello(99, "weights", b"", b""), Welcome)


def selection(heads=((0, 0),), slots=(0,), slot_count=16):
    return Selection(np.array(heads, "<i4").tobytes(), np.array(slots, "<i8").tobytes(), slot_count)


@pytest.mark.parametrize(
    ("asked", "cause"),
    [
        (selection(slots=[16 * LENT]), "does not cover"),
        (selection(slots=[-16]), "must ascend"),
        (selection(slots=[0, 0]), "must ascend"),
        (selection(slots=[1]), "past the end of a block"),
        (selection(slot_count=2**30), "past the end of a block"),
        (selection(heads=[(0, 2)]), "this rank lacks"),
        (selection(heads=[(-1, 0)]), "this rank lacks"),
        (selection(heads=[(0, 0), (0, 0)]), "must ascend"),
        (Selection(b"odd", b"", 1), "malformed"),
    ],
)
def test_a_reader_gets_only_the_pages_offered(shelf, asked, cause):
    with Lease(TERMS, shelf.address, b"") as lease, connect(shelf.address, TERMS) as channel:
        with pytest.raises(TransferError, match=cause):
            channel.ask(Read(lease.ticket.offer.lease_id, asked), Receipt)
        with connect(shelf.address, TERMS) as other, pytest.raises(TransferError, match="lease ran out"):
            other.ask(Read("guessed", selection()), Receipt)


def test_random_bytes_leave_the_listener_serving_and_take_little_memory(shelf):
    generator, lease = random.Random(0), Lease(TERMS, shelf.address, b"")
    valid = [msgspec.msgpack.encode(each) for each in (Ask(b"keys"), Read(lease.ticket.offer.lease_id, selection()))]

    def mangled():
        content = bytearray(generator.choice(valid))
        for _ in range(generator.randint(1, 3)):
            content[generator.randrange(len(content))] = generator.randrange(256)
        return generator.choice([content, content, generator.randbytes(50), b"\x91" * 3000, b"\xdd\xff\xff\xff\xff"])

    tracemalloc.start()
    for attempt in range(400):
        is_greeted, content = attempt % 2, mangled()
        length = generator.choice([len(content)] * 4 + [0, 2**32 - 1])
        channel = connect(shelf.address, TERMS) if is_greeted else Channel(socket.create_connection(shelf.address), 30)
        with channel, suppress(TransferError):
            channel.send_bytes([[memoryview(struct.pack("<II", length, 1 + is_greeted) + content)]])
            channel.expect(PageOffer if is_greeted else Challenge)
    peak_bytes = tracemalloc.get_traced_memory()[1]
    tracemalloc.stop()
    lease.release()
    assert peak_bytes < 8 * 2**20
    assert pull(shelf).byte_count == LENT * PAGE.page_bytes
    eventually(lambda: shelf.pins == 0)


def test_a_source_on_tcp_shows_nobody_its_whole_pool():
    memory = HostMemory(LAYOUT)
    assert (list(Rank(memory, "tcp").handles()), list(Rank(memory).handles())) == (["tcp"], ["shm", "tcp"])
