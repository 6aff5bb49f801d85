"""Launching this machine's part of a fleet, and keeping it up."""

import asyncio
import signal
import time
from collections.abc import Coroutine
from dataclasses import replace
from pathlib import Path
from typing import Any

from warmturn import httpd
from warmturn.common.errors import RunError, UsageError, changed_flags, flag_name, given_or, require
from warmturn.common.network import ALL_ADDRESSES, is_this_machine
from warmturn.fleet.commands import launchable, router_command
from warmturn.fleet.file import load_fleet
from warmturn.fleet.keys import completed_keys, made_up_key
from warmturn.fleet.model import Fleet
from warmturn.fleet.supervisor import Supervisor, any_is_healthy
from warmturn.fleet.topology import Topology, number, reserve
from warmturn.gateway.settings import GatewaySettings, Keys, ServingSettings
from warmturn.gateway.team_directory import teams_of
from warmturn.jobs.lifetime import new_run_folder
from warmturn.jobs.settings import ServeSettings
from warmturn.report.progress import note, waiting
from warmturn.routing.settings import RoutingSettings


async def serve(settings: ServeSettings, fleet: Fleet, serving: ServingSettings, keys: Keys) -> None:
    """Until a signal comes. After SIGTERM the workers outlive the router's last answer."""
    mechanism = fleet.routing.only_mechanism()
    fleet.routing.require_no_oracle()
    fleet.require_able(mechanism)
    topology = reserve(fleet, mechanism, pick_free_ports=False)
    seats = [seat for seat in topology.seats if is_this_machine(seat.host.host)]
    has_router = _has_router(topology)
    require(bool(seats) or has_router, "no address in the fleet file is this machine's")
    if serving.teams and has_router:
        # Before the workers, which take minutes to start.
        teams_of(serving.teams, keys)
    keys = _completed_keys(fleet, serving, keys)
    workers = launchable(topology, seats, keys)
    router = router_command(topology, fleet.routing.resolved(mechanism), serving, keys)
    folder = new_run_folder(settings.output_root)
    with Supervisor(folder) as supervisor:
        with waiting(f"Starting {len(seats)} worker(s){' and a router' if has_router else ''}"):
            await supervisor.start(workers, settings.timeout_s)
            if has_router:
                await supervisor.watching(_until_a_turn_could_be_answered(topology, settings.timeout_s))
                await supervisor.start([router], settings.timeout_s)
        if caveat := fleet.caveat(mechanism):
            note(caveat)
        note(f"Serving {fleet.model.model_name} under {mechanism} at {router.url}/v1")
        note(f"Logs are in {folder}. Ctrl-C stops everything on this machine.")
        if await _first_of(httpd.until_signalled(), supervisor.keep_up(note)) == signal.SIGTERM:
            await _first_of(supervisor.stop(router.name), httpd.until_signalled())


def router_for_fleet_file(
    path: Path, settings: GatewaySettings, routing: RoutingSettings
) -> tuple[GatewaySettings, RoutingSettings]:
    kept = {name: getattr(settings, name) for name in ("follow_dns", "peer_url", "peer_selector", "namespace")}
    for flag in sorted(set(changed_flags(settings)) - {"--host", "--port", *map(flag_name, kept)}):
        raise UsageError(f"--fleet takes the place of {flag}")
    fleet = load_fleet(path).routed_by(routing)
    described = number(fleet, fleet.routing.only_mechanism()).gateway_settings()
    host, port = settings.host or described.host, given_or(settings.port, described.port)
    return replace(described, host=host, port=port, **kept), fleet.routing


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
    urls = [seat.url for seat in topology.seats if seat.role != "prefill"]
    if not await any_is_healthy(urls, time.monotonic() + timeout_s):
        raise RunError(f"no worker that answers was ready after {timeout_s:g} s: run `serve` on the other hosts too")


async def _first_of(*works: Coroutine[Any, Any, object]) -> object:
    tasks = [asyncio.create_task(work) for work in works]
    try:
        return await next(asyncio.as_completed(tasks))
    finally:
        for task in tasks:
            task.cancel()
        await asyncio.gather(*tasks, return_exceptions=True)
