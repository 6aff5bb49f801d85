"""A fleet with any key is keyed throughout. tests/engines/test_keys.py has the same on vLLM and SGLang."""

import json
import os
import shlex
import subprocess
import sys
from contextlib import contextmanager
from pathlib import Path
from types import SimpleNamespace

import psutil
import pytest
import zmq
from support.http import call, complete, eventually
from support.processes import run, running, wait_until_up

from warmturn.common.errors import UsageError
from warmturn.common.network import free_port
from warmturn.fleet.commands import commands_to_start
from warmturn.fleet.keys import completed_keys
from warmturn.fleet.model import Fleet
from warmturn.fleet.settings import EngineSettings, FleetSettings
from warmturn.fleet.topology import topology_of
from warmturn.gateway.settings import Keys
from warmturn.routing.config import Mechanism
from warmturn.worker.settings import ModelSettings

CLIENT_KEY, ADMIN_KEY = "the-clients-key", "the-admins-key"
KEYS = {"WARMTURN_API_KEY": CLIENT_KEY, "WARMTURN_ADMIN_KEY": ADMIN_KEY}
PROMPT = list(range(200))
# Stands for an engine, and says what it was started with.
REPORTER = """
import json, os, sys
config = sys.argv[sys.argv.index("--config") + 1] if "--config" in sys.argv else None
told = {"config": open(config).read(), "mode": os.stat(config).st_mode & 0o777} if config else {}
print(json.dumps({"arguments": sys.argv, "environment": dict(os.environ), **told}))
"""


def bearer(key):
    return {"Authorization": f"Bearer {key}"}


@contextmanager
def served(folder, *flags, **variables):
    ports = {
        name: free_port() for name in ("router-port", "prefill-port-base", "decode-port-base", "bootstrap-port-base")
    }
    flags = [*flags, *(f"--{name}={port}" for name, port in ports.items()), "--output-root", folder]
    flags += ["--engine", "timed", "--kv-cache-bytes", "1GiB", "--mechanism", "pd-disaggregation"]
    with running("serve", *flags, env=os.environ | variables) as process:
        url = wait_until_up(process, ports["router-port"])
        prefill, decode, bootstrap = (f"http://127.0.0.1:{port}" for port in list(ports.values())[1:])
        yield SimpleNamespace(url=url, prefill=prefill, decode=decode, bootstrap=bootstrap, process=process)


def children(fleet, word):
    return [each for each in psutil.Process(fleet.process.pid).children() if word in each.cmdline()]


@pytest.fixture(scope="module")
def fleet(tmp_path_factory):
    with served(tmp_path_factory.mktemp("keyed"), "--kv-events", **KEYS, HF_TOKEN="for-the-hub") as started:
        started.key = children(started, "route")[0].environ()["WARMTURN_WORKER_API_KEY"]
        yield started


def test_teams_alone_key_the_workers_too(tmp_path):
    (tmp_path / "teams.toml").write_text('[[teams]]\nname = "a"\nkeys = ["key-a"]\n')
    body = {"prompt": "x", "model": "gpt-5", "max_tokens": 1}
    flags = ["--teams", tmp_path / "teams.toml", "--served-model-name", "m", "--model-alias", "gpt-*=m"]
    with served(tmp_path / "runs", *flags) as started:
        assert call(f"{started.url}/v1/completions", body, bearer("key-a")).json["model"] == "m"
        assert {call(f"{url}/v1/completions", body).status for url in (started.url, started.decode)} == {401}


def test_a_worker_demands_the_made_up_key_on_all_but_health_and_metrics(fleet):
    read = [fleet.decode + path for path in ("/kv/sessions", "/flush_cache", "/server_info", "/v1/models", "/query")]
    read.append(f"{fleet.bootstrap}/query")
    posted = ("/v1/completions", "/generate", "/tokenize", "/kv/drop", "/kv/release", "/reset_prefix_cache")
    for headers in ({}, bearer(CLIENT_KEY), bearer(ADMIN_KEY), bearer("é")):
        assert {call(url, None, headers).status for url in read} == {401}
        assert {call(fleet.decode + path, {"prompt": "x"}, headers).status for path in posted} == {401}
    assert {call(url, None, bearer(fleet.key)).status for url in read} == {200}
    assert call(f"{fleet.decode}/health").status == 200


def test_peers_pull_from_each_other_and_a_stranger_gets_nothing(fleet, host):
    reply = complete(fleet.url, PROMPT, headers=bearer(CLIENT_KEY))
    assert reply.route == "prefill"
    assert not any(leg.get("pull_error") for leg in reply.legs)
    complete(fleet.prefill, PROMPT[::-1], headers=bearer(fleet.key))
    named = {"remote_bootstrap_addr": fleet.bootstrap}
    assert (
        complete(fleet.decode, PROMPT[::-1], headers=bearer(fleet.key), kv_transfer_params=named).cached_tokens == 192
    )

    stranger = host.timed_worker()
    listener = call(f"{fleet.decode}/query", None, bearer(fleet.key)).json["0"]["worker_addr"]["0"]["0"]
    by_port = {"remote_host": "127.0.0.1", "remote_port": int(listener.rpartition(":")[2])}
    for params, cause in ((by_port, "WARMTURN_KV_SECRET"), (named, "401")):
        call(f"{stranger.url}/flush_cache")
        reply = complete(stranger.url, PROMPT, kv_transfer_params=params)
        assert reply.cached_tokens == 0
        assert cause in reply.legs[0]["pull_error"]


def test_a_caller_without_the_key_cannot_have_it_sent_anywhere(fleet, host):
    calls = []

    async def listen(request):
        calls.append(request.headers)

    body = {"prompt": "x", "kv_transfer_params": {"remote_bootstrap_addr": host.mock({"/query": listen}).url}}
    assert call(f"{fleet.decode}/v1/completions", body).status == 401
    call(f"{fleet.url}/v1/completions", body, bearer(CLIENT_KEY))
    assert not calls


@pytest.mark.parametrize("password", ["told", "wrong", None])
def test_kv_events_name_sessions_only_to_those_with_the_password(fleet, password):
    source = call(f"{fleet.decode}/server_info", None, bearer(fleet.key)).json["kv_events"]
    with zmq.Context() as context, context.socket(zmq.DEALER) as replay, context.socket(zmq.SUB) as live:
        for socket, endpoint in ((replay, "replay_endpoint"), (live, "endpoint")):
            socket.linger = 0
            if password:
                socket.plain_username = b"anyone"
                socket.plain_password = (source["password"] if password == "told" else password).encode()
            socket.connect(source[endpoint])
            if socket is replay:
                replay.send_multipart([b"", bytes(8)], zmq.NOBLOCK)
        live.subscribe(b"")
        for turn in range(5):
            complete(fleet.decode, f"{password}{turn}" * 20, session="private", headers=bearer(fleet.key))
        is_let_in = password == "told"
        assert [bool(socket.poll(10_000 if is_let_in else 300)) for socket in (replay, live)] == [is_let_in] * 2


def test_each_process_has_only_its_own_keys_and_a_restarted_worker_keeps_them(fleet):
    def secrets_of(process):
        return {name for name in process.environ() if name.endswith(("_KEY", "_SECRET")) and "WARMTURN" in name}

    (router,) = children(fleet, "route")
    assert secrets_of(router) == {*KEYS, "WARMTURN_WORKER_API_KEY"}
    assert "HF_TOKEN" not in router.environ()
    assert [secrets_of(each) for each in children(fleet, "/bin/sh")] == [set()] * 4
    for worker in children(fleet, "worker"):
        assert secrets_of(worker) == {"WARMTURN_WORKER_API_KEY", "WARMTURN_KV_SECRET"}
        assert fleet.key not in shlex.join(worker.cmdline())
    first = children(fleet, "worker")[0]
    before = first.environ()
    first.kill()
    eventually(lambda: not first.is_running())
    wait_until_up(fleet.process, int(fleet.prefill.rpartition(":")[2]))
    assert call(f"{fleet.prefill}/v1/models").status == 401
    assert [each.environ() for each in children(fleet, "worker")] == [before] * 2


def test_with_no_key_a_loopback_fleet_stays_open(tmp_path, host):
    with served(tmp_path) as open_fleet:
        complete(open_fleet.decode, PROMPT)
        params = {"remote_bootstrap_addr": open_fleet.decode}
        assert complete(host.timed_worker().url, PROMPT, kv_transfer_params=params).cached_tokens == 192


def fleet_of(engine, *hosts, command="true", **options):
    return Fleet(
        hosts=tuple(FleetSettings(host=host, **options) for host in hosts or ["127.0.0.1"]),
        model=ModelSettings(engine=engine),
        engine=EngineSettings(engine_command=command),
    )


def commands_of(fleet, keys):
    topology = topology_of(fleet, Mechanism.KVCACHE_CENTRIC)
    return commands_to_start(topology, topology.workers, completed_keys(fleet, keys))


def test_several_hosts_need_a_worker_key_and_then_agree_on_a_secret(monkeypatch):
    monkeypatch.setattr("warmturn.fleet.keys.is_this_machine", lambda host: host == "127.0.0.1")
    spread = fleet_of("timed", "127.0.0.1", "127.0.0.2")
    with pytest.raises(UsageError, match="same WARMTURN_WORKER_API_KEY"):
        completed_keys(spread, Keys(admin_key="a"))
    first, second, other = (
        commands_of(spread, Keys(worker_api_key=key))[0].environment["WARMTURN_KV_SECRET"] for key in "kkx"
    )
    assert first == second != other


@pytest.mark.parametrize("engine", ["timed", "vllm", "sglang"])
@pytest.mark.parametrize("typed", ["--api-key hush --seed 1", "--seed 1 --api_key=hush"])
def test_a_key_among_the_servers_arguments_is_the_worker_key_and_leaves_the_command_line(engine, typed):
    keyed = fleet_of(engine, prefill_extra_server_args=typed)
    assert completed_keys(keyed, Keys()).worker_api_key == "hush"
    prefill, decode = commands_of(keyed, Keys())
    assert prefill.arguments[-2:] == ["--seed", "1"]
    for command in (prefill, decode):
        assert "hush" not in shlex.join(command.arguments)
        assert "hush" in str([command.environment, command.private_files])
    with pytest.raises(UsageError, match="different keys"):
        completed_keys(keyed, Keys(worker_api_key="another"))


def test_vllms_own_variable_is_the_worker_key(monkeypatch):
    assert completed_keys(fleet_of("vllm", command="env VLLM_API_KEY=one vllm"), Keys()).worker_api_key == "one"
    monkeypatch.setenv("VLLM_API_KEY", "two")
    assert [completed_keys(fleet_of(engine), Keys()).worker_api_key for engine in ("vllm", "timed")] == ["two", None]


def test_sglangs_key_file_is_private_takes_in_the_users_and_goes_with_the_server(tmp_path):
    (tmp_path / "mine.yaml").write_text("page-size: 16")
    flags = ["--engine", "sglang", "--engine-command", shlex.join([sys.executable, "-c", REPORTER])]
    flags += ["--direct-workers", 1, "--direct-port-base", free_port(), "--router-port", free_port()]
    flags += [f"--extra-server-args=--config {tmp_path}/mine.yaml", "--output-root", tmp_path]
    run("serve", *flags, "--worker-api-key", "hush: #'", env=os.environ | KEYS)
    told = json.loads(next(tmp_path.glob("*/direct-0.log")).read_text())
    assert (told["config"], told["mode"]) == ("page-size: 16\napi-key: |-\n  hush: #'\n", 0o600)
    assert told["arguments"].count("--config") == 1
    assert not Path(told["arguments"][-1]).parent.exists()
    assert not set(KEYS) & set(told["environment"])


def test_sglangs_config_in_utf_16_is_refused_and_not_printed_as_shell_variables(tmp_path):
    (tmp_path / "mine.yaml").write_text("page-size: 16", encoding="utf-16")
    flags = ["--engine", "sglang", f"--extra-server-args=--config {tmp_path}/mine.yaml"]
    refused = run("print-launch", *flags, env=os.environ | KEYS)
    assert (refused.returncode, refused.stdout) == (2, "")
    assert "mine.yaml is not UTF-8 text" in refused.stderr


@pytest.mark.parametrize("engine", ["timed", "vllm", "sglang"])
def test_printed_commands_take_the_key_from_their_shell(engine, tmp_path):
    flags = ["--engine", engine, "--engine-command", shlex.join([sys.executable, "-c", REPORTER])]
    environment = os.environ | KEYS | {"TMPDIR": str(tmp_path)}
    script = run("print-launch", *flags, "--direct-workers", 1, env=environment).stdout.rpartition("# router")[0]
    assert CLIENT_KEY not in script
    refused = subprocess.run(["sh", "-c", script], capture_output=True, env=environment, text=True)
    assert (refused.stdout, "WARMTURN_WORKER_API_KEY" in refused.stderr) == ("", True)

    environment |= {"WARMTURN_WORKER_API_KEY": "hush $x", "WARMTURN_KV_SECRET": "secret"}
    told = json.loads(subprocess.check_output(["sh", "-c", script], env=environment))
    holders = {name for name, value in told["environment"].items() if value in ("hush $x", *KEYS.values())}
    assert holders == {"timed": {"WARMTURN_WORKER_API_KEY"}, "vllm": {"VLLM_API_KEY"}, "sglang": set()}[engine]
    assert "hush" not in str(told["arguments"])
    if engine == "sglang":
        assert (told["config"], told["mode"]) == ("api-key: |-\n  hush $x\n", 0o600)
