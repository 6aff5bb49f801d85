"""An engine that cannot start as it is installed or set. Its last words here are those of real ones."""

import asyncio
import os
import shlex
import sys

import pytest
from support.processes import run

from warmturn.common.errors import RunError
from warmturn.common.network import free_port
from warmturn.fleet.launchers.command import Command
from warmturn.fleet.supervisor import Supervisor

NO_PREFIX_CACHE = "our plug-in works on the prefix cache, which is turned off"
PLUGIN_ERROR = f"(Worker pid=7) ERROR 12-30 05:33:04 warmturn.common.errors.UsageError: {NO_PREFIX_CACHE}"
NIXL_WARNING = "WARNING 12-30 05:33:04 [nixl_utils.py:67] NIXL is not available"
LATER_TRACEBACKS = "print('Traceback (most recent call last):\\n' * 2000 + 'Engine core initialization failed')"
# It says its words. Then it answers one health check if its flag file is there, and crashes a little later.
SERVES_ONCE = """
import http.server, os, sys, time
class Health(http.server.BaseHTTPRequestHandler):
    def do_GET(self):
        self.send_response(200)
        self.end_headers()
port, flag, words = sys.argv[1:]
print(words, flush=True)
if os.path.exists(flag):
    os.remove(flag)
    http.server.HTTPServer(("127.0.0.1", int(port)), Health).handle_request()
    time.sleep(0.5)
sys.exit(1)
"""


def run_dying(command, engine, last_words, folder):
    program = shlex.join([sys.executable, "-c", f"print({last_words!r}); {LATER_TRACEBACKS}; exit(1)", "serve"])
    flags = ["--engine", engine, "--engine-command", program, "--device", "cpu", "--output-root", folder]
    return run(command, *flags, *(own_ports() if command == "serve" else []))


def own_ports(is_pair=True):
    """A worker also takes ports after its base, so these are below those that connections are given."""
    bases = zip(
        ("prefill", "decode", "bootstrap") if is_pair else ("direct",), range(24_000, 27_000, 1000), strict=False
    )
    return [f"--router-port={free_port()}", *(f"--{name}-port-base={port}" for name, port in bases)]


@pytest.mark.parametrize(
    ("command", "engine", "last_words", "cause"),
    [
        ("serve", "vllm", PLUGIN_ERROR, NO_PREFIX_CACHE),
        ("benchmark-live", "vllm", PLUGIN_ERROR, NO_PREFIX_CACHE),
        ("serve", "vllm", "RuntimeError: NIXL is not available", "`pip install nixl`"),
        ("serve", "vllm", "RuntimeError: Mooncake is not available", "`pip install mooncake-transfer-engine`"),
        ("serve", "sglang", "ImportError: Please install NIXL by following the instructions at", "`pip install nixl`"),
        ("serve", "sglang", "ImportError: Please install mooncake by", "`pip install mooncake-transfer-engine`"),
    ],
)
def test_the_cause_is_one_line(tmp_path, command, engine, last_words, cause):
    done = run_dying(command, engine, last_words, tmp_path)
    assert done.returncode == 2
    assert "-0 failed to start: " in done.stderr.splitlines()[-1]
    assert cause in done.stderr.splitlines()[-1]
    assert "Traceback" not in done.stderr


def test_any_other_cause_is_shown_however_far_up_it_is(tmp_path):
    cause = "ValueError: No available memory for the cache blocks."
    last_words = [
        "(APIServer pid=2) WARNING 12-30 08:49:11 [import_utils.py:9] ImportError: an optional library is missing",
        "(EngineCore pid=8) ERROR 12-30 08:49:42 [core.py:1811]     raise ValueError(",
        f"(EngineCore pid=8) ERROR 12-30 08:49:42 [core.py:1811] {cause}",
        cause,
    ]
    done = run_dying("serve", "vllm", "\n".join(last_words), tmp_path)
    assert (done.returncode, done.stderr.splitlines()[-2:]) == (1, ["Its first errors, further up:", f"  {cause}"])


def test_a_warning_of_a_missing_library_is_not_taken_for_the_cause(tmp_path):
    done = run_dying("serve", "vllm", NIXL_WARNING, tmp_path)
    assert (done.returncode, done.stderr.endswith("Engine core initialization failed\n")) == (1, True)


@pytest.mark.parametrize(
    ("flags", "cause"),
    [
        ([], "`pip install nixl`"),
        (["--transfer-backend", "mooncake"], "`pip install mooncake-transfer-engine`"),
        (["--direct-workers", 1], "No module named sglang.launch_server"),
    ],
)
def test_an_engine_beside_us_is_not_started_without_the_library_that_its_hand_offs_need(tmp_path, flags, cause):
    (tmp_path / "sglang").mkdir()
    (tmp_path / "sglang" / "__init__.py").touch()
    (tmp_path / "sitecustomize.py").write_text("import sys; sys.modules.update(nixl=None, mooncake=None)")
    environment = os.environ | {"PYTHONPATH": os.pathsep.join([str(tmp_path), os.environ.get("PYTHONPATH", "")])}
    is_pair = "--direct-workers" not in flags
    flags = [*flags, *own_ports(is_pair), "--engine", "sglang", "--device", "cpu", "--output-root", tmp_path / "runs"]
    done = run("serve", *flags, env=environment)
    assert cause in done.stderr.splitlines()[-1]
    assert (tmp_path / "runs").exists() != is_pair


def test_a_worker_that_crashes_is_started_again_until_it_is_refused(tmp_path):
    port = free_port()
    flag = tmp_path / "may-serve"
    flag.touch()
    arguments = [sys.executable, "-c", SERVES_ONCE, str(port), str(flag), PLUGIN_ERROR]
    told = []

    async def keep_up():
        with Supervisor(tmp_path) as supervisor:
            await supervisor.start([Command("direct-0", arguments, f"http://127.0.0.1:{port}")], 60)
            await supervisor.keep_up(told.append)

    with pytest.raises(RunError, match="no process is left"):
        asyncio.run(keep_up())
    crash, refusal = told
    assert crash.endswith("It starts again in 1 s."), "what a worker logs once it serves is no cause"
    log = tmp_path / "direct-0.log"
    assert refusal == f"direct-0 failed to start: {NO_PREFIX_CACHE} (log: {log}). It is not started again."
