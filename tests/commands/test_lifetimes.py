"""However a command ends, it leaves no process, port or shared-memory segment behind."""

import errno
import json
import shlex
import signal
import socket
import subprocess
from pathlib import Path

import openai
import psutil
import pytest
from support.http import call, complete, eventually, send
from support.processes import WARMTURN, run, running, wait_until_up
from support.traces import session, trace_file

from warmturn.common.network import free_port


def listening(processes):
    return [each.laddr for process in processes for each in process.net_connections() if each.status == "LISTEN"]


def assert_all_gone(processes, addresses):
    eventually(lambda: not any(each.is_running() and each.status() != psutil.STATUS_ZOMBIE for each in processes))
    # A killed process is a zombie before its last thread has closed its sockets.
    eventually(lambda: all(map(refuses_connections, addresses)))


def refuses_connections(address):
    with socket.socket() as probe:
        return probe.connect_ex(address) == errno.ECONNREFUSED


@pytest.mark.parametrize(("ending", "status"), [("SIGINT", 130), ("SIGTERM", 130), ("SIGKILL", -9), ("worker", 1)])
def test_a_benchmark_that_ends_early(tmp_path, checkpoint, ending, status):
    trace = trace_file(tmp_path, session("quick", [100]), session("slow", [100, 200], think_s=200))
    # Real workers, which map each other's memory, for the one ending that runs no clean-up of ours.
    model = ["--model-path", checkpoint(), "--device", "cpu"] if ending == "SIGKILL" else ["--engine", "timed"]
    flags = ["--trace", trace, "--time-scale", 1, "--output-root", tmp_path, *model]
    segments = set(Path("/dev/shm").iterdir())
    with running("benchmark-live", *flags, stderr=subprocess.PIPE, text=True) as process:
        records = eventually(lambda: next(tmp_path.glob("*/*/metrics.jsonl"), None), 120)
        eventually(lambda: records.read_text().count("\n") == 2)
        children = psutil.Process(process.pid).children(recursive=True)
        addresses = listening(children)
        assert {address.ip for address in addresses} == {"127.0.0.1"}
        if ending == "worker":
            next(child for child in children if "worker" in child.cmdline()).kill()
        else:
            process.send_signal(getattr(signal, ending))
        errors = process.communicate(timeout=60)[1]

    assert process.returncode == status
    assert "Traceback" not in errors
    assert ("prefill-0 stopped (signal 9)" in errors) == (ending == "worker")
    assert_all_gone(children, addresses)
    assert set(Path("/dev/shm").iterdir()) <= segments
    summary = json.loads(records.with_name("metrics.jsonl.summary.json").read_text())
    assert (summary["partial"], summary["requests"]) == (True, 0 if ending == "SIGKILL" else 2)


def test_serve_listens_where_it_is_told_until_it_is_stopped(tmp_path):
    names = ("router-port", "prefill-port-base", "decode-port-base", "direct-port-base", "bootstrap-port-base")
    ports = {name: free_port() for name in names}
    flags = [f"--{name}={port}" for name, port in ports.items()]
    flags += [
        "--engine=timed",
        "--prefill-workers=1",
        "--direct-workers=1",
        "--served-model-name=-a b",
        "--policy=default",
    ]
    with running(
        "serve", *flags, "--mechanism=pd-disagg", "--output-root", tmp_path, "-v", stderr=subprocess.DEVNULL
    ) as process:
        url = wait_until_up(process, ports["router-port"])
        with openai.OpenAI(base_url=f"{url}/v1", api_key="none") as client:
            answer = client.chat.completions.create(model="-a b", messages=[{"role": "user", "content": "my secret"}])
        assert answer.usage.completion_tokens == 128
        assert complete(url, "x").headers["x-warmturn-worker"] == "direct-0"

        children = psutil.Process(process.pid).children(recursive=True)
        addresses = listening(children)
        assert set(ports.values()) <= {address.port for address in addresses}
        second = run("serve", *flags, "--output-root", tmp_path)
        assert (second.returncode, second.stderr.count("\n")) == (2, 1)
        assert "Address already in use" in second.stderr

    assert process.returncode == 0
    assert_all_gone(children, addresses)
    logs = "".join(path.read_text() for path in tmp_path.glob("*/*.log"))
    assert '"route":"prefill","reason":"always-prefill"' in logs
    assert "secret" not in logs


@pytest.mark.parametrize("is_our_own", [True, False])
def test_sigterm_to_every_process_lets_answers_finish_or_says_that_it_has_not(tmp_path, is_our_own):
    port = free_port()
    flags = ["--engine=timed", "--model-path=Qwen/Qwen3-8B", "--direct-workers=1", "--output-root", tmp_path]
    flags += [f"--router-port={port}", f"--direct-port-base={free_port()}"]
    flags += [] if is_our_own else ["--engine-command", shlex.join(WARMTURN)]
    with running("serve", *flags, stderr=subprocess.PIPE, text=True) as process:
        assert any("Ctrl-C" in line for line in process.stderr)
        body = {"prompt": "x", "max_tokens": 500, "stream": True}
        stream = send(f"http://127.0.0.1:{port}/v1/completions", body).getresponse()
        children = psutil.Process(process.pid).children(recursive=True)
        router = next(child for child in children if "route" in child.cmdline())
        # So that it has begun to drain when `serve` tells it to.
        router.terminate()
        eventually(lambda: call(f"http://127.0.0.1:{port}/health").status == 503)
        for each in (*children, process):
            each.terminate()
        answer = stream.read()
        errors = process.communicate(timeout=60)[1]
    assert (b'"finish_reason":"length"' in answer) == is_our_own
    assert (process.returncode, "KillMode=mixed" in errors) == ((0, False) if is_our_own else (1, True))
    assert_all_gone(children, [])


def test_worker_and_route_alone_on_another_address():
    port, kv_port, router_port = free_port(), free_port(), free_port()
    quiet = {"stderr": subprocess.DEVNULL}
    with running(
        "worker", "--engine=timed", "--host=127.0.0.2", f"--port={port}", f"--kv-port={kv_port}", **quiet
    ) as worker:
        eventually(lambda: len(listening([psutil.Process(worker.pid)])) == 2)
        url = f"http://127.0.0.2:{port}"
        assert call(f"{url}/query").json["0"]["worker_addr"] == {"0": {"0": f"tcp://127.0.0.2:{kv_port}"}}
        refused = run("route", "--direct-url", url, "--port", router_port, "--engine=builtin")
        assert (refused.returncode, "is a timed worker" in refused.stderr) == (2, True)
        with running("route", "--direct-url", url, "--port", router_port, **quiet) as router:
            assert complete(wait_until_up(router, router_port), "x").route == "direct"
    assert (worker.returncode, router.returncode) == (0, 0)


def test_mechanisms_that_finished_before_an_interruption_get_their_report(tmp_path):
    flags = ["--trace", trace_file(tmp_path, session("s", [100])), "--engine", "timed", "--output-root", tmp_path]
    flags += ["--extra-server-args", "--max-cache-tokens 4096"]
    with running("benchmark-live", *flags, stdout=subprocess.PIPE, text=True) as process:
        eventually(lambda: next(tmp_path.glob("*/pd-colo/logs"), None), 120)
        process.send_signal(signal.SIGINT)
        printed = process.communicate(timeout=60)[0]
    (page,) = tmp_path.glob("*/report.html")
    assert (process.returncode, "pd-disaggregation" in printed, "pd-disaggregation" in page.read_text()) == (
        130,
        True,
        True,
    )
    states = json.loads((page.parent / "pd-disaggregation" / "workers.json").read_text())
    assert states["decode-0"]["profile"]["capacity_tokens"] == 4096
