"""SGLang's commands: its roles, its caches and its own router."""

import json
import sys

import pytest
from support.launches import SGLANG, VLLM

from warmturn.cli.main import run
from warmturn.cost.configs import find_config


def test_sglangs_roles(printed):
    fleet = printed(SGLANG, "--kvcache-prefill-priority-eviction --ib-device mlx5_1 --host-cache-bytes 30GB")
    prefill, decode = fleet["prefill-0"], fleet["decode-0"]
    assert (prefill["--disaggregation-mode"], decode["--disaggregation-mode"]) == ("prefill", "decode")
    assert (prefill["--radix-eviction-policy"], decode["--radix-eviction-policy"]) == ("priority", None)
    assert (decode["--disaggregation-transfer-backend"], decode["MOONCAKE_PROTOCOL"]) == ("mooncake", "rdma")
    assert (decode["--disaggregation-ib-device"], decode["--hicache-size"]) == ("mlx5_1", "30")
    assert "--disaggregation-decode-enable-radix-cache" in decode.words
    stock = printed(SGLANG, "--mechanism pd-disagg")["decode-0"]
    assert stock["--disaggregation-transfer-backend"] == "nixl"
    assert "--disaggregation-decode-enable-radix-cache" not in stock.words


@pytest.mark.parametrize(
    "flags",
    [
        "--model-path google/gemma-4-31B-it",
        "--model-path deepseek-ai/DeepSeek-V4-Pro",
        "--extra-server-args=--enable-hisparse",
    ],
)
def test_sglangs_decode_worker_is_not_asked_for_a_cache_that_it_would_refuse(printed, flags, capsys):
    assert "--disaggregation-decode-enable-radix-cache" not in printed(SGLANG, flags)["decode-0"].words
    assert run(f"print-launch {SGLANG} {flags} --host-cache-bytes 30GB".split()) == 2
    assert "keep no cache of this model" in capsys.readouterr().err


MODELOPT_FP8_KV = {"quant_method": "modelopt", "quant_algo": "FP8", "kv_cache_quant_algo": "FP8"}
COMPRESSED_FP8_KV = {"quant_method": "compressed-tensors", "kv_cache_scheme": {"num_bits": 8, "type": "float"}}


@pytest.mark.parametrize(
    ("quantization", "flags", "tokens"),
    [
        (MODELOPT_FP8_KV, "", 2000),
        (COMPRESSED_FP8_KV, "", 1000),
        (MODELOPT_FP8_KV, "--extra-server-args='--kv-cache-dtype bf16'", 1000),
        (None, "--extra-server-args=--kv-cache-dtype=fp8_e5m2", 2000),
        (None, "--extra-server-args='--dtype float'", 500),
    ],
)
def test_sglangs_cache_has_the_bytes_asked_for_whatever_sets_its_type(printed, tmp_path, quantization, flags, tokens):
    config = find_config("Qwen/Qwen3-8B") | {"quantization_config": quantization}
    (tmp_path / "config.json").write_text(json.dumps(config))
    commands = printed(SGLANG, "--model-path", tmp_path, "--kv-cache-bytes", 1000 * 147_456, flags)
    assert commands["decode-0"]["--max-total-tokens"] == str(tokens)


def test_sglangs_own_router(printed):
    usual, told = (
        printed(SGLANG, "--router sglang"),
        printed(SGLANG, "--router sglang --prefill-policy random --decode-policy cache_aware"),
    )
    assert "--prefill http://127.0.0.1:30000 8998 --decode http://127.0.0.1:31000" in " ".join(usual["router"].words)
    policies = [(each["router"]["--prefill-policy"], each["router"]["--decode-policy"]) for each in (usual, told)]
    assert policies == [("round_robin", "manual"), ("random", "cache_aware")]
    assert printed(VLLM, "--router sglang --direct-workers 1")["router"]["--worker-urls"] == "http://127.0.0.1:32000"


@pytest.mark.skipif(sys.platform != "linux", reason="only there are cores given out")
def test_on_a_cpu_each_of_sglangs_replicas_gets_cores_for_its_ranks(printed):
    fleet = printed(SGLANG, "--device cpu --direct-workers 1 --direct-tp-size 2 --extra-server-args='--dp-size 3'")
    assert len(fleet["direct-0"]["SGLANG_CPU_OMP_THREADS_BIND"].split("|")) == 6
