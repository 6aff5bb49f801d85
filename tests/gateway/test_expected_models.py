"""No model answers for another that is not up. The scripted SGLang workers take any name, as real ones do."""

import socket

import pytest
from support.gateways import ADMIN, states
from support.http import call, eventually
from support.replicas import hosted_routers
from support.scripted import ScriptedWorker
from support.teams import key_of, teams_file

from warmturn.common.network import free_port

# The two ways in which a request gets an answer although no worker lists its model.
CATCH_ALLS = pytest.mark.parametrize(("engine", "aliases"), [("sglang", ()), ("vllm", ("*=a",))])


def status(router, model, headers=None, path="/v1/completions", **fields):
    named = {"model": model} if model else {}
    return call(router.url + path, {"prompt": "x"} | named | fields, headers).status


@CATCH_ALLS
def test_a_worker_that_has_never_answered_may_have_the_model(host, engine, aliases):
    a, port = ScriptedWorker(host, engine, model="a"), free_port()
    urls = (a.url, f"http://127.0.0.1:{port}")
    router = host.router(direct_url=urls, model_alias=("claude-*=a", *aliases), health_interval_s=0.05)
    assert [status(router, "b", path=path) for path in ("/v1/completions", "/tokenize")] == [503, 503]
    assert call(f"{router.url}/v1/models/b").status == 503
    assert (a.turns, a.other_calls) == ([], [])
    assert [status(router, model) for model in ("a", "claude-x", None)] == [200, 200, 200]
    host.timed_worker(served_model_name="b", port=port)
    eventually(lambda: status(router, "b") == 200)
    assert len(a.turns) == 3


@CATCH_ALLS
def test_names_in_use_are_still_served_while_a_new_worker_loads(host, monkeypatch, engine, aliases):
    a = ScriptedWorker(host, engine, model="a")
    addresses = ["127.0.0.1"]
    resolve_as(monkeypatch, {"workers.test": addresses})
    url = a.url.replace("127.0.0.1", "workers.test")
    router = host.router(direct_url=(url,), follow_dns=True, model_alias=aliases, health_interval_s=0.05)
    assert status(router, "default") == 200
    addresses.append("127.0.0.2")
    eventually(lambda: len(states(router.url)) == 2)
    assert [status(router, model) for model in ("default", "b")] == [200, 503]


@CATCH_ALLS
def test_a_host_name_that_has_yet_to_resolve_may_have_the_model(host, monkeypatch, engine, aliases):
    a = ScriptedWorker(host, engine, model="a")
    resolve_as(monkeypatch, {"b.test": []})
    router = host.router(direct_url=(a.url, "http://b.test:8000"), follow_dns=True, model_alias=aliases)
    assert [status(router, model) for model in "ba"] == [503, 200]


def resolve_as(monkeypatch, addresses_by_name):
    resolve = socket.getaddrinfo

    def resolver(name, *rest, **options):
        addresses = addresses_by_name.get(name, [name])
        if not addresses:
            raise socket.gaierror("no such name")
        return [found for address in addresses for found in resolve(address, *rest, **options)]

    monkeypatch.setattr(socket, "getaddrinfo", resolver)


@CATCH_ALLS
def test_a_model_that_an_alias_leads_to_is_expected(host, engine, aliases):
    a = ScriptedWorker(host, engine, model="a", adapters=["sql"])
    router = host.router(direct=[a], model_alias=("claude-*=b", *aliases))
    assert [status(router, model) for model in ("claude-x", "b", "b:sql")] == [503] * 3
    assert (status(router, "b", lora_path="sql"), a.turns) == (503, [])


@CATCH_ALLS
def test_once_the_models_are_named_a_silent_worker_holds_no_other_name_up(host, engine, aliases):
    a = ScriptedWorker(host, engine, model="a")
    urls = (a.url, f"http://127.0.0.1:{free_port()}")
    router = host.router(direct_url=urls, expect_model=("a", "gpt-oss"), model_alias=("gpt-*=a", *aliases))
    assert [status(router, model) for model in ("gpt-oss", "gpt-5", "default")] == [503, 200, 200]
    assert status(router, None) == (200 if aliases else 400)


@CATCH_ALLS
def test_the_model_of_a_worker_that_was_refused_is_expected(host, tmp_path, engine, aliases):
    a, b = ScriptedWorker(host, engine, model="a"), ScriptedWorker(host, model="b", version="0.1.0")
    router = host.router(direct=[a], model_alias=aliases, admin_key="admin", teams=teams_file(tmp_path, "x", "y"))
    assert call(f"{router.url}/workers", {"url": b.url}, ADMIN).status == 400
    assert (status(router, "b", key_of("x")), a.turns) == (503, [])


@CATCH_ALLS
def test_a_model_that_only_another_router_has_seen_is_expected(host, engine, aliases):
    a, b = (ScriptedWorker(host, engine, model=name) for name in "ab")
    first, second = hosted_routers(host, 2, [a], model_alias=aliases)
    call(f"{first.url}/workers", {"url": b.url}, ADMIN)
    eventually(lambda: status(second, "b", path="/tokenize") == 503, 5)
    call(f"{first.url}/workers/direct-1", headers=ADMIN, method="DELETE")
    eventually(lambda: len(states(first.url)) == 1)
    restarted = host.router(direct=[a], peer_url=(first.url,), admin_key="admin", model_alias=aliases)
    assert (status(restarted, "b", path="/tokenize"), status(restarted, "b"), a.turns) == (503, 503, [])


@pytest.mark.parametrize(("engine", "aliases", "refusal"), [("sglang", (), 503), ("vllm", ("*=a",), 404)])
def test_the_base_model_does_not_answer_for_an_adapter_that_has_gone(host, engine, aliases, refusal):
    """vLLM is still asked, since it may load an adapter on demand."""
    a = ScriptedWorker(host, engine, model="a", adapters=["sql"])
    router = host.router(direct=[a], model_alias=aliases, health_interval_s=0.05)
    a.adapters = []
    eventually(lambda: len(call(f"{router.url}/v1/models").json["data"]) == 1)
    assert status(router, "sql") == refusal


def test_an_alias_that_spells_out_a_retired_models_name_takes_it_over(host):
    new, old = ScriptedWorker(host, model="new"), ScriptedWorker(host, model="old")
    router = host.router(direct=[new, old], model_alias=("old=new",), admin_key="admin")
    call(f"{router.url}/workers/direct-1", headers=ADMIN, method="DELETE")
    eventually(lambda: len(states(router.url)) == 1)
    assert (status(router, "old"), new.turns[0].body["model"]) == (200, "new")
