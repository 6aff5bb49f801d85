"""The router in front of real vLLM and SGLang, with their own metrics as the witness of what moved."""

import json
import os
from pathlib import Path
from types import SimpleNamespace

import pytest
from support.engines import sglang, started, vllm
from support.exchanges import converse, recording_proxy, use_other_apis
from support.gateways import assert_idle
from support.http import call, eventually
from support.processes import free_port

from warmturn.trace.load import load_trace
from warmturn.trace.profile import profile_of
from warmturn.wire.prometheus import MetricsPage

pytestmark = pytest.mark.timeout(1200)


@pytest.fixture(scope="module", params=["nixl", "mooncake", "sglang"])
def pair(request, tmp_path_factory):
    kind, port = request.param, free_port()
    if kind == "sglang":
        prefill, decode = sglang("prefill", port), sglang("decode", port)
    else:
        prefill, decode = vllm(kind, "kv_producer"), vllm(kind, "kv_consumer")
    options = {"bootstrap_port": (prefill.bootstrap_port,)} if kind == "mooncake" else {}
    with started(tmp_path_factory.mktemp(kind), prefill, decode):
        yield SimpleNamespace(kind=kind, prefill=prefill, decode=decode, options=options | {"health_interval_s": 3600})


def computed_tokens(pair, engine):
    page = MetricsPage(call(f"{engine.url}/metrics").content)
    if pair.kind == "sglang":
        return page.total("sglang:realtime_tokens_total", mode="prefill_compute") or 0
    return page.total("vllm:prompt_tokens_by_source_total", source="local_compute")


def received_tokens(pair):
    page = MetricsPage(call(f"{pair.decode.url}/metrics").content)
    return page.total("vllm:prompt_tokens_by_source_total", source="external_kv_transfer")


def test_disaggregation_computes_on_the_prefill_worker_only_in_every_api(host, pair):
    exchanges = {"prefill": [], "decode": [], "bootstrap": []}
    prefill, decode = (
        recording_proxy(host, getattr(pair, role).url, exchanges[role]) for role in ("prefill", "decode")
    )
    router = host.router([prefill], [decode], mechanism="pd-disaggregation", **pair.options)
    before = computed_tokens(pair, pair.prefill), computed_tokens(pair, pair.decode)
    replies = [*converse(router.url, "owls"), *use_other_apis(router.url)]

    assert {reply.route for reply in replies} == {"prefill"}
    assert replies[0].usage.cached_tokens in (None, 0), "what was transferred is no hit"
    assert replies[1].usage.cached_tokens >= 384
    eventually(lambda: computed_tokens(pair, pair.prefill) - before[0] >= replies[0].usage.prompt_tokens)
    assert computed_tokens(pair, pair.decode) - before[1] <= len(replies), "at most each prompt's last token"
    assert_idle(router)
    if folder := os.environ.get("WARMTURN_RECORD_EXCHANGES"):
        if pair.kind == "mooncake":
            bootstrap = recording_proxy(host, f"http://127.0.0.1:{pair.prefill.bootstrap_port}", exchanges["bootstrap"])
            call(f"{bootstrap.url}/query")
        Path(folder, f"{pair.kind}.json").write_text(json.dumps(exchanges, indent=1) + "\n")


def test_kvcache_centric_seeds_and_then_moves_only_what_it_must(host, pair, tmp_path):
    router = host.router([pair.prefill], [pair.decode], threshold=200, record=tmp_path / "served", **pair.options)
    # Long, since vLLM on a CPU caches in blocks of 128 tokens.
    turns = converse(router.url, "ships", turns=6, sentences=560)
    replies = [next(turns)]
    if pair.kind == "sglang":
        before = computed_tokens(pair, pair.prefill)
        replies += turns
        assert {reply.headers["x-warmturn-reason"] for reply in replies[1:]} == {"decode-cannot-prefill"}
        assert computed_tokens(pair, pair.prefill) - before < replies[0].usage.prompt_tokens / 2
    else:
        before = computed_tokens(pair, pair.prefill), received_tokens(pair)
        replies += turns
        assert [reply.route for reply in replies] == ["prefill"] + ["direct"] * 5
        assert (computed_tokens(pair, pair.prefill), received_tokens(pair)) == before
    assert min(reply.usage.cached_tokens for reply in replies[1:]) >= 384
    assert_idle(router)

    found = profile_of(load_trace(tmp_path / "served"), 2048)
    reported = sum(reply.usage.cached_tokens or 0 for reply in replies) / found.input_tokens
    assert found.ideal_reuse == pytest.approx(reported, abs=0.05)


def test_colocation_moves_nothing(host, pair):
    if pair.kind == "sglang":
        pytest.skip("SGLang's prefill and decode workers take no plain request")
    router, before = host.router([pair.prefill], [pair.decode], mechanism="pd-colo"), received_tokens(pair)
    homes = [
        {reply.headers["x-warmturn-worker"] for reply in converse(router.url, topic, 2)} for topic in ("ants", "tea")
    ]
    assert (homes, received_tokens(pair)) == ([{"prefill-0"}, {"decode-0"}], before)
