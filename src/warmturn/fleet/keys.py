"""A fleet with any key is keyed throughout: which keys it has, and which are made up."""

import os
import secrets
from collections.abc import Sequence
from dataclasses import replace

from warmturn.common.errors import require
from warmturn.common.network import is_loopback, is_this_machine
from warmturn.fleet.model import Fleet
from warmturn.fleet.settings import ROLES
from warmturn.fleet.topology import Topology
from warmturn.gateway.settings import KEY_VARIABLES, Keys
from warmturn.transfer.protocol.greeting import SECRET_VARIABLE, secret_for, secret_in_environment

WORKER_KEY_VARIABLE = KEY_VARIABLES["worker_api_key"]
VLLM_KEY_VARIABLE = "VLLM_API_KEY"
SGLANG_ADMIN_VARIABLE = "SGLANG_ADMIN_API_KEY"
# A process gets one of these only where its command names it.
UNINHERITED = (*KEY_VARIABLES.values(), SECRET_VARIABLE, VLLM_KEY_VARIABLE, SGLANG_ADMIN_VARIABLE)

# Engines take a flag that is cut short, and vLLM takes underscores.
_KEY_FLAGS = ("--api-key", "--api-ke", "--api-k", "--worker-api-key")


def completed_keys(fleet: Fleet, given: Keys) -> Keys:
    """With a worker key, if the fleet has any key at all."""
    keys = own_keys(fleet, given.worker_api_key or _key_in_engines_variable(fleet))
    if keys.worker_api_key or not (given.api_key or given.admin_key or given.metrics_key):
        return replace(given, worker_api_key=keys.worker_api_key)
    require(
        _is_all_here(fleet),
        f"a fleet with a key on several hosts needs the same {WORKER_KEY_VARIABLE} on each of them: set it",
    )
    return replace(given, worker_api_key=made_up_key())


def own_keys(fleet: Fleet, worker_api_key: str | None = None) -> Keys:
    """For a fleet that only we call. A key that its commands already give to the engine is the worker key."""
    for accepted in _keys_in_commands(fleet):
        worker_api_key = worker_api_key or accepted[0]
        require(
            worker_api_key in accepted,
            "the workers are given different keys: give one, as --worker-api-key, and none in the engine's arguments",
        )
    return Keys(worker_api_key=worker_api_key)


def _keys_in_commands(fleet: Fleet) -> list[list[str]]:
    """For each place that names any, the keys that a worker would then accept."""
    program = fleet.engine.program()
    assignment = f"{VLLM_KEY_VARIABLE}="
    found = [[word.removeprefix(assignment)] for word in program if word.startswith(assignment)]
    for words in (program, *(host.extra_arguments(role) for host in fleet.hosts for role in ROLES)):
        keys, _ = split_keys(words)
        if keys:
            found.append(keys)
    return found


def is_keyed_in_environment(fleet: Fleet) -> bool:
    return any(map(os.environ.get, KEY_VARIABLES.values())) or bool(_key_in_engines_variable(fleet))


def split_keys(arguments: Sequence[str]) -> tuple[list[str], list[str]]:
    """The keys among a server's arguments, and the other arguments."""
    keys: list[str] = []
    others = []
    is_key = False
    for word in arguments:
        flag, equals, value = word.partition("=")
        if flag.replace("_", "-") in _KEY_FLAGS:
            # The last such flag wins.
            keys = [value] if equals else []
            is_key = not equals
        elif is_key and not word.startswith("-"):
            keys.append(word)
        else:
            is_key = False
            others.append(word)
    return keys, others


def kv_secret(topology: Topology, worker_api_key: str | None) -> str | None:
    """For workers that are about to be started here. Other hosts must arrive at the same one."""
    if given := secret_in_environment():
        return given
    if not (worker_api_key or lends_beyond_loopback(topology)):
        return None
    if _is_all_here(topology.fleet, with_router=False):
        return made_up_key()
    require(bool(worker_api_key), f"workers on several hosts need the same secret in {SECRET_VARIABLE}: set it")
    return secret_for(worker_api_key)


def lends_beyond_loopback(topology: Topology) -> bool:
    fleet = topology.fleet
    lenders = [
        worker for worker in topology.workers if fleet.model.is_ours or (fleet.has_plugin and worker.bootstrap_port)
    ]
    return not all(is_loopback(worker.host.host) for worker in lenders)


def _key_in_engines_variable(fleet: Fleet) -> str | None:
    return (os.environ.get(VLLM_KEY_VARIABLE) or None) if fleet.model.engine == "vllm" else None


def _is_all_here(fleet: Fleet, with_router: bool = True) -> bool:
    hosts = [host.host for host in fleet.hosts]
    if with_router:
        hosts.append(fleet.router_host)
    return all(map(is_this_machine, hosts))


def made_up_key() -> str:
    # Hexadecimal, since an engine would read a leading dash as a flag.
    return secrets.token_hex(32)
