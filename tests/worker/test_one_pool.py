"""Hybrid and expert models, and the host tier. In float32, tokens and logits equal transformers' own."""

import json
import shutil
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import numpy as np
import pytest
from safetensors.torch import load_file, save_file
from support.checkpoints import EXPERTS, HYBRID, random_prompt
from support.http import assert_at_rest, call, complete, eventually, info
from support.reference import Auditor, zero_page

from warmturn.common.errors import UsageError
from warmturn.wire.kv import Tier

BLOCK = 16
FAMILIES = {"qwen3_5_text": HYBRID, "qwen3_moe": EXPERTS}
# The same for both. A state is 3 layers of 4 matrices of 32 by 16, and of 3 rows of 192 inputs.
PAGE_BYTES, STATE_PAGES = 8192, 4


@pytest.fixture(params=FAMILIES)
def family(request):
    return request.param


@pytest.fixture
def start(host, checkpoint, device):
    def start_workers(family="qwen3_5_text", count=1, pages=256, host_pages=None, **options):
        model_path = checkpoint(family, **FAMILIES[family])
        options = {
            "max_step_tokens": 90,
            "max_running_requests": 8,
            "kv_cache_bytes": str(pages * PAGE_BYTES),
        } | options
        options["host_cache_bytes"] = host_pages and str(host_pages * PAGE_BYTES)
        workers = [host.worker(model_path=model_path, dtype="float32", device=device, **options) for _ in range(count)]
        return Auditor(model_path, *workers), *workers

    return start_workers


def push_out(worker):
    for seed in (98, 99):
        complete(worker.url, random_prompt(info(worker.url)["profile"]["max_model_len"] - 1, seed), 1)
    assert_at_rest(worker.url)


def spoil(worker, prompt, tier):
    """Zero the page with a hybrid model's first matrices, or any other model's first block."""
    lent = worker.core.scheduler.tiers.lend(worker.core._hasher.chain(np.array(prompt, np.int32), "", None))
    assert lent.cache.tier is tier
    page = [*lent.tip.state_pages, *lent.tip.pages_from(0)][0]
    worker.core.scheduler.tiers.give_back(lent)
    if tier is Tier.HOST:
        worker.core.exchange.copier.host.regions[0][page * PAGE_BYTES : (page + 1) * PAGE_BYTES] = 0
    else:
        zero_page(worker, page)


def test_prefixes_that_diverge_on_either_side_of_a_page_boundary(start):
    auditor, worker = start()
    for shared in (47, 48, 49, 63, 64, 65, 111, 112, 113, 143, 144, 145, 159, 160, 161):
        prompt = random_prompt(162, seed=shared)
        auditor.check(worker.url, prompt, max_tokens=1)
        first, second = (auditor.check(worker.url, [*prompt[:shared], token, 301]).legs[0] for token in (300, 302))
        matched = shared // BLOCK * BLOCK
        assert first["cached_tokens"] == max(each for each in (0, 112, 160) if each <= shared)
        assert (first["matched_tokens"], second["cached_tokens"]) == (matched, matched)
    tokens = info(worker.url)["prompt_tokens"]
    assert tokens["total"] > tokens["matched"] > tokens["usable"] > 0


def test_one_checkpoint_serves_many_requests_and_never_advances(start):
    auditor, worker = start()
    prompt = random_prompt(65, seed=1)
    replies = [auditor.check(worker.url, prompt, max_tokens=20)]
    with ThreadPoolExecutor(4) as threads:
        replies += threads.map(lambda _: auditor.check(worker.url, prompt, max_tokens=20), range(4))
    assert [reply.cached_tokens for reply in replies] == [0, 64, 64, 64, 64]


@pytest.mark.parametrize("host_pages", [None, 300])
def test_concurrent_requests_in_a_pool_too_small_for_them(start, family, host_pages):
    auditor, worker = start(family, pages=44 if family == "qwen3_5_text" else 24, host_pages=host_pages)
    prompts = [random_prompt(20, seed=0) + random_prompt(5 + 7 * index, seed=index + 1) for index in range(6)]
    with ThreadPoolExecutor(len(prompts)) as threads:
        replies = list(threads.map(lambda prompt: auditor.check(worker.url, prompt, max_tokens=200), prompts))
    assert sum(reply.legs[0]["preemptions"] for reply in replies) > 0
    assert_at_rest(worker.url)


def test_a_round_trip_to_the_host(start, family):
    auditor, worker = start(family, pages=40, host_pages=300)
    prompt = random_prompt(100, seed=1)
    prompt += auditor.check(worker.url, prompt, max_tokens=30).token_ids
    push_out(worker)
    (leg,) = auditor.check(worker.url, [*prompt, 7]).legs
    assert leg["cached_tokens"] == leg["restored_tokens"] == info(worker.url)["prompt_tokens"]["restored"] == 128

    assert call(f"{worker.url}/flush_cache", b"").status == 200
    assert info(worker.url)["host_pages"]["free"] == 300


@pytest.mark.parametrize("backend", ["tcp", "auto"])
def test_a_hand_off_carries_the_state_once(host, start, backend):
    auditor, prefill, decode = start(count=2, transfer_backend=backend)
    router = host.router([prefill], [decode], mechanism="pd-disaggregation")
    prompt = random_prompt(96, seed=1)
    first = auditor.check(router.url, prompt, max_tokens=40, session="s")
    assert [(leg["computed_tokens"], leg["pulled_tokens"]) for leg in first.legs] == [(96, 0), (16, 80)]
    assert first.legs[1]["pulled_bytes"] == (5 + STATE_PAGES) * PAGE_BYTES

    second = auditor.check(router.url, prompt + first.token_ids + random_prompt(57, seed=2), session="s")
    assert [(leg["computed_tokens"], leg["pulled_tokens"]) for leg in second.legs] == [(65, 48), (1, 64)]
    assert_at_rest(prefill.url, decode.url)


@pytest.mark.parametrize("backend", ["tcp", "auto"])
@pytest.mark.parametrize("tier", Tier)
def test_a_move_pulls_from_either_tier_and_drops_in_both(host, start, family, tier, backend):
    auditor, old, new = start(family, count=2, pages=40, host_pages=300, transfer_backend=backend)
    router = host.router(direct=[old, new], policy="default")
    prompt = random_prompt(100, seed=1)
    first = auditor.check(router.url, prompt, max_tokens=20, session="s")
    assert_at_rest(old.url)
    own_pages = info(old.url)["host_pages"]["cached"]
    if tier is Tier.HOST:
        push_out(old)
    before = info(old.url)

    moved = auditor.check(router.url, prompt + first.token_ids + [1, 2, 3], session="s")
    assert (moved.route, moved.legs[0]["pulled_tokens"]) == ("move", 112)
    eventually(lambda: info(old.url)["host_pages"]["cached"] == before["host_pages"]["cached"] - own_pages)
    assert info(old.url)["pages"]["cached"] == (before["pages"]["cached"] if tier is Tier.HOST else 0)


@pytest.mark.parametrize("mechanism", ["pd-disaggregation", "pd-colo", "kvcache-centric"])
def test_concurrent_sessions_under_memory_pressure(host, start, mechanism):
    auditor, *workers = start(count=3, pages=48, host_pages=120)
    router = host.router(workers[:1], workers[1:], mechanism=mechanism, policy="default", threshold=30)

    def converse(index):
        prompt, legs = random_prompt(33, seed=0), []
        for turn, appended in enumerate((50, 3, 45)):
            prompt = prompt + random_prompt(appended, seed=100 * index + turn + 1)
            reply = auditor.check(router.url, prompt, max_tokens=40, session=f"s{index}")
            prompt, legs = prompt + reply.token_ids, legs + reply.legs
        return legs

    with ThreadPoolExecutor(6) as threads:
        legs = [leg for each in threads.map(converse, range(6)) for leg in each]
    assert any(leg["pulled_tokens"] for leg in legs) == (mechanism != "pd-colo")
    assert not any("pull_error" in leg for leg in legs)
    assert_at_rest(*(worker.url for worker in workers))


@pytest.mark.parametrize("route", ["direct", "host", "prefill", "move"])
def test_the_check_fails_when_one_state_is_zeroed(host, start, route):
    auditor, first, second = start(count=2, pages=40, host_pages=300)
    router = {
        "prefill": lambda: host.router([first], [second], mechanism="pd-disaggregation"),
        "move": lambda: host.router(direct=[first, second], policy="default"),
    }.get(route, lambda: first)()
    prompt = random_prompt(100, seed=1)
    auditor.check(first.url if route == "prefill" else router.url, prompt, session="s")
    assert_at_rest(first.url)
    if route == "host":
        push_out(first)
    spoil(first, prompt, Tier.HOST if route == "host" else Tier.DEVICE)
    with pytest.raises(AssertionError, match="the logits differ"):
        auditor.check(router.url, [*prompt, 7], session="s")


@pytest.mark.parametrize("moment", ["cold", "preempted"])
def test_the_check_fails_when_a_running_state_is_zeroed(start, moment):
    auditor, worker = start(pages=44)
    runner, ends = worker.core.model.runner, {}
    forward = runner.forward

    def spoiling(batch, *token_ids):
        for work in batch:
            is_resumed = work.first_position != ends.get(work.sampling and work.sampling.seed, work.first_position)
            if len(work.state.before) and (is_resumed or (moment == "cold" and work.first_position == 90)):
                zero_page(worker, work.state.before[0])
            if work.sampling:
                ends[work.sampling.seed] = work.end_position
        return forward(batch, *token_ids)

    runner.forward, prompts = spoiling, [random_prompt(100, seed) for seed in range(1 if moment == "cold" else 4)]
    with ThreadPoolExecutor(4) as threads, pytest.raises(AssertionError, match="the logits differ"):
        list(threads.map(lambda prompt: auditor.check(worker.url, prompt, max_tokens=200), prompts))


def test_the_language_model_of_a_checkpoint_that_also_takes_images(host, checkpoint, tmp_path):
    text_only = checkpoint("qwen3_5_text", **HYBRID)
    folder = Path(shutil.copytree(text_only, tmp_path / "whole"))
    for path in folder.glob("*.safetensors"):
        tensors = {name.replace("model.language_model.", "model."): each for name, each in load_file(path).items()}
        save_file(
            {name.replace("model.", "model.language_model."): each.clone() for name, each in tensors.items()}, path
        )
    weight_map = {name: path.name for path in folder.glob("*.safetensors") for name in load_file(path)}
    (folder / "model.safetensors.index.json").write_text(json.dumps({"weight_map": weight_map}))
    inner = json.loads((folder / "config.json").read_text())
    (folder / "config.json").write_text(json.dumps({"model_type": "qwen3_5", "text_config": inner}))
    worker = host.worker(model_path=str(folder), dtype="float32", device="cpu", kv_cache_bytes="1MiB")
    Auditor(text_only, worker).check(worker.url, random_prompt(70, seed=1))


@pytest.mark.slow
def test_sizes_that_cannot_work_are_named(host, checkpoint, caplog):
    with pytest.raises(UsageError, match=r"cannot hold one request, which takes 75.* raise --kv-cache-bytes"):
        host.timed_worker(model_path="Qwen/Qwen3.5-0.8B", kv_cache_bytes="64MiB")
    with pytest.raises(UsageError, match="--host-cache-bytes cannot hold one page"):
        host.timed_worker(host_cache_bytes="1KiB")
    with pytest.raises(UsageError, match=r"--host-cache-bytes is 15\.0 TiB, and this machine has"):
        host.worker(model_path=checkpoint(), device="cpu", dtype="float32", host_cache_bytes="15TiB")
    host.timed_worker(host_cache_bytes="1GiB")
    assert "gains little until it is larger" in caplog.text
