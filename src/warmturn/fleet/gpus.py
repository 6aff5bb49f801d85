"""Which GPUs each worker of a host gets."""

from collections import Counter
from collections.abc import Sequence
from itertools import count, islice

from warmturn.common.errors import require
from warmturn.fleet.settings import ROLES, FleetSettings
from warmturn.worker.settings import ModelSettings


def assign_gpus(host: FleetSettings, model: ModelSettings, visible: Sequence[str] | None = None) -> list[list[str]]:
    """For each worker in order. Empty where it takes none, or as a built-in worker chooses its own.

    `visible` are the cards to choose from, where the environment limits them.
    """
    counts = dict(zip(ROLES, host.worker_counts, strict=True))
    given = {role: ids for role in ROLES if (ids := host.gpu_ids(role)) is not None}
    for role in ROLES:
        require(not model.is_ours or host.tp_size(role) == 1, f"--{role}-tp-size: {model.engine} workers have one rank")
        require(
            role not in given or model.device in ("auto", "cuda"),
            f"--{role}-gpu-ids does not go with --device {model.device}",
        )
        require(role not in given or model.engine != "timed", f"--{role}-gpu-ids: timed workers use no GPU")
    if model.device == "cpu" or (model.engine == "builtin" and not given):
        return [[] for _ in range(sum(counts.values()))]
    uses = Counter(each for ids in given.values() for each in ids)
    for gpu_id, use_count in uses.items():
        require(use_count == 1 or model.is_ours, f"GPU {gpu_id} is named twice, and only built-in workers share a card")
        require(visible is None or model.is_ours or gpu_id in visible, f"GPU {gpu_id} is not in CUDA_VISIBLE_DEVICES")
    unnamed_count = sum(counts[role] * host.gpu_count(role) for role in ROLES if role not in given)
    require(
        len(uses) + unnamed_count <= host.gpu_budget,
        f"the workers on {host.host} take {len(uses) + unnamed_count} GPUs, and --gpu-budget is {host.gpu_budget}",
    )
    cards = map(str, count()) if visible is None or model.is_ours else visible
    free = list(islice((each for each in cards if each not in uses), unnamed_count))
    require(
        len(free) == unnamed_count,
        f"the workers take {unnamed_count} GPUs, and CUDA_VISIBLE_DEVICES leaves {len(free)}",
    )
    unnamed = iter(free)
    sources = {role: iter(given[role]) if role in given else unnamed for role in ROLES}
    assigned = [list(islice(sources[role], host.gpu_count(role))) for role in ROLES for _ in range(counts[role])]
    return [[] for _ in assigned] if model.engine == "timed" else assigned
