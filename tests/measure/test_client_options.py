"""Chat prompts, header modes, pool polling, the heartbeat and the key."""

import logging

import pytest
from aiohttp import web
from support.mocks import event, fixed, playing, recorder, streaming
from support.traces import session, trace_file

ONE_TOKEN = streaming(playing(0.05, event(token_ids=[1], finish_reason="length")))


def test_chat_prompts_land_on_their_lengths_and_carry_the_answer(host, replay, tmp_path):
    trace = trace_file(tmp_path, session("s", [400, 700, 805, 1500], output=100))
    result = replay(trace, "--router-url", host.timed_worker().url, "--prompt-format", "chat")
    records = list(result.records.values())
    # The third turn adds less than the template does, and the fourth makes up for it.
    assert [each["prompt_tokens"] - each["input_length"] for each in records] == pytest.approx([0, 0, 18, 0], abs=3)
    assert records[1]["cached_tokens"] >= 496
    assert (result.summary["turns_without_answer"], result.summary["lengths_drifted"]) == (0, False)


def test_a_chat_server_that_refuses_extensions_gets_plain_requests(host, replay, tmp_path):
    async def strict(request):
        if set(await request.json()) - {"model", "messages", "max_tokens", "stream", "stream_options"}:
            return web.json_response({"error": {"message": "unknown parameter"}}, status=400)
        return web.json_response({"choices": [{"message": {"content": "a"}, "finish_reason": "stop"}]})

    flags = ["--router-url", host.mock({"/v1/chat/completions": strict}).url, "--model", "m", "--prompt-format", "chat"]
    assert replay(trace_file(tmp_path, session("s", [10, 30])), *flags).status == 0


@pytest.mark.parametrize("lists_models", [True, False])
@pytest.mark.parametrize(
    ("given", "served"),
    [
        ("/api/openai", "/api/openai"),
        ("/v1beta/openai/", "/v1beta/openai"),
        ("/api/openai/chat/completions", "/api/openai"),
        ("", ""),
        ("/proxy", "/proxy/v1"),
        ("/proxy/v1/", "/proxy/v1"),
    ],
)
def test_any_base_url_of_openais_client(host, replay, tmp_path, given, served, lists_models):
    async def chat(request):
        if not await request.read():
            return web.Response(status=400)
        return web.json_response({"choices": [{"message": {"content": "a"}, "finish_reason": "stop"}]})

    routes = {f"{served}/chat/completions": chat}
    if lists_models:
        routes[f"{served}/models"] = fixed('{"data": [{"id": "m"}]}')
    flags = ["--router-url", host.mock(routes).url + given, "--prompt-format", "chat"]
    result = replay(trace_file(tmp_path, session("s", [10])), *flags, *([] if lists_models else ["--model", "m"]))
    assert (result.status, result.summary["failed"]) == (0, 0)


@pytest.mark.parametrize(
    ("mode", "has_sessions", "key_count"),
    [("auto", True, 2), ("auto", False, 0), ("none", True, 0), ("routing-key", False, 2)],
)
def test_when_a_session_is_named(host, replay, tmp_path, mode, has_sessions, key_count):
    trace = trace_file(tmp_path, session("é\n", [10, 30]), session("b", [10]))
    if not has_sessions:
        trace.write_text("Timestamp,Request tokens,Response tokens\n0,5,1\n0,5,1")
    server, exchanges = recorder(host)
    replay(trace, *server, "--header-mode", mode)
    assert len({body["headers"].get("x-smg-routing-key") for body, _ in exchanges} - {None}) == key_count


@pytest.mark.parametrize(("policy", "targets"), [("default", ["0", "1", "2", "0"]), ("kv-aware", ["0"] * 4)])
def test_the_policy_can_run_in_the_replayer(host, replay, tmp_path, policy, targets):
    server, exchanges = recorder(host)
    flags = [trace_file(tmp_path, session("s", [100, 130, 160, 190])), *server, "--header-mode", "target-worker"]
    assert replay(*flags).status == 2, "the number of workers is not known"
    replay(*flags, "--direct-workers", 3, "--policy", policy)
    assert [body["headers"]["x-smg-target-worker"] for body, _ in exchanges] == targets


def test_our_router_obeys_the_replayers_choice(host, replay, tmp_path):
    router = host.router([host.timed_worker()], [host.timed_worker(), host.timed_worker()], policy="sticky")
    flags = ["--router-url", router.url, "--header-mode", "target-worker", "--policy", "default"]
    result = replay(trace_file(tmp_path, session("s", [100, 130, 160])), *flags)
    assert [record["worker"] for record in result.records.values()] == ["decode-0", "decode-1", "decode-0"]


@pytest.mark.parametrize(("flags", "sessions"), [([], {"s": 160}), (["--pool-poll-no-sessions"], None)])
def test_polling_samples_the_answering_workers(host, replay, tmp_path, flags, sessions):
    router = host.router([host.timed_worker()], [host.timed_worker()])
    trace = trace_file(tmp_path, session("s", [160, 200], think_s=0.4))
    samples = replay(trace, "--router-url", router.url, "--pool-poll-interval-s", 0.02, *flags).lines(
        "d-pool-timeseries.jsonl"
    )
    assert {sample["worker"] for sample in samples} == {"decode-0"}
    assert sessions in [sample["sessions"] for sample in samples if sample["pages"]["cached"] == 10]


def test_polling_reads_an_engines_metrics_and_is_refused_without_them(host, replay, tmp_path):
    page = 'vllm:kv_cache_usage_perc{engine="0"} 0.25\nvllm:num_requests_waiting{engine="0"} 3.0\n'
    page += 'vllm:num_requests_waiting_by_reason{engine="0",reason="capacity"} 3.0\n'
    flags = [trace_file(tmp_path, session("s", [10])), "--pool-poll-interval-s", 1]
    server = host.mock({"/v1/completions": ONE_TOKEN, "/metrics": fixed(page)})
    sample = replay(*flags, "--router-url", server.url, "--model", "m").lines("d-pool-timeseries.jsonl")[0]
    assert (sample["used_share"], sample["waiting_requests"], sample["running_requests"]) == (0.25, 3, None)
    assert replay(*flags, *recorder(host)[0]).status == 2


def test_the_heartbeat_shows_requests_in_flight_and_can_be_turned_off(host, replay, tmp_path):
    flags = [trace_file(tmp_path, session("s", [10, 30])), *recorder(host, delay_s=0.15)[0]]
    assert not (replay(*flags, "--progress-interval-s", 0).folder / "replay-progress.jsonl").exists()
    beats = replay(*flags, "--progress-interval-s", 0.02).lines("replay-progress.jsonl")
    counts = [(beat["requests"], beat["sent"], beat["finished"]) for beat in beats]
    assert (2, 1, 0) in counts
    assert counts[-1] == (2, 2, 2)


@pytest.mark.parametrize("is_from_environment", [True, False])
def test_the_key_is_sent_and_is_written_nowhere(
    host, replay, tmp_path, monkeypatch, capsys, caplog, is_from_environment
):
    async def refuse(request):
        return web.Response(text=f"not allowed: {request.headers['Authorization']}", status=403)

    flags = ["--router-url", host.mock({"/v1/completions": refuse}).url, "--model", "m", "-v"]
    if is_from_environment:
        monkeypatch.setenv("WARMTURN_API_KEY", "sk-secret")
    else:
        flags += ["--api-key", "sk-secret"]
    with caplog.at_level(logging.DEBUG):
        result = replay(trace_file(tmp_path, session("s", [10])), *flags)
    assert result.records["s1"]["error"] == "HTTP 403: not allowed: Bearer [key]"
    written = [*capsys.readouterr(), caplog.text, *(file.read_text() for file in result.folder.iterdir())]
    assert not any("sk-secret" in text for text in written)


def test_a_missing_key_is_named_before_an_earlier_run_is_overwritten(host, replay, tmp_path, capsys):
    trace = trace_file(tmp_path, session("s", [10]))
    earlier = replay(trace, *recorder(host)[0], "--label", "first")
    assert replay(trace, "--router-url", host.mock({"/v1/models": fixed("", 401)}).url).status == 2
    assert "--api-key" in capsys.readouterr().err
    assert (earlier.summary["label"], len(earlier.lines("metrics.jsonl"))) == ("first", 1)
