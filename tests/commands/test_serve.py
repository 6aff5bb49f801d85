"""`serve` on the hosts of a fleet file."""

import signal
import subprocess

import psutil
from support.gateways import states, worker_of
from support.http import call, complete, eventually, send
from support.processes import running, succeed, wait_until_up
from support.traces import session, trace_file

from warmturn.common.network import free_port


def test_serve_starts_this_machines_hosts_and_keeps_them_up(fleet_file, tmp_path, monkeypatch):
    monkeypatch.setenv("WARMTURN_WORKER_API_KEY", "w")
    port, router_port, second_port, quiet = free_port(), free_port(), free_port(), {"stderr": subprocess.DEVNULL}
    path = fleet_file(f"""engine = "timed"
        model-path = "Qwen/Qwen3-8B"
        router-port = {router_port}
        direct-port-base = {port}
        hosts = [{{host = "127.0.0.1", direct-workers = 1}}, {{host = "127.0.0.2", direct-workers = 1}}]""")
    flags = ["--fleet", path, "--health-interval-s", 0.1, "--record", tmp_path / "served", "--api-key", "k"]
    with running(
        "serve", *flags, "--admin-key", "a", "--output-root", tmp_path, stderr=subprocess.PIPE, text=True
    ) as process:
        url, key = wait_until_up(process, router_port), {"x-api-key": "k"}
        assert call(f"{url}/v1/models").status == 401
        with running("route", "--fleet", path, "--port", second_port, **quiet) as router:
            second_url = wait_until_up(router, second_port)
            assert {worker_of(complete(second_url, name, session=name)) for name in "ab"} == {"direct-0", "direct-1"}
        succeed(
            "replay", "--fleet", path, "--trace", trace_file(tmp_path, session("s", [50])), "--output", tmp_path / "run"
        )

        next(tmp_path.glob("*/direct-1.log")).unlink()
        next(each for each in psutil.Process(process.pid).children() if "127.0.0.2" in each.cmdline()).kill()
        for state in ("down", "up"):
            eventually(lambda state=state: states(url, {"x-api-key": "a"})["direct-1"] == state, 60)
        stream = send(f"{url}/v1/completions", {"prompt": "x", "max_tokens": 300, "stream": True}, key).getresponse()
        process.send_signal(signal.SIGTERM)
        assert stream.read().endswith(b"[DONE]\n\n")
        assert "direct-1 stopped (signal 9)" in process.communicate(timeout=60)[1]
    assert (process.returncode, (tmp_path / "served").read_text().count("\n")) == (0, 2)
