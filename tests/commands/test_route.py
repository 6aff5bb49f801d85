"""`warmturn route` as a process, in front of worker processes that are killed, frozen and restarted under load."""

import itertools
import os
import signal
import subprocess
import threading
from concurrent.futures import ThreadPoolExecutor
from contextlib import ExitStack

import pytest
from support.gateways import states
from support.http import assert_at_rest, call, eventually, send
from support.namespaces import NetworkHost, on_private_network
from support.processes import running, wait_until_up

from warmturn.common.network import free_port

ROLES = ("prefill", "decode", "direct")


@pytest.mark.slow
def test_every_request_ends_while_each_kind_of_worker_is_killed_frozen_and_restarted():
    disturb_under_load(dict.fromkeys(ROLES, NetworkHost("127.0.0.1", [])))


@pytest.mark.slow
def test_and_with_each_on_a_host_of_its_own_whose_cable_is_also_pulled(monkeypatch):
    monkeypatch.setenv("WARMTURN_KV_SECRET", "shared")
    on_private_network(ROLES, disturb_under_load)


def disturb_under_load(hosts):
    ports, router_port, stopping, outcomes = {role: free_port() for role in ROLES}, free_port(), threading.Event(), []

    def start(role):
        flags = ["--engine=timed", "--host", hosts[role].address, "--port", ports[role]]
        return stack.enter_context(running("worker", *flags, prefix=hosts[role].prefix, stderr=subprocess.DEVNULL))

    def converse(number):
        for turn in itertools.takewhile(lambda _: not stopping.is_set(), itertools.count()):
            body = {"prompt": f"{number} {turn // 3} " * 40 * (1 + turn % 3), "max_tokens": 40, "stream": True}
            reply = call(f"{url}/v1/completions", body, {"x-session-id": f"{number}-{turn // 3}"})
            last = reply.events[-1] if reply.status == 200 else reply.json
            is_whole = reply.content.endswith(b"data: [DONE]\n\n")
            assert is_whole or last["error"]["message"]
            outcomes.append(is_whole)

    def wait_for(role, state):
        eventually(lambda: states(url)[f"{role}-0"] == state, 60)
        served = sum(outcomes)
        eventually(lambda: sum(outcomes) > served + 6, 60)

    with ExitStack() as stack, ThreadPoolExecutor(6) as threads:
        workers = {role: start(role) for role in ROLES}
        urls = {role: wait_until_up(workers[role], ports[role], address=hosts[role].address) for role in ROLES}
        flags = [f"--{role}-url={each}" for role, each in urls.items()] + ["--kvcache-direct-max-uncached-tokens=30"]
        flags += ["--health-interval-s=0.05", "--health-timeout-s=0.7", "--port", router_port]
        url = wait_until_up(stack.enter_context(running("route", *flags, stderr=subprocess.DEVNULL)), router_port)
        clients = [threads.submit(converse, number) for number in range(6)]
        try:
            for role in ROLES:
                for state in ("down", "up") if hosts[role].cable else ():
                    hosts[role].set_link(state)
                    wait_for(role, state)
                workers[role].send_signal(signal.SIGSTOP)
                wait_for(role, "down")
                workers[role].send_signal(signal.SIGCONT)
                wait_for(role, "up")
                workers[role].kill()
                wait_for(role, "down")
                workers[role] = start(role)
                wait_for(role, "up")
        finally:
            stopping.set()
        for client in clients:
            client.result(60)
        assert not any(each["requests_in_flight"] for each in call(f"{url}/workers").json["workers"])
        assert b"warmturn_open_requests 0.0" in call(f"{url}/metrics").content
        assert_at_rest(urls["direct"], urls["decode"])


@pytest.mark.parametrize(("tokens", "drain_s", "is_whole"), [(150, 60, True), (30_000, 0.1, False)])
def test_sigterm_lets_answers_finish_and_turns_new_requests_away(host, tokens, drain_s, is_whole):
    worker, port = host.timed_worker(model_path="Qwen/Qwen3-8B", kv_cache_bytes="8GiB"), free_port()
    flags = ["--direct-url", worker.url, "--port", port, "--drain-timeout-s", drain_s, "-v"]
    keys = {
        "WARMTURN_API_KEY": "sk-secret",
        "WARMTURN_ADMIN_KEY": "sk-secret-2",
        "WARMTURN_WORKER_API_KEY": "sk-secret",
    }
    with running("route", *flags, env=os.environ | keys, stderr=subprocess.PIPE, text=True) as router:
        url, key = wait_until_up(router, port), {"x-api-key": "sk-secret"}
        assert [call(url + path).status for path in ("/v1/models", "/workers")] == [401, 403]
        stream = send(f"{url}/v1/completions", {"prompt": "x", "max_tokens": tokens, "stream": True}, key).getresponse()
        router.terminate()
        if is_whole:
            eventually(lambda: call(f"{url}/health").json["status"] == "draining")
            assert call(f"{url}/v1/completions", {"prompt": "x"}, key).status == 503
            assert stream.read().endswith(b"[DONE]\n\n")
        assert "sk-secret" not in router.communicate(timeout=30)[1]
        assert router.returncode == 0
