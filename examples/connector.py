"""Two ranks that each have half of the heads hand a prompt's KV to one rank that has them all."""

import socket

import numpy as np

from warmturn.connector import (
    Blocks,
    BlockTable,
    Heads,
    HostMemory,
    Layout,
    Loan,
    Rank,
    Reader,
    Shard,
    Source,
    Strides,
    Terms,
)

PAGES, HEADS, BLOCK_TOKENS, WIDTH = 8, 4, 16, 64
terms = Terms(fingerprint="my-model float16")


def new_rank(tp_size, tp_rank):
    """A rank, and its cache as `[pages, heads, tokens, width]`."""
    heads = Heads.of_rank(HEADS, tp_size, tp_rank)
    cache = np.zeros((PAGES, heads.count, BLOCK_TOKENS, WIDTH), np.float16)
    page_bytes, head_bytes, token_bytes, _ = cache.strides
    shard = Shard(
        name="layers.0.keys",
        encoding="float16",
        cell_bytes=token_bytes,
        heads=heads,
        blocks=Blocks(tokens=BLOCK_TOKENS),
        strides=Strides(
            kernel_slots=BLOCK_TOKENS, kernel_bytes=page_bytes, head_bytes=head_bytes, slot_bytes=token_bytes
        ),
    )
    return Rank(HostMemory(Layout((cache.nbytes,), (shard,)), [cache.ravel().view(np.uint8)])), cache


def lend(keys, hold_id):
    """A real cache would look the keys up, and pin what it finds until `give_back`."""
    return Loan(40, {"attention": BlockTable([5, 2, 7])}, give_back=lambda drop: None)


listening, cards = socket.create_server(("127.0.0.1", 0)), []
for tp_rank in range(2):
    rank, cache = new_rank(2, tp_rank)
    cache[:] = tp_rank + 1
    cards.append(Source(terms, socket.create_server(("127.0.0.1", 0)), rank=rank, lender=listening.getsockname()).card)

rank, cache = new_rank(1, 0)
with Source(terms, listening, lend=lend, cards=cards) as source, Reader(terms, rank) as reader:
    pulled = reader.pull(source.address, b"the prompt's keys", {"attention": BlockTable([0, 1, 2])})

print(f"{pulled.end_token} tokens, {pulled.byte_count} bytes over {pulled.transport}; heads: {cache[0, :, 0, 0]}")
