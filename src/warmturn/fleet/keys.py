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
    assigned = f"{VLLM_KEY_VARIABLE}="
    named = [[word.removeprefix(assigned)] for word in fleet.engine.program() if word.startswith(assigned)]
    named.append(split_keys(fleet.engine.program())[0])
    named += [split_keys(host.extra_arguments(role))[0] for host in fleet.hosts for role in ROLES]
    for accepted in filter(None, named):
        worker_api_key = worker_api_key or accepted[0]
        require(
            worker_api_key in accepted,
            "the workers are given different keys: give one, as --worker-api-key, and none in the engine's arguments",
        )
    return Keys(worker_api_key=worker_api_key)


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
    lenders = [seat for seat in topology.seats if fleet.model.is_ours or (fleet.has_plugin and seat.bootstrap_port)]
    return not all(is_loopback(seat.host.host) for seat in lenders)


def _key_in_engines_variable(fleet: Fleet) -> str | None:
    return (os.environ.get(VLLM_KEY_VARIABLE) or None) if fleet.model.engine == "vllm" else None


def _is_all_here(fleet: Fleet, with_router: bool = True) -> bool:
    hosts = [host.host for host in fleet.hosts]
    return all(map(is_this_machine, [*hosts, fleet.router_host] if with_router else hosts))


def made_up_key() -> str:
    # Hexadecimal, since an engine would read a leading dash as a flag.
    return secrets.token_hex(32)
