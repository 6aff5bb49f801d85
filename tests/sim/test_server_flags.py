"""Whatever could change a simulation's result is followed or refused."""

import json

import pytest
from support.traces import session, trace_of

from warmturn import api
from warmturn.cost.configs import find_config

MODEL = "Qwen/Qwen3-8B"
TOKEN_BYTES = 147_456
TRACE = trace_of(session("a", [4000, 4100]))


def simulate(**options):
    return api.simulate(TRACE, **{"model_path": MODEL, "engine": "vllm"} | options)


def worker(**options):
    return simulate(direct_workers=1, **options).summary.workers[0].profile


@pytest.mark.parametrize(
    ("engine", "arguments", "cache_bytes"),
    [
        # An H100 has 85 GB, of which the weights take 16.38.
        ("vllm", "", 55.87e9),
        ("vllm", "--gpu-memory-utilization 0.4", 11.67e9),
        ("vllm", "--device_memory_utilization=.92", 55.87e9),
        ("vllm", "--gpu-memory-utilization 0.4 --kv-cache-memory-bytes 20.5g", 20.5e9),
        ("vllm", "--kv-cache-memory-bytes 1G --kv-cache-memory-bytes 2G", 2**31),
        ("sglang", "--mem-fraction-static 0.4", 17.62e9),
        ("sglang", "--mem-fraction-static 0.4 --max-total-tokens 1m", 17.62e9),
        ("sglang", "--max-total-tokens 16K", 16_384 * TOKEN_BYTES),
        ("builtin", "--kv-cache-bytes 3GB", 3e9),
    ],
)
def test_the_size_of_the_cache_is_followed(engine, arguments, cache_bytes):
    tokens = worker(engine=engine, extra_server_args=arguments).capacity_tokens
    assert tokens * TOKEN_BYTES == pytest.approx(cache_bytes, rel=0.002)


@pytest.mark.parametrize(
    ("engine", "arguments", "share"),
    [
        ("vllm", "--kv-cache-dtype fp8", 0.5),
        ("vllm", "--kv_cache_dtype=fp8_e5m2", 0.5),
        ("sglang", "--kv-cache-dtype fp8_e4m3", 0.5),
        ("vllm", "--dtype float", 2),
        ("vllm", "--dtype half", 1),
        ("builtin", "--dtype float32", 2),
    ],
)
def test_the_type_of_the_cache_is_followed(engine, arguments, share):
    assert worker(engine=engine, extra_server_args=arguments).kv_bytes_per_token == share * TOKEN_BYTES


def test_a_checkpoints_own_kv_type_is_followed(tmp_path):
    (tmp_path / "config.json").write_text(json.dumps(find_config(MODEL)))
    declared = {"quantization": {"quant_algo": "FP8", "kv_cache_quant_algo": "FP8"}}
    (tmp_path / "hf_quant_config.json").write_text(json.dumps(declared))
    assert worker(model_path=tmp_path).kv_bytes_per_token == TOKEN_BYTES / 2
    assert simulate(model_path=tmp_path).summary.settings["data_types"] == "8-bit weights and fp8 KV"


@pytest.mark.parametrize(
    ("options", "cause"),
    [
        ({"extra_server_args": "--no-enable-prefix-caching"}, "without a prefix cache"),
        ({"extra_server_args": "--no_enable_prefix_caching"}, "without a prefix cache"),
        ({"extra_server_args": "--gpu-mem 0.4"}, "in full, such as --gpu-memory-utilization"),
        ({"extra_server_args": "--gpu-memory-utilization 40"}, "takes a share"),
        ({"extra_server_args": "--gpu-memory-utilization 0.1"}, "cannot hold one request"),
        ({"extra_server_args": "--kv-cache-memory-bytes 80g"}, "more than 1 H100 has beside the weights"),
        ({"extra_server_args": "--kv-cache-dtype nvfp4"}, "16- and 8-bit KV"),
        ({"extra_server_args": "--config serve.yaml"}, "does not read a --config"),
        ({"extra_server_args": "-cc.cudagraph_mode=NONE"}, "cannot tell what -cc.cudagraph-mode changes"),
        ({"extra_server_args": "--speculative-config.method ngram"}, "and not by 'ngram'"),
        ({"extra_server_args": "--spec-tokens 1"}, "needs its method of drafting"),
        ({"extra_server_args": "--enforce-eager"}, "needs a calibration of such a server"),
        ({"extra_server_args": "-O0"}, "cannot tell"),
        ({"extra_server_args": "--next-years-flag"}, "cannot tell"),
        ({"extra_server_args": "--block-size 256"}, "only as 16"),
        ({"extra_server_args": "--kv-offloading-size 100"}, "--host-cache-bytes"),
        ({"extra_server_args": "-tp 1", "prefill_tp_size": 2}, "other than the fleet's"),
        ({"prefill_extra_server_args": "--kv-cache-dtype fp8"}, "different types"),
        ({"engine": "sglang", "extra_server_args": "--disable-radix-cache"}, "without a prefix cache"),
        ({"engine": "sglang", "extra_server_args": "--schedule-policy lof"}, "only as fcfs"),
        ({"engine": "builtin", "extra_server_args": "--machine-share 1/2"}, "cannot tell"),
        ({"engine_command": "vllm serve --max-num-seqs 1"}, "give it in --extra-server-args"),
        ({"engine_command": "conda run -n vllm vllm serve --max-num-seqs 1"}, "follows no --max-num-seqs"),
        ({"engine_command": "./start.sh --no-enable-prefix-caching"}, "give it in --extra-server-args"),
        ({"engine_command": "env VLLM_BATCH_INVARIANT=1 vllm"}, "variable VLLM_BATCH_INVARIANT"),
        ({"engine_command": "docker run -e VLLM_BATCH_INVARIANT image vllm"}, "variable VLLM_BATCH_INVARIANT"),
        ({"engine_command": "sh -c 'export SOME_KNOB=1; exec vllm'"}, "variable SOME_KNOB"),
        ({"device": "cpu"}, "is no H100"),
        ({"engine": "builtin", "device": "cuda:0"}, "every worker on one card"),
    ],
)
def test_what_is_not_followed_is_refused(options, cause):
    with pytest.raises(api.UsageError, match=cause):
        simulate(**options)


@pytest.mark.parametrize(
    "options",
    [
        {"extra_server_args": "--enable-prefix-caching -pp 1 -tp=1 --api-key a b --no-enable-log-requests --seed 3"},
        {"extra_server_args": "--default-chat-template-kwargs.enable_thinking=false --max-model-len auto"},
        {"engine_command": "env -u DISPLAY HF_TOKEN=x HF_HOME=/models uv run --with flashinfer vllm serve"},
        {"extra_server_args": "--async-scheduling --generation-config vllm --enforce-eager --no-enforce-eager"},
        {"engine_command": "conda run -n vllm --no-capture-output vllm"},
        {"engine_command": "docker run --name vllm -v /cache/vllm:/cache/vllm --gpus all image vllm"},
        {"engine_command": "env VLLM_SERVER_DEV_MODE=1 NCCL_SOCKET_IFNAME=eth0 uv run --with vllm --python 3.12 vllm"},
        {"engine_command": "python -m vllm.entrypoints.openai.api_server"},
    ],
)
def test_what_is_harmless_changes_nothing(options):
    assert simulate(**options).records == simulate().records


@pytest.mark.parametrize(
    ("options", "gb_per_s"),
    [
        ({"transfer_backend": "nixl"}, 25),
        ({"transfer_backend": "tcp"}, 3),
        ({"transfer_backend": "mooncake"}, 3),
        ({"ib_device": "mlx5_0"}, 25),
        ({"transfer_backend": "tcp", "link_gb_per_s": 10}, 10),
    ],
)
def test_a_link_is_as_slow_as_its_backend(options, gb_per_s):
    leg = simulate(mechanism="pd-disaggregation", **options).records[0].legs[1]
    assert leg.pull_s == pytest.approx(0.005 + leg.pulled_bytes / gb_per_s / 1e9)


def test_an_sglang_decode_worker_pulls_whole_prompts_unless_it_has_a_cache():
    def pulled_tokens(**options):
        run = simulate(engine="sglang", mechanism="pd-disaggregation", **options)
        return run.records[1].legs[1].pulled_bytes / TOKEN_BYTES

    assert pulled_tokens() == 4096
    assert pulled_tokens(decode_extra_server_args="--disaggregation-decode-enable-radix-cache") < 200
