"""Which GPUs and ports each worker gets."""

import json

import pytest
from support.launches import SGLANG, VLLM, vllm_fleet

from warmturn.common.errors import UsageError
from warmturn.common.network import listen, port_of
from warmturn.fleet.topology import reserved_topology
from warmturn.jobs.simulated.scenario import scenario_of
from warmturn.modelling.fleet_model import model_fleet
from warmturn.routing.config import Mechanism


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


@pytest.mark.parametrize("engine", [VLLM, SGLANG])
def test_colocation_runs_the_same_workers_as_direct_ones(printed, engine):
    fleet = printed(engine, "--mechanism pd-colo --decode-tp-size 2 --direct-extra-server-args=--mine")
    assert list(fleet) == ["direct-0", "direct-1", "router"]
    worker = fleet["direct-1"]
    assert (worker["CUDA_VISIBLE_DEVICES"], worker["--port"], worker.words[-1]) == ("1,2", "31000", "--mine")
    assert worker.connector is worker["--disaggregation-mode"] is None


@pytest.mark.parametrize(("visible", "ids", "cause"), [("", None, "leaves 0"), ("2,3", "0", "GPU 0 is not in")])
def test_no_worker_gets_a_card_that_the_environment_hides(monkeypatch, visible, ids, cause):
    monkeypatch.setenv("CUDA_VISIBLE_DEVICES", visible)
    with pytest.raises(UsageError, match=cause):
        reserved_topology(vllm_fleet(decode_gpu_ids=ids), Mechanism.KVCACHE_CENTRIC, pick_free_ports=True)


def test_a_port_picked_for_a_launch_goes_to_nobody_else_until_its_server_listens():
    topology = reserved_topology(vllm_fleet(), Mechanism.KVCACHE_CENTRIC, pick_free_ports=True)
    picked = {topology.router_port, *(worker.port for worker in topology.workers)}
    for _ in range(30_000):
        with listen("127.0.0.1", 0) as stranger:
            assert port_of(stranger) not in picked
    for port in picked:
        listen("127.0.0.1", port).close()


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


@pytest.mark.parametrize(
    ("engine", "arguments", "gpus"),
    [
        (VLLM, "--data_parallel_size=2", "0,1,2,3"),
        (VLLM, "-dp 4 --data-parallel-size 2", "0,1,2,3"),
        (VLLM, "--served-model-name=-dp 2", "0,1"),
        (SGLANG, "--dp-size 2 --enable-dp-attention", "0,1"),
        (SGLANG, "--attn-dp-size 2", "0,1"),
    ],
)
def test_a_worker_is_launched_on_as_many_gpus_as_it_is_simulated_with(printed, engine, arguments, gpus):
    worker = printed(engine, f"--direct-workers 1 --direct-tp-size 2 --extra-server-args='{arguments}'")["direct-0"]
    assert worker["CUDA_VISIBLE_DEVICES"] == gpus
    options = {"engine": engine.split()[1], "direct_workers": 1, "direct_tp_size": 2, "extra_server_args": arguments}
    (simulated,) = model_fleet(scenario_of(options).fleet, Mechanism.PD_COLO, 16).workers
    assert simulated.profile.gpu_count == len(gpus.split(","))
