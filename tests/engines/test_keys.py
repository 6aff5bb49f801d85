"""Real vLLM and SGLang under `serve` with only a client key: who gets in, who holds which key, and what listens."""

import os
import shlex
from types import SimpleNamespace

import psutil
import pytest
from support.engines import fleet_flags
from support.http import call
from support.processes import running, wait_until_up

from warmturn.common.network import free_port, is_loopback

pytestmark = pytest.mark.timeout(1200)

CLIENT_KEY, ADMIN_KEY = "the-clients-key", "the-admins-key"
# Mooncake's handshake port and its TCP transport, which take no address.
MOONCAKE_LISTENERS = 2


@pytest.fixture(scope="module", params=["nixl", "mooncake", "sglang"])
def fleet(request, tmp_path_factory):
    kind, folder = request.param, tmp_path_factory.mktemp(request.param)
    port = free_port()
    flags = [*fleet_flags(kind), "--kv-events", "--mechanism", "pd-disaggregation"]
    keys = {"WARMTURN_API_KEY": CLIENT_KEY, "WARMTURN_ADMIN_KEY": ADMIN_KEY}
    environment = os.environ | keys | {"VLLM_SERVER_DEV_MODE": "1"}
    with running("serve", *flags, "--router-port", port, "--output-root", folder, env=environment) as process:
        url = wait_until_up(process, port, 900)
        children = psutil.Process(process.pid).children()
        router = next(each for each in children if "route" in each.cmdline())
        engines = [each for each in children if each != router and "--port" in each.cmdline()]
        yield SimpleNamespace(
            kind=kind,
            url=url,
            folder=folder,
            worker_key=router.environ()["WARMTURN_WORKER_API_KEY"],
            processes=[each for engine in engines for each in (engine, *engine.children(recursive=True))],
        )


def bearer(key):
    return {"Authorization": f"Bearer {key}"}


def test_a_client_is_served_through_a_hand_off(fleet):
    body = {"prompt": "Owls hunt at night. " * 60, "max_tokens": 2}
    reply = call(f"{fleet.url}/v1/completions", body, bearer(CLIENT_KEY))
    assert (reply.status, reply.route) == (200, "prefill")
    assert reply.json["usage"]["completion_tokens"] == 2


@pytest.mark.parametrize("port", [30000, 31000])
def test_a_worker_demands_its_own_key_on_all_but_health_and_metrics(fleet, port):
    url = f"http://127.0.0.1:{port}"
    posted = ["/v1/completions", "/invocations", "/tokenize"]
    posted += ["/generate", "/flush_cache"] if fleet.kind == "sglang" else ["/reset_prefix_cache", "/sleep"]
    for headers in ({}, bearer(CLIENT_KEY), bearer(ADMIN_KEY)):
        assert {call(url + path, {"prompt": "x"}, headers).status for path in posted} == {401}
        assert {call(url + path, None, headers).status for path in ("/v1/models", "/server_info")} == {401}
    assert call(f"{url}/v1/models", None, bearer(fleet.worker_key)).status == 200
    assert call(f"{url}/tokenize", {"prompt": "x"}, bearer(fleet.worker_key)).status == 200
    assert [call(url + path).status for path in ("/health", "/metrics")] == [200, 200]
    if fleet.kind != "sglang":
        assert call(f"{url}/health_generate").status == 401, "it runs the model"


def test_no_key_is_on_a_command_line_in_a_log_or_in_the_wrong_process(fleet):
    assert len(fleet.processes) >= 4
    for process in fleet.processes:
        assert fleet.worker_key not in shlex.join(process.cmdline())
        assert not {CLIENT_KEY, ADMIN_KEY} & set(process.environ().values())
    for log in fleet.folder.glob("*/*.log"):
        assert not any(key in log.read_text() for key in (CLIENT_KEY, ADMIN_KEY, fleet.worker_key)), log


def test_all_but_mooncake_listens_on_loopback(fleet):
    listening = {
        each.laddr for process in fleet.processes for each in process.net_connections("tcp") if each.status == "LISTEN"
    }
    beyond = {port for host, port in listening if not is_loopback(host)}
    if fleet.kind == "mooncake":
        beyond.remove(8998)
    assert len(beyond) == (0 if fleet.kind == "nixl" else 2 * MOONCAKE_LISTENERS), sorted(listening)
