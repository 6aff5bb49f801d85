"""Both halves of our vLLM plug-in around a stand-in for vLLM, for moments that the real one will not stop at."""

import hashlib
import math
import socket
from operator import attrgetter
from types import SimpleNamespace

import numpy as np
from support.http import eventually

from warmturn.connector import Heads, HostMemory, Layout, Rank, Shard, Strides
from warmturn.transfer.vllm.groups import CacheGroups, group_of
from warmturn.transfer.vllm.rank_side import RankSide
from warmturn.transfer.vllm.scheduler_side import SchedulerParts, SchedulerSide
from warmturn.transfer.vllm.steps import Progress

BLOCK, BLOCKS = 16, 16
DENSE = (group_of(0, BLOCK),)


def new_request(name, blocks, **params):
    """Each letter is a block, and one token follows."""
    hashes = [hashlib.sha256(blocks[: end + 1].encode()).digest() for end in range(len(blocks))]
    tokens = dict.fromkeys(("num_tokens", "num_prompt_tokens", "num_computed_tokens"), BLOCK * len(blocks) + 1)
    return SimpleNamespace(
        request_id=name,
        content=[ord(letter) for letter in blocks],
        kv_transfer_params=params,
        block_hashes=hashes,
        session_id=None,
        skips_cache=False,
        num_in_flight_tokens=0,
        **tokens,
    )


class Pool:
    def __init__(self, size):
        self.num_gpu_blocks, self.cached = size, {}
        self.blocks = [SimpleNamespace(block_id=index, ref_cnt=0) for index in range(size)]

    def touch(self, blocks):
        for block in blocks:
            block.ref_cnt += 1

    def free_blocks(self, blocks):
        for block in blocks:
            block.ref_cnt -= 1

    def get_cached_block(self, block_hash, group_ids):
        block = self.cached.get((block_hash, *group_ids))
        return block and [block]

    def get_num_free_blocks(self):
        return sum(not block.ref_cnt for block in self.blocks[1:])

    def get_new_blocks(self, count):
        cached_ids = {block.block_id for block in self.cached.values()}
        free = (block for block in self.blocks[1:] if not block.ref_cnt)
        blocks = sorted(free, key=lambda block: block.block_id in cached_ids)[:count]
        self.evict_blocks({block.block_id for block in blocks})
        self.touch(blocks)
        return blocks

    def cache_block(self, block, block_hash, group_id, end_token):
        self.cached[block_hash, group_id] = block

    def evict_blocks(self, block_ids):
        self.cached = {name: block for name, block in self.cached.items() if block.block_id not in block_ids}


class StandIn:
    """Its groups share one pool, as vLLM's do. A block is one number."""

    def __init__(
        self, terms, encoding="int64", host_blocks=0, groups=DENSE, blocks=BLOCKS, writes_late=False, host="127.0.0.1"
    ):
        self.kv, self.pool, self.loaded, self.failed = np.zeros(blocks, np.int64), Pool(blocks), set(), set()
        self.groups = CacheGroups(dict(enumerate(groups)), BLOCK, math.lcm(*(group.tokens for group in groups)))
        strides = Strides(kernel_slots=1, kernel_bytes=8, head_bytes=8, slot_bytes=0)
        common = {"encoding": encoding, "cell_bytes": 8, "heads": Heads(1, 0, 1), "strides": strides}
        shards = tuple(Shard(name=group.group, blocks=group, **common) for group in groups)
        rank = Rank(HostMemory(Layout((self.kv.nbytes,), shards), [self.kv.view(np.uint8)]))
        lender, own = (socket.create_server((each, 0)) for each in (host, "127.0.0.1"))
        self.pull = {"remote_host": "127.0.0.1", "remote_port": lender.getsockname()[1]}
        self.rank = RankSide(terms, rank, own, ("127.0.0.1", lender.getsockname()[1]), 8 * host_blocks)
        scheduler = SchedulerParts(
            self.groups,
            self.pool,
            lambda: None,
            attrgetter("skips_cache"),
            writes_late,
            self.pool.cache_block,
            lambda: "127.0.0.2",
        )
        self.scheduler = SchedulerSide(terms, lender, [self.rank.cards], scheduler)

    def close(self):
        self.scheduler.close()
        self.rank.close()

    def compute(self, request, *tables):
        """A table for each group, with 0 where vLLM keeps no block."""
        self.scheduler.note_arrival(request)
        self.pool.evict_blocks({block_id for table in tables for block_id in table})
        for group_id, table in enumerate(tables):
            for entry, block_id in enumerate(table):
                if block_id:
                    last = (entry + 1) * self.groups.by_id[group_id].tokens // BLOCK - 1
                    self.kv[block_id] = 1000 * group_id + request.content[last]
                    self.pool.cached[request.block_hashes[last], group_id] = self.pool.blocks[block_id]
        return self.scheduler.note_end(request, tables, has_answered=True)

    def step(self):
        orders = self.scheduler.orders()
        self.rank.start(orders)
        self.rank.finish(orders)
        ended, failed = self.rank.ended_loads()
        self.loaded, self.failed = self.loaded | ended, self.failed | failed
        self.scheduler.note_step(self.rank.progress() or Progress(), ended)

    def figure(self, name):
        return self.scheduler.figures()[name]


def step_until(is_done, *engines):
    def step():
        for engine in engines:
            engine.step()
        return is_done()

    eventually(step)


def offered_tokens(reader, request, *others, cached_tokens=0):
    step_until(lambda: reader.scheduler.offered_tokens(request, cached_tokens) is not None, reader, *others)
    return reader.scheduler.offered_tokens(request, cached_tokens)
