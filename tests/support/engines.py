"""Real vLLM and SGLang, small enough for a CPU, and launched by `warmturn` itself.

WARMTURN_VLLM is a `vllm` command, WARMTURN_VLLM_PYTHON its Python, and WARMTURN_SGLANG_PYTHON a Python that has SGLang.
With WARMTURN_ENGINE_DEVICE=cuda, all of vLLM's servers share the first GPU.
Mooncake listens on every interface, so run these tests in a network namespace that has only loopback.
"""

import os
from contextlib import contextmanager
from types import SimpleNamespace

import pytest
from support.http import call, eventually
from support.processes import running, wait_until_up

from warmturn.common.network import free_port
from warmturn.wire.prometheus import MetricsPage

# In float32, since bfloat16 is a hundred times slower on a CPU without instructions for it.
KV_BYTES_PER_TOKEN = 46_080
_VLLM = "--enforce-eager --max-num-batched-tokens 2048 --max-num-seqs 16 --gpu-memory-utilization 0.1"
ON_GPU = os.environ.get("WARMTURN_ENGINE_DEVICE") == "cuda"
# The blocks are as long as a CPU's, so that the same counts hold.
_VLLM_ON_GPU = "--gpu-memory-utilization 0.02 --block-size 128"
# Triton would round float32 to TF32, and a cache hit would then differ from a fresh prefill in the third digit.
_EXACT_ON_GPU = {"TRITON_F32_DEFAULT": "ieee"}
_SGLANG = """--attention-backend torch_native --sampling-backend pytorch --grammar-backend none
    --disable-overlap-schedule --max-running-requests 16 --sleep-on-idle"""


def fleet_flags(
    kind,
    cache_tokens=11_000,
    context=4096,
    is_pair=True,
    direct_workers=1,
    *,
    vllm_arguments="",
    dtype="float32",
    token_bytes=KV_BYTES_PER_TOKEN,
):
    """`kind` is `sglang`, or for vLLM its transfer backend."""
    flags = ["--device", "cuda" if ON_GPU else "cpu", "--dtype", dtype, "--kv-cache-bytes", cache_tokens * token_bytes]
    if kind == "sglang":
        flags += ["--engine", "sglang", "--engine-command", installed("WARMTURN_SGLANG_PYTHON")]
        flags += ["--extra-server-args", f"{_SGLANG} --context-length {context}"]
        retraction = "--disaggregation-decode-retraction-backup cpu_tensor"
        flags += ["--decode-extra-server-args", retraction] if is_pair else []
    else:
        command, arguments = installed("WARMTURN_VLLM"), _VLLM
        if ON_GPU:
            command, arguments = f"env CUDA_VISIBLE_DEVICES=0 {command}", f"{arguments} {_VLLM_ON_GPU}"
        flags += ["--engine", "vllm", "--engine-command", command]
        flags += ["--extra-server-args", f"{arguments} --max-model-len {context} {vllm_arguments}"]
    return flags + (
        ["--transfer-backend", "mooncake" if kind == "sglang" else kind]
        if is_pair
        else ["--direct-workers", direct_workers]
    )


def installed(variable):
    return os.environ.get(variable) or pytest.skip(f"set {variable} to test on the real engine")


@contextmanager
def served(folder, kind, *flags, environment=None, **options):
    """A fleet under `warmturn serve`, on the usual ports unless tests run side by side."""
    shift = 20 * int(os.environ.get("PYTEST_XDIST_WORKER", "gw0").removeprefix("gw"))
    bases = {"prefill": 30000 + shift, "decode": 31000 + shift, "direct": 32000 + shift, "bootstrap": 8998 + shift}
    port = free_port()
    arguments = [*fleet_flags(kind, **options), *flags, "--router-port", port, "--output-root", folder]
    is_pair = options.get("is_pair", True)
    roles = ["prefill", "decode"] if is_pair else ["direct"]
    # vLLM picks its event ports itself, and a flag with no use is refused.
    if is_pair or (kind == "sglang" and "--kv-events" in flags):
        roles.append("bootstrap")
    for role in roles:
        arguments += [f"--{role}-port-base", bases[role]]
    # The probes empty caches, which vLLM allows only in this mode.
    variables = os.environ | {"VLLM_SERVER_DEV_MODE": "1"} | _EXACT_ON_GPU | (environment or {})
    with running("serve", *arguments, env=variables) as process:
        bootstrap_port = bases.pop("bootstrap")
        found = {role: SimpleNamespace(port=each, url=f"http://127.0.0.1:{each}") for role, each in bases.items()}
        yield SimpleNamespace(kind=kind, url=wait_until_up(process, port, 900), bootstrap_port=bootstrap_port, **found)


def plugin_figure(worker, name):
    return MetricsPage(call(f"{worker.url}/metrics").content).total(f"vllm:warmturn_{name}")


def assert_unpinned(*workers):
    """Well within a lease's length."""
    eventually(lambda: not any(plugin_figure(worker, "pinned_blocks") for worker in workers), 10)
