"""After a transfer between any two layouts, every byte of the reader is its slice of one reference cache, or poison."""

from contextlib import ExitStack

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from support.caches import (
    POISON,
    Parallel,
    Tensor,
    assert_same_bytes,
    copies_of,
    plan_for,
    recurrent_layer,
    scattered_tables,
)
from support.http import eventually
from support.namespaces import on_private_network
from support.peers import Shelf, bytes_of, child, memory_with, run_rank

from warmturn.common.network import listen
from warmturn.connector import Lease, Rank, Reader, Source, Terms
from warmturn.transfer.plan.planner import planned_bytes

TERMS = Terms("model", timeout_s=60)
LAYERS = 3


@st.composite
def models(draw):
    def attention(layer, name="keys", **traits):
        heads, cell_bytes = draw(st.sampled_from([1, 2, 4, 8])), draw(st.sampled_from([1, 3, 16, 1100]))
        return Tensor(name, layer, heads, cell_bytes, **traits)

    kinds = [
        lambda layer: [attention(layer), attention(layer, "values")],
        lambda layer: [Tensor("latent", layer, cell_bytes=9), Tensor("indexer", layer, is_replicated=True)],
        lambda layer: [attention(layer, slot_tokens=draw(st.sampled_from([2, 4])), group="compressed")],
        lambda layer: [attention(layer, window_tokens=draw(st.integers(1, 20)), group="window")],
        lambda layer: [attention(layer), attention(layer, "draft.keys")],
        recurrent_layer,
    ]
    return [tensor for layer in range(LAYERS) for tensor in draw(st.sampled_from(kinds))(layer)]


@st.composite
def parallels(draw):
    tp, kernels = draw(st.sampled_from([1, 2, 4, 8])), draw(st.integers(1, 2))
    return Parallel(
        tp=tp,
        stages=draw(st.sampled_from([(3,), (1, 2), (2, 1)])),
        pcp=draw(st.sampled_from([1, 1, 2, 3])),
        dcp=min(tp, draw(st.sampled_from([1, 1, 2, 4]))),
        block_slots=kernels * draw(st.sampled_from([2, 3, 4, 8])),
        kernels=kernels,
        is_token_major=draw(st.booleans()),
        padding_bytes=draw(st.sampled_from([0, 0, 5])),
        has_one_region=draw(st.booleans()),
        pages=20,
    )


TOKENS = st.tuples(st.integers(0, 12), st.integers(1, 24)).map(lambda each: range(each[0], sum(each)))


class Transfer:
    def __init__(self, tensors, producer, reader, tokens):
        self.tokens, self.sources, self.targets = tokens, producer.ranks(tensors), reader.ranks(tensors)
        self.there, self.here = (
            scattered_tables(tensors, side, tokens.stop, seed) for seed, side in enumerate((producer, reader))
        )
        self.contents = [source.filled(self.there, range(tokens.stop)) for source in self.sources]

    def check(self, target, regions, byte_count):
        expected = target.filled(self.here, self.tokens)
        assert_same_bytes(regions, expected)
        assert byte_count == sum(int((region != POISON).sum()) for region in expected), "each byte is written once"


@settings(max_examples=150)
@given(models(), parallels(), parallels(), TOKENS, st.integers(0, 99), st.integers(1, 40))
def test_planned_copies(tensors, producer, reader, tokens, choice, max_descriptors):
    transfer = Transfer(tensors, producer, reader, tokens)
    for target in transfer.targets[choice % len(transfer.targets) :: 5]:
        plan, regions = (
            plan_for(target, transfer.sources, transfer.there, transfer.here, tokens, choice),
            target.poisoned(),
        )
        for rank, source_region, start, region, end, length in copies_of(plan, max_descriptors):
            regions[region][end : end + length] = transfer.contents[rank][source_region][start : start + length]
        transfer.check(target, regions, planned_bytes(plan))


def over_sockets(transfer, targets, backend, device="cpu"):
    shelf, listening = Shelf(transfer.tokens.stop, transfer.there), listen("127.0.0.1", 0)
    with ExitStack() as stack:
        ranks = [
            Rank(memory_with(source.layout, content, device))
            for source, content in zip(transfer.sources, transfer.contents, strict=True)
        ]
        cards = [
            stack.enter_context(Source(TERMS, listen("127.0.0.1", 0), rank=rank, lender=listening.getsockname())).card
            for rank in ranks
        ]
        lender = stack.enter_context(Source(TERMS, listening, lend=shelf.lend, cards=cards))
        lease = stack.enter_context(Lease(TERMS, lender.address, b""))
        for target in targets:
            memory = memory_with(target.layout, target.poisoned(), device)
            with Reader(TERMS, Rank(memory, backend)) as reader:
                pulled = reader.read(lease.ticket, transfer.here, transfer.tokens.start)
            transfer.check(target, bytes_of(memory), pulled.byte_count)
    eventually(lambda: shelf.pins == 0)


@pytest.mark.parametrize("backend", ["tcp", "shm"])
@settings(max_examples=30)
@given(models(), parallels(), parallels(), TOKENS, st.integers(0, 99))
def test_over_sockets(backend, tensors, producer, reader, tokens, choice):
    transfer = Transfer(tensors, producer, reader, tokens)
    over_sockets(transfer, [transfer.targets[choice % len(transfer.targets)]], backend)


def test_cuda_memory_is_packed_and_unpacked_over_tcp(gpu):
    @settings(max_examples=6)
    @given(models(), parallels(), parallels(), TOKENS)
    def check(tensors, producer, reader, tokens):
        transfer = Transfer(tensors, producer, reader, tokens)
        over_sockets(transfer, transfer.targets[-1:], "tcp", gpu)

    check()


def between_processes(tensors, producer, reader, backend, device):
    transfer, listening = Transfer(tensors, producer, reader, range(32, 150)), listen("127.0.0.1", 0)
    shelf, contents = Shelf(150, transfer.there), transfer.contents + [each.poisoned() for each in transfer.targets]
    with ExitStack() as stack:
        ranks = [
            stack.enter_context(
                child(run_rank, TERMS, each.layout, content, listening.getsockname(), backend, index, device)
            )
            for index, (each, content) in enumerate(zip(transfer.sources + transfer.targets, contents, strict=True))
        ]
        cards, count = [rank.receive() for rank in ranks], len(transfer.sources)
        lender = stack.enter_context(Source(TERMS, listening, lend=shelf.lend, cards=cards[:count]))
        with Lease(TERMS, lender.address, b"") as lease:
            for rank, target in zip(ranks[count:], transfer.targets, strict=True):
                pulled, regions = rank.ask((lease.ticket, transfer.here, 32))
                transfer.check(target, regions, pulled.byte_count)
                assert pulled.transport == backend
        eventually(lambda: shelf.pins == 0)


HYBRID = [Tensor(heads=2, cell_bytes=256), Tensor("values", heads=2, cell_bytes=128), *recurrent_layer(1)]
SPARSE = [Tensor("latent", cell_bytes=576), Tensor("indexer", 1, is_replicated=True)]


@pytest.mark.parametrize(
    ("tensors", "producer", "reader", "is_mapped"),
    [
        (HYBRID, Parallel(), Parallel(tp=4, block_slots=8, is_token_major=True), False),
        (HYBRID, Parallel(tp=2, stages=(1, 1), padding_bytes=16), Parallel(has_one_region=True), True),
        (SPARSE, Parallel(tp=2, dcp=2), Parallel(stages=(1, 1), block_slots=32, kernels=2), True),
    ],
)
def test_ranks_in_processes_of_their_own(tensors, producer, reader, is_mapped, device):
    backend = {"cpu": "shm", "cuda": "cuda-ipc"}[device] if is_mapped else "tcp"
    between_processes(tensors, producer, reader, backend, device)


def test_ranks_that_use_a_library(library):
    reader = Parallel(block_slots=8, is_token_major=True)
    on_private_network([], lambda _: between_processes(HYBRID, Parallel(tp=2), reader, library, "cpu"))
