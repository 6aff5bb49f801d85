"""Launching this machine's part of a fleet, and keeping it up."""

import signal
import time
from dataclasses import replace
from pathlib import Path

from warmturn import httpd
from warmturn.common.errors import RunError, require
from warmturn.common.flags import given_fields, refuse_all_but
from warmturn.common.network import ALL_ADDRESSES, is_this_machine
from warmturn.common.units import counted
from warmturn.fleet.commands import commands_to_start, router_command
from warmturn.fleet.file import load_fleet
from warmturn.fleet.keys import completed_keys, made_up_key
from warmturn.fleet.model import Fleet
from warmturn.fleet.supervisor import Supervisor, any_is_healthy, first_of
from warmturn.fleet.topology import Topology, reserved_topology, topology_of
from warmturn.gateway.settings import GatewaySettings, Keys, ServingSettings
from warmturn.gateway.team_directory import teams_of
from warmturn.jobs.lifetime import new_run_folder
from warmturn.jobs.settings import ServeSettings
from warmturn.report.progress import note, waiting
from warmturn.routing.settings import RoutingSettings

# The router's own. Its other settings describe the workers.
_BESIDE_A_FLEET_FILE = ("host", "port", "follow_dns", "peer_url", "peer_selector", "namespace")


async def serve(settings: ServeSettings, fleet: Fleet, serving: ServingSettings, keys: Keys) -> None:
    """Until a signal comes. After SIGTERM the workers outlive the router's last answer."""
    mechanism = fleet.routing.only_mechanism()
    fleet.routing.require_no_oracle()
    fleet.require_mechanism(mechanism)
    topology = reserved_topology(fleet, mechanism, pick_free_ports=False)
    workers = [worker for worker in topology.workers if is_this_machine(worker.host.host)]
    has_router = _has_router(topology)
    require(
        bool(workers) or has_router,
        "no --host, and no host of the fleet file, is this machine: name one of its addresses",
    )
    if serving.teams and has_router:
        # Before the workers, which take minutes to start.
        teams_of(serving.teams, keys)
    keys = _completed_keys(fleet, serving, keys)
    commands = commands_to_start(topology, workers, keys)
    router = router_command(topology, fleet.routing.resolved(mechanism), serving, keys)
    folder = new_run_folder(settings.output_root)
    with Supervisor(folder) as supervisor:
        with waiting(f"Starting {counted(len(workers), 'worker')}{' and a router' if has_router else ''}"):
            await supervisor.start(commands, settings.timeout_s)
            if has_router:
                await supervisor.watching(_until_a_turn_could_be_answered(topology, settings.timeout_s))
                await supervisor.start([router], settings.timeout_s)
        if caveat := fleet.caveat(mechanism):
            note(caveat)
        note(f"Serving {fleet.model.model_name} under {mechanism} at {router.url}/v1")
        note(f"Logs are in {folder}. Ctrl-C stops everything on this machine.")
        if await first_of(httpd.until_signalled(), supervisor.keep_up(note)) == signal.SIGTERM:
            await first_of(supervisor.stop(router.name), httpd.until_signalled())


def router_for_fleet_file(
    path: Path, settings: GatewaySettings, routing: RoutingSettings
) -> tuple[GatewaySettings, RoutingSettings]:
    refuse_all_but(settings, _BESIDE_A_FLEET_FILE, f"does not go with --fleet: put the workers in {path}")
    fleet = load_fleet(path).routed_by(routing)
    described = topology_of(fleet, fleet.routing.only_mechanism()).gateway_settings()
    given = {name: getattr(settings, name) for name in given_fields(settings)}
    return replace(described, **given), fleet.routing


def _completed_keys(fleet: Fleet, serving: ServingSettings, given: Keys) -> Keys:
    """Teams' keys are client keys too. A worker that took none would be a way into every team's cache."""
    if not serving.teams:
        return completed_keys(fleet, given)
    return replace(completed_keys(fleet, replace(given, api_key=made_up_key())), api_key=given.api_key)


def _has_router(topology: Topology) -> bool:
    """Every machine could listen on all addresses, so such a router belongs to the first host."""
    is_wildcard = topology.router_host in ALL_ADDRESSES
    return is_this_machine(topology.fleet.hosts[0].host if is_wildcard else topology.router_host)


async def _until_a_turn_could_be_answered(topology: Topology, timeout_s: float) -> None:
    urls = [worker.url for worker in topology.workers if worker.role != "prefill"]
    if not await any_is_healthy(urls, time.monotonic() + timeout_s):
        raise RunError(f"no worker that answers was ready after {timeout_s:g} s: run `serve` on the other hosts too")
