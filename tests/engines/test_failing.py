"""Real engines that cannot start, and one that dies in the middle of its hand-offs."""

import asyncio
import json
import os
import shlex
import signal
import subprocess
import threading
from concurrent.futures import ThreadPoolExecutor

import aiohttp
import psutil
import pytest
from aiohttp import web
from support.engines import fleet_flags, served
from support.http import call, eventually
from support.processes import running

from warmturn.worker.settings import DEFAULT_MODEL

pytestmark = pytest.mark.timeout(1200)


def refusal_of(*arguments, **options):
    with running(*arguments, stderr=subprocess.PIPE, text=True, **options) as process:
        errors = process.communicate(timeout=900)[1]
    assert process.returncode == 2, errors
    assert "Traceback" not in errors
    return errors.splitlines()[-1]


@pytest.mark.parametrize(
    ("kind", "module", "package"),
    [
        ("nixl", "nixl", "nixl"),
        ("mooncake", "mooncake", "mooncake-transfer-engine"),
        ("sglang", "mooncake", "mooncake-transfer-engine"),
    ],
)
def test_an_engine_without_its_transfer_library_is_refused_in_one_line(tmp_path, kind, module, package):
    (tmp_path / f"{module}.py").write_text(f'raise ModuleNotFoundError("No module named {module!r}", name={module!r})')
    paths = os.pathsep.join(filter(None, [str(tmp_path), os.environ.get("PYTHONPATH")]))
    flags = [*fleet_flags(kind), "--output-root", tmp_path / "runs"]
    assert f"`pip install {package}`" in refusal_of("serve", *flags, env=os.environ | {"PYTHONPATH": paths})


@pytest.mark.parametrize("command", ["serve", "benchmark-live"])
def test_a_setting_that_the_plug_in_cannot_work_with_is_refused_in_one_line(tmp_path, command):
    flags = [*fleet_flags("tcp"), "--decode-extra-server-args=--no-enable-prefix-caching", "--output-root", tmp_path]
    refusal = refusal_of(command, *flags, "--mechanism", "pd-disaggregation")
    assert "decode-0 failed to start: our plug-in works on the prefix cache, which is turned off" in refusal


def holding_proxy(host, url, held, may_pass):
    async def forward(request):
        if body := await request.read():
            held.append(request.path)
            await asyncio.to_thread(may_pass.wait)
        headers = {"Content-Type": "application/json"}
        async with aiohttp.request(request.method, url + request.path, data=body or None, headers=headers) as reply:
            response = web.StreamResponse(status=reply.status, headers={"Content-Type": reply.content_type})
            await response.prepare(request)
            async for content in reply.content.iter_any():
                await response.write(content)
        return response

    return host.mock({"/{path:.*}": forward})


def kill_server_at(port):
    (listener,) = {each.pid for each in psutil.net_connections() if each.status == "LISTEN" and each.laddr.port == port}
    os.killpg(os.getpgid(listener), signal.SIGKILL)


def test_turns_outlive_a_prefill_worker_whose_kv_a_stock_vllm_cannot_do_without(host, tmp_path):
    stock = {"kv_connector": "NixlConnector", "kv_role": "kv_consumer", "kv_connector_extra_config": {"num_threads": 0}}
    flags = ["--decode-extra-server-args", f"--kv-transfer-config {shlex.quote(json.dumps(stock))}"]
    messages = [{"role": "user", "content": "Name one river."}]
    bodies = {
        "/v1/completions": {"prompt": "Name one river.", "max_tokens": 2},
        "/v1/chat/completions": {"messages": messages, "max_tokens": 2},
        "/v1/messages": {"messages": messages, "max_tokens": 2},
        "/v1/responses": {"input": messages, "max_output_tokens": 2, "store": False},
    }
    held = []
    may_pass = threading.Event()
    with served(tmp_path, "nixl", *flags) as pair, ThreadPoolExecutor(2 * len(bodies)) as pool:
        decode = holding_proxy(host, pair.decode.url, held, may_pass)
        router = host.router([pair.prefill], [decode], mechanism="pd-disaggregation", health_interval_s=3600)
        turns = [
            pool.submit(call, router.url + path, body | {"model": DEFAULT_MODEL, "stream": is_streamed})
            for path, body in bodies.items()
            for is_streamed in (False, True)
        ]
        try:
            eventually(lambda: len(held) == len(turns), 100)
            kill_server_at(pair.prefill.port)
        finally:
            may_pass.set()
        replies = [turn.result() for turn in turns]
    assert [(reply.status, reply.route) for reply in replies] == [(200, "direct")] * len(turns)
    assert {name: load.failures for name, load in router.core.loads.items()} == {"prefill-0": 8, "decode-0": 0}
