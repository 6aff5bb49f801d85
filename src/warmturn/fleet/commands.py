"""The command line of each process in a fleet."""

import secrets
import shutil
from collections.abc import Sequence

from warmturn.common.errors import changed_flags, require
from warmturn.common.network import is_loopback
from warmturn.fleet.launchers.builtin import builtin_command
from warmturn.fleet.launchers.command import OWN_PROGRAM, Command, flags_of
from warmturn.fleet.launchers.sglang import sglang_command, sglang_router_command
from warmturn.fleet.launchers.vllm import vllm_command
from warmturn.fleet.model import Fleet
from warmturn.fleet.settings import PrintSettings
from warmturn.fleet.topology import Seat, Topology, number
from warmturn.gateway.settings import KEY_VARIABLES, Keys, ServingSettings
from warmturn.routing.settings import Mechanism, RoutingSettings
from warmturn.transfer.protocol.greeting import SECRET_VARIABLE, secret_in_environment


def worker_command(
    topology: Topology, seat: Seat, own_program: Sequence[str] = OWN_PROGRAM, is_here: bool = True
) -> Command:
    topology.fleet.model.require_launchable()
    match topology.fleet.model.engine:
        case "vllm":
            return vllm_command(topology.fleet, seat, is_here)
        case "sglang":
            return sglang_command(topology, seat)
    return builtin_command(topology, seat, own_program)


def launchable(topology: Topology, seats: Sequence[Seat], keys: Keys | None = None) -> list[Command]:
    """The commands of workers that are about to be started here."""
    fleet, commands = topology.fleet, [worker_command(topology, seat) for seat in seats]
    if commands and fleet.model.is_ours and not fleet.engine.engine_command:
        fleet.model.require_installed()
    for program in {command.arguments[0] for command in commands}:
        require(
            bool(shutil.which(program)),
            f"{program} cannot be run: install {fleet.model.engine}, or give --engine-command",
        )
    if commands and _needs_secret(topology) and not secret_in_environment():
        require(len(fleet.hosts) == 1, f"workers on several hosts need the same secret in {SECRET_VARIABLE}: set it")
        secret = secrets.token_urlsafe()
        for command in commands:
            command.environment[SECRET_VARIABLE] = secret
    if keys and keys.worker_api_key and fleet.model.engine == "vllm":
        for command in commands:
            command.environment["VLLM_API_KEY"] = keys.worker_api_key
    return commands


def router_command(
    topology: Topology,
    routing: RoutingSettings,
    serving: ServingSettings | None = None,
    keys: Keys | None = None,
    own_program: Sequence[str] = OWN_PROGRAM,
) -> Command:
    """Keys stay off the command line. Given any, it ignores those that the environment holds for other servers."""
    serving = serving or ServingSettings()
    return Command(
        "router",
        [*own_program, "route", *flags_of(topology.gateway_settings(), serving, routing.without_oracle())],
        topology.router_url("https" if serving.tls_cert else "http"),
        {variable: getattr(keys, name) for name, variable in KEY_VARIABLES.items() if keys},
    )


def launch_script(fleet: Fleet, settings: PrintSettings) -> str:
    """Every command, host by host and shell-quoted, with the router's last."""
    fleet.routing.require_no_oracle()
    is_ours = settings.router == "warmturn"
    mechanism = fleet.routing.only_mechanism() if is_ours else _mechanism_behind_sglangs_router(fleet)
    fleet.require_able(mechanism)
    topology = number(fleet, mechanism)
    own_program = ["warmturn"] if len(fleet.hosts) > 1 or shutil.which("warmturn") else OWN_PROGRAM
    placed = [
        (seat.host.host, worker_command(topology, seat, own_program, len(fleet.hosts) == 1)) for seat in topology.seats
    ]
    if is_ours:
        router = router_command(topology, fleet.routing.resolved(mechanism), own_program=own_program)
    else:
        router = sglang_router_command(topology, settings)
    placed.append((topology.router_host, router))
    notes = [f"# First export the same secret as {SECRET_VARIABLE} for every worker."] * _needs_secret(topology)
    return "\n\n".join([*notes, *(f"# {command.name}, on {host}\n{command.for_shell()}" for host, command in placed)])


def _needs_secret(topology: Topology) -> bool:
    fleet = topology.fleet
    lenders = [seat for seat in topology.seats if fleet.model.is_ours or (fleet.has_plugin and seat.bootstrap_port)]
    return not all(is_loopback(seat.host.host) for seat in lenders)


def _mechanism_behind_sglangs_router(fleet: Fleet) -> Mechanism:
    for flag in changed_flags(fleet.routing):
        require(flag == "--mechanism", f"{flag} is for our router, and --router says sglang")
    usual = Mechanism.PD_COLO if fleet.why_not(Mechanism.PD_DISAGGREGATION) else Mechanism.PD_DISAGGREGATION
    mechanism = fleet.routing.only_mechanism() if fleet.routing.mechanism else usual
    require(mechanism is not Mechanism.KVCACHE_CENTRIC, "SGLang's router has no kvcache-centric mechanism")
    return mechanism
