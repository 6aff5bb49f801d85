"""Starting a vLLM server."""

import importlib.util
import json
import os
import sys
from pathlib import Path
from typing import Any

from warmturn.common.errors import require
from warmturn.common.units import parse_bytes
from warmturn.fleet.keys import VLLM_KEY_VARIABLE, split_keys
from warmturn.fleet.launchers.command import Command, Environment, options
from warmturn.fleet.launchers.listeners import interface_variables, ip_address_of, mooncake_variables
from warmturn.fleet.launchers.parsers import parsers_of
from warmturn.fleet.model import Fleet
from warmturn.fleet.topology import PlacedWorker
from warmturn.routing.model import Role
from warmturn.transfer.vllm import settings as plugin_settings

Json = dict[str, Any]

# This form takes a free port on the worker's own address. Any other listens on all of them.
_OWN_ADDRESS = "tcp://*:0"
# A pull that fails is then slow, and no error.
_RECOMPUTE = {"kv_load_failure_policy": "recompute"}
_EVENTS = {
    "enable_kv_cache_events": True,
    "publisher": "zmq",
    "endpoint": _OWN_ADDRESS,
    "replay_endpoint": _OWN_ADDRESS,
}
_PLUGIN_FOLDER = Path(plugin_settings.__file__).with_name("path")
_GUARD_FOLDER = Path(__file__).with_name("path")
_GUARD = "warmturn_guard.KeyGuard"
# vLLM would take a smaller size for one block, or 0 for a tier in memory.
_LEAST_DISK_BYTES = 10**8
_KV_ROLES = {Role.PREFILL: "kv_producer", Role.DECODE: "kv_consumer", Role.DIRECT: "kv_both"}


def vllm_command(fleet: Fleet, worker: PlacedWorker, is_here: bool, key: str | None) -> Command:
    """On another machine, the plug-in and the key's guard are found only if warmturn is installed beside vLLM."""
    model = fleet.model
    engine = fleet.engine
    tool_call_parser, reasoning_parser = parsers_of(fleet)
    require(not model.model_path.startswith("-"), "--model-path may not start with a dash: put ./ before it")
    has_plugin = fleet.has_plugin and worker.bootstrap_port is not None
    connector = _plugin(fleet, worker, is_here) if has_plugin else _connector(fleet, worker)
    require(
        engine.disk_gb_per_s is None,
        "--disk-gb-per-s is for simulations: leave it out, since the router learns a disk's speed",
    )
    if connector and engine.disk_bytes:
        connector = _beside_disk_tier(connector, fleet, worker)
    environment = _environment(fleet, worker)
    if is_here and (has_plugin or key):
        environment["PYTHONPATH"] = _python_path(has_plugin, has_guard=bool(key))
    flags = options(
        host=worker.host.host,
        port=worker.port,
        # Offline, it would otherwise call itself by the model's folder.
        served_model_name=model.model_name,
        tensor_parallel_size=worker.tp_size if worker.tp_size > 1 else None,
        dtype=None if model.dtype == "auto" else model.dtype,
        kv_cache_dtype=None if engine.kv_cache_dtype == "auto" else engine.kv_cache_dtype,
        # It counts for each rank.
        kv_cache_memory_bytes=parse_bytes(model.kv_cache_bytes) // worker.tp_size if model.kv_cache_bytes else None,
        load_format="dummy" if model.random_weights else None,
        trust_remote_code=engine.trust_remote_code,
        enable_prompt_tokens_details=True,
        enable_auto_tool_choice=bool(tool_call_parser),
        tool_call_parser=tool_call_parser,
        reasoning_parser=reasoning_parser,
        kv_transfer_config=connector and _compact(connector),
        kv_events_config=_compact(_EVENTS) if engine.kv_events else None,
    )
    if key:
        environment[VLLM_KEY_VARIABLE] = key
        flags += options(middleware=_GUARD if is_here else f"{__package__}.{_GUARD_FOLDER.name}.{_GUARD}")
    arguments = [*_program(fleet), model.model_path, *flags, *_extra_arguments(worker)]
    return Command(worker.name, arguments, worker.url, environment)


def _python_path(has_plugin: bool, has_guard: bool) -> str:
    """Each folder holds one module, so that nothing else of our environment shadows vLLM's."""
    folders = []
    if has_plugin:
        folders.append(str(_PLUGIN_FOLDER))
    if has_guard:
        folders.append(str(_GUARD_FOLDER))
    if inherited := os.environ.get("PYTHONPATH"):
        folders.append(inherited)
    return os.pathsep.join(folders)


def _extra_arguments(worker: PlacedWorker) -> list[str]:
    """One key moves to the environment. Several can only stay where they were typed."""
    typed = worker.host.extra_arguments(worker.role)
    keys, others = split_keys(typed)
    return typed if len(keys) > 1 else others


def _program(fleet: Fleet) -> list[str]:
    beside_us = Path(sys.executable).with_name("vllm")
    program = fleet.engine.program() or [str(beside_us) if importlib.util.find_spec("vllm") else "vllm"]
    require(
        not Path(program[-1]).name.startswith("python"), "--engine-command: give vLLM's `vllm` command, not its Python"
    )
    if program[-1].endswith(".api_server"):
        return [*program, "--model"]
    return program if program[-1] == "serve" else [*program, "serve"]


def _connector(fleet: Fleet, worker: PlacedWorker) -> Json | None:
    """`--kv-offloading-size` would replace the hand-off's connector. Of several, the first with a hit loads."""
    parts = list(filter(None, (_handoff(fleet, worker), _host_tier(fleet, worker))))
    if not parts:
        return None
    whole = parts[0] if len(parts) == 1 else _config("MultiConnector", _KV_ROLES[worker.role], connectors=parts)
    return whole | _RECOMPUTE


def _plugin(fleet: Fleet, worker: PlacedWorker, is_here: bool) -> Json:
    given = {
        "host": worker.host.host,
        "port": worker.bootstrap_port,
        "backend": fleet.transfer_backend,
        "rdma_devices": fleet.engine.ib_device,
        "host_cache_bytes": fleet.model.host_bytes,
    }
    module = "warmturn_vllm" if is_here else "warmturn.vllm"
    config = _config("WarmturnConnector", "kv_both", **{name: value for name, value in given.items() if value})
    return config | {"kv_connector_module_path": module} | _RECOMPUTE


def _beside_disk_tier(plugin: Json, fleet: Fleet, worker: PlacedWorker) -> Json:
    """Of vLLM's own connectors, only this one keeps to a size on disk. Ours goes first, and so wins a tie."""
    require(
        fleet.model.device != "cpu", "--disk-cache-bytes: vLLM's disk connector does not start on a CPU: leave it out"
    )
    rank_bytes = fleet.engine.disk_bytes // worker.tp_size
    require(rank_bytes >= _LEAST_DISK_BYTES, "--disk-cache-bytes: give at least 100MB for each rank")
    disk = _config(
        "SimpleCPUOffloadConnector",
        "kv_both",
        kv_offload_backend="disk",
        disk_path=str(Path(fleet.engine.disk_cache_path, worker.name)),
        disk_capacity_bytes=rank_bytes,
    )
    both = _config("MultiConnector", "kv_both", connectors=[plugin, disk])
    return both | {"kv_connector_module_path": plugin["kv_connector_module_path"]} | _RECOMPUTE


def _handoff(fleet: Fleet, worker: PlacedWorker) -> Json | None:
    if worker.role is Role.DIRECT:
        return None
    kv_role = _KV_ROLES[worker.role]
    if fleet.engine.ib_device:
        return _config("MooncakeConnector", kv_role, mooncake_protocol="rdma", device_name=fleet.engine.ib_device)
    if fleet.transfer_backend == "mooncake":
        return _config("MooncakeConnector", kv_role, mooncake_protocol="tcp")
    if fleet.model.device == "cpu":
        # NIXL's threads spin, which takes the cores from the model.
        return _config("NixlConnector", kv_role, num_threads=0)
    return _config("NixlConnector", kv_role)


def _host_tier(fleet: Fleet, worker: PlacedWorker) -> Json | None:
    if fleet.model.host_cache_bytes is None:
        return None
    require(
        fleet.model.device != "cpu",
        "--host-cache-bytes: vLLM's own host tier does not start on a CPU: add --kv-plugin, or leave it out",
    )
    tier: Json = {"cpu_bytes_to_use": fleet.model.host_bytes, "offload_prompt_only": False}
    if worker.role is Role.DIRECT and worker.bootstrap_port:
        peers = {"type": "p2p", "host": worker.address, "port": worker.bootstrap_port}
        tier |= {"spec_name": "TieringOffloadingSpec", "secondary_tiers": [peers]}
    return _config("OffloadingConnector", "kv_both", **tier)


def _config(connector: str, kv_role: str, **extra: object) -> Json:
    config: Json = {"kv_connector": connector, "kv_role": kv_role}
    if extra:
        config["kv_connector_extra_config"] = extra
    return config


def _environment(fleet: Fleet, worker: PlacedWorker) -> Environment:
    environment: Environment = {"CUDA_VISIBLE_DEVICES": ",".join(worker.gpu_ids)} if worker.gpu_ids else {}
    if fleet.model.device == "cpu":
        environment["VLLM_TARGET_DEVICE"] = "cpu"
    if address := ip_address_of(worker):
        environment["VLLM_HOST_IP"] = address
    environment |= interface_variables(worker)
    environment |= mooncake_variables(fleet)
    if fleet.has_plugin:
        return environment
    if worker.role is not Role.DIRECT and fleet.transfer_backend == "nixl":
        environment["VLLM_NIXL_SIDE_CHANNEL_HOST"] = worker.address
        environment["VLLM_NIXL_SIDE_CHANNEL_PORT"] = str(worker.bootstrap_port)
    elif worker.role is Role.PREFILL:
        environment["VLLM_MOONCAKE_BOOTSTRAP_PORT"] = str(worker.bootstrap_port)
    return environment


def _compact(content: object) -> str:
    return json.dumps(content, separators=(",", ":"))
