"""Starting an SGLang server, and SGLang's own router."""

import importlib.util
import json
import os
import re
import sys
from pathlib import Path
from typing import Any

from warmturn.common.errors import UsageError, require
from warmturn.common.network import is_this_machine, url_of
from warmturn.common.units import parse_bytes
from warmturn.cost.architecture.reader import known_architecture
from warmturn.cost.configs import find_config
from warmturn.cost.dtypes import element_bytes_of
from warmturn.cost.quantization import kv_cache_dtype_in
from warmturn.fleet.engine_flags import last_value
from warmturn.fleet.keys import split_keys
from warmturn.fleet.launchers.command import PRIVATE_FOLDER, Command, Environment, options
from warmturn.fleet.launchers.listeners import interface_variables, ip_address_of, mooncake_variables
from warmturn.fleet.launchers.parsers import parsers_of
from warmturn.fleet.model import Fleet
from warmturn.fleet.settings import PrintSettings, missing_role_reason
from warmturn.fleet.topology import PlacedWorker, Topology
from warmturn.routing.config import Mechanism
from warmturn.routing.model import Role

_SERVER_MODULE = "sglang.launch_server"
_CONFIG_FILE = "config.yaml"
# Where SGLang's name differs from vLLM's. None leaves the flag out.
_KV_CACHE_DTYPES = {"auto": None, "fp8": "fp8_e4m3"}
# SGLang may not start a decode worker with a cache on these, by their architecture or else their name.
_NO_DECODE_CACHE = re.compile(r"gemma.?4|mimo.?v2|deepseek.?v4|inkling", re.IGNORECASE)
# With these a server may be several groups of ranks, or on several machines, and one file cannot join those.
_MULTI_GROUP_FLAGS = ("--nnodes", "--dist-init", "--nccl-init", "--elastic", "--moe-a2a", "--config")


def sglang_command(topology: Topology, worker: PlacedWorker, key: str | None) -> Command:
    fleet = topology.fleet
    model = fleet.model
    engine = fleet.engine
    tool_call_parser, reasoning_parser = parsers_of(fleet)
    wants_decode_cache = worker.role is Role.DECODE and _wants_decode_cache(topology)
    # The path may be one that only the worker's own machine can read, so it is left alone unless we need it.
    config = find_config(model.model_path) if wants_decode_cache or model.kv_cache_bytes else None
    evicts_by_priority = (
        fleet.routing.kvcache_prefill_priority_eviction
        and topology.mechanism is Mechanism.KVCACHE_CENTRIC
        and worker.role is Role.PREFILL
    )
    flags = options(
        model_path=model.model_path,
        host=worker.host.host,
        port=worker.port,
        served_model_name=model.served_model_name,
        tp_size=worker.tp_size if worker.tp_size > 1 else None,
        device=None if model.device == "auto" else model.device,
        dtype=None if model.dtype == "auto" else model.dtype,
        kv_cache_dtype=_KV_CACHE_DTYPES.get(engine.kv_cache_dtype, engine.kv_cache_dtype),
        max_total_tokens=_cache_tokens(fleet, worker, config),
        load_format="dummy" if model.random_weights else None,
        trust_remote_code=engine.trust_remote_code,
        enable_cache_report=True,
        enable_metrics=True,
        tool_call_parser=tool_call_parser,
        reasoning_parser=reasoning_parser,
        radix_eviction_policy="priority" if evicts_by_priority else None,
        enable_hierarchical_cache=bool(model.host_cache_bytes),
        hicache_size=_host_gigabytes(fleet, worker),
        kv_events_config=_events(worker, *worker.event_ports) if worker.event_ports else None,
    )
    if worker.role is not Role.DIRECT:
        flags += options(
            disaggregation_mode=worker.role,
            disaggregation_transfer_backend=fleet.transfer_backend,
            disaggregation_bootstrap_port=worker.bootstrap_port,
            disaggregation_ib_device=engine.ib_device,
            disaggregation_decode_enable_radix_cache=wants_decode_cache and _can_cache_on_decode(fleet, worker, config),
        )
    _, extra_arguments = split_keys(worker.host.extra_arguments(worker.role))
    private_files = {}
    if key:
        private_files[_CONFIG_FILE], extra_arguments = _config_with_key(key, extra_arguments)
        flags += options(config=f"{PRIVATE_FOLDER}/{_CONFIG_FILE}")
    arguments = [*_program(fleet), *flags, *extra_arguments]
    return Command(worker.name, arguments, worker.url, _environment(fleet, worker), private_files)


def sglang_router_command(topology: Topology, settings: PrintSettings, key: str | None) -> Command:
    prefill, decode, direct = map(topology.with_role, Role)
    require(
        topology.fleet.model.engine == "sglang" or not (prefill or decode),
        "--router sglang hands off only on sglang: give --engine sglang, or only --direct-workers",
    )
    require(not (direct and decode), "--router sglang takes prefill and decode workers, or direct ones, and not both")
    require(bool(prefill) or not settings.prefill_policy, f"--prefill-policy {missing_role_reason('prefill')}")
    decode_policy = settings.decode_policy or "manual"
    arguments = ["python3", "-m", "sglang_router.launch_router"]
    arguments += options(host=topology.router_host, port=topology.router_port, prometheus_host=topology.router_host)
    if direct:
        arguments += ["--worker-urls", *(worker.url for worker in direct), *options(policy=decode_policy)]
    else:
        arguments.append("--pd-disaggregation")
        arguments += [word for worker in prefill for word in ("--prefill", worker.url, str(worker.bootstrap_port))]
        arguments += [word for worker in decode for word in ("--decode", worker.url)]
        arguments += options(prefill_policy=settings.prefill_policy or "round_robin", decode_policy=decode_policy)
    # It takes a key nowhere but on its command line.
    return Command("router", arguments + options(api_key=key), topology.router_url())


def _wants_decode_cache(topology: Topology) -> bool:
    """That is experimental, so plain disaggregation stays as SGLang ships it. A host tier needs it."""
    return topology.mechanism is Mechanism.KVCACHE_CENTRIC or bool(topology.fleet.model.host_cache_bytes)


def _can_cache_on_decode(fleet: Fleet, worker: PlacedWorker, config: dict[str, Any] | None) -> bool:
    model = fleet.model
    name = str((config or {}).get("architectures") or Path(model.model_path).name)
    is_refused = _NO_DECODE_CACHE.search(name) or "--enable-hisparse" in worker.host.extra_arguments(worker.role)
    require(
        not (is_refused and model.host_cache_bytes),
        "--host-cache-bytes: SGLang's decode workers keep no cache of this model. Use --direct-workers",
    )
    return not is_refused


def _config_with_key(key: str, arguments: list[str]) -> tuple[str, list[str]]:
    """It takes a key only as a flag or in its one YAML file. So ours takes in the user's, whose flag is left out."""
    require(
        not key.startswith("-"),
        "--worker-api-key may not start with a dash, which SGLang reads as a flag: give another",
    )
    # In a block, no character needs escaping.
    entry = f"api-key: |-\n  {key}\n"
    if "--config" not in arguments[:-1]:
        return entry, arguments
    at = arguments.index("--config")
    path = Path(arguments[at + 1])
    theirs = path.read_text(errors="replace")
    require("\0" not in theirs, f"{path} is not UTF-8 text: save it as that")
    require(
        not theirs.lstrip().startswith("{"), f"{path}: write it as `name: value` lines, so that the key can be added"
    )
    return f"{theirs}\n{entry}", arguments[:at] + arguments[at + 2 :]


def _program(fleet: Fleet) -> list[str]:
    program = fleet.engine.program() or [sys.executable if importlib.util.find_spec("sglang") else "python3"]
    if _SERVER_MODULE in program or program[-1] == "serve":
        return program
    if Path(program[-1]).name == "sglang":
        return [*program, "serve"]
    return [*program, "-m", _SERVER_MODULE]


def _cache_tokens(fleet: Fleet, worker: PlacedWorker, config: dict[str, Any] | None) -> int | None:
    model = fleet.model
    if model.kv_cache_bytes is None:
        return None
    architecture = known_architecture(config)
    elements = architecture.plain_kv_elements if architecture else None
    if config is None or elements is None:
        raise UsageError(
            f"--kv-cache-bytes: SGLang sizes its cache in tokens, and the bytes of a token of {model.model_path} are "
            "not known here. Give --max-total-tokens in --extra-server-args"
        )
    arguments = worker.host.extra_arguments(worker.role)
    dtype = last_value(arguments, "--dtype") or model.dtype
    kv_flag = last_value(arguments, "--kv-cache-dtype") or fleet.engine.kv_cache_dtype
    kv_dtype = kv_cache_dtype_in(config, kv_flag, "sglang")
    if kv_dtype == "auto":
        kv_dtype = "float32" if dtype in ("float", "float32") else "bfloat16"
    element_bytes = element_bytes_of(kv_dtype)
    if element_bytes is None:
        raise UsageError(
            f"--kv-cache-bytes: SGLang sizes its cache in tokens, and the bytes of a token in {kv_dtype} are not "
            "known here. Give --max-total-tokens in --extra-server-args"
        )
    return max(1, parse_bytes(model.kv_cache_bytes) // (elements * element_bytes))


def _host_gigabytes(fleet: Fleet, worker: PlacedWorker) -> int | None:
    if fleet.model.host_cache_bytes is None:
        return None
    gigabytes = fleet.model.host_bytes // worker.tp_size // 10**9
    require(gigabytes > 0, "--host-cache-bytes: SGLang takes whole GB for each rank, so give at least 1GB for each")
    return gigabytes


def _events(worker: PlacedWorker, port: int, replay_port: int) -> str:
    """ZeroMQ binds addresses and not names. Without `bind`, SGLang would connect to an address."""
    host = ip_address_of(worker) or "*"
    endpoints = {"endpoint": url_of(host, port, "tcp"), "replay_endpoint": url_of(host, replay_port, "tcp")}
    return json.dumps({"publisher": "zmq", "bind": True, **endpoints}, separators=(",", ":"))


def _can_meet_in_a_file(fleet: Fleet, worker: PlacedWorker) -> bool:
    # Ranks on a CPU name their shared memory after the store's port.
    if fleet.model.device == "cpu" and worker.tp_size > 1:
        return False
    if worker.host.data_parallelism(worker.role).rank_count > 1:
        return False
    return not any(word.startswith(_MULTI_GROUP_FLAGS) for word in worker.host.extra_arguments(worker.role))


def _environment(fleet: Fleet, worker: PlacedWorker) -> Environment:
    environment: Environment = {"CUDA_VISIBLE_DEVICES": ",".join(worker.gpu_ids)} if worker.gpu_ids else {}
    if address := ip_address_of(worker):
        environment["SGLANG_HOST_IP"] = address
    environment |= interface_variables(worker)
    if _can_meet_in_a_file(fleet, worker):
        # PyTorch's TCP store, where the ranks would otherwise meet, listens on every interface.
        environment["SGLANG_DISTRIBUTED_INIT_METHOD_OVERRIDE"] = f"file://{PRIVATE_FOLDER}/ranks"
    if worker.role is not Role.DIRECT and fleet.transfer_backend == "mooncake":
        environment["MOONCAKE_PROTOCOL"] = "rdma" if fleet.engine.ib_device else "tcp"
    environment |= mooncake_variables(fleet)
    if fleet.model.device == "cpu" and sys.platform == "linux" and is_this_machine(worker.host.host):
        environment["SGLANG_CPU_OMP_THREADS_BIND"] = _cores_by_rank(worker)
    return environment


def _cores_by_rank(worker: PlacedWorker) -> str:
    """Such as 0,2|1,3. Left alone, every worker's threads would spin on the same cores."""
    cores = sorted(os.sched_getaffinity(0))
    cores_per_worker = max(1, len(cores) // sum(worker.host.worker_counts))
    # With fewer cores than workers or ranks, they go round and share.
    first = worker.index * cores_per_worker % len(cores)
    own_cores = cores[first : first + cores_per_worker]
    rank_count = worker.tp_size * worker.host.data_parallelism(worker.role).size
    by_rank = [own_cores[rank % len(own_cores) :: rank_count] for rank in range(rank_count)]
    return "|".join(",".join(map(str, rank_cores)) for rank_cores in by_rank)
