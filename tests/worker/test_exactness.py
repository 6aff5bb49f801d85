"""In float32, tokens and logits equal transformers' own, however the KV came to be where it is."""

from concurrent.futures import ThreadPoolExecutor

import pytest
from support.checkpoints import EXPERTS, HYBRID, random_prompt
from support.http import assert_at_rest, info
from support.reference import Auditor, zero_page

BLOCK = 16
# 2 layers, K and V, 2 heads of 16, float32.
PAGE_BYTES = 2 * 2 * 2 * 16 * 4 * BLOCK

LLAMA3_ROPE = {
    "rope_type": "llama3",
    "rope_theta": 500000.0,
    "factor": 8.0,
    "low_freq_factor": 1.0,
    "high_freq_factor": 4.0,
    "original_max_position_embeddings": 64,
}
YARN_ROPE = {
    "rope_type": "yarn",
    "rope_theta": 10000.0,
    "factor": 4.0,
    "original_max_position_embeddings": 512,
}


@pytest.fixture
def start(host, checkpoint, device):
    def start_workers(count=1, model_path=None, pages=256, **options):
        model_path = model_path or checkpoint()
        options = {
            "max_step_tokens": 40,
            "max_running_requests": 8,
            "kv_cache_bytes": str(pages * PAGE_BYTES),
        } | options
        workers = [host.worker(model_path=model_path, dtype="float32", device=device, **options) for _ in range(count)]
        return Auditor(model_path, *workers), *workers

    return start_workers


@pytest.fixture(params=["tcp", "shm"])
def backend(request, device):
    if (device, request.param) == ("cuda", "shm"):
        pytest.skip("shared memory is for caches on a CPU")
    return request.param


@pytest.mark.parametrize(
    ("family", "config"),
    [
        ("llama", {"rope_parameters": LLAMA3_ROPE, "tie_word_embeddings": True}),
        ("llama", {"attention_bias": True, "mlp_bias": True, "num_key_value_heads": 6}),
        ("qwen2", {"rope_parameters": YARN_ROPE}),
        ("qwen3", {"head_dim": 32}),
        ("qwen3_moe", EXPERTS | {"norm_topk_prob": False, "mlp_only_layers": [0]}),
        ("qwen3_5_text", HYBRID | {"attention_bias": True, "tie_word_embeddings": True}),
    ],
)
def test_each_family_cold_in_chunks_and_then_from_the_cache(start, checkpoint, family, config):
    auditor, worker = start(model_path=checkpoint(family, **config))
    prompt = random_prompt(101, seed=1)
    first = auditor.check(worker.url, prompt, max_tokens=30)
    assert auditor.batch_sizes[:4] == [[40], [40], [21], [1]]

    second = auditor.check(worker.url, prompt + first.token_ids + random_prompt(9, seed=2))
    assert second.cached_tokens == 128, "the hit includes generated tokens"


def test_prefixes_that_diverge_on_either_side_of_a_page_boundary(start):
    auditor, worker = start()
    prompt = random_prompt(64, seed=1)
    auditor.check(worker.url, prompt)
    for shared in (1, 15, 16, 17, 31, 32, 33, 63):
        assert auditor.check(worker.url, [*prompt[:shared], 300, 301]).cached_tokens == shared // BLOCK * BLOCK
    assert auditor.check(worker.url, prompt).cached_tokens == 48, "the last token is always computed"


def test_concurrent_requests_in_a_pool_too_small_for_them(start):
    auditor, worker = start(pages=20)
    prompts = [random_prompt(20, seed=0) + random_prompt(5 + 7 * index, seed=index + 1) for index in range(7)]
    with ThreadPoolExecutor(len(prompts)) as threads:
        replies = list(threads.map(lambda prompt: auditor.check(worker.url, prompt, max_tokens=120), prompts))

    assert sum(reply.legs[0]["preemptions"] for reply in replies) > 0
    assert any(1 in sizes and max(sizes) > 1 for sizes in auditor.batch_sizes), "prefill joins decode steps"
    assert_at_rest(worker.url)


def test_prefill_route_moves_only_what_each_reader_lacks(host, start, backend):
    auditor, prefill, decode = start(2, transfer_backend=backend)
    router = host.router([prefill], [decode], mechanism="pd-disaggregation")

    prompt = random_prompt(100, seed=1)
    first = auditor.check(router.url, prompt, max_tokens=40, session="s")
    assert [(leg["computed_tokens"], leg["pulled_tokens"]) for leg in first.legs] == [(100, 0), (4, 96)]
    assert first.cached_tokens == 0

    second = auditor.check(router.url, prompt + first.token_ids + random_prompt(60, seed=2), session="s")
    # P has 96 tokens and reads the answer's 32 from D. D has 128, and reads the 64 that P has just computed.
    assert [(leg["computed_tokens"], leg["pulled_tokens"]) for leg in second.legs] == [(72, 32), (8, 64)]
    assert second.cached_tokens == 128
    assert info(prefill.url)["pulled_bytes"] == {backend: 2 * PAGE_BYTES}
    assert info(decode.url)["pulled_bytes"] == {backend: 10 * PAGE_BYTES}
    assert_at_rest(prefill.url, decode.url)


def test_kvcache_centric_seeds_appends_and_reseeds(host, start):
    auditor, prefill, decode = start(2)
    router = host.router([prefill], [decode], threshold=48)

    prompt = random_prompt(200, seed=1)
    seed = auditor.check(router.url, prompt, max_tokens=60, session="s")
    prompt += seed.token_ids + random_prompt(10, seed=2)
    append = auditor.check(router.url, prompt, session="s")
    reseed = auditor.check(router.url, prompt[:40] + random_prompt(200, seed=3), session="s")

    reasons = [(reply.route, reply.headers["x-warmturn-reason"]) for reply in (seed, append, reseed)]
    assert reasons == [("prefill", "seed"), ("direct", "small-append"), ("prefill", "reseed")]
    assert [(leg["cached_tokens"], leg["pulled_bytes"]) for leg in append.legs] == [(256, 0)]
    assert sum(info(decode.url)["pulled_bytes"].values()) == (12 + 12) * PAGE_BYTES


def test_move_route_pulls_and_the_old_home_drops(host, start, backend):
    auditor, old, new = start(2, transfer_backend=backend)
    router = host.router(direct=[old, new], policy="default")

    prompt = random_prompt(100, seed=1)
    first = auditor.check(router.url, prompt, max_tokens=20, session="s")
    assert info(old.url)["pages"]["cached"] == 7
    moved = auditor.check(router.url, prompt + first.token_ids + [1, 2, 3], session="s")

    assert (moved.route, moved.cached_tokens) == ("move", 112)
    assert info(new.url)["pulled_bytes"] == {backend: 7 * PAGE_BYTES}
    assert info(old.url)["pages"]["cached"] == 0
    assert_at_rest(old.url, new.url)


@pytest.mark.parametrize("mechanism", ["pd-disaggregation", "pd-colo", "kvcache-centric"])
def test_concurrent_sessions_under_memory_pressure(host, start, mechanism):
    auditor, *workers = start(3, pages=24)
    router = host.router(workers[:1], workers[1:], mechanism=mechanism, policy="default", threshold=30)

    def converse(index):
        prompt, replies = random_prompt(33, seed=0), []
        for turn, appended in enumerate((50, 3, 45)):
            prompt = prompt + random_prompt(appended, seed=100 * index + turn + 1)
            replies.append(auditor.check(router.url, prompt, max_tokens=50, session=f"s{index}"))
            prompt = prompt + replies[-1].token_ids
        return replies

    with ThreadPoolExecutor(6) as threads:
        legs = [leg for replies in threads.map(converse, range(6)) for reply in replies for leg in reply.legs]
    moved_bytes = sum(sum(info(worker.url)["pulled_bytes"].values()) for worker in workers)
    assert moved_bytes == sum(leg["pulled_tokens"] for leg in legs) // BLOCK * PAGE_BYTES
    assert (moved_bytes > 0) == (mechanism != "pd-colo")
    assert not any("pull_error" in leg for leg in legs)
    assert_at_rest(*(worker.url for worker in workers))


@pytest.mark.parametrize("route", ["direct", "prefill", "move"])
def test_the_check_fails_when_one_page_is_zeroed(host, start, route):
    auditor, first, second = start(2)
    router = {
        "direct": lambda: host.router(direct=[first]),
        "prefill": lambda: host.router([first], [second], mechanism="pd-disaggregation"),
        "move": lambda: host.router(direct=[first, second], policy="default"),
    }[route]()
    prompt = random_prompt(100, seed=1)
    auditor.check(first.url if route == "prefill" else router.url, prompt, session="s")

    zero_page(first, 3)
    with pytest.raises(AssertionError, match="the logits differ"):
        auditor.check(router.url, [*prompt, 7], session="s")
    assert sum(info(second.url)["pulled_bytes"].values()) == (0 if route == "direct" else 6 * PAGE_BYTES)
