"""What else a buyer could do with the same GPUs: a larger tier, or narrower types."""

import math
from dataclasses import replace

from warmturn.cost.configs import find_config
from warmturn.cost.lookup import is_calibration
from warmturn.cost.quantization import quantization_of
from warmturn.fleet.model import Fleet
from warmturn.modelling.server_config import ranks_counted_apart
from warmturn.plan_formats.purchase import Upgrade
from warmturn.planner.disk_gain import TRIED_DISK_BYTES
from warmturn.sim.fleet import WorkerModel


def upgraded_fleets(base: Fleet, worker: WorkerModel) -> dict[Upgrade, Fleet]:
    """Returns each upgrade, with its rate still 0, and the fleet that has it. `worker` is one that answers."""
    return _larger_tiers(base, worker) | _in_8_bits(base, worker)


def _larger_tiers(base: Fleet, worker: WorkerModel) -> dict[Upgrade, Fleet]:
    """Twice the largest tier in memory, and with our plug-in a disk tier, or twice the one that there is."""
    ranks = ranks_counted_apart(base.model.engine, worker.profile.step_times.dp_size)
    device_bytes = worker.limits.page_count * worker.page_bytes * worker.profile.kv_copies / ranks
    host_bytes = 10**9 * math.ceil(2 * max(device_bytes, base.model.host_bytes) / 10**9)
    with_host = replace(base, model=replace(base.model, host_cache_bytes=str(host_bytes)))
    fleets = {Upgrade(kind="host-tier", tier_bytes=host_bytes, tiers_per_worker=ranks): with_host}
    if base.has_plugin:
        disk_bytes = 2 * base.engine.disk_bytes if base.engine.disk_bytes else TRIED_DISK_BYTES // ranks
        with_disk = replace(base, engine=replace(base.engine, disk_cache_bytes=str(disk_bytes)))
        fleets[Upgrade(kind="disk-tier", tier_bytes=disk_bytes, tiers_per_worker=ranks)] = with_disk
    return fleets


def _in_8_bits(base: Fleet, worker: WorkerModel) -> dict[Upgrade, Fleet]:
    """Weights and KV in 8 bits change the answers a little, so they are only offered and never chosen."""
    types = worker.profile.types
    if types is None or base.model.is_ours or is_calibration(base.model.hardware):
        return {}
    declared = quantization_of(find_config(base.model.model_path) or {})
    flags = []
    if not types.quantization and (declared is None or declared.bits == 16):
        host = base.hosts[0]
        arguments = f"{host.extra_server_args} --quantization fp8".strip()
        base = replace(base, hosts=(replace(host, extra_server_args=arguments),))
        flags.append('--extra-server-args "--quantization fp8"')
    if types.precision.kv > 1:
        base = replace(base, engine=replace(base.engine, kv_cache_dtype="fp8"))
        flags.append("--kv-cache-dtype fp8")
    return {Upgrade(kind="8-bit", flags=" ".join(flags)): base} if flags else {}
