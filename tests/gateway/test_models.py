"""Several models behind one address."""

import asyncio
import json

import pytest
from support.gateways import ADMIN, assert_idle, sglang, states, worker_of
from support.http import call, complete, eventually
from support.mocks import fixed
from support.scripted import ScriptedWorker
from support.threads import AgentThread, is_whole, metric

from warmturn.common.errors import UsageError
from warmturn.common.network import free_port
from warmturn.gateway.settings import ServingSettings
from warmturn.measure.client import Client
from warmturn.measure.servers import describe_server
from warmturn.trace.load import load_trace

PROMPT = list(range(300))
WATCHFUL = {"health_interval_s": 0.05, "admin_key": "admin"}
BODIES = {
    "/v1/completions": {"prompt": "x"},
    "/v1/chat/completions": {"messages": []},
    "/v1/responses": {"input": "x"},
    "/v1/messages": {"messages": []},
    "/generate": {"text": "x"},
    "/tokenize": {"prompt": "x"},
    "/v1/messages/count_tokens": {"messages": []},
}


def ask(router, model, path="/v1/completions", **fields):
    return call(router.url + path, BODIES[path] | fields | ({"model": model} if model else {}))


def scripted(host, *models, engine="vllm", **options):
    workers = [ScriptedWorker(host, engine, model=model, adapters=[f"{model}-sql"]) for model in models]
    return host.router(direct=workers, **options), workers


def test_each_model_has_its_own_workers_sessions_and_metrics(host, logged):
    workers = [host.timed_worker(served_model_name=name) for name in "abab"]
    router = host.router(direct=workers, **WATCHFUL)
    first = {model: complete(router.url, PROMPT, session="s", model=model) for model in "ab"}
    second = {model: complete(router.url, [*PROMPT, 1], session="s", model=model) for model in "ab"}
    listed = call(f"{router.url}/workers", None, ADMIN).json["workers"]
    assert [(each["model"], each["target_index"]) for each in listed] == [("a", 0), ("b", 0), ("a", 1), ("b", 1)]
    for model in "ab":
        assert (first[model].json["model"], first[model].cached_tokens) == (model, 0)
        assert (worker_of(second[model]), second[model].cached_tokens) == (worker_of(first[model]), 288)
        eventually(lambda model=model: metric(router.url, "warmturn_requests_total", model=model) == 2)
        assert metric(router.url, "warmturn_tokens_total", model=model, kind="cached") == 288
        assert metric(router.url, "warmturn_worker_up", model=model) == 2
        assert metric(router.url, "warmturn_gate_binds", model=model) == 1
    assert [entry["model"] for entry in logged(4)] == list("abab")
    assert worker_of(complete(router.url, "x", headers={"x-smg-target-worker": "1"}, model="b")) == "direct-3"
    assert call(f"{router.url}/generate", {"model": "b", "text": "x"}).status == 200
    assert_idle(router)


def test_models_may_differ_in_all_that_one_models_workers_may_not(host):
    workers = [host.timed_worker(served_model_name=name, dtype=name) for name in ("bfloat16", "float32")]
    router = host.router(direct=[*workers, ScriptedWorker(host, "sglang")])
    assert [worker_of(ask(router, model)) for model in ("base", "float32")] == ["direct-2", "direct-1"]


@pytest.mark.parametrize("path", BODIES)
def test_an_unknown_model_is_a_404_in_that_apis_shape_and_none_is_a_400(host, path):
    router, workers = scripted(host, "a", "b", engine="sglang")
    reply = ask(router, "c", path)
    error = reply.json["error"]
    assert (reply.status, "`a`, `b`" in error["message"]) == (404, True)
    assert error["type"] == "not_found_error" if "messages" in path else error["code"] == "model_not_found"
    assert ask(router, None, path).status == 400
    assert not any(worker.turns or worker.other_calls for worker in workers)


def test_with_one_model_its_engine_judges_other_names(host):
    lenient, (worker,) = scripted(host, "a", engine="sglang")
    assert [ask(lenient, model).status for model in (None, "claude-opus")] == [200, 200]
    assert worker.turns[-1].body["model"] == "claude-opus"
    strict, _ = scripted(host, "a")
    assert [ask(strict, model).status for model in (None, "claude-opus")] == [200, 404]


def test_adapters_lists_and_passthrough_routes_follow_the_model(host):
    router, (a, b) = scripted(host, "a", "b")
    assert [card["id"] for card in call(f"{router.url}/v1/models").json["data"]] == ["a", "a-sql", "b", "b-sql"]
    assert [worker_of(ask(router, model)) for model in ("b-sql", "a-sql")] == ["direct-1", "direct-0"]
    assert [ask(router, "b", "/tokenize").status for _ in range(2)] == [200, 200]
    assert (a.other_calls, b.other_calls) == ([], ["/tokenize"] * 2)


def test_sglangs_ways_to_name_an_adapter_choose_the_model(host):
    cards = [{"id": "b", "owned_by": "sglang"}, {"id": "b-sql", "parent": "b"}]
    b = sglang(host, "null", pages={"/v1/models": fixed({"data": cards})})
    router = host.router(direct=[sglang(host, "null"), b])
    assert worker_of(ask(router, "b:b-sql")) == "direct-1"
    assert worker_of(ask(router, None, "/generate", lora_path="b-sql")) == "direct-1"
    ask(router, "b-sql", "/generate")
    assert b.bodies[-1] == {"text": "x", "lora_path": "b-sql"}


@pytest.mark.parametrize("api", ["chat", "messages", "responses"])
def test_an_alias_reaches_the_worker_as_a_name_that_it_takes(host, api):
    aliases = ("claude-haiku-*=a", "claude-*=b-sql", "gpt-?=absent", "*=b")
    router, (a, b) = scripted(host, "a", "b", model_alias=aliases)
    for asked, worker, name in [("claude-haiku-4", a, "a"), ("claude-x", b, "b-sql"), ("a", a, "a"), (None, b, "b")]:
        assert is_whole(AgentThread("t", api, model=asked).ask(router.url))
        assert worker.turns.pop().body["model"] == name
    assert ask(router, "gpt-5").status == 503
    assert call(f"{router.url}/v1/models/claude-haiku-4").json["id"] == "a"


def test_an_alias_leaves_the_other_fields_bytes(host):
    router, (worker,) = scripted(host, "a", model_alias=("gpt-*=a",))
    odd = b'[ {"role":"user",  "content":"caf\\u00e9 1.0e0"} ]'
    assert call(f"{router.url}/v1/chat/completions", b'{"model":"gpt-5","messages":%b}' % odd).status == 200
    assert worker.turns[0].content == b'{"model":"a","messages":%b}' % odd


@pytest.mark.parametrize("alias", ["claude-*", "=a", "claude-*="])
def test_half_an_alias_is_refused(alias):
    with pytest.raises(UsageError, match="--model-alias takes PATTERN=MODEL"):
        ServingSettings(model_alias=(alias,))


def test_a_stored_response_stays_with_its_model(host):
    router, _ = scripted(host, "a", "b")
    stored = ask(router, "b", "/v1/responses").json["id"]
    assert worker_of(ask(router, None, "/v1/responses", previous_response_id=stored)) == "direct-1"
    assert call(f"{router.url}/v1/responses/{stored}").status == 200
    crossed = ask(router, "a", "/v1/responses", previous_response_id=stored)
    assert (crossed.status, crossed.json["error"]["param"]) == (400, "previous_response_id")


def test_a_model_whose_workers_have_gone_is_awaited_and_no_other_answers_for_it(host, monkeypatch):
    router, (a, b) = scripted(host, "a", "b", engine="sglang", model_alias=("*=a",), **WATCHFUL)
    b.stop()
    eventually(lambda: states(router.url)["direct-1"] == "down")
    assert (ask(router, "b").status, call(f"{router.url}/readyz").status) == (503, 200)
    call(f"{router.url}/workers/direct-1", headers=ADMIN, method="DELETE")
    eventually(lambda: [pool.name for pool in router.registry.pools] == ["a"])
    assert [ask(router, model).status for model in ("b", "b-sql")] == [503, 503]
    monkeypatch.setattr("warmturn.gateway.expected_models._AWAITED_S", 0)
    assert (ask(router, "b").status, a.turns) == (404, [])
    call(f"{router.url}/workers", {"url": ScriptedWorker(host, model="b").url}, ADMIN)
    assert worker_of(ask(router, "b")) == "direct-2"


def test_a_router_that_restarts_while_a_model_is_down_does_not_deny_it(host):
    port = free_port()
    urls = (host.timed_worker(served_model_name="a").url, f"http://127.0.0.1:{port}")
    router = host.router(direct_url=urls, **WATCHFUL)
    assert ask(router, "b").status == 503
    host.timed_worker(served_model_name="b", port=port)
    eventually(lambda: ask(router, "b").status == 200)
    assert ask(router, "c").status == 404


def test_an_alias_to_itself_keeps_another_model_from_answering_for_one_that_is_not_up(host):
    router, (a,) = scripted(host, "a", engine="sglang", model_alias=("b=b", "*=a"))
    assert (ask(router, "b").status, a.turns) == (503, [])


def test_a_server_that_restarts_with_another_model_changes_sides(host):
    router, (_, changing) = scripted(host, "a", "a", **WATCHFUL)
    changing.model = "b"
    eventually(lambda: len(list(router.registry.pools)) == 2)
    assert [worker_of(ask(router, model)) for model in "aaab"] == ["direct-0"] * 3 + ["direct-1"]
    assert_idle(router)


@pytest.mark.parametrize(("model", "workers"), [("a", [0, 2]), ("b", [1]), ("b-sql", [1]), (None, [0, 2])])
def test_a_replay_is_told_only_of_its_models_workers(host, model, workers):
    router, _ = scripted(host, "a", "b", "a")

    async def described():
        async with Client() as client:
            return await describe_server(client, router.url, model)

    assert [each.name for each in asyncio.run(described()).workers] == [f"direct-{index}" for index in workers]


def test_a_record_shares_nothing_between_models_and_is_not_taken_for_one_models(host, tmp_path, caplog):
    path = tmp_path / "served.jsonl"
    router = host.router(direct=[host.timed_worker(served_model_name=name) for name in "ab"], record=path)
    for model in "ab":
        complete(router.url, PROMPT, session="s", model=model)
    assert_idle(router)
    _, a, b = map(json.loads, path.read_text().splitlines())
    assert (a["model"], b["model"]) == ("a", "b")
    assert a["session"] != b["session"]
    assert a["keys"][:8] != b["keys"][:8]

    assert load_trace(path).origin.format == "recorded by the router, for 2 models"
    assert "the turns of 2 models, which are read as one workload: 'a' (1), 'b' (1)" in caplog.text
    caplog.clear()
    path.write_text("".join(line for line in path.read_text().splitlines(True) if '"model":"a"' not in line))
    trace = load_trace(path)
    assert (trace.origin.format, len(trace.requests), caplog.text) == ("recorded by the router", 1, "")
