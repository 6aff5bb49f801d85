"""Starting a built-in or timed worker."""

import os
from collections.abc import Sequence
from dataclasses import fields, replace

from warmturn.common.errors import require
from warmturn.fleet.keys import WORKER_KEY_VARIABLE, split_keys
from warmturn.fleet.launchers.command import Command, Environment, flags_of
from warmturn.fleet.topology import Seat, Topology
from warmturn.worker.settings import ModelSettings, WorkerSettings

_OPTIONS = {field.name for group in (ModelSettings, WorkerSettings) for field in fields(group)} | {"verbose"}


def builtin_command(topology: Topology, seat: Seat, program: Sequence[str], key: str | None) -> Command:
    fleet, model, environment = topology.fleet, topology.fleet.model, Environment()
    # Those that share its card, or else its machine.
    sharers = [each for each in topology.seats if each.host is seat.host and each.gpu_ids == seat.gpu_ids]
    if seat.gpu_ids:
        # Its peers' cards stay visible, or it could not map their pools.
        model = replace(model, device=f"cuda:{seat.gpu_ids[0]}")
    elif model.engine == "builtin" and model.device in ("auto", "cuda") and len(sharers) > seat.host.gpu_budget:
        cards = os.environ.get("CUDA_VISIBLE_DEVICES", ",".join(map(str, range(seat.host.gpu_budget))))
        environment["CUDA_VISIBLE_DEVICES"] = ",".join(cards.split(",")[: seat.host.gpu_budget])
    settings = WorkerSettings(
        host=seat.host.host,
        port=seat.port,
        bootstrap_port=seat.bootstrap_port,
        kv_events_port=0 if fleet.engine.kv_events else None,
        machine_share=f"{sharers.index(seat) + 1}/{len(sharers)}",
    )
    arguments = [*(fleet.engine.program() or program), "worker", *flags_of(model, settings)]
    _, extra_arguments = split_keys(seat.host.extra_arguments(seat.role))
    if not fleet.engine.engine_command:
        _require_own_flags(extra_arguments)
    if key:
        environment[WORKER_KEY_VARIABLE] = key
    is_our_own = not fleet.engine.engine_command
    return Command(seat.name, arguments + extra_arguments, seat.url, environment, blocks_sigterm=is_our_own)


def _require_own_flags(arguments: Sequence[str]) -> None:
    for flag in (word.partition("=")[0] for word in arguments if word.startswith("--")):
        name = flag.removeprefix("--").replace("-", "_")
        require(
            name in _OPTIONS or name.removeprefix("no_") in _OPTIONS or name == "worker_api_key",
            f"the built-in worker has no {flag}: for another engine's flag, give --engine sglang or --engine vllm",
        )
