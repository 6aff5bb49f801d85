"""The worker's HTTP surface, on timed workers."""

import threading
import time
from concurrent.futures import ThreadPoolExecutor

import msgspec
import pytest
import zmq
from support.http import assert_at_rest, call, complete, eventually, info, send

PROMPT = list(range(100))
CHAT = [{"role": "user", "content": "hello"}]


@pytest.fixture(scope="module", params=["worker", "router"])
def server_url(request, module_host):
    worker = module_host.timed_worker()
    if request.param == "worker":
        return worker.url
    return module_host.router([module_host.timed_worker()], [worker], mechanism="pd-disaggregation").url


def hold_steps(worker):
    """Make forward passes block until the first event is set. The second says that one has begun."""
    may_finish, has_begun, run = threading.Event(), threading.Event(), worker.core.model.runner.run
    worker.core.model.runner.run = lambda batch: (has_begun.set(), may_finish.wait(60), run(batch))[-1]
    return may_finish, has_begun


@pytest.mark.parametrize(
    ("path", "body", "status", "cause"),
    [
        ("/v1/completions", {"prompt": [1] * 8193}, 400, "maximum context length is 8192"),
        ("/v1/completions", {"prompt": "x", "max_tokens": 8192}, 400, "8192 output tokens"),
        ("/v1/completions", {"prompt": "x" * 10**6}, 400, "1000000 characters"),
        ("/v1/completions", {"prompt": [1, 49152]}, 400, "49152 is outside the vocabulary"),
        ("/v1/completions", {"prompt": [-1]}, 400, "outside the vocabulary"),
        ("/v1/completions", {"prompt": [2**63]}, 400, "outside the vocabulary"),
        ("/v1/completions", {"prompt": "x", "stop_token_ids": [10**6]}, 400, "outside the vocabulary"),
        ("/v1/completions", {"prompt": [10**30, "a"]}, 400, "outside the vocabulary"),
        ("/v1/chat/completions", {"messages": CHAT, "top_logprobs": 2}, 400, "needs `logprobs`"),
        ("/v1/completions", {"prompt": ""}, 400, "empty"),
        ("/v1/completions", {"prompt": ["a", "b"]}, 400, "one prompt in each request"),
        ("/v1/completions", {}, 400, "`prompt`"),
        ("/v1/completions", b'{"prompt": ', 400, "not valid JSON"),
        ("/v1/completions", b'{"prompt": "\xff"}', 400, "not valid JSON"),
        ("/v1/completions", b"[]", 400, "Expected `object`"),
        pytest.param("/v1/completions", b'{"a":' + b"[" * 10**5, 400, "nested too deeply", id="nesting"),
        ("/v1/completions", {"prompt": "x", "n": 2}, 400, "`n` can only be 1"),
        ("/v1/completions", {"prompt": "x", "frequency_penalty": 0.5}, 400, "frequency_penalty"),
        ("/v1/completions", {"prompt": "x", "guided_regex": "a+"}, 400, "unknown field `guided_regex`"),
        ("/v1/completions", {"prompt": "x", "temperature": -1}, 400, "temperature"),
        ("/v1/completions", {"prompt": "x", "max_tokens": 0}, 400, "max_tokens"),
        ("/v1/completions", {"prompt": "x", "max_tokens": 2, "min_tokens": 3}, 400, "min_tokens"),
        ("/v1/completions", {"prompt": "x", "model": "another"}, 404, "`another` is not served"),
        ("/v1/chat/completions", {"messages": []}, 400, "messages"),
        ("/v1/chat/completions", {"messages": [{"role": "cat", "content": ""}]}, 400, "messages[0].role"),
        ("/v1/chat/completions", {"messages": [{"role": "user", "content": [{"type": "image_url"}]}]}, 400, "text"),
        ("/v1/chat/completions", {"messages": [{"role": "assistant", "tool_calls": [1]}]}, 400, "tool_calls"),
        ("/v1/chat/completions", {"messages": CHAT, "tool_choice": "required"}, 400, "tool_choice"),
        (
            "/v1/chat/completions",
            {"messages": CHAT, "response_format": {"type": "json_object"}},
            400,
            "response_format",
        ),
        ("/generate", {"sampling_params": {}}, 400, "either `text` or `input_ids`"),
        ("/generate", {"text": "x", "sampling_params": {"regex": "a"}}, 400, "regex"),
        ("/v1/embeddings", {}, 404, "Not Found"),
    ],
)
def test_a_bad_request_gets_an_openai_error_and_serving_goes_on(server_url, path, body, status, cause):
    reply = call(server_url + path, body)
    assert reply.status == status
    assert set(reply.json["error"]) == {"message", "type", "param", "code"}
    assert cause in reply.json["error"]["message"]
    assert len(complete(server_url, "still there?", 2).token_ids) == 2


@pytest.mark.parametrize("path", ["/v1/messages", "/v1/messages/count_tokens", "/v1/responses"])
def test_an_api_that_only_real_engines_have_is_a_404_that_says_so(server_url, path):
    reply = call(server_url + path, {"messages": CHAT, "input": "hello", "max_tokens": 5, "stream": True})
    assert reply.status == 404
    assert "need vLLM or SGLang" in reply.json["error"]["message"]


def test_a_timed_worker_reports_how_far_it_overran_its_model(host):
    worker = host.timed_worker()
    runner = worker.core.model.runner
    run = runner.run
    runner.run = lambda batch: (time.sleep(0.05), run(batch))[-1]
    for prompt in (PROMPT, PROMPT[::-1]):
        # Neither idle time nor an earlier request's overrun counts.
        time.sleep(0.2)
        modelled_before_s = runner.modelled_s
        began_s = time.monotonic()
        (leg,) = complete(worker.url, prompt, 4).legs
        unmodelled_s = time.monotonic() - began_s - (runner.modelled_s - modelled_before_s)
        assert 4 * 0.05 <= leg["overrun_s"] <= unmodelled_s


def test_a_pull_that_takes_longer_than_its_link_would_is_an_overrun(host, monkeypatch):
    source, reader = host.timed_worker(), host.timed_worker()
    ticket = complete(source.url, PROMPT, 1, kv_transfer_params={"do_remote_decode": True}).json["kv_transfer_params"]
    monkeypatch.setattr("warmturn.transfer.transports.modelled._take_time", lambda *_: time.sleep(0.3))
    leg = complete(reader.url, PROMPT, 1, kv_transfer_params=ticket).legs[-1]
    modelled_s = leg["pulled_bytes"] / reader.core.model.modelled_times.link_bytes_per_s
    assert leg["pulled_bytes"] and leg["overrun_s"] >= 0.3 - modelled_s


def test_a_body_over_the_limit_is_refused(server_url):
    assert call(f"{server_url}/v1/completions", b" " * (64 * 2**20 + 1)).status == 413


def test_parameters_that_ask_for_nothing_are_accepted(server_url):
    idle = {"n": 1, "presence_penalty": 0.0, "repetition_penalty": 1.0, "logprobs": None, "user": "u", "stop": None}
    assert complete(server_url, ["abc"], **idle).token_ids == complete(server_url, [list(b"abc")]).token_ids


def test_a_stream_carries_ids_usage_and_an_end(server_url):
    reply = complete(server_url, PROMPT, 20, stream=True, stream_options={"include_usage": True})
    *chunks, last = reply.events
    assert [token for chunk in chunks for token in chunk["choices"][0]["token_ids"]] == complete(
        server_url, PROMPT, 20
    ).token_ids
    assert chunks[0]["choices"][0]["prompt_token_ids"] == PROMPT
    assert (last["choices"], last["usage"]["total_tokens"]) == ([], 120)
    assert not any("usage" in chunk for chunk in chunks)
    assert reply.content.endswith(b"data: [DONE]\n\n")
    counted = complete(server_url, PROMPT, 20, stream=True, stream_options={"continuous_usage_stats": True})
    assert all(chunk["usage"]["completion_tokens"] for chunk in counted.events)


def test_a_stop_token_ends_the_answer_and_is_not_spelt(server_url):
    token_ids = complete(server_url, "abc", 8).token_ids
    choice = complete(server_url, "abc", 8, stop_token_ids=[token_ids[3]]).json["choices"][0]
    kept = token_ids[: token_ids.index(token_ids[3])]
    assert (choice["text"], choice["finish_reason"], choice["stop_reason"]) == (
        bytes(kept).decode(),
        "stop",
        token_ids[3],
    )


def test_generate_speaks_as_sglang_does(server_url):
    body = {"text": "g" * 100, "sampling_params": {"max_new_tokens": 5, "temperature": 0, "ignore_eos": True}}
    first = call(f"{server_url}/generate", body).json
    last = call(f"{server_url}/generate", body | {"stream": True}).events[-1]
    assert (last["text"], last["output_ids"]) == (first["text"], first["output_ids"])
    meta = last["meta_info"]
    assert (meta["prompt_tokens"], meta["cached_tokens"], meta["completion_tokens"]) == (100, 96, 5)
    assert (meta["num_retractions"], meta["finish_reason"]) == (0, {"type": "length", "length": 5})
    assert 0 < meta["prefill_finished_time"] - meta["forward_entry_time"] < meta["e2e_latency"]


def test_a_salt_keeps_caches_apart(server_url):
    hits = [complete(server_url, [9] * 40, session="s", cache_salt=salt).cached_tokens for salt in ("a", "b", "a")]
    assert hits == [0, 0, 32]


@pytest.mark.parametrize("stream", [True, False])
def test_a_disconnect_aborts_the_request(host, stream):
    worker = host.timed_worker(model_path="Qwen/Qwen3-8B", kv_cache_bytes="8GiB")
    connection = send(f"{worker.url}/v1/completions", {"prompt": PROMPT, "max_tokens": 40_000, "stream": stream})
    eventually(lambda: info(worker.url)["pages"]["pinned"] > 7)
    connection.close()
    assert_at_rest(worker.url)


def test_a_body_that_belies_its_encoding_is_a_400(host):
    assert call(f"{host.timed_worker().url}/v1/completions", b"plain", {"Content-Encoding": "gzip"}).status == 400


def test_timed_workers_honour_min_tokens_and_null_stream_options(host):
    fields = {"min_tokens": 100, "stop_token_ids": [32], "stream_options": {"include_usage": None}}
    assert len(complete(host.timed_worker().url, "x", 100, **fields).token_ids) == 100


def test_waiting_for_a_hold_that_never_comes_ends_although_others_come_and_go(host, monkeypatch):
    monkeypatch.setattr("warmturn.worker.service._HOLDER_ARRIVAL_S", 0.5)
    worker = host.timed_worker()
    with ThreadPoolExecutor() as threads:
        waiting = threads.submit(call, f"{worker.url}/query?transfer_id=never")
        eventually(
            lambda: complete(worker.url, "x", 1, kv_transfer_params={"do_remote_decode": True}) and waiting.done()
        )
    assert waiting.result().status == 200


def test_during_a_forward_pass_the_worker_answers_offers_and_pulls(host):
    busy, idle = host.timed_worker(), host.timed_worker()
    complete(busy.url, PROMPT)
    complete(idle.url, PROMPT[::-1])
    may_finish, has_begun = hold_steps(busy)
    with ThreadPoolExecutor() as threads:
        threads.submit(complete, busy.url, "computing")
        assert has_begun.wait(20)
        assert complete(idle.url, PROMPT, kv_transfer_params={"remote_bootstrap_addr": busy.url}).cached_tokens == 96
        pulling = threads.submit(
            complete, busy.url, PROMPT[::-1], kv_transfer_params={"remote_bootstrap_addr": idle.url}
        )
        eventually(lambda: info(busy.url)["pulled_bytes"])
        may_finish.set()
        assert pulling.result().cached_tokens == 96


def test_priority_overtakes_in_the_queue_and_admission_sees_the_queue(host):
    worker = host.timed_worker(max_running_requests=1)
    complete(worker.url, PROMPT, session_id="s")
    idle = call(f"{worker.url}/kv/admission?session_id=s&tokens=500").json
    assert (idle["has_room"], idle["resident_tokens"], idle["recommended_pause_ms"]) == (True, 96, 0)
    assert not call(f"{worker.url}/kv/admission?tokens=10000000").json["has_room"]

    may_finish, has_begun = hold_steps(worker)
    with ThreadPoolExecutor() as threads:
        threads.submit(complete, worker.url, "running")
        assert has_begun.wait(20)
        patient = threads.submit(complete, worker.url, "p" * 40)
        eventually(lambda: info(worker.url)["load"]["waiting_requests"] == 1)
        urgent = threads.submit(complete, worker.url, "p" * 40, priority=-1)
        eventually(lambda: info(worker.url)["load"]["waiting_requests"] == 2)
        saturated = call(f"{worker.url}/kv/admission").json
        may_finish.set()
    assert not saturated["has_room"] and saturated["recommended_pause_ms"] > 0
    assert (urgent.result().cached_tokens, patient.result().cached_tokens) == (0, 32)


def test_the_transfer_id_form_works_with_the_reader_arriving_first(host):
    prefill, decode = host.timed_worker(bootstrap_port=0), host.timed_worker()
    engine_id = call(f"{prefill.bootstrap_url}/query").json["0"]["engine_id"]
    assert engine_id == info(prefill.url)["engine_id"]
    reading = {"do_remote_prefill": True, "remote_engine_id": engine_id, "remote_bootstrap_addr": prefill.bootstrap_url}
    may_finish, has_begun = hold_steps(prefill)
    with ThreadPoolExecutor() as threads:
        answer = threads.submit(complete, decode.url, PROMPT, kv_transfer_params=reading | {"transfer_id": "t"})
        threads.submit(
            complete, prefill.url, PROMPT, 1, kv_transfer_params={"do_remote_decode": True, "transfer_id": "t"}
        )
        assert has_begun.wait(20)
        assert info(decode.url)["pages"]["pinned"] == 0
        may_finish.set()
    assert (answer.result().legs[0]["pulled_tokens"], answer.result().cached_tokens) == (96, 0)
    assert_at_rest(prefill.url, decode.url)


def test_a_hold_blocks_a_flush_until_it_is_released_or_read(host):
    prefill, decode = host.timed_worker(), host.timed_worker()
    complete(prefill.url, PROMPT, 1, kv_transfer_params={"do_remote_decode": True, "transfer_id": "t"})
    assert info(prefill.url)["pages"]["pinned"] == 6
    assert call(f"{prefill.url}/reset_prefix_cache", b"").json == {"success": False}
    assert call(f"{prefill.url}/flush_cache?timeout=0.1", b"").status == 400
    assert [call(f"{prefill.url}/kv/release", {"transfer_id": "t"}).json["released"] for _ in range(2)] == [True, False]

    # A reader that has everything already still ends the hold.
    complete(decode.url, PROMPT)
    ticket = complete(prefill.url, PROMPT, 1, kv_transfer_params={"do_remote_decode": True}).json["kv_transfer_params"]
    assert complete(decode.url, PROMPT, kv_transfer_params=ticket).legs[1]["pulled_bytes"] == 0
    assert call(f"{prefill.url}/flush_cache", b"").status == 200
    assert complete(prefill.url, PROMPT).cached_tokens == 0


def test_drop_frees_a_session_unless_a_newer_turn_has_come(host):
    worker = host.timed_worker()
    complete(worker.url, PROMPT, session="s", headers={"x-warmturn-turn": "5"})
    freed = [call(f"{worker.url}/kv/drop", {"session_id": "s", "turn": turn}).json["freed_tokens"] for turn in (4, 5)]
    assert freed == [0, 96]


def test_kv_events_are_published_and_can_be_replayed(host):
    worker = host.timed_worker(kv_events_port=0)
    source = info(worker.url)["kv_events"]
    with zmq.Context() as context, context.socket(zmq.SUB) as live, context.socket(zmq.DEALER) as replay:
        live.subscribe(source["topic"])
        live.connect(source["endpoint"])
        complete(worker.url, PROMPT, 20)
        call(f"{worker.url}/flush_cache", b"")

        replay.connect(source["replay_endpoint"])
        replay.send_multipart([b"", (0).to_bytes(8, "big")])
        *batches, end = (replay.recv_multipart() for _ in range(4))
        prompt, answer, removed = (msgspec.msgpack.decode(frames[3])[1][0] for frames in batches)
        assert int.from_bytes(end[2], "big", signed=True) == -1
        assert (len(prompt["block_hashes"]), prompt["parent_block_hash"]) == (6, None)
        assert (answer["type"], answer["parent_block_hash"]) == ("BlockStored", prompt["block_hashes"][-1])
        assert removed["block_hashes"] == prompt["block_hashes"] + answer["block_hashes"]

        eventually(lambda: complete(worker.url, PROMPT) and call(f"{worker.url}/flush_cache", b"") and live.poll(50))
        assert live.recv_multipart()[0] == b"kv"


def test_the_defaults_that_other_routers_fill_in_are_taken(host):
    filled = {"no_stop_trim": False, "continue_final_message": False, "return_hidden_states": False}
    filled |= {"separate_reasoning": True, "stream_reasoning": True, "include_reasoning": True}
    url, body = f"{host.timed_worker().url}/v1/chat/completions", {"messages": [{"role": "user", "content": "hi"}]}
    assert call(url, body | filled | {"max_tokens": 2}).status == 200
    assert call(url, body | {"continue_final_message": True}).json["error"]["code"] == "unsupported_parameter"
