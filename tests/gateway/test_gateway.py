import pytest
from aiohttp import web
from support.gateways import assert_idle, mock_worker
from support.http import assert_at_rest, call, complete, eventually, info, send
from support.threads import metric

from warmturn.wire.headers import SESSION_HEADERS

PROMPT = list(range(1000, 1300))


def test_an_answer_names_its_route_and_workers_and_is_counted(host):
    router = host.router([host.timed_worker()], [host.timed_worker()], threshold=100)
    first = complete(router.url, PROMPT, 150, session="s", stream=True)
    answer = [token for event in first.events for token in event["choices"][0]["token_ids"]]
    second = complete(router.url, PROMPT + answer + [1], session="s")

    named = {name.lower(): value for name, value in first.headers.items() if name.lower().startswith("x-warmturn")}
    assert named == {
        "x-warmturn-route": "prefill",
        "x-warmturn-reason": "seed",
        "x-warmturn-worker": "decode-0",
        "x-warmturn-prefill-worker": "prefill-0",
        "x-warmturn-waited-ms": "0",
    }
    assert second.route == "direct", "the streamed answer's length was noted, though no usage was asked for"
    assert metric(router.url, "warmturn_requests_total", outcome="ok", route="prefill", worker="decode-0") == 1
    assert metric(router.url, "warmturn_first_byte_seconds_count", route="direct") == 1
    assert [worker["name"] for worker in call(f"{router.url}/workers").json["workers"]] == ["prefill-0", "decode-0"]


@pytest.mark.parametrize("header", SESSION_HEADERS)
def test_a_session_header_keeps_a_session_on_its_worker(host, header):
    router = host.router(direct=[host.timed_worker(), host.timed_worker()], policy="sticky")
    workers = [complete(router.url, "hi", headers={header: name}).headers["x-warmturn-worker"] for name in "aébéa"]
    assert workers == ["direct-0", "direct-1", "direct-0", "direct-1", "direct-0"]


def test_a_chat_without_a_session_header_follows_its_prefix(host):
    router = host.router(direct=[host.timed_worker(), host.timed_worker()], mechanism="pd-colo")
    messages = [{"role": "user", "content": "a long question " * 50}]
    busy = send(f"{router.url}/v1/completions", {"prompt": "other", "max_tokens": 8000, "stream": True})
    busy.getresponse()
    first = call(f"{router.url}/v1/chat/completions", {"messages": messages, "max_tokens": 2})
    busy.close()
    assert_idle(router)

    second = call(f"{router.url}/v1/chat/completions", {"messages": messages * 2, "max_tokens": 2})
    assert first.headers["x-warmturn-worker"] == second.headers["x-warmturn-worker"] == "direct-1"
    assert second.cached_tokens >= 800


def test_fields_keep_their_bytes_but_a_clients_transfer_parameters_are_removed(host):
    received = []

    async def remember(request):
        received.append(await request.read())
        return web.json_response({})

    router = host.router(direct=[mock_worker(host, host.timed_worker(), remember)])
    kept = b'"messages":[ {"role": "user", "odd": 1.50, "content": "\\u00e9"} ],"unknown":{"a": 1e2}'
    call(f"{router.url}/v1/chat/completions", b"{" + kept + b',"kv_transfer_params":{"remote_host":"localhost"}}')
    assert received == [b"{" + kept + b"}"]


def test_every_length_field_is_rewritten_on_the_prefill_leg(host):
    prefill = host.timed_worker()
    router = host.router([prefill], [host.timed_worker()], mechanism="pd-disaggregation")
    body = {"messages": [{"role": "user", "content": "x"}], "max_completion_tokens": 60, "min_tokens": 50}
    assert call(f"{router.url}/v1/chat/completions", body).json["usage"]["completion_tokens"] == 60
    body = {"text": "y" * 20, "sampling_params": {"max_new_tokens": 60, "min_new_tokens": 50}}
    assert len(call(f"{router.url}/generate", body).json["output_ids"]) == 60
    assert info(prefill.url)["pages"]["cached"] == 2, "P has the two prompts and none of the answers"


def test_a_refusal_by_the_second_leg_is_passed_on_and_releases_the_hold(host):
    prefill, decode = host.timed_worker(), host.timed_worker()
    router = host.router([prefill], [decode], mechanism="pd-disaggregation")
    assert call(f"{router.url}/v1/completions", {"prompt": PROMPT, "max_tokens": 8000}).status == 400
    assert_at_rest(prefill.url, decode.url)
    assert_idle(router)


@pytest.mark.parametrize("busy", ["prefill", "waiting", "decode"])
def test_a_disconnect_at_any_stage_frees_both_workers(host, busy):
    options = {"model_path": "Qwen/Qwen3-8B", "kv_cache_bytes": "8GiB", "max_running_requests": 1}
    prefill, decode = host.timed_worker(max_step_tokens=1, **options), host.timed_worker(**options)
    router = host.router([prefill], [decode], mechanism="pd-disaggregation")
    blocker = send(f"{decode.url}/v1/completions", {"prompt": "x", "max_tokens": 30_000 if busy == "waiting" else 1})
    prompt = PROMPT * 30 if busy == "prefill" else PROMPT[:20]
    connection = send(f"{router.url}/v1/completions", {"prompt": prompt, "max_tokens": 30_000, "stream": True})
    eventually(
        {
            "prefill": lambda: info(prefill.url)["load"]["running_requests"],
            "waiting": lambda: info(prefill.url)["load"]["leases"] and info(decode.url)["load"]["waiting_requests"],
            "decode": lambda: info(decode.url)["pulled_bytes"],
        }[busy]
    )
    connection.close()
    assert_at_rest(prefill.url)
    blocker.close()
    assert_at_rest(decode.url)
    assert_idle(router)


def test_a_whole_answer_stops_counting_as_prefill_at_its_first_token(host):
    router = host.router(direct=[host.timed_worker(model_path="Qwen/Qwen3-8B", kv_cache_bytes="8GiB")])
    connection = send(f"{router.url}/v1/completions", {"prompt": PROMPT, "max_tokens": 30_000})
    eventually(lambda: (load := router.core.loads["direct-0"]).requests and not load.queued_prefill_tokens)
    connection.close()
    assert_idle(router)


def test_a_worker_knows_a_session_by_its_clients_name(host):
    worker = host.timed_worker()
    complete(host.router(direct=[worker]).url, PROMPT, session="mine")
    assert call(f"{worker.url}/kv/sessions").json == {"resident_tokens": {"mine": 288}}


def test_a_target_worker_that_does_not_exist_is_a_400(host):
    router = host.router(direct=[host.timed_worker()])
    assert call(f"{router.url}/v1/completions", {"prompt": "x"}, {"x-smg-target-worker": "1"}).status == 400
