"""The command line of each process in a fleet."""

import dataclasses
import logging
import sys
from dataclasses import dataclass
from typing import Any

from warmturn.common.errors import flag_name
from warmturn.fleet.settings import FleetSettings
from warmturn.fleet.topology import Topology
from warmturn.gateway.settings import KEY_VARIABLES, GatewaySettings
from warmturn.routing.model import Role
from warmturn.routing.settings import RoutingSettings
from warmturn.worker.settings import ModelSettings, WorkerSettings


@dataclass(frozen=True)
class Command:
    name: str
    arguments: list[str]
    # Answers at /health once it is ready.
    url: str
    # Changes to our own. None takes a variable away.
    environment: dict[str, str | None] = dataclasses.field(default_factory=dict)


def worker_commands(topology: Topology, fleet: FleetSettings, model: ModelSettings) -> list[Command]:
    commands = []
    for index, seat in enumerate(topology.seats):
        share = f"{index + 1}/{len(topology.seats)}"
        settings = WorkerSettings(
            host=topology.host, port=seat.port, bootstrap_port=seat.bootstrap_port, machine_share=share
        )
        arguments = [*_warmturn("worker"), *_flags(model), *_flags(settings), *fleet.extra_arguments()]
        commands.append(Command(seat.name, arguments, topology.url(seat.port)))
    return commands


def router_command(topology: Topology, routing: RoutingSettings, takes_keys: bool = False) -> Command:
    """A router that only a run of ours talks to ignores keys that the environment holds for other servers."""
    settings = GatewaySettings(
        prefill_url=topology.worker_urls(Role.PREFILL),
        decode_url=topology.worker_urls(Role.DECODE),
        direct_url=topology.worker_urls(Role.DIRECT),
        host=topology.host,
        port=topology.router_port,
    )
    return Command(
        "router",
        [*_warmturn("route"), *_flags(settings), *_flags(routing)],
        topology.url(topology.router_port),
        {} if takes_keys else dict.fromkeys(KEY_VARIABLES.values()),
    )


def _warmturn(command: str) -> list[str]:
    verbose = ["--verbose"] if logging.getLogger("warmturn").isEnabledFor(logging.DEBUG) else []
    # -P keeps the current folder off the import path, where a stray file could shadow a library.
    return [sys.executable, "-P", "-m", "warmturn", command, *verbose]


def _flags(settings: Any) -> list[str]:
    """The flags that give a child these settings."""
    flags = []
    for field in dataclasses.fields(settings):
        value, flag = getattr(settings, field.name), flag_name(field.name)
        if value is True:
            flags.append(flag)
        elif value != field.default:
            flags += [f"{flag}={each}" for each in (value if isinstance(value, tuple) else [value])]
    return flags
