"""Starting a built-in or timed worker."""

from collections.abc import Sequence
from dataclasses import fields, replace

from warmturn.common.errors import given_or, require
from warmturn.fleet.gpus import gpus_in_environment
from warmturn.fleet.keys import WORKER_KEY_VARIABLE, split_keys
from warmturn.fleet.launchers.command import Command, Environment, flags_of
from warmturn.fleet.topology import PlacedWorker, Topology
from warmturn.worker.settings import ModelSettings, WorkerSettings

_OPTIONS = {field.name for group in (ModelSettings, WorkerSettings) for field in fields(group)}
_OPTIONS |= {"verbose", "worker_api_key"}


def builtin_command(topology: Topology, worker: PlacedWorker, program: Sequence[str], key: str | None) -> Command:
    fleet = topology.fleet
    model = fleet.model
    environment = Environment()
    # Those that share its card, or else its machine.
    sharers = [each for each in topology.workers if each.host is worker.host and each.gpu_ids == worker.gpu_ids]
    if worker.gpu_ids:
        # Its peers' cards stay visible, or it could not map their pools.
        model = replace(model, device=f"cuda:{worker.gpu_ids[0]}")
    elif model.engine == "builtin" and model.device in ("auto", "cuda") and len(sharers) > worker.host.gpu_budget:
        environment["CUDA_VISIBLE_DEVICES"] = _first_visible_gpus(worker.host.gpu_budget)
    settings = WorkerSettings(
        host=worker.host.host,
        port=worker.port,
        bootstrap_port=worker.bootstrap_port,
        kv_events_port=0 if fleet.engine.kv_events else None,
        machine_share=f"{sharers.index(worker) + 1}/{len(sharers)}",
    )
    arguments = [*(fleet.engine.program() or program), "worker", *flags_of(model, settings)]
    _, extra_arguments = split_keys(worker.host.extra_arguments(worker.role))
    is_our_own = not fleet.engine.engine_command
    if is_our_own:
        _require_own_flags(extra_arguments)
    if key:
        environment[WORKER_KEY_VARIABLE] = key
    return Command(worker.name, arguments + extra_arguments, worker.url, environment, blocks_sigterm=is_our_own)


def _first_visible_gpus(count: int) -> str:
    """Left alone, the workers would spread over all of them."""
    gpu_ids = given_or(gpus_in_environment(), list(map(str, range(count))))
    return ",".join(gpu_ids[:count])


def _require_own_flags(arguments: Sequence[str]) -> None:
    for flag in (word.partition("=")[0] for word in arguments if word.startswith("--")):
        name = flag.removeprefix("--").replace("-", "_")
        require(
            name in _OPTIONS or name.removeprefix("no_") in _OPTIONS,
            f"--extra-server-args: the built-in worker has no {flag}. For another engine's flag, "
            "give --engine sglang or --engine vllm",
        )
