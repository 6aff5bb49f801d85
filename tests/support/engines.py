"""Real vLLM and SGLang servers, small enough for a CPU.

WARMTURN_VLLM is a `vllm` command, and WARMTURN_SGLANG_PYTHON a Python that has SGLang. Mooncake listens on every
interface, so run these tests in a network namespace that has only loopback.
"""

import json
import os
import signal
import subprocess
from contextlib import ExitStack, contextmanager, suppress
from dataclasses import dataclass, field

import pytest
from support.http import call, eventually
from support.processes import free_port

from warmturn.worker.settings import DEFAULT_MODEL

# In float32, since bfloat16 is a hundred times slower on a CPU without instructions for it.
KV_BYTES_PER_TOKEN = 46_080
VLLM_FLAGS = """--dtype float32 --enforce-eager --max-num-batched-tokens 2048 --max-num-seqs 16
    --gpu-memory-utilization 0.1 --enable-prompt-tokens-details --enable-auto-tool-choice --tool-call-parser hermes"""
SGLANG_FLAGS = """--device cpu --dtype float32 --attention-backend torch_native --sampling-backend pytorch
    --grammar-backend none --disable-overlap-schedule --context-length 8192 --max-running-requests 16 --sleep-on-idle
    --enable-cache-report --enable-metrics"""
CONNECTORS = {
    "nixl": {
        "kv_connector": "NixlConnector",
        "kv_buffer_device": "cpu",
        "kv_connector_extra_config": {"num_threads": 0},
    },
    "mooncake": {"kv_connector": "MooncakeConnector", "kv_connector_extra_config": {"mooncake_protocol": "tcp"}},
}


@dataclass
class Engine:
    command: list
    environment: dict
    bootstrap_port: int
    port: int = field(default_factory=free_port)

    @property
    def url(self):
        return f"http://127.0.0.1:{self.port}"


def vllm(connector=None, role=None, cache_bytes=2**29, context=4096):
    command = [installed("WARMTURN_VLLM"), "serve", DEFAULT_MODEL, *VLLM_FLAGS.split()]
    command += ["--kv-cache-memory-bytes", cache_bytes, "--max-model-len", context]
    if connector:
        command += ["--kv-transfer-config", json.dumps(CONNECTORS[connector] | {"kv_role": role})]
    port = free_port()
    ports = {"VLLM_NIXL_SIDE_CHANNEL_PORT": port, "VLLM_MOONCAKE_BOOTSTRAP_PORT": port}
    return Engine(command, {"VLLM_SERVER_DEV_MODE": 1, **ports}, port)


def sglang(mode=None, bootstrap_port=None, cache_tokens=12_000):
    command = [installed("WARMTURN_SGLANG_PYTHON"), "-m", "sglang.launch_server", "--model-path", DEFAULT_MODEL]
    command += [*SGLANG_FLAGS.split(), "--max-total-tokens", cache_tokens]
    if mode:
        command += ["--disaggregation-mode", mode, "--disaggregation-transfer-backend", "mooncake"]
        command += ["--disaggregation-bootstrap-port", bootstrap_port]
    if mode == "decode":
        command += [
            "--disaggregation-decode-retraction-backup",
            "cpu_tensor",
            "--disaggregation-decode-enable-radix-cache",
        ]
    return Engine(command, {"SGLANG_CPU_OMP_THREADS_BIND": int(mode == "decode")} if mode else {}, bootstrap_port)


def installed(variable):
    return os.environ.get(variable) or pytest.skip(f"set {variable} to test on the real engine")


@contextmanager
def started(log_folder, *engines):
    with ExitStack() as stack:
        processes = []
        for engine in engines:
            process = subprocess.Popen(
                list(map(str, [*engine.command, "--host", "127.0.0.1", "--port", engine.port])),
                env=os.environ | {name: str(value) for name, value in engine.environment.items()},
                stdout=stack.enter_context((log_folder / f"{engine.port}.log").open("wb")),
                stderr=subprocess.STDOUT,
                start_new_session=True,
            )
            stack.callback(process.wait)
            stack.callback(kill_group, process)
            processes.append(process)
        for engine, process in zip(engines, processes, strict=True):
            eventually(lambda engine=engine, process=process: is_up(engine, process, log_folder), 600, 0.5)
        yield engines


def is_up(engine, process, log_folder):
    assert process.poll() is None, (log_folder / f"{engine.port}.log").read_text()[-3000:]
    with suppress(OSError):
        return call(f"{engine.url}/health").status == 200


def kill_group(process):
    with suppress(ProcessLookupError):
        os.killpg(process.pid, signal.SIGKILL)
