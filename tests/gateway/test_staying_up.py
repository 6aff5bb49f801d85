"""Workers that fail, come back, join and leave, and clients that crowd in."""

import asyncio
import socket
import time
from concurrent.futures import ThreadPoolExecutor
from contextlib import closing
from urllib.parse import urlsplit

import pytest
from aiohttp import web
from support.gateways import ADMIN, assert_idle, engine, mock_worker, states, worker_of
from support.http import assert_at_rest, call, complete, eventually, info, send
from support.mocks import event, fixed, playing, streaming
from support.threads import metric

from warmturn.common.network import free_port

PROMPT = list(range(1000, 1300))
ENDLESS = {"prompt": "x", "max_tokens": 30_000, "stream": True}
SLOW = {"model_path": "Qwen/Qwen3-8B", "kv_cache_bytes": "8GiB"}
ERROR_EVENT = b'data: {"error": {"message": "no", "code": %d}}\n\ndata: [DONE]\n\n'
WATCHFUL = {"health_interval_s": 0.02}


def port(hosted):
    return urlsplit(hosted.url).port


def started(router):
    """A stream that goes on until it is closed."""
    connection = send(f"{router.url}/v1/completions", ENDLESS)
    connection.response = connection.getresponse()
    return connection


def hang_up(connection):
    connection.response.close()
    connection.close()


def test_a_dead_worker_is_passed_over_and_taken_back_with_an_empty_cache(host):
    first, second = host.timed_worker(), host.timed_worker()
    router = host.router(direct=[first, second], mechanism="pd-colo", **WATCHFUL)
    assert worker_of(complete(router.url, PROMPT, session="s")) == "direct-0"
    first.stop()
    assert {worker_of(complete(router.url, "x", session=str(n))) for n in range(4)} == {"direct-1"}
    assert states(router.url) == {"direct-0": "down", "direct-1": "up"}

    host.timed_worker(port=port(first))
    eventually(lambda: states(router.url)["direct-0"] == "up")
    assert router.core.conversations.get("s").is_lost
    assert worker_of(complete(router.url, "x", session="new")) == "direct-0"


def test_with_no_prefill_worker_alive_the_decode_worker_prefills(host):
    """sglang 14284"""
    prefill = host.timed_worker()
    router = host.router([prefill], [host.timed_worker()], mechanism="pd-disaggregation")
    prefill.stop()
    reply = complete(router.url, PROMPT)
    assert (reply.route, reply.headers["x-warmturn-reason"]) == ("direct", "no-prefill-worker")
    assert_idle(router)


def test_with_no_worker_alive_the_error_names_it_and_health_says_so(host):
    prefill, decode = host.timed_worker(), host.timed_worker()
    router = host.router([prefill], [decode], mechanism="pd-disaggregation")
    decode.stop()
    first, second = (call(f"{router.url}/v1/completions", {"prompt": PROMPT}) for _ in range(2))
    assert (first.status, "decode-0" in first.json["error"]["message"]) == (502, True)
    assert (second.status, second.headers["Retry-After"], call(f"{router.url}/health").status) == (503, "1", 503)
    assert_at_rest(prefill.url)
    assert_idle(router)


def test_a_router_starts_while_one_worker_is_down(host):
    late_port, worker = free_port(), host.timed_worker()
    late_url = f"http://127.0.0.1:{late_port}"
    router = host.router(direct_url=(late_url, worker.url), **WATCHFUL)
    assert worker_of(complete(router.url, "x")) == "direct-1"
    host.timed_worker(port=late_port)
    eventually(lambda: states(router.url) == {"direct-0": "up", "direct-1": "up"})


@pytest.mark.parametrize(("attempts", "status"), [(2, 200), (1, 500)])
@pytest.mark.parametrize(
    "handler",
    [fixed({"error": {}}, 500), streaming(playing()), streaming(playing(ERROR_EVENT % 500))],
    ids=["status", "empty stream", "event"],
)
def test_a_failure_before_the_first_byte_is_tried_elsewhere(host, handler, attempts, status):
    worker = host.timed_worker()
    router = host.router(direct=[mock_worker(host, worker, handler), worker], max_attempts=attempts)
    assert call(f"{router.url}/v1/completions", {"prompt": "x", "stream": True}).status // 100 == status // 100
    assert_idle(router)


def test_no_number_of_bad_requests_takes_a_worker_out(host):
    """sglang 25811"""
    router = host.router(direct=[host.timed_worker(), host.timed_worker()])
    assert {call(f"{router.url}/v1/completions", {"prompt": "x", "max_tokens": 9000}).status for _ in range(60)} == {
        400
    }
    assert set(states(router.url).values()) == {"up"}
    counted = [line for line in call(f"{router.url}/metrics").content.decode().splitlines() if "refused" in line]
    assert sum(float(line.split()[-1]) for line in counted) == 60, "none was tried twice"


@pytest.mark.parametrize(
    ("path", "opening"),
    [("/v1/completions", b"data: "), ("/v1/messages", b"event: error"), ("/v1/responses", b"event: error")],
)
def test_a_failure_after_the_first_byte_ends_in_that_apis_error_event(host, path, opening):
    async def die(request):
        response = web.StreamResponse(headers={"Content-Type": "text/event-stream"})
        await response.prepare(request)
        await response.write(b'data: {"whole": 1}\n\ndata: {"half')
        await asyncio.sleep(0.05)
        request.transport.abort()
        return response

    router = host.router(direct=[mock_worker(host, host.timed_worker(), die)])
    reply = call(router.url + path, {"prompt": "x", "stream": True})
    first, last = reply.events
    assert (first, "direct-0 failed" in last["error"]["message"]) == ({"whole": 1}, True)
    assert reply.content.split(b"\n\n")[1].strip().startswith(opening)
    assert_idle(router)


def test_health_checks_leave_load_alone_and_an_abort_gives_it_back(host):
    """vllm-project/router 197 and 215"""
    checks = []

    async def health(request):
        checks.append(request)
        return web.Response()

    models = fixed(call(f"{host.timed_worker().url}/v1/models").json)
    worker = host.mock(
        {"/v1/models": models, "/health": health, "/v1/completions": streaming(playing(event(text="a"), 60))}
    )
    router = host.router(direct=[worker], **WATCHFUL)
    streams, seen = [started(router) for _ in range(3)], len(checks)
    eventually(lambda: len(checks) > seen + 2)
    assert router.core.loads["direct-0"].requests == 3
    for stream in streams:
        hang_up(stream)
    assert_idle(router)


def test_workers_join_drain_and_leave_without_a_restart(host):
    """sglang 2343"""
    old, new = host.timed_worker(**SLOW), host.timed_worker(**SLOW)
    router = host.router(direct=[old], admin_key="admin")
    complete(router.url, PROMPT, session="s")
    stream = started(router)
    assert call(f"{router.url}/workers", {"url": new.url}, ADMIN).json["workers"][0]["name"] == "direct-1"
    assert call(f"{router.url}/workers/direct-0/drain", b"", ADMIN).json["workers"][0]["state"] == "draining"

    moved = complete(router.url, [*PROMPT, 1], session="s")
    assert (moved.route, worker_of(moved), moved.cached_tokens) == ("move", "direct-1", 288)
    assert call(f"{router.url}/workers/direct-0", headers=ADMIN, method="DELETE").status == 202
    assert (states(router.url)["direct-0"], info(old.url)["load"]["running_requests"]) == ("draining", 1)
    hang_up(stream)
    eventually(lambda: states(router.url) == {"direct-1": "up"})


def test_a_forced_removal_ends_a_workers_streams_with_an_error(host):
    router = host.router(direct=[host.timed_worker(**SLOW)], admin_key="admin")
    stream = started(router)
    call(f"{router.url}/workers/direct-0?force=true", headers=ADMIN, method="DELETE")
    assert b"direct-0 failed" in stream.response.read()[-200:]
    eventually(lambda: states(router.url) == {})
    assert call(f"{router.url}/v1/models").json["data"] == []


def test_a_worker_that_does_not_belong_is_not_added(host):
    worker = host.timed_worker()
    router = host.router(direct=[worker], admin_key="admin")
    strangers = {
        host.timed_worker(worker_api_key="other").url: "answers 401",
        worker.url: "a worker already",
        f"http://127.0.0.1:{free_port()}": "no worker answers",
        "nonsense": "not a URL",
    }
    for url, cause in strangers.items():
        assert cause in call(f"{router.url}/workers", {"url": url}, ADMIN).json["error"]["message"]
    assert (states(router.url), call(f"{router.url}/workers/x", headers=ADMIN, method="DELETE").status) == (
        {"direct-0": "up"},
        404,
    )


def test_workers_follow_a_dns_name(host, monkeypatch):
    first = host.timed_worker(host="127.0.0.2")
    host.timed_worker(host="127.0.0.3", port=port(first))
    addresses, resolve = ["127.0.0.2"], socket.getaddrinfo

    def resolver(name, *rest, **options):
        return [
            each for one in (addresses if name == "pool.test" else [name]) for each in resolve(one, *rest, **options)
        ]

    def members():
        listed = call(f"{router.url}/workers", None, ADMIN).json["workers"]
        return [urlsplit(each["url"]).hostname for each in listed if each["state"] == "up"]

    monkeypatch.setattr(socket, "getaddrinfo", resolver)
    router = host.router(direct_url=(f"http://pool.test:{port(first)}",), follow_dns=True, **WATCHFUL)
    assert members() == ["127.0.0.2"]
    addresses[:] = ["127.0.0.3"]
    eventually(lambda: members() == ["127.0.0.3"] and len(states(router.url)) == 1)
    assert complete(router.url, "x").route == "direct"


def test_past_its_queue_the_router_answers_429(host):
    router = host.router(direct=[host.timed_worker(**SLOW)], max_concurrent_requests=1, max_queued_requests=1)
    stream = started(router)
    with ThreadPoolExecutor() as threads:
        waiting = threads.submit(complete, router.url, "x")
        eventually(lambda: router.limits.queued_count == 1)
        refused = call(f"{router.url}/v1/messages", {"messages": []})
        assert (refused.status, refused.headers["Retry-After"]) == (429, "1")
        assert (refused.json["type"], refused.json["error"]["type"]) == ("error", "rate_limit_error")
        hang_up(stream)
        assert waiting.result().status == 200
    assert b"warmturn_turned_away_total 1.0" in call(f"{router.url}/metrics").content
    assert_idle(router)


def test_a_request_waits_in_the_queue_only_so_long(host):
    router = host.router(direct=[host.timed_worker(**SLOW)], max_concurrent_requests=1, queue_timeout_s=0.05)
    stream = started(router)
    assert call(f"{router.url}/v1/completions", {"prompt": "x"}).status == 429
    hang_up(stream)


def test_a_full_routers_retry_after_is_as_long_as_its_queue_takes(host):
    router = host.router(direct=[host.timed_worker(**SLOW)], max_concurrent_requests=1, max_queued_requests=1)
    stream = started(router)
    started_s = time.monotonic()
    with closing(send(f"{router.url}/v1/completions", {"prompt": "x"})):
        eventually(lambda: router.limits.queued_count == 1)
        time.sleep(2)
        refused = call(f"{router.url}/v1/completions", {"prompt": "x"})
        assert 2 <= int(refused.headers["Retry-After"]) <= time.monotonic() - started_s
    hang_up(stream)


@pytest.mark.parametrize("is_removed", [False, True])
def test_a_slow_reader_holds_its_worker_back(host, is_removed):
    sent = []

    async def flood(body, headers):
        for _ in range(2000):
            sent.append(None)
            yield b"data: " + b"x" * 2**17 + b"\n\n"

    router = host.router(direct=[mock_worker(host, host.timed_worker(), streaming(flood))], admin_key="admin")
    stream, counts = started(router), [0]
    eventually(lambda: counts.append(len(sent)) or counts[-1] == counts[-2], interval_s=0.3)
    assert len(sent) * 2**17 < 40 * 2**20, "of 250 MiB, only what the sockets' buffers hold"
    if is_removed:
        call(f"{router.url}/workers/direct-0?force=true", headers=ADMIN, method="DELETE")
        eventually(lambda: states(router.url) == {})
    hang_up(stream)
    assert_idle(router)


@pytest.mark.parametrize(
    ("opening", "status", "outcome"), [([], 400, "refused"), ([b"data: {}\n\n", 0.05], 200, "failed")]
)
def test_an_error_inside_a_stream_is_no_success(host, opening, status, outcome):
    failing = mock_worker(host, host.timed_worker(), streaming(playing(*opening, ERROR_EVENT % 400)))
    router = host.router(direct=[failing])
    assert call(f"{router.url}/v1/completions", ENDLESS).status == status
    assert_idle(router)
    assert f'outcome="{outcome}"'.encode() in call(f"{router.url}/metrics").content


def test_a_whole_fleet_can_come_back_with_another_model(host):
    workers = [host.timed_worker(), host.timed_worker()]
    router = host.router(direct=workers, **WATCHFUL)
    for worker in workers:
        worker.stop()
    eventually(lambda: set(states(router.url).values()) == {"down"})
    for worker in workers:
        host.timed_worker(port=port(worker), served_model_name="new")
    eventually(lambda: set(states(router.url).values()) == {"up"})
    assert call(f"{router.url}/v1/models").json["data"][0]["id"] == "new"


def test_a_stalled_upload_gives_its_place_back(host, monkeypatch):
    monkeypatch.setattr("warmturn.gateway.bodies._UPLOAD_TIMEOUT_S", 0.05)
    router = host.router(direct=[host.timed_worker()])
    assert call(f"{router.url}/v1/completions", b"{", {"Content-Length": "100"}).status == 408
    assert_idle(router)


def test_a_workers_retry_after_and_request_id_reach_the_client(host):
    async def refuse(request):
        return web.Response(status=429, headers={"Retry-After": "7", "Set-Cookie": "a=b"})

    router = host.router(direct=[mock_worker(host, host.timed_worker(), refuse)])
    headers = call(f"{router.url}/v1/completions", {"prompt": "x"}).headers
    assert [headers[name] for name in ("Retry-After", "Set-Cookie")] == ["7", None]


def test_an_idle_connection_that_its_worker_closes_as_it_is_reused_fails_no_turn(host):
    used = []

    async def once_for_each_connection(request):
        if request.transport in used:
            request.transport.abort()
        used.append(request.transport)
        return web.json_response({})

    router = host.router(direct=[mock_worker(host, host.timed_worker(), once_for_each_connection)])
    assert ([call(f"{router.url}/v1/completions", {"prompt": "x"}).status for _ in range(2)], len(used)) == (
        [200] * 2,
        3,
    )


def test_an_aborted_answer_that_has_tokens_is_passed_on_and_not_generated_again(host):
    partial = {"output_ids": [1, 2], "meta_info": {"completion_tokens": 2, "finish_reason": {"type": "abort"}}}
    workers = [engine(host, "vllm", partial) for _ in range(2)]
    router = host.router(direct=workers)
    assert call(f"{router.url}/generate", {"text": "x"}).json == partial
    assert sum(len(worker.bodies) for worker in workers) == 1
    assert b'outcome="failed"' in call(f"{router.url}/metrics").content


def test_one_clients_retries_of_a_prompt_that_fails_everywhere_suspend_nobody(host):
    like = host.timed_worker()
    failing = streaming(playing(event(text="a"), 0.01, ERROR_EVENT % 500))
    router = host.router(direct=[mock_worker(host, like, failing) for _ in range(3)])
    for _ in range(8):
        call(f"{router.url}/v1/completions", {"prompt": PROMPT, "stream": True}, {"x-session-id": "s"})
        assert set(states(router.url).values()) == {"up"}


def test_a_background_response_needs_no_prefill_worker(host):
    prefill = engine(host, "vllm", {"status": "queued"})
    router = host.router([prefill], [engine(host, "vllm", {"status": "queued"})], mechanism="pd-disaggregation")
    assert call(f"{router.url}/v1/responses", {"input": "x", "background": True}).route == "direct"
    assert not prefill.bodies


def test_a_stored_response_is_gone_on_from_while_its_worker_drains_and_is_not_found_once_it_has_left(host):
    owner = engine(host, "vllm", {"id": "resp_1"})
    other = engine(host, "vllm", pages={"/v1/responses{rest:.*}": fixed({}, 404)})
    router = host.router(direct=[owner, other], admin_key="admin")
    call(f"{router.url}/v1/responses", {"input": "x"})
    following = {"input": "y", "previous_response_id": "resp_1"}
    call(f"{router.url}/workers/direct-0/drain", b"", ADMIN)
    assert worker_of(call(f"{router.url}/v1/responses", following)) == "direct-0"
    call(f"{router.url}/workers/direct-0", headers=ADMIN, method="DELETE")
    eventually(lambda: len(states(router.url)) == 1)
    assert call(f"{router.url}/v1/responses", following).status == 404


@pytest.mark.parametrize("cut", [1, 7, 40, 10**6])
def test_a_stream_arrives_whole_however_its_chunks_are_cut_into_reads(host, cut):
    """A read that is one whole chunk takes a shorter way."""
    events = [event(text=f"{number}\n\n\r\n") for number in range(30)] + [b"data: [DONE]\n\n"]

    async def in_pieces(request):
        await request.read()
        request.transport.write(b"HTTP/1.1 200 OK\r\nContent-Type: text/event-stream\r\n")
        request.transport.write(b"Transfer-Encoding: chunked\r\n\r\n")
        for number, content in enumerate([*events, b""]):
            chunk = b"%x\r\n%b\r\n" % (len(content), content)
            size = cut if number % 5 == 3 else len(chunk)
            for start in range(0, len(chunk), size):
                request.transport.write(chunk[start : start + size])
                await asyncio.sleep(0.001)
        request.transport.close()
        return web.Response()

    router = host.router(direct=[mock_worker(host, host.timed_worker(), in_pieces)])
    assert call(f"{router.url}/v1/completions", {"prompt": "x", "stream": True}).content == b"".join(events)
    assert_idle(router)
    assert metric(router.url, "warmturn_tokens_total", kind="output", route="direct") == 30
