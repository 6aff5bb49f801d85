"""The router learns each lower tier's size from the worker's metrics."""

from aiohttp import web
from support.gateways import engine, sglang
from support.http import eventually
from support.mocks import fixed


def tiers(router):
    return [(spec.host_capacity_tokens, spec.disk_capacity_tokens) for spec in router.core.workers.specs.values()]


def vllm_page(*tier_lines, stated_tokens=1600):
    """Of two data-parallel ranks, with 100 blocks each."""
    sizes = f'block_size="16",num_gpu_blocks="200",kv_cache_size_tokens="{stated_tokens}"'
    cache = f"vllm:cache_config_info{{{sizes},RANK}} 1.0"
    lines = [line.replace("RANK", f'engine="{rank}"') for line in (cache, *tier_lines) for rank in (0, 1)]
    return "\n".join(lines) + "\n"


def simple_offload(backend):
    labels = f'backend="{backend}",capacity_blocks="5000",RANK,lazy_offload="false",page_cache="false"'
    return f"vllm:simple_kv_offload_info{{{labels}}} 1.0"


OFFLOADING = 'vllm:kv_offload_config_info{cpu_kv_cache_size_tokens="6400",cpu_num_chunks="400",RANK} 1.0'


def router_of_vllm(host, page):
    return host.router(direct=[engine(host, "vllm", pages={"/metrics": fixed(page)})])


def test_vllm_states_both(host):
    assert tiers(router_of_vllm(host, vllm_page(OFFLOADING, simple_offload("disk")))) == [(6400, 80_000)] * 2


def test_a_hybrid_models_blocks_hold_as_little_on_disk_as_on_the_device(host):
    assert tiers(router_of_vllm(host, vllm_page(simple_offload("disk"), stated_tokens=400))) == [(0, 20_000)] * 2


def test_that_connector_is_a_host_tier_where_it_keeps_to_memory(host):
    assert tiers(router_of_vllm(host, vllm_page(simple_offload("cpu")))) == [(80_000, 0)] * 2


def test_a_size_that_comes_with_the_first_step_is_taken_up_and_kept(host):
    pages, served = [vllm_page()], []

    async def metrics(request):
        served.append(pages[-1])
        return web.Response(text=pages[-1])

    router = host.router(direct=[engine(host, "vllm", pages={"/metrics": metrics})], health_interval_s=0.01)
    assert tiers(router) == [(0, 0)] * 2
    pages.append(vllm_page(OFFLOADING, simple_offload("disk")))
    eventually(lambda: tiers(router) == [(6400, 80_000)] * 2)
    pages.append(vllm_page())
    served.clear()
    eventually(lambda: served.count(pages[-1]) > 2)
    assert tiers(router) == [(6400, 80_000)] * 2


def test_sglang_states_its_host_tier_for_each_rank(host):
    ranks = [(0, 0, 9000), (0, 1, 9000), (1, 2, 7000), (1, 3, 7000)]
    page = "".join(
        f'sglang:hicache_host_total_tokens{{dp_rank="{dp}",tp_rank="{tp}"}} {size}.0\n' for dp, tp, size in ranks
    )
    server = sglang(host, "null", 2, info={"enable_hierarchical_cache": True}, pages={"/metrics": fixed(page)})
    assert tiers(host.router(direct=[server])) == [(9000, 0), (7000, 0)]
