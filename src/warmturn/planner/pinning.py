"""Making a planned fleet start with what its simulation counted on, whatever the engine's defaults are."""

import math
from collections.abc import Sequence
from dataclasses import replace
from pathlib import Path
from typing import Any

from warmturn.common.errors import require
from warmturn.cost.architecture.reader import architecture_of
from warmturn.cost.configs import find_config
from warmturn.cost.estimate import USABLE_MEMORY_SHARE
from warmturn.cost.lookup import USUAL_HARDWARE, is_calibration, is_file
from warmturn.fleet.model import Fleet
from warmturn.modelling.server_arguments import read_server_arguments
from warmturn.modelling.server_config import ranks_counted_apart
from warmturn.modelling.server_flags import FLAGS_OF
from warmturn.modelling.worker_model import VLLM_OVERHEAD_SHARE
from warmturn.planner.parallelism import appended_arguments
from warmturn.routing.model import Role
from warmturn.sim.fleet import FleetModel, WorkerModel

_PREFIX_CACHING = "--enable-prefix-caching"


def pinned(fleet: Fleet, simulated: FleetModel) -> Fleet:
    """Adds to a fleet of one host the flags that its simulation counted on. What the user has said stays."""
    host = fleet.hosts[0]
    changes: dict[str, Any] = {}
    for role in Role:
        if workers := [worker for worker in simulated.workers if worker.spec.role is role]:
            changes |= appended_arguments(host, role, _missing_arguments(fleet, workers, host.extra_arguments(role)))
    hardware = fleet.model.hardware or USUAL_HARDWARE
    if is_file(hardware):
        hardware = str(Path(hardware).absolute())
    types = simulated.workers[0].profile.types
    assert types is not None
    disk_gb_per_s = fleet.engine.disk_gb_per_s if fleet.engine.disk_bytes else None
    return replace(
        fleet,
        hosts=(replace(host, **changes),),
        model=replace(fleet.model, hardware=hardware, dtype=types.dtype),
        engine=replace(fleet.engine, kv_cache_dtype=types.kv_cache_dtype, disk_gb_per_s=disk_gb_per_s),
    )


def require_context_of_model(fleet: Fleet, simulated: FleetModel) -> None:
    """An engine does not start with a longer context than its model's."""
    model_path = fleet.model.model_path
    if is_calibration(fleet.model.hardware) or not (config := find_config(model_path)):
        return
    most_tokens = architecture_of(config, model_path).context_tokens
    asked_tokens = max(worker.profile.context_tokens for worker in simulated.workers)
    require(
        asked_tokens <= most_tokens,
        f"--extra-server-args asks for a context of {asked_tokens} tokens, "
        f"and {model_path} has {most_tokens}: lower it",
    )


def _missing_arguments(fleet: Fleet, workers: Sequence[WorkerModel], given: list[str]) -> list[str]:
    engine = fleet.model.engine
    arguments = read_server_arguments(given, engine)
    limits = workers[0].limits
    ranks = ranks_counted_apart(engine, workers[0].profile.step_times.dp_size)
    counted: dict[str, float] = {
        "max_step_tokens": limits.max_step_tokens // ranks,
        "max_running_requests": limits.max_admitted_requests // ranks,
        "context_tokens": min(map(_context_tokens, workers)),
    }
    counted |= _cache_size(fleet, workers)
    spellings = FLAGS_OF[engine].followed
    words = []
    for name, value in counted.items():
        if name in spellings and getattr(arguments, name) is None:
            words += [spellings[name][0], str(value)]
    # vLLM leaves it off for some models.
    if engine == "vllm" and _PREFIX_CACHING not in given:
        words.append(_PREFIX_CACHING)
    return words


def _context_tokens(worker: WorkerModel) -> int:
    """vLLM does not start unless its cache holds a whole context, beside one block that it keeps back."""
    return min(worker.profile.context_tokens, worker.limits.capacity_tokens - worker.limits.block_tokens)


def _cache_size(fleet: Fleet, workers: Sequence[WorkerModel]) -> dict[str, float]:
    model = fleet.model
    is_measured = is_calibration(model.hardware)
    limits = workers[0].limits
    profile = workers[0].profile
    # Under pd-colo, workers of several TP sizes can share one set of arguments.
    has_one_size = len({worker.profile.tp_size for worker in workers}) == 1
    if model.engine == "sglang":
        size: dict[str, float] = {} if is_measured else {"memory_share": USABLE_MEMORY_SHARE}
        if has_one_size and not model.kv_cache_bytes:
            size["max_cache_tokens"] = limits.page_count * limits.block_tokens // profile.step_times.dp_size
        return size
    if model.kv_cache_bytes:
        return {}
    if not has_one_size:
        return {"memory_share": round(USABLE_MEMORY_SHARE + VLLM_OVERHEAD_SHARE, 2)}
    if model.is_ours and not is_measured:
        # It takes a card's spare memory by itself.
        return {"max_cache_tokens": limits.capacity_tokens}
    cache_bytes = limits.page_count * workers[0].page_bytes * profile.kv_copies
    return {"cache_bytes_per_rank": math.ceil(cache_bytes / profile.gpu_count)}
