"""Requests that real engines refused, in their own words, and hand-offs that they failed."""

import json

import pytest
from support.exchanges import RECORDINGS, thinking_requests, too_long_requests
from support.gateways import assert_idle, engine
from support.http import call, eventually
from support.mocks import fixed
from support.scripted import MODEL, Fault, ScriptedWorker, scripted_fleet
from support.threads import PATHS, AgentThread, is_whole

ENGINES = ["vllm", "sglang"]
REFUSALS = {name: json.loads((RECORDINGS / f"{name}-refusals.json").read_text()) for name in ENGINES}
THINKING = thinking_requests()
BUDGET = "thinking enabled, whole"
PD = {"mechanism": "pd-disaggregation", "health_interval_s": 3600}


def ask(router, name):
    path, body = THINKING[name]
    return call(router.url + path, body | {"model": MODEL})


def refusing_thinking(exchange, kind="enabled"):
    return lambda turn: exchange if turn.body.get("thinking", {}).get("type") == kind else None


def thinking_seen_by(worker):
    return [turn.body.get("thinking", {}).get("type") for turn in worker.turns]


def assert_nobody_blamed(router):
    assert_idle(router)
    assert not router.core.health.failing()


@pytest.mark.parametrize("engine_name", ENGINES)
@pytest.mark.parametrize("name", too_long_requests())
def test_a_prompt_that_is_too_long_is_refused_and_not_tried_elsewhere(host, logged, engine_name, name):
    router, workers = scripted_fleet(host, 2, engine_name, fault=REFUSALS[engine_name][name])
    path, body = too_long_requests()[name]
    reply = call(router.url + path, body)
    assert (reply.status, b"maximum context length" in reply.content) == (400, True)
    assert [entry["outcome"] for entry in logged(1)] == ["refused"]
    assert sum(len(worker.turns) for worker in workers) == 1


@pytest.mark.parametrize(
    ("engine_name", "name"), [(each, name) for each in ENGINES for name in THINKING if name in REFUSALS[each]]
)
def test_thinking_that_a_worker_refuses_is_left_out(host, engine_name, name):
    kind = THINKING[name][1]["thinking"]["type"]
    refusals = []

    def refuse(turn):
        refusal = refusing_thinking(REFUSALS[engine_name][name], kind)(turn)
        refusals.append(bool(refusal))
        return refusal

    router, _ = scripted_fleet(host, 1, engine_name, {"max_attempts": 1}, fault_for=refuse)
    assert [is_whole(ask(router, name)) for _ in range(2)] == [True, True]
    assert refusals == [True, False, False]
    assert_nobody_blamed(router)


def test_a_worker_that_takes_no_budget_is_still_told_not_to_think(host):
    router, (worker,) = scripted_fleet(host, 1, fault_for=refusing_thinking(REFUSALS["vllm"][BUDGET]))
    for kind in ("enabled", "disabled", "adaptive"):
        assert is_whole(ask(router, f"thinking {kind}, whole"))
    assert thinking_seen_by(worker) == ["enabled", None, "disabled", "adaptive"]


def test_thinking_is_left_out_of_both_legs(host):
    fault_for = refusing_thinking(REFUSALS["sglang"][BUDGET])
    pair = [ScriptedWorker(host, "sglang", role, fault_for=fault_for, token_s=0.01) for role in ("prefill", "decode")]
    router = host.router(pair[:1], pair[1:], **PD)
    assert is_whole(ask(router, BUDGET))
    assert [thinking_seen_by(worker)[-1] for worker in pair] == [None, None]
    assert_nobody_blamed(router)


def test_a_worker_that_has_restarted_is_asked_to_think_again(host):
    fault_for = refusing_thinking(REFUSALS["sglang"][BUDGET])
    router, (worker,) = scripted_fleet(host, 1, "sglang", {"health_interval_s": 0.02}, fault_for=fault_for)
    assert is_whole(ask(router, BUDGET))
    worker.fault_for = lambda turn: None
    worker.random_seed += 1
    eventually(lambda: is_whole(ask(router, BUDGET)) and thinking_seen_by(worker)[-1] == "enabled")


def test_an_error_that_only_quotes_such_a_refusal_is_passed_on(host):
    refusal = REFUSALS["sglang"][BUDGET]
    quoting = refusal | {"reply": refusal["reply"].replace('"message":"', '"message":"Bad content: ')}
    router, (worker,) = scripted_fleet(host, 1, "sglang", fault=quoting)
    assert [ask(router, BUDGET).status for _ in range(2)] == [400, 400]
    assert thinking_seen_by(worker) == ["enabled"] * 2


def vllm_prefill_worker(host, health):
    pages = {"/v1/models": fixed({"data": [{"id": MODEL, "owned_by": "vllm"}]}), "/health": fixed("", health)}
    return engine(host, "vllm", {"kv_transfer_params": {"remote_request_id": "r"}}, pages=pages)


def failing_to_load(turn):
    return Fault.ERROR_BEFORE_TOKEN if "kv_transfer_params" in turn.body else None


@pytest.mark.parametrize("stream", [True, False], ids=["streamed", "whole"])
@pytest.mark.parametrize("api", PATHS)
@pytest.mark.parametrize(("health", "decode_count"), [(503, 2), (200, 1)], ids=["died", "lease-ran-out"])
def test_kv_that_vllm_cannot_load_is_the_prefill_workers_fault(host, logged, health, decode_count, api, stream):
    decode = [ScriptedWorker(host, fault_for=failing_to_load) for _ in range(decode_count)]
    router = host.router([vllm_prefill_worker(host, health)], decode, **PD)
    reply = AgentThread("a", api, stream=stream).ask(router.url)
    assert (is_whole(reply), reply.route) == (True, "direct")
    assert [entry["failed_worker"] for entry in logged(2)] == ["prefill-0", None]
    assert router.core.health.failing() == {"prefill-0"}


def test_a_decode_worker_that_fails_beside_a_sound_prefill_worker_is_to_blame(host, logged):
    decode = [ScriptedWorker(host, fault=500), ScriptedWorker(host)]
    router = host.router([vllm_prefill_worker(host, 200)], decode, policy="default", **PD)
    reply = AgentThread("a").ask(router.url)
    assert (is_whole(reply), reply.route) == (True, "prefill")
    assert [entry["failed_worker"] for entry in logged(2)] == ["decode-0", None]
