"""A fleet as the Helm chart's values. Each worker is a pod, with the command that its launcher gives."""

import hashlib
import json
import re
from collections import Counter
from collections.abc import Iterator
from dataclasses import replace
from ipaddress import IPv4Address
from itertools import count
from typing import Any

from warmturn.common.errors import require
from warmturn.common.masking import holds_secret
from warmturn.fleet.commands import worker_command
from warmturn.fleet.keys import WORKER_KEY_VARIABLE
from warmturn.fleet.launchers.command import PRIVATE_FOLDER, Command, flags_of, from_shell
from warmturn.fleet.model import Fleet
from warmturn.fleet.topology import PlacedWorker, Topology, topology_of
from warmturn.gateway.kubernetes.pods import BOOTSTRAP_PORT_NAME, HOST_TIER_PORT_NAME, HTTP_PORT_NAME

FORMAT_VERSION = 1

Values = dict[str, Any]

# Of the releases that are tested. Our own workers run in the chart's image.
_IMAGES = {"vllm": "vllm/vllm-openai:v0.36.0", "sglang": "lmsysorg/sglang:v1.0.1"}
_PROGRAMS = {"vllm": "vllm", "sglang": "python3"}
_HTTP_PORT = 8000
_BOOTSTRAP_PORT = 8998
_EVENTS_PORT = 9100
# Where the chart mounts a volume for it.
_DISK_CACHE_PATH = "/disk-cache"
_KEY = from_shell(WORKER_KEY_VARIABLE)
_MAX_NAME_CHARACTERS = 40
_NOT_TEXT_WHEN_BARE = re.compile(r"[0-9].*|y|n|yes|no|on|off|true|false|null")


def helm_values(fleet: Fleet) -> str:
    """As YAML. The files of several fleets merge, since each has only its own entry under `models`."""
    fleet.routing.require_no_oracle()
    mechanism = fleet.routing.only_mechanism()
    fleet.require_mechanism(mechanism)
    require(
        not fleet.has_secret,
        "--engine-command or --extra-server-args hold a secret, and values are stored in the clear: take it out. "
        "The chart gives workers their key, and `workerPod.envFrom` gives them any Secret",
    )
    backend = fleet.model.transfer_backend
    require(backend not in ("shm", "cuda-ipc"), f"--transfer-backend {backend} does not reach another pod: use auto")
    model: Values = {"servedName": fleet.model.model_name}
    if image := _IMAGES.get(fleet.model.engine):
        model["image"] = image
    if fleet.model.engine == "vllm":
        model["addWarmturn"] = True
    model["routing"] = [_escaped(word) for word in flags_of(fleet.routing.for_mechanisms([mechanism]))]
    model["workers"] = _groups(topology_of(_in_containers(fleet), mechanism))
    values = {"formatVersion": FORMAT_VERSION, "models": {_name_for(fleet.model.model_name): model}}
    return "\n".join(_yaml_lines(values))


def _in_containers(fleet: Fleet) -> Fleet:
    """Without this machine's paths and cards."""
    engine = replace(fleet.engine, engine_command=fleet.engine.engine_command or _PROGRAMS.get(fleet.model.engine))
    if engine.disk_bytes:
        engine = replace(engine, disk_cache_path=_DISK_CACHE_PATH)
    return replace(fleet, engine=engine, model=replace(fleet.model, device=fleet.model.device.partition(":")[0]))


def _groups(topology: Topology) -> Values:
    """Workers whose pods would be the same are one group, on whichever hosts the fleet has them."""
    address = _unused_address(topology.fleet)
    alike: dict[tuple[object, ...], list[PlacedWorker]] = {}
    for worker in topology.workers:
        arguments = tuple(worker.host.extra_arguments(worker.role))
        kind = (worker.role, worker.tp_size, _gpu_count(topology.fleet, worker), arguments)
        alike.setdefault(kind, []).append(worker)
    groups = {}
    counts = Counter[str]()
    for workers in alike.values():
        role = workers[0].role.value
        counts[role] += 1
        name = role if counts[role] == 1 else f"{role}-{counts[role]}"
        groups[name] = {"role": role, "replicas": len(workers)} | _pod_of(topology, workers[0], address)
    return groups


def _pod_of(topology: Topology, on_host: PlacedWorker, address: str) -> Values:
    fleet = topology.fleet
    events = on_host.event_ports
    worker = replace(
        on_host,
        name=on_host.role.value,
        host=replace(on_host.host, host=address),
        index=0,
        port=_HTTP_PORT,
        bootstrap_port=on_host.bootstrap_port and _BOOTSTRAP_PORT,
        # As far apart as on the host, which leaves room for each data-parallel rank.
        event_ports=events and (_EVENTS_PORT, _EVENTS_PORT + events[1] - events[0]),
        # A container sees only its own cards.
        gpu_ids=[],
    )
    alone = replace(topology, workers=[worker])
    command = worker_command(alone, worker, ["warmturn"], is_here=False, key=_KEY)
    if command.needs_private_folder:
        command = _behind_a_shell(command)

    def expandable(text: str) -> str:
        return _escaped(text).replace(address, "$(POD_IP)").replace(_KEY, f"$({WORKER_KEY_VARIABLE})")

    # The chart itself sets the worker key.
    variables = {name: value for name, value in command.environment.items() if value and name != WORKER_KEY_VARIABLE}
    gateway = alone.gateway_settings()
    side_ports = {BOOTSTRAP_PORT_NAME: gateway.bootstrap_port, HOST_TIER_PORT_NAME: gateway.host_tier_port}
    pod = {
        "gpus": _gpu_count(fleet, on_host),
        "diskCacheBytes": fleet.engine.disk_bytes,
        "ports": {HTTP_PORT_NAME: worker.port} | {name: ports[0] for name, ports in side_ports.items() if ports},
        "command": list(map(expandable, command.arguments)),
        "env": {name: expandable(value) for name, value in variables.items()},
    }
    return {name: value for name, value in pod.items() if value}


def _gpu_count(fleet: Fleet, worker: PlacedWorker) -> int:
    if fleet.model.engine == "builtin":
        return int(fleet.model.device != "cpu")
    return len(worker.gpu_ids)


def _behind_a_shell(command: Command) -> Command:
    """The shell makes the private folder anew at each start, and then gives way to the engine."""
    for content in command.private_files.values():
        users_own = content.partition(_KEY)[0].rstrip().rpartition("\n")[0]
        require(
            not holds_secret(users_own),
            "the engine's --config holds a secret, and values are stored in the clear: take it out",
        )
    private = {name: value for name, value in command.environment.items() if value and PRIVATE_FOLDER in value}
    assignments = [f"{name}={value}" for name, value in private.items()]
    script = replace(command, arguments=["exec", "env", *assignments, *command.arguments], environment={}).for_shell()
    others = {name: value for name, value in command.environment.items() if name not in private}
    return Command(command.name, ["sh", "-c", f'{script} "$@"', "sh"], command.url, others)


def _unused_address(fleet: Fleet) -> str:
    """It stands for the pod's own in a command, so none of the user's text may hold it."""
    text = repr(fleet)
    reserved = (str(IPv4Address("240.111.111.111") + step) for step in count())
    return next(address for address in reserved if address not in text)


def _escaped(text: str) -> str:
    """Kubernetes would expand $(NAME), even where that is a key."""
    return text.replace("$", "$$")


def _name_for(model_name: str) -> str:
    """As Kubernetes takes it. Where much is lost, a digest keeps models apart."""
    name = "-".join(re.findall(r"[a-z0-9]+", model_name.lower()))
    if name and model_name.isascii() and len(name) <= _MAX_NAME_CHARACTERS:
        return name
    digest = hashlib.sha256(model_name.encode(errors="replace")).hexdigest()[:8]
    return f"{name[-_MAX_NAME_CHARACTERS:]}-{digest}".lstrip("-")


def _yaml_lines(values: Values, indent: str = "") -> Iterator[str]:
    """Every text is quoted. Python's writers leave some bare, such as 1e3 and y, that Helm reads as other types."""
    for name, value in values.items():
        key = _json(name) if _NOT_TEXT_WHEN_BARE.fullmatch(name) else name
        if isinstance(value, dict):
            yield f"{indent}{key}:"
            yield from _yaml_lines(value, f"{indent}  ")
        elif isinstance(value, list):
            yield f"{indent}{key}:"
            yield from (f"{indent}  - {_json(item)}" for item in value)
        else:
            yield f"{indent}{key}: {_json(value)}"


def _json(value: object) -> str:
    text = json.dumps(value, ensure_ascii=False)
    require(text.isprintable(), f"a manifest cannot hold all the characters of {text[:100]!a}: take those out")
    return text
