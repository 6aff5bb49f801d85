"""Limits count bytes as well as requests."""

import asyncio
import gc
import gzip
import hashlib
import json
import mmap
import threading
import tracemalloc
from concurrent.futures import ThreadPoolExecutor
from contextlib import ExitStack, closing

import pytest
from aiohttp import web
from support.gateways import assert_idle, engine, gauges, mock_worker
from support.http import call, eventually, send
from support.mocks import event, playing, streaming

MIB = 2**20


def with_image(size):
    image = {"type": "image_url", "image_url": {"url": "data:image/png;base64," + "A" * size}}
    return {"messages": [{"role": "user", "content": [image]}], "stream": True}


@pytest.fixture
def small_budget(monkeypatch):
    monkeypatch.setattr("warmturn.gateway.limits._LARGE_BUDGET_BYTES", 7 * MIB)


def test_large_bodies_wait_for_room_and_usual_ones_pass_them(host, small_budget, monkeypatch):
    monkeypatch.setattr("warmturn.gateway.bodies._RELEASE_CHECK_S", 60)
    go = threading.Event()

    async def slow_for_images(body, headers):
        while "messages" in body and not go.is_set():
            yield b": waiting\n\n"
            await asyncio.sleep(0.01)
        yield event(text="a", finish_reason="stop") + b"data: [DONE]\n\n"

    router = host.router(direct=[mock_worker(host, host.timed_worker(), streaming(slow_for_images))])
    with ThreadPoolExecutor(5) as threads:
        large = [threads.submit(call, f"{router.url}/v1/chat/completions", with_image(3 * MIB)) for _ in range(5)]
        eventually(lambda: gauges(router)["warmturn_queued_requests"] == 3)
        assert call(f"{router.url}/v1/completions", {"prompt": "x", "stream": True}).status == 200
        go.set()
        assert [each.result().status for each in large] == [200] * 5
    assert_idle(router)


def test_a_whole_answer_gives_up_its_retry_rather_than_keep_others_out(host, small_budget, monkeypatch):
    monkeypatch.setattr("warmturn.gateway.bodies._RELEASE_CHECK_S", 0.02)
    arrived = []

    async def once_all_have_come(request):
        arrived.append(len(await request.read()))
        while len(arrived) < 5:  # noqa: ASYNC110
            await asyncio.sleep(0.01)
        return web.json_response({})

    router = host.router(direct=[mock_worker(host, host.timed_worker(), once_all_have_come)])
    body = with_image(3 * MIB) | {"stream": False}
    with ThreadPoolExecutor(5) as threads:
        replies = list(threads.map(call, [f"{router.url}/v1/chat/completions"] * 5, [body] * 5))
    assert [reply.status for reply in replies] == [200] * 5
    assert min(arrived) > 3 * MIB
    assert_idle(router)


def test_uploads_that_stall_take_no_room_that_they_have_not_filled(host, monkeypatch):
    monkeypatch.setattr("warmturn.gateway.limits._USUAL_BUDGET_BYTES", 3 * MIB)
    router = host.router(direct=[host.timed_worker()], queue_timeout_s=1)
    url = f"{router.url}/v1/completions"
    with ExitStack() as uploads:
        for _ in range(4):
            uploads.enter_context(closing(send(url, b"{", {"Content-Length": str(2 * MIB)})))
        eventually(lambda: gauges(router)["warmturn_open_requests"] == 4)
        assert call(url, {"prompt": "x", "max_tokens": 1}).status == 200
    assert_idle(router)


def test_the_heap_is_trimmed_after_requests_have_waited(host, small_budget, monkeypatch):
    trimmed = threading.Event()
    monkeypatch.setattr("warmturn.gateway.limits._TRIM_DELAY_S", 0.01)
    monkeypatch.setattr("warmturn.gateway.limits._trim_heap", trimmed.set)
    url = host.router(direct=[engine(host, "vllm", delay_s=0.5)]).url + "/v1/chat/completions"
    body = with_image(5 * MIB) | {"stream": False}
    assert call(url, body).status == 200
    assert not trimmed.is_set()
    with ThreadPoolExecutor(3) as pool:
        assert {reply.status for reply in pool.map(call, [url] * 3, [body] * 3)} == {200}
    assert trimmed.wait(10)


def test_a_body_is_let_go_at_the_first_token(host, small_budget):
    endless = mock_worker(host, host.timed_worker(), streaming(playing(event(text="a"), 60)))
    router = host.router(direct=[endless])
    with ExitStack() as streams:
        for _ in range(4):
            connection = streams.enter_context(closing(send(f"{router.url}/v1/chat/completions", with_image(5 * MIB))))
            assert streams.enter_context(connection.getresponse()).status == 200
        gc.collect()
        held = [each for each in gc.get_objects() if isinstance(each, mmap.mmap) and not each.closed]
        assert not [each for each in held if 5 * MIB < len(each) < 6 * MIB]
    assert_idle(router)


@pytest.mark.parametrize("size", [1000, 3 * MIB])
def test_a_body_of_unknown_length_arrives_whole(host, size):
    worker = engine(host, "vllm")
    router = host.router(direct=[worker])
    body = with_image(size) | {"stream": False}
    packed = gzip.compress(json.dumps(body).encode())
    assert call(f"{router.url}/v1/chat/completions", packed, {"Content-Encoding": "gzip"}).status == 200
    assert worker.bodies == [body]
    assert_idle(router)


@pytest.mark.parametrize(
    ("content", "headers", "status"),
    [
        (gzip.compress(b" " * (65 * MIB)), {"Content-Encoding": "gzip"}, 413),
        (b'{"messages":[' + b"0," * 2**21 + b"0,0]}", {}, 413),
        (b'{"messages":[' + b"[" * 900 + b"]" * 900 + b"]}", {}, 400),
        (b'{"messages":[' + b"[" * 100_000 + b"]}", {}, 400),
    ],
    ids=["inflates", "too many values", "nested", "nested far"],
)
def test_a_body_past_a_limit_is_refused(host, content, headers, status):
    router = host.router(direct=[host.timed_worker()])
    assert call(f"{router.url}/v1/chat/completions", content, headers).status == status
    assert_idle(router)


@pytest.mark.parametrize("removed", [{}, {"priority": 1}], ids=["as it came", "changed"])
def test_a_body_that_is_no_turn_is_passed_on_without_a_second_copy(host, removed):
    async def digest(request):
        seen = hashlib.sha256()
        async for content in request.content.iter_any():
            seen.update(content)
        return web.json_response({"sha256": seen.hexdigest(), "length": request.content_length})

    router = host.router(direct=[mock_worker(host, host.timed_worker(), digest)])
    kept = {"input": "A" * (40 * MIB)}
    sent = json.dumps(kept | removed, separators=(",", ":")).encode()
    expected = json.dumps(kept, separators=(",", ":")).encode()
    # The copy that the budget counts is a mapping, which is not traced.
    tracemalloc.start()
    try:
        reply = call(f"{router.url}/v1/embeddings", sent)
        _, peak_bytes = tracemalloc.get_traced_memory()
    finally:
        tracemalloc.stop()
    assert reply.json == {"sha256": hashlib.sha256(expected).hexdigest(), "length": len(expected)}
    assert peak_bytes < 10 * MIB
    assert_idle(router)
