"""vLLM's commands: its connectors, its tiers and our plug-in."""

from pathlib import Path

import pytest
from support.launches import VLLM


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


def test_a_host_tier_of_no_bytes_is_none(printed):
    assert printed(VLLM, "--host-cache-bytes 0") == printed(VLLM)
