"""What `print-launch` prints, as a shell reads it, and fleet files."""

import json
import re
import shlex
import signal
import subprocess
import sys
from dataclasses import dataclass
from pathlib import Path

import psutil
import pytest
from support.gateways import states, worker_of
from support.http import call, complete, eventually, send
from support.processes import running, succeed, wait_until_up
from support.traces import session, trace_file

from warmturn.cli.commands import app
from warmturn.cli.main import run
from warmturn.common.errors import UsageError
from warmturn.common.network import free_port, listen, port_of
from warmturn.cost.configs import find_config
from warmturn.fleet.commands import launchable
from warmturn.fleet.file import load_fleet
from warmturn.fleet.model import Fleet
from warmturn.fleet.settings import EngineSettings, FleetSettings
from warmturn.fleet.topology import number, reserve
from warmturn.gateway.settings import Keys
from warmturn.routing.config import Mechanism
from warmturn.worker.settings import ModelSettings

VLLM, SGLANG = "--engine vllm", "--engine sglang"


@dataclass
class Printed:
    host: str
    words: list

    def __getitem__(self, name):
        """A flag's value, or a variable's."""
        if name.startswith("--"):
            return self.words[self.words.index(name) + 1] if name in self.words else None
        return next((word.partition("=")[2] for word in self.words if word.startswith(f"{name}=")), None)

    @property
    def connector(self):
        return json.loads(self["--kv-transfer-config"] or "null")


@pytest.fixture
def printed(capsys):
    def commands(*flags):
        succeed("print-launch", *shlex.split(" ".join(map(str, flags))))
        blocks = re.findall(r"# (\S+), on (\S+)\n(.*)", capsys.readouterr().out)
        found = {name: Printed(host, shlex.split(line)) for name, host, line in blocks}
        for words in (each.words for each in found.values()):
            for own in {"route", "worker"}.intersection(words):
                app.parse_args(words[words.index(own) :], exit_on_error=False)
        return found

    return commands


@pytest.mark.parametrize(("engine", "tp_flag"), [(VLLM, "--tensor-parallel-size"), (SGLANG, "--tp-size")])
def test_roles_sizes_gpus_and_ports(printed, engine, tp_flag):
    flags = "--prefill-workers 2 --prefill-tp-size 2 --decode-tp-size 4 --decode-gpu-ids 1,2,3,4 --direct-workers 1"
    fleet = printed(engine, flags, "--direct-tp-size 2 --gpu-budget 10 --direct-port-base 7000 --host 10.0.0.5")
    router = fleet.pop("router")
    assert {name: (each["CUDA_VISIBLE_DEVICES"], each[tp_flag], each["--port"]) for name, each in fleet.items()} == {
        "prefill-0": ("0,5", "2", "30000"),
        "prefill-1": ("6,7", "2", "30001"),
        "decode-0": ("1,2,3,4", "4", "31000"),
        "direct-0": ("8,9", "2", "7000"),
    }
    assert (router["--direct-url"], router["--engine"]) == ("http://10.0.0.5:7000", engine.split()[1])


def test_built_in_workers_share_cards_within_the_budget(printed):
    fleet = printed("--prefill-gpu-ids 3 --decode-gpu-ids 3 --direct-workers 1 --direct-gpu-ids 1 --decode-workers 1")
    assert [(each["--device"], each["--machine-share"]) for each in fleet.values()][:3] == [
        ("cuda:3", "1/2"),
        ("cuda:3", "2/2"),
        ("cuda:1", None),
    ]
    assert printed("--direct-workers 3 --gpu-budget 2")["direct-2"]["CUDA_VISIBLE_DEVICES"] == "0,1"
    assert printed("--kv-events")["decode-0"]["--kv-events-port"] == "0"


@pytest.mark.parametrize("mechanism", ["kvcache-centric", "pd-colo"])
def test_a_disk_tier_is_vllms_own_behind_our_plugin(printed, mechanism):
    tiers = "--host-cache-bytes 8GB --disk-cache-bytes 4TB --disk-cache-path /nvme/kv"
    fleet = printed(VLLM, "--kv-plugin --direct-workers 2 --direct-tp-size 2 --mechanism", mechanism, tiers)
    for name in ("direct-0", "direct-1"):
        whole = fleet[name].connector
        ours, disk = whole.pop("kv_connector_extra_config")["connectors"]
        assert whole == {
            "kv_connector": "MultiConnector",
            "kv_connector_module_path": "warmturn_vllm",
            "kv_role": "kv_both",
            "kv_load_failure_policy": "recompute",
        }
        assert (ours["kv_connector"], disk["kv_connector"]) == ("WarmturnConnector", "SimpleCPUOffloadConnector")
        assert ours["kv_connector_extra_config"]["host_cache_bytes"] == 8 * 10**9
        assert disk["kv_connector_extra_config"] == {
            "kv_offload_backend": "disk",
            "disk_path": f"/nvme/kv/{name}",
            "disk_capacity_bytes": 2 * 10**12,
        }


def test_a_fleet_file_has_a_disk_tier_and_keeps_its_simulated_speed_from_the_workers(printed, tmp_path):
    path = tmp_path / "fleet.toml"
    path.write_text('engine = "vllm"\ndisk-cache-bytes = 5_000_000_000\ndisk-cache-path = "/kv"\ndisk-gb-per-s = 3\n')
    by_flags = printed(VLLM, "--disk-cache-bytes 5GB --disk-cache-path /kv")
    assert printed("--fleet", path) == by_flags
    assert by_flags["decode-0"].connector["kv_connector"] == "MultiConnector"


def test_vllms_connectors(printed):
    nixl = printed(VLLM, "--bootstrap-port-base 5600")
    assert [nixl[name]["VLLM_NIXL_SIDE_CHANNEL_PORT"] for name in ("prefill-0", "decode-0")] == ["5600", "5601"]
    assert [nixl[name].connector["kv_role"] for name in ("prefill-0", "decode-0")] == ["kv_producer", "kv_consumer"]
    assert (nixl["decode-0"].connector["kv_connector"], nixl["router"]["--bootstrap-port"]) == ("NixlConnector", None)

    tcp, rdma = printed(VLLM, "--transfer-backend mooncake"), printed(VLLM, "--force-rdma --ib-device mlx5_0")
    assert tcp["prefill-0"]["VLLM_MOONCAKE_BOOTSTRAP_PORT"] == tcp["router"]["--bootstrap-port"] == "8998"
    assert tcp["decode-0"].connector["kv_connector_extra_config"] == {"mooncake_protocol": "tcp"}
    assert rdma["decode-0"].connector["kv_connector_extra_config"] == {
        "mooncake_protocol": "rdma",
        "device_name": "mlx5_0",
    }
    assert (tcp["decode-0"]["MC_FORCE_TCP"], nixl["decode-0"]["MC_FORCE_TCP"]) == ("1", None)
    assert rdma["decode-0"].words[:3] == ["env", "-u", "MC_FORCE_TCP"]


def test_vllms_host_tier_comes_after_the_hand_off_and_replicas_share_theirs(printed):
    fleet = printed(VLLM, "--host-cache-bytes 1GiB --decode-workers 1 --direct-workers 1")
    first, second = fleet["decode-0"].connector["kv_connector_extra_config"]["connectors"]
    assert (first["kv_connector"], second["kv_connector_extra_config"]["cpu_bytes_to_use"]) == ("NixlConnector", 2**30)
    (peers,) = fleet["direct-0"].connector["kv_connector_extra_config"]["secondary_tiers"]
    assert str(peers["port"]) == fleet["router"]["--host-tier-port"]


def test_our_plugin_keeps_a_host_tier_of_its_own(printed):
    fleet = printed(VLLM, "--kv-plugin --host-cache-bytes 1GiB --direct-workers 2")
    assert fleet["direct-0"].connector["kv_connector_extra_config"]["host_cache_bytes"] == 2**30
    assert "--host-tier-port" not in fleet["router"].words


@pytest.mark.parametrize(
    ("flags", "backend"),
    [("--kv-plugin", "auto"), ("--transfer-backend tcp", "tcp"), ("--kv-plugin --ib-device mlx5_0", "mooncake")],
)
def test_our_plugin_is_in_every_vllm_worker(printed, flags, backend):
    fleet = printed(VLLM, flags, "--prefill-workers 1 --decode-workers 1 --direct-workers 1")
    assert fleet.pop("router")["--bootstrap-port"] is None
    for port, worker in enumerate(fleet.values(), 8998):
        config = worker.connector["kv_connector_extra_config"]
        assert (config["port"], config["backend"]) == (port, backend)
        folder = Path(worker["PYTHONPATH"].split(":")[0])
        assert (folder / f"{worker.connector['kv_connector_module_path']}.py").is_file()


def test_workers_beyond_loopback_get_a_secret_that_is_never_printed(capsys):
    fleet = Fleet(hosts=(FleetSettings(host="0.0.0.0", direct_workers=2),), model=ModelSettings(engine="timed"))
    topology = number(fleet, Mechanism.KVCACHE_CENTRIC)
    (secret,) = {each.environment["WARMTURN_KV_SECRET"] for each in launchable(topology, topology.seats)}
    succeed("print-launch", "--host", "0.0.0.0")
    script = capsys.readouterr().out
    assert len(secret) > 32 and "export the same secret" in script and "SECRET=" not in script


@pytest.mark.parametrize(("engine", "variable"), [(VLLM, "VLLM_HOST_IP"), (SGLANG, "SGLANG_HOST_IP")])
def test_an_engines_libraries_stay_on_loopback_with_it(printed, engine, variable):
    names = (variable, "GLOO_SOCKET_IFNAME", "NCCL_SOCKET_IFNAME", "UCX_NET_DEVICES")
    local, open_wide = (printed(engine, "--host", host)["decode-0"] for host in ("localhost", "10.0.0.5"))
    assert [local[name] for name in names] == ["127.0.0.1", "lo", "lo", "lo"]
    assert [open_wide[name] for name in names] == ["10.0.0.5", None, None, None]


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


@pytest.mark.parametrize("engine", [VLLM, SGLANG])
def test_colocation_runs_the_same_workers_as_direct_ones(printed, engine):
    fleet = printed(engine, "--mechanism pd-colo --decode-tp-size 2 --direct-extra-server-args=--mine")
    assert list(fleet) == ["direct-0", "direct-1", "router"]
    worker = fleet["direct-1"]
    assert (worker["CUDA_VISIBLE_DEVICES"], worker["--port"], worker.words[-1]) == ("1,2", "31000", "--mine")
    assert worker.connector is worker["--disaggregation-mode"] is None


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
    topology = reserve(vllm_fleet(), Mechanism.KVCACHE_CENTRIC, pick_free_ports=True)
    commands = launchable(topology, topology.seats, Keys(worker_api_key="secret"))
    assert [each.environment["VLLM_API_KEY"] for each in commands] == ["secret"] * 2


def vllm_fleet(**host):
    engine = EngineSettings(engine_command="true")
    return Fleet(hosts=(FleetSettings(**host),), model=ModelSettings(engine="vllm"), engine=engine)


@pytest.mark.parametrize(("visible", "ids", "cause"), [("", None, "leaves 0"), ("2,3", "0", "GPU 0 is not in")])
def test_no_worker_gets_a_card_that_the_environment_hides(monkeypatch, visible, ids, cause):
    monkeypatch.setenv("CUDA_VISIBLE_DEVICES", visible)
    with pytest.raises(UsageError, match=cause):
        reserve(vllm_fleet(decode_gpu_ids=ids), Mechanism.KVCACHE_CENTRIC, pick_free_ports=True)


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


def test_sglangs_own_router(printed):
    usual, told = (
        printed(SGLANG, "--router sglang"),
        printed(SGLANG, "--router sglang --prefill-policy random --decode-policy cache_aware"),
    )
    assert "--prefill http://127.0.0.1:30000 8998 --decode http://127.0.0.1:31000" in " ".join(usual["router"].words)
    policies = [(each["router"]["--prefill-policy"], each["router"]["--decode-policy"]) for each in (usual, told)]
    assert policies == [("round_robin", "manual"), ("random", "cache_aware")]
    assert printed(VLLM, "--router sglang --direct-workers 1")["router"]["--worker-urls"] == "http://127.0.0.1:32000"


FLEET = """format-version = 1
engine = "vllm"
transfer-backend = "mooncake"
decode-tp-size = 2
policy = "sticky"
router-host = "10.0.0.1"

[[hosts]]
host = "10.0.0.2"
prefill-workers = 1
prefill-gpu-ids = "4"

[[hosts]]
host = "gpu-b"
decode-workers = 2
extra-server-args = "--seed 1"
"""


@pytest.fixture
def fleet_file(tmp_path):
    def saved(text):
        (tmp_path / "fleet.toml").write_bytes(text.encode())
        return tmp_path / "fleet.toml"

    return saved


def test_a_fleet_file_gives_each_hosts_commands(printed, fleet_file):
    fleet = printed("--fleet", fleet_file(FLEET))
    assert {name: (each.host, each["CUDA_VISIBLE_DEVICES"], each["--seed"]) for name, each in fleet.items()} == {
        "prefill-0": ("10.0.0.2", "4", None),
        "decode-0": ("gpu-b", "0,1", "1"),
        "decode-1": ("gpu-b", "2,3", "1"),
        "router": ("10.0.0.1", None, None),
    }
    assert (fleet["router"]["--decode-url"], fleet["router"]["--policy"]) == ("http://gpu-b:31000", "sticky")
    assert printed("--fleet", fleet_file(FLEET), "--policy kv-aware")["router"]["--policy"] == "kv-aware"


def test_a_fleet_file_as_people_type_it(fleet_file):
    typed = (
        FLEET.replace("format-version = 1", "# Ours")
        .replace('"vllm"', "'vLLM'")
        .replace("decode-tp-size = 2", 'Decode_TP_Size = "2"')
    )
    typed = typed.replace('"4"', "[4]").replace('"--seed 1"', '["--seed", 1]').replace("policy", "--policy")
    assert load_fleet(fleet_file("\ufeff" + typed.replace("\n", "\r\n\r\n"))) == load_fleet(fleet_file(FLEET))


@pytest.mark.parametrize(
    ("old", "new", "cause"),
    [
        ("version = 1", "version = 2", "line 1: format-version is 2"),
        ('"vllm"', "vllm", "not valid TOML: Invalid value (at line 2"),
        ("policy =", "polcy =", "line 5: polcy is no key"),
        ("decode-workers = 2", 'decode-workers = "two"', "line 15: decode-workers: Expected `int"),
        ("decode-workers = 2", "decode-workers = 5", "line 1: the workers on gpu-b take 10 GPUs"),
        ('"4"', '"4,5"', "line 11: prefill-gpu-ids names 2"),
        ('host = "gpu-b"', 'host = "10.0.0.2"', "the same address"),
        ('host = "gpu-b"', 'host = "b\\nrm"', "line 14: host takes a name"),
        ('host = "gpu-b"', "", "line 13: a [[hosts]] table needs its `host`"),
        ("decode-tp", "direct-tp", "line 4: direct-tp-size is for workers that this fleet lacks"),
        ("policy", "a = " + "[" * 5000, "not valid TOML"),
    ],
    ids=lambda text: text[:20],
)
def test_a_bad_fleet_file_is_one_line_with_its_place(fleet_file, capsys, old, new, cause):
    assert run(["print-launch", "--fleet", str(fleet_file(FLEET.replace(old, new)))]) == 2
    (line,) = capsys.readouterr().err.splitlines()
    assert "fleet.toml" in line and cause in line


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


def test_a_port_picked_for_a_launch_goes_to_nobody_else_until_its_server_listens():
    topology = reserve(vllm_fleet(), Mechanism.KVCACHE_CENTRIC, pick_free_ports=True)
    picked = {topology.router_port, *(seat.port for seat in topology.seats)}
    for _ in range(30_000):
        with listen("127.0.0.1", 0) as stranger:
            assert port_of(stranger) not in picked
    for port in picked:
        listen("127.0.0.1", port).close()


def test_a_host_tier_of_no_bytes_is_none(printed):
    assert printed(VLLM, "--host-cache-bytes 0") == printed(VLLM)


def test_vllms_data_parallel_ranks_each_get_gpus_and_a_side_channel(printed):
    fleet = printed(VLLM, "--kv-plugin --direct-workers 2 --direct-tp-size 2 --extra-server-args='-dp 2'")
    first, second = fleet["direct-0"], fleet["direct-1"]
    assert (first["CUDA_VISIBLE_DEVICES"], second["CUDA_VISIBLE_DEVICES"]) == ("0,1,2,3", "4,5,6,7")
    first_port, second_port = (each.connector["kv_connector_extra_config"]["port"] for each in (first, second))
    assert second_port == first_port + 2


@pytest.mark.parametrize("flag", ["--attn-dp-size=4", "--dp-size 4"])
def test_each_of_sglangs_data_parallel_ranks_has_its_own_ports_for_kv_events(printed, flag):
    workers = "--direct-workers 2 --direct-tp-size 4 --gpu-budget 32"
    fleet = printed(SGLANG, workers, f"--kv-events --extra-server-args='{flag}'")
    configs = [json.loads(fleet[name]["--kv-events-config"]) for name in ("direct-0", "direct-1")]
    bases = [int(config[kind].rpartition(":")[2]) for config in configs for kind in ("endpoint", "replay_endpoint")]
    assert bases == [8998, 9002, 9006, 9010]
    assert fleet["direct-0"]["SGLANG_DISTRIBUTED_INIT_METHOD_OVERRIDE"] is None, "its groups cannot meet in one file"


@pytest.mark.skipif(sys.platform != "linux", reason="only there are cores given out")
def test_on_a_cpu_each_of_sglangs_replicas_gets_cores_for_its_ranks(printed):
    fleet = printed(SGLANG, "--device cpu --direct-workers 1 --direct-tp-size 2 --extra-server-args='--dp-size 3'")
    assert len(fleet["direct-0"]["SGLANG_CPU_OMP_THREADS_BIND"].split("|")) == 6
