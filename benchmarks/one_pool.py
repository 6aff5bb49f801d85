"""`probe eviction` on a hybrid model, beside two other ways to divide the same bytes, and the host tier's speed.

python benchmarks/one_pool.py eviction          # add `timed` to run it without a GPU
python benchmarks/one_pool.py host
"""

import asyncio
import random
import statistics
import sys
import time
from contextlib import asynccontextmanager
from dataclasses import replace
from functools import partial
from unittest.mock import patch

import msgspec
import numpy as np

from warmturn.common.network import LOOPBACK, port_of, url_of
from warmturn.engine.block_manager import BlockManager
from warmturn.measure.client import COMPLETIONS_PATH, Client
from warmturn.probes.connecting import connect
from warmturn.probes.eviction import USUAL_PRESSURE_TOKENS, EvictionProbe
from warmturn.probes.settings import EvictionSettings
from warmturn.worker.server import Listeners, load_model, serving_worker
from warmturn.worker.settings import BLOCK_TOKENS, ModelSettings, WorkerSettings

HYBRID, POOL_BYTES, HOST_BYTES = "Qwen/Qwen3.5-0.8B", "1200MiB", 4 * 2**30
DENSE, LONG_TOKENS = "Qwen/Qwen3-8B", 32_768
SETTINGS = WorkerSettings(port=0, max_running_requests=8)


class QuotaBlockManager(BlockManager):
    """A shortfall of KV becomes a quota of KV to evict. The states that go with it are not counted.

    It is taken for each chunk, as in SGLang, so what one chunk has freed in excess serves the next.
    """

    def __init__(self, limits, listener):
        super().__init__(limits, listener)
        self.chunk_tokens = limits.max_step_tokens

    def grow(self, request, tokens):
        ends = [*range(len(request.pages) * self.block_tokens + self.chunk_tokens, tokens, self.chunk_tokens), tokens]
        return all(self.grow_by_a_chunk(request, end) for end in ends)

    def grow_by_a_chunk(self, request, tokens):
        cache = self.cache
        quota = self.missing_pages(request, tokens) - cache.pool.free_count
        while quota > 0 and cache.evictable_pages:
            victim = cache._eviction_queue.first()
            quota -= 0 if victim.checkpoint else len(victim.pages)
            cache._evict_from(victim, len(victim.pages))
        return super().grow(request, tokens)


class SplitBlockManager(BlockManager):
    """So many slots for states, running ones included, and the rest for KV. Neither borrows from the other."""

    def __init__(self, state_slots, limits, listener):
        super().__init__(limits, listener)
        self.room = {
            True: state_slots * limits.state_pages,
            False: limits.page_count - state_slots * limits.state_pages,
        }
        self.is_state = np.zeros(limits.page_count, bool)

    def pages_in_use(self, is_state):
        return (np.delete(self.is_state, self.cache.pool.free_pages()) == is_state).sum()

    def make_room(self, page_count, is_state):
        cache = self.cache
        while (excess := self.pages_in_use(is_state) + page_count - self.room[is_state]) > 0:
            if not cache.evictable_pages:
                return False
            cache._evict_from(cache._eviction_queue.first(), int(excess))
        return True

    def grow(self, request, tokens):
        has_grown = self.make_room(self.missing_pages(request, tokens), False) and super().grow(request, tokens)
        self.is_state[request.pages] = False
        return has_grown

    def new_state(self):
        pages = super().new_state() if self.make_room(self.state_pages, True) else None
        self.is_state[pages if pages is not None else []] = True
        return pages


@asynccontextmanager
async def serving(model, options, memory=BlockManager, **limits):
    """One loaded model serves in turn under each engine."""
    listeners, model = Listeners.bind(SETTINGS), replace(model, limits=replace(model.limits, **limits))
    with patch("warmturn.engine.scheduler.BlockManager", memory):
        async with serving_worker(model, options, SETTINGS, listeners), Client() as client:
            yield client, url_of(LOOPBACK, port_of(listeners.http))


async def probe(*arguments, **limits):
    async with serving(*arguments, **limits) as (_, url), connect(url) as target:
        eviction = EvictionProbe(target, EvictionSettings())
        await eviction.run(lambda has_failed: None)
    result = eviction.result()
    assert not result.failed
    return result


async def eviction(engine="builtin"):
    timed_options = ModelSettings(engine="timed", model_path=HYBRID, kv_cache_bytes=POOL_BYTES)
    options = replace(timed_options, engine=engine, random_weights=engine == "builtin")
    timed, model = (load_model(each, SETTINGS) for each in (timed_options, options))
    pages, state = model.limits.page_count, model.limits.state_pages
    pressure = -(-USUAL_PRESSURE_TOKENS // BLOCK_TOKENS)
    per_prefix = EvictionSettings().prefix_len // BLOCK_TOKENS + 2 * state
    print(f"{model.hardware_name}, {HYBRID} shapes: {pages} pages, of which a state takes {state}, running or kept")
    print(
        f"Beside the long request with 3 states, prefixes that fit: {(pages - pressure - 3 * state) / per_prefix:.1f}"
    )

    # What survives does not depend on the device, so the splits are tried on a timed worker.
    most_slots = (pages - pressure) // state
    kept = {
        slots: (await probe(timed, timed_options, partial(SplitBlockManager, slots))).probe.cached_prefixes
        for slots in (most_slots // 2, *range(most_slots - 10, most_slots + 1, 2), most_slots)
    }
    best_slots = max(kept, key=kept.get)
    print("Prefixes kept, by the slots for states of a static split:", kept)

    cases = {
        "with a host tier": (BlockManager, HOST_BYTES // model.layout.page_bytes),
        "one pool": (BlockManager, 0),
        "eviction by token quota": (QuotaBlockManager, 0),
        f"best static split, {best_slots} slots": (partial(SplitBlockManager, best_slots), 0),
    }
    expected_ids = None
    for chunk_tokens in (8192, 2048, 512):
        for name, (memory, host_pages) in cases.items():
            result = await probe(model, options, memory, max_step_tokens=chunk_tokens, host_page_count=host_pages)
            expected_ids, phase = expected_ids or result.output_ids, result.probe
            same = sum(ours == theirs for ours, theirs in zip(result.output_ids, expected_ids, strict=True))
            print(
                f"chunks of {chunk_tokens:4} {name:32} {phase.cached_prefixes:2} prefixes {phase.total_cached_tokens:5}"
                f" tokens cached, replayed in {phase.duration_s:.2f} s, {same} outputs as in the first row"
            )


async def host():
    import torch

    options = ModelSettings(model_path=DENSE, random_weights=True, device="cuda", host_cache_bytes="12GiB")
    # Two prompts take turns in a cache that holds one.
    model = load_model(options, replace(SETTINGS, max_cache_tokens=LONG_TOKENS + BLOCK_TOKENS))
    byte_count = LONG_TOKENS * model.layout.bytes_per_token
    pinned, target = torch.ones(byte_count, dtype=torch.uint8).pin_memory(), model.memory.regions[0].view(torch.uint8)
    flats_s = []
    for _ in range(5):
        started_s = time.perf_counter()
        target.view(-1)[:byte_count].copy_(pinned)
        torch.cuda.synchronize()
        flats_s.append(time.perf_counter() - started_s)

    prompts = [random.choices(range(1000, 100_000), k=LONG_TOKENS + 1) for _ in range(2)]
    bodies = [msgspec.json.encode({"prompt": prompt, "max_tokens": 1, "stream": True}) for prompt in prompts]
    async with serving(model, options) as (client, url):
        turns = []
        for body in bodies * 5:
            turns.append(await client.generate(url + COMPLETIONS_PATH, body))
            await asyncio.sleep(0.3)
    legs = [turn.report.legs[0] for turn in turns]
    assert [leg.restored_tokens for leg in legs] == [0] * 2 + [LONG_TOKENS] * 8
    ttfts_s = [turn.first_token_s - turn.sent_s for turn in turns]
    flat_s, restore_s = statistics.median(flats_s), statistics.median(leg.pull_s for leg in legs[2:])
    cold_s, warm_s = min(ttfts_s[:2]), statistics.median(ttfts_s[2:])
    print(f"{model.hardware_name}, {DENSE} shapes, {LONG_TOKENS} tokens")
    print(f"Restored in {restore_s * 1e3:.0f} ms; a flat pinned copy takes {flat_s * 1e3:.0f} ms")
    print(f"That is {byte_count / restore_s / 1e9:.1f} GB/s, or {flat_s / restore_s:.0%} of its speed (target: 80%)")
    print(f"TTFT {warm_s * 1e3:.0f} ms, and {cold_s * 1e3:.0f} ms recomputed: {warm_s / cold_s:.2f} (target: 0.2)")


if __name__ == "__main__":
    asyncio.run({"eviction": eviction, "host": host}[sys.argv[1]](*sys.argv[2:]))
