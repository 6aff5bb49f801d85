"""What the commands of every engine have: our flags in its spelling, parsers, addresses and keys."""

import json
import shlex
import subprocess
import sys

import pytest
from support.launches import SGLANG, VLLM, vllm_fleet
from support.processes import succeed

from warmturn.fleet.commands import commands_to_start
from warmturn.fleet.model import Fleet
from warmturn.fleet.settings import FleetSettings
from warmturn.fleet.topology import reserved_topology, topology_of
from warmturn.gateway.settings import Keys
from warmturn.routing.config import Mechanism
from warmturn.worker.settings import ModelSettings


def test_workers_beyond_loopback_get_a_secret_that_is_never_printed(capsys):
    fleet = Fleet(hosts=(FleetSettings(host="0.0.0.0", direct_workers=2),), model=ModelSettings(engine="timed"))
    topology = topology_of(fleet, Mechanism.KVCACHE_CENTRIC)
    (secret,) = {each.environment["WARMTURN_KV_SECRET"] for each in commands_to_start(topology, topology.workers)}
    succeed("print-launch", "--host", "0.0.0.0")
    script = capsys.readouterr().out
    assert len(secret) > 32 and "export the same secret" in script and "SECRET=" not in script


@pytest.mark.parametrize(("engine", "variable"), [(VLLM, "VLLM_HOST_IP"), (SGLANG, "SGLANG_HOST_IP")])
def test_an_engines_libraries_stay_on_loopback_with_it(printed, engine, variable):
    names = (variable, "GLOO_SOCKET_IFNAME", "NCCL_SOCKET_IFNAME", "UCX_NET_DEVICES")
    local, open_wide = (printed(engine, "--host", host)["decode-0"] for host in ("localhost", "10.0.0.5"))
    assert [local[name] for name in names] == ["127.0.0.1", "lo", "lo", "lo"]
    assert [open_wide[name] for name in names] == ["10.0.0.5", None, None, None]


@pytest.mark.parametrize(
    ("flags", "vllm", "sglang"),
    [
        ("--dtype float16", "--dtype float16", "--dtype float16"),
        ("--kv-cache-dtype fp8", "--kv-cache-dtype fp8", "--kv-cache-dtype fp8_e4m3"),
        ("--kv-cache-bytes 23040000", "--kv-cache-memory-bytes 23040000", "--max-total-tokens 1000"),
        ("--random-weights", "--load-format dummy", "--load-format dummy"),
        ("--served-model-name mine", "--served-model-name mine", "--served-model-name mine"),
        ("--trust-remote-code", "--trust-remote-code", "--trust-remote-code"),
        ("--device cpu", "VLLM_TARGET_DEVICE=cpu", "--device cpu"),
        ("--kv-events", '"replay_endpoint":"tcp://*:0"', '"replay_endpoint":"tcp://127.0.0.1:9002"'),
        (
            "--tool-call-parser llama3",
            "--enable-auto-tool-choice --tool-call-parser llama3_json",
            "--tool-call-parser llama3",
        ),
        ("--reasoning-parser deepseek_r1", "--reasoning-parser deepseek_r1", "--reasoning-parser deepseek-r1"),
        ("--model-path Qwen/Qwen3-Coder-30B-A3B-Instruct", "parser qwen3_coder", "parser qwen3_coder"),
        ("--model-path zai-org/GLM-4.6", "--tool-call-parser glm45 ", "--tool-call-parser glm "),
        ("--model-path zai-org/GLM-5", "--tool-call-parser glm47 ", "--tool-call-parser glm47 "),
        ("--model-path deepseek-ai/DeepSeek-V4-Pro", "parser deepseek_v4", "deepseekv4 --reasoning-parser deepseek-v4"),
        ("--model-path meta-llama/Llama-4-Scout-17B-16E-Instruct", "parser llama4_pythonic", "parser pythonic"),
        ("--tool-call-parser pythonic", "parser pythonic", "parser pythonic"),
        ("--model-path Qwen/Qwen3-8B", "--reasoning-parser qwen3", "--reasoning-parser qwen3"),
        ("--engine-command 'uv run it'", "uv run it serve Hugg", "uv run it -m sglang.launch_server --model-path"),
    ],
)
def test_each_flag_in_each_engines_spelling(printed, flags, vllm, sglang):
    for engine, words in ((VLLM, vllm), (SGLANG, sglang)):
        assert words in " ".join(printed(engine, flags)["decode-0"].words)
        assert words not in " ".join(printed(engine)["decode-0"].words)


@pytest.mark.parametrize(
    ("model", "parsers"),
    [
        ("moonshotai/Kimi-K2-Instruct", ("kimi_k2", None)),
        ("codellama/CodeLlama-34b-hf", (None, None)),
        ("/data/qwen3/Llama-3.1-8B", ("llama3_json", None)),
        ("/data/Qwen3-8B/checkpoint-100", ("hermes", "qwen3")),
    ],
)
def test_default_parsers_follow_the_models_own_name(printed, model, parsers):
    worker = printed(VLLM, "--model-path", model)["decode-0"]
    assert (worker["--tool-call-parser"], worker["--reasoning-parser"]) == parsers


def test_the_router_alone_can_be_opened_and_vllm_is_given_the_workers_key(printed):
    fleet = printed("--router-host 0.0.0.0")
    assert (fleet["router"]["--host"], fleet["decode-0"]["--host"]) == ("0.0.0.0", None)
    topology = reserved_topology(vllm_fleet(), Mechanism.KVCACHE_CENTRIC, pick_free_ports=True)
    commands = commands_to_start(topology, topology.workers, Keys(worker_api_key="secret"))
    assert [each.environment["VLLM_API_KEY"] for each in commands] == ["secret"] * 2


def test_a_default_parser_can_be_turned_off(printed):
    assert [printed(VLLM, flags)["decode-0"]["--tool-call-parser"] for flags in ("", "--tool-call-parser none")] == [
        "hermes",
        None,
    ]


def test_extra_arguments_reach_the_engine_as_they_were_typed(tmp_path, capsys):
    echo = shlex.join([sys.executable, "-c", "import json, sys; print(json.dumps(sys.argv[-3:]))"])
    flags = ["--extra-server-args", "--note '$(touch made) a'", "--prefill-extra-server-args", "'p;'"]
    succeed("print-launch", "--engine=vllm", "--engine-command", echo, "--decode-extra-server-args", "d", *flags)
    script = capsys.readouterr().out.rpartition("# router")[0]
    lines = subprocess.run(["sh", "-c", script], capture_output=True, cwd=tmp_path, check=True).stdout.splitlines()
    assert list(map(json.loads, lines)) == [["--note", "$(touch made) a", last] for last in ("p;", "d")]
