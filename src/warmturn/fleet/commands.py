"""The command line of each process in a fleet."""

import os
import shutil
from collections.abc import Sequence

from warmturn.common.errors import require
from warmturn.common.flags import refuse_all_but
from warmturn.common.masking import masked
from warmturn.fleet.keys import (
    SGLANG_ADMIN_VARIABLE,
    UNINHERITED,
    WORKER_KEY_VARIABLE,
    is_keyed_in_environment,
    kv_secret,
    lends_beyond_loopback,
    own_keys,
)
from warmturn.fleet.launchers.builtin import builtin_command
from warmturn.fleet.launchers.command import OWN_PROGRAM, Command, Environment, flags_of, from_shell
from warmturn.fleet.launchers.sglang import sglang_command, sglang_router_command
from warmturn.fleet.launchers.vllm import vllm_command
from warmturn.fleet.model import Fleet
from warmturn.fleet.settings import PrintSettings
from warmturn.fleet.start_failures import require_room_on_disk, require_transfer_library
from warmturn.fleet.topology import PlacedWorker, Topology, topology_of
from warmturn.gateway.settings import KEY_VARIABLES, Keys, ServingSettings
from warmturn.routing.config import Mechanism
from warmturn.routing.settings import RoutingSettings
from warmturn.transfer.protocol.greeting import SECRET_VARIABLE

# Workers download models, and the router does not.
_HUB_TOKENS = ("HF_TOKEN", "HUGGING_FACE_HUB_TOKEN")


def worker_command(
    topology: Topology,
    worker: PlacedWorker,
    own_program: Sequence[str] = OWN_PROGRAM,
    is_here: bool = True,
    key: str | None = None,
) -> Command:
    topology.fleet.model.require_launchable()
    match topology.fleet.model.engine:
        case "vllm":
            return vllm_command(topology.fleet, worker, is_here, key)
        case "sglang":
            return sglang_command(topology, worker, key)
    return builtin_command(topology, worker, own_program, key)


def commands_to_start(topology: Topology, workers: Sequence[PlacedWorker], keys: Keys | None = None) -> list[Command]:
    """Of workers on this machine. What would keep one from starting is refused now, before any has loaded a model."""
    fleet = topology.fleet
    key = own_keys(fleet, keys.worker_api_key if keys else None).worker_api_key
    commands = [worker_command(topology, worker, key=key) for worker in workers]
    if commands and fleet.model.is_ours and not fleet.engine.engine_command:
        fleet.model.require_installed()
    for program in {command.arguments[0] for command in commands}:
        require(
            bool(shutil.which(program)),
            f"{masked(program)} cannot be run: install {fleet.model.engine}, or give --engine-command",
        )
    require_transfer_library(fleet, {worker.role for worker in workers})
    require_room_on_disk(fleet, len(workers))
    own_secrets = Environment()
    if commands and fleet.has_our_connector and (secret := kv_secret(topology, key)):
        own_secrets[SECRET_VARIABLE] = secret
    if fleet.model.engine == "sglang":
        own_secrets[SGLANG_ADMIN_VARIABLE] = os.environ.get(SGLANG_ADMIN_VARIABLE)
    for command in commands:
        command.environment.update(own_secrets)
    return commands


def router_command(
    topology: Topology,
    routing: RoutingSettings,
    serving: ServingSettings | None = None,
    keys: Keys | None = None,
    own_program: Sequence[str] = OWN_PROGRAM,
) -> Command:
    """Keys stay off the command line. It has only those that are given here."""
    serving = serving or ServingSettings()
    environment: Environment = {}
    if keys:
        environment = {variable: getattr(keys, name) for name, variable in KEY_VARIABLES.items()}
        environment |= dict.fromkeys(_HUB_TOKENS)
    return Command(
        "router",
        [*own_program, "route", *flags_of(topology.gateway_settings(), serving, routing.without_oracle())],
        topology.router_url(serving.scheme),
        environment,
    )


def launch_script(fleet: Fleet, settings: PrintSettings) -> str:
    """Every command, host by host and shell-quoted, with the router's last."""
    fleet.routing.require_no_oracle()
    is_our_router = settings.router == "warmturn"
    mechanism = fleet.routing.only_mechanism() if is_our_router else _mechanism_behind_sglangs_router(fleet)
    fleet.require_mechanism(mechanism)
    topology = topology_of(fleet, mechanism)
    is_here = len(fleet.hosts) == 1
    # Another host does not have this machine's Python.
    own_program = OWN_PROGRAM if is_here and not shutil.which("warmturn") else ("warmturn",)
    is_keyed = is_keyed_in_environment(fleet) or bool(own_keys(fleet).worker_api_key)
    key = from_shell(WORKER_KEY_VARIABLE) if is_keyed else None
    commands = [worker_command(topology, worker, own_program, is_here, key) for worker in topology.workers]
    if is_our_router:
        router = router_command(topology, fleet.routing.resolved(mechanism), own_program=own_program)
    else:
        router = sglang_router_command(topology, settings, key)
    blocks = []
    has_secret = fleet.has_our_connector and (is_keyed or lends_beyond_loopback(topology))
    if has_secret:
        blocks.append(f"# First export the same secret as {SECRET_VARIABLE} for every worker.")
    if is_keyed:
        blocks.append(f"# First export the same key as {WORKER_KEY_VARIABLE} for every worker and the router.")
        _keep_each_to_its_own_keys(commands, router, has_secret)
    hosts = [*(worker.host.host for worker in topology.workers), topology.router_host]
    for host, command in zip(hosts, [*commands, router], strict=True):
        blocks.append(f"# {command.name}, on {host}\n{command.for_shell()}")
    return "\n\n".join(blocks)


def _keep_each_to_its_own_keys(workers: Sequence[Command], router: Command, has_secret: bool) -> None:
    """Printed commands inherit whatever their shell has."""
    for worker in workers:
        if has_secret:
            worker.environment[SECRET_VARIABLE] = from_shell(SECRET_VARIABLE)
        for variable in (*KEY_VARIABLES.values(), SECRET_VARIABLE):
            worker.environment.setdefault(variable, None)
    router.environment[WORKER_KEY_VARIABLE] = from_shell(WORKER_KEY_VARIABLE)
    router.environment.update({name: None for name in UNINHERITED if name not in KEY_VARIABLES.values()})


def _mechanism_behind_sglangs_router(fleet: Fleet) -> Mechanism:
    refuse_all_but(fleet.routing, ["mechanism"], "is for our router, and --router says sglang: leave one of them out")
    if not fleet.routing.mechanism:
        return Mechanism.PD_COLO if fleet.why_not(Mechanism.PD_DISAGGREGATION) else Mechanism.PD_DISAGGREGATION
    mechanism = fleet.routing.only_mechanism()
    require(
        mechanism is not Mechanism.KVCACHE_CENTRIC,
        "--router sglang has no kvcache-centric mechanism: give --mechanism pd-colo or pd-disaggregation",
    )
    return mechanism
