"""Real servers with two data-parallel ranks, and vLLM's Rust front end."""

import asyncio

import pytest
from support.engines import ON_GPU, served
from support.exchanges import converse
from support.gateways import worker_of

from warmturn.probes.connecting import connect

pytestmark = pytest.mark.timeout(1200)

CACHE_TOKENS = 11_000
_TWO_RANKS = {
    "vllm": "--data-parallel-size 2",
    # Attention data parallelism has no forward pass on a CPU.
    "sglang": "--dp-size 2",
}


@pytest.mark.skipif(ON_GPU, reason="vLLM wants a GPU for each rank")
@pytest.mark.parametrize("kind", _TWO_RANKS)
def test_each_rank_is_a_worker_with_its_own_cache_and_events(host, tmp_path, monkeypatch, kind):
    # When this is set at all, vLLM's ranks may share a NUMA node.
    monkeypatch.setenv("VLLM_CPU_SIM_MULTI_NUMA", "0")
    flags = ["--kv-events", f"--direct-extra-server-args={_TWO_RANKS[kind]}"]
    with served(tmp_path, kind, *flags, cache_tokens=CACHE_TOKENS, is_pair=False) as fleet:
        router = host.router(direct=[fleet.direct], mechanism="pd-colo")
        conversations = [converse(router.url, topic, turns=2, sentences=30) for topic in ("owls", "bees")]
        firsts, seconds = ([next(each) for each in conversations] for _ in range(2))
    assert [worker_of(reply) for reply in firsts + seconds] == ["direct-0.0", "direct-0.1"] * 2
    assert min(reply.usage.cached_tokens for reply in seconds) >= 128
    for worker in router.workers.values():
        assert worker.spec.capacity_tokens == pytest.approx(CACHE_TOKENS, abs=128)
    sources = [worker.events for worker in router.workers.values()]
    assert len({address for each in sources for address in (each.endpoint, each.replay_endpoint)}) == 4


def test_vllms_rust_front_end_is_routed_to_and_can_be_measured(tmp_path, monkeypatch):
    async def description_of(url):
        async with connect(url) as target:
            return target.card.owned_by, target.description

    monkeypatch.setenv("VLLM_USE_RUST_FRONTEND", "1")
    with served(tmp_path, "vllm", is_pair=False) as fleet:
        replies = list(converse(fleet.url, "owls", turns=2, sentences=30))
        owner, description = asyncio.run(description_of(fleet.direct.url))
    assert replies[1].usage.cached_tokens >= 128
    assert (owner, description.facts.engine, description.unmodelled) == ("vllm-frontend-rs", "vllm", [])
