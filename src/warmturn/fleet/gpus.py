"""Which GPUs each worker of a host gets."""

import os
from collections import Counter
from collections.abc import Sequence
from itertools import count, islice

from warmturn.common.errors import require
from warmturn.common.flags import refuse_given
from warmturn.fleet.settings import ROLES, FleetSettings
from warmturn.worker.settings import ModelSettings

_ID_FIELDS = [f"{role}_gpu_ids" for role in ROLES]


def assign_gpus(host: FleetSettings, model: ModelSettings, visible: Sequence[str] | None = None) -> list[list[str]]:
    """For each worker in order. Empty where it takes none, or as a built-in worker chooses its own.

    `visible` are the cards to choose from, where the environment limits them.
    """
    _check_flags(host, model)
    worker_roles = [role for role in ROLES for _ in range(host.worker_count(role))]
    no_gpus: list[list[str]] = [[] for _ in worker_roles]
    named = {role: ids for role in ROLES if (ids := host.gpu_ids(role)) is not None}
    if model.device == "cpu" or (model.engine == "builtin" and not named):
        return no_gpus

    # Our workers count cards within the visible ones. An engine gets a CUDA_VISIBLE_DEVICES of its own.
    if model.is_ours:
        visible = None
    taken = Counter(gpu_id for ids in named.values() for gpu_id in ids)
    for role, ids in named.items():
        for gpu_id in ids:
            require(
                taken[gpu_id] == 1 or model.is_ours,
                f"--{role}-gpu-ids: GPU {gpu_id} is named twice, and only built-in workers share a card: name another",
                field=f"{role}_gpu_ids",
            )
            require(
                visible is None or gpu_id in visible,
                f"--{role}-gpu-ids: GPU {gpu_id} is not in CUDA_VISIBLE_DEVICES: name one that is",
                field=f"{role}_gpu_ids",
            )

    unnamed_count = sum(host.gpu_count(role) for role in worker_roles if role not in named)
    gpu_count = len(taken) + unnamed_count
    require(
        gpu_count <= host.gpu_budget,
        f"the workers on {host.host} take {gpu_count} GPUs, and --gpu-budget is {host.gpu_budget}: "
        "raise it, or run fewer workers",
        field="gpu_budget",
    )
    if model.engine == "timed":
        return no_gpus

    free = iter(_free_gpus(unnamed_count, set(taken), visible))
    sources = {role: iter(ids) for role, ids in named.items()}
    return [list(islice(sources.get(role, free), host.gpu_count(role))) for role in worker_roles]


def gpus_in_environment() -> list[str] | None:
    """Those of CUDA_VISIBLE_DEVICES. None where it is not set."""
    listed = os.environ.get("CUDA_VISIBLE_DEVICES")
    if listed is None:
        return None
    return [gpu_id.strip() for gpu_id in listed.split(",") if gpu_id.strip()]


def _check_flags(host: FleetSettings, model: ModelSettings) -> None:
    for role in ROLES:
        require(
            not model.is_ours or host.tp_size(role) == 1,
            f"--{role}-tp-size: {model.engine} workers have one rank: leave it out, or give --engine vllm",
            field=f"{role}_tp_size",
        )
    if model.device not in ("auto", "cuda"):
        refuse_given(host, _ID_FIELDS, f"does not go with --device {model.device}: leave one of them out")
    if model.engine == "timed":
        refuse_given(host, _ID_FIELDS, "is not for timed workers, which use no GPU: leave it out")


def _free_gpus(wanted_count: int, taken: set[str], visible: Sequence[str] | None) -> list[str]:
    cards = map(str, count()) if visible is None else visible
    free = list(islice((gpu_id for gpu_id in cards if gpu_id not in taken), wanted_count))
    require(
        len(free) == wanted_count,
        f"the workers take {wanted_count} GPUs, and CUDA_VISIBLE_DEVICES leaves {len(free)}: "
        "add more to it, or run fewer workers",
    )
    return free
