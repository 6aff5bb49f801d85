"""The router in front of real vLLM and SGLang, with their own metrics as the witness of what moved."""

import asyncio
import json
import os
from pathlib import Path

import pytest
from support.engines import KV_BYTES_PER_TOKEN, served
from support.exchanges import ask, converse, recording_proxy, thinking_requests, too_long_requests, use_other_apis
from support.gateways import assert_idle
from support.http import call, eventually
from support.processes import succeed
from support.threads import is_whole, metric

from warmturn.trace.load import load_trace
from warmturn.trace.profile import profile_of
from warmturn.wire.prometheus import MetricsPage
from warmturn.worker.settings import DEFAULT_MODEL

pytestmark = pytest.mark.timeout(1200)


@pytest.fixture(scope="module", params=["nixl", "mooncake", "sglang"])
def pair(request, tmp_path_factory):
    kind, folder = request.param, tmp_path_factory.mktemp(request.param)
    flags = ["--kvcache-direct-max-uncached-tokens", 200, "--record", folder / "served", "--kv-events"]
    flags += ["--kvcache-admission-mode", "worker", *["--kvcache-prefill-priority-eviction"] * (kind == "sglang")]
    with served(folder, kind, *flags) as fleet:
        fleet.record = folder / "served"
        fleet.options = {"health_interval_s": 3600} | ({"bootstrap_port": (8998,)} if kind == "mooncake" else {})
        yield fleet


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
            bootstrap = recording_proxy(host, f"http://127.0.0.1:{pair.bootstrap_port}", exchanges["bootstrap"])
            call(f"{bootstrap.url}/query")
        Path(folder, f"{pair.kind}.json").write_text(json.dumps(exchanges, indent=1) + "\n")


def test_kvcache_centric_seeds_and_then_moves_only_what_it_must(pair):
    # Long, since vLLM on a CPU caches in blocks of 128 tokens.
    turns = converse(pair.url, "ships", turns=6, sentences=560)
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

    eventually(lambda: pair.record.read_text().count("\n") == 1 + len(replies))
    found = profile_of(load_trace(pair.record), 2048)
    reported = sum(reply.usage.cached_tokens or 0 for reply in replies) / found.input_tokens
    assert found.ideal_reuse == pytest.approx(reported, abs=0.05)


def test_a_prompt_that_is_too_long_is_refused_and_thinking_is_no_cause_to_refuse(host, pair):
    router = host.router([pair.prefill], [pair.decode], mechanism="pd-disaggregation", **pair.options)
    for name, (path, body) in too_long_requests().items():
        assert call(router.url + path, body | {"model": DEFAULT_MODEL}).status == 400, name
    for name, (path, body) in thinking_requests().items():
        assert is_whole(call(router.url + path, body | {"model": DEFAULT_MODEL})), name
    assert metric(router.url, "warmturn_requests_total", outcome="failed") == 0
    if (folder := os.environ.get("WARMTURN_RECORD_EXCHANGES")) and pair.kind != "mooncake":
        record_refusals(pair, Path(folder))


def record_refusals(pair, folder):
    """Those of the worker that answers, without the router."""
    engine = "sglang" if pair.kind == "sglang" else "vllm"
    refusals = {}
    for room, (name, (path, body)) in enumerate((too_long_requests() | thinking_requests()).items(), 1):
        if engine == "sglang" and name.startswith("thinking disabled"):
            # It is not refused, and would wait for its KV.
            continue
        meeting = {"bootstrap_host": "127.0.0.1", "bootstrap_port": pair.bootstrap_port, "bootstrap_room": room}
        reply = call(pair.decode.url + path, body | {"model": DEFAULT_MODEL} | (meeting if engine == "sglang" else {}))
        if not is_whole(reply):
            kind = reply.headers.get_content_type()
            refusals[name] = {"status": reply.status, "type": kind, "reply": reply.content.decode()}
    (folder / f"{engine}-refusals.json").write_text(json.dumps(refusals, indent=1) + "\n")


@pytest.mark.parametrize("stream", [False, True], ids=["whole", "streamed"])
def test_several_samples(host, pair, stream):
    router = host.router([pair.prefill], [pair.decode], mechanism="pd-disaggregation", **pair.options)
    fields = {"n": 3, "max_tokens": 3, "ignore_eos": True, "temperature": 1, "stream": stream}
    fields |= {"stream_options": {"include_usage": True}} if stream else {}
    chat = ask(router.url, "/v1/chat/completions", "chat", messages=[{"role": "user", "content": "Hi."}], **fields)
    batch = ask(router.url, "/v1/completions", "batch", prompt=[[5, 6, 7], [8, 9]], **fields)
    for reply, count in ((chat, 3), (batch, 6)):
        answers = reply.events or [reply.json]
        ended = [choice["index"] for answer in answers for choice in answer["choices"] if choice["finish_reason"]]
        assert sorted(ended) == list(range(count))
        assert len({answer["id"] for answer in answers}) == 1
        assert reply.usage.output_tokens == 3 * count
    assert batch.usage.prompt_tokens == 5
    assert_idle(router)


def test_a_worker_says_how_it_stands(host, pair):
    router = host.router([pair.prefill], [pair.decode], **pair.options)
    worker = router.workers["decode-0"]

    async def fetch(url):
        return call(url).content

    answer = asyncio.run(worker.dialect.admission(worker, "new", 100, fetch))
    assert (answer.has_room, answer.transfer_queue_requests, answer.recommended_pause_ms) == (True, 0, 0)
    assert 9000 < answer.available_tokens <= 11_000


def test_events_tell_a_new_router_where_a_session_is_and_then_that_it_is_gone(host, pair):
    earlier = host.router([pair.prefill], [pair.decode], threshold=200, **pair.options)
    if pair.kind == "sglang":
        # On this route it drops the session, so the opening's blocks are nobody's.
        messages = [{"role": "user", "content": "Hi."}]
        ask(
            earlier.url, "/v1/messages", "other", system="You know about moths. " * 100, messages=messages, max_tokens=2
        )
    tokens = next(converse(earlier.url, "moths", sentences=100)).usage.prompt_tokens
    earlier.stop()
    router = host.router([pair.prefill], [pair.decode], threshold=200, **pair.options)
    known = router.core.conversations.get("moths")
    assert (known.home, known.prefill_worker) == ("decode-0", "prefill-0")
    assert tokens - 256 < known.recalled_tokens <= tokens + 3

    flush = "/flush_cache?timeout=20" if pair.kind == "sglang" else "/reset_prefix_cache"
    assert call(pair.decode.url + flush, b"").status == 200
    # An idle engine publishes nothing.
    next(converse(router.url, "bees"))
    eventually(lambda: known.is_lost)


def test_the_transfer_probe(pair, tmp_path):
    flags = ["--src-port", pair.prefill.port, "--dst-port", pair.decode.port, "--sizes", "256,1024", "--repeats", 2]
    flags += ["--skip-verify"] * (pair.kind == "sglang")
    succeed("probe transfer", "--out", tmp_path / "transfer.json", *flags)
    result = json.loads((tmp_path / "transfer.json").read_text())
    form = {"nixl": "relayed", "mooncake": "transfer-id", "sglang": "concurrent"}[pair.kind]
    assert (result["form"], result["kv_bytes_per_token"]) == (form, KV_BYTES_PER_TOKEN)
    assert [size["n_ok"] for size in result["summary"]] == [2, 2]
    for row in result["raw"] if pair.kind != "sglang" else ():
        assert row["cached_followup"] == row["input_tokens"] <= row["pulled_tokens"] + 1
