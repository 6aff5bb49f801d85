"""A whole fleet in the terms of a simulation."""

import shlex
from collections import Counter
from dataclasses import asdict, replace
from pathlib import Path
from statistics import fmean
from typing import Any

from warmturn.common.errors import require
from warmturn.common.files import require_other_files
from warmturn.cost.lookup import (
    AGENT_MODEL,
    AGENT_MODEL_HARDWARE,
    find_card,
    is_calibration,
    is_file,
    load_calibration,
    types_in_words,
    types_of,
)
from warmturn.cost.profile import CostProfile
from warmturn.fleet.file import describe_fleet
from warmturn.fleet.model import Fleet, role_under, roles_on
from warmturn.fleet.settings import EngineSettings, FleetSettings
from warmturn.modelling.server_arguments import read_server_arguments, require_plain_command
from warmturn.modelling.worker_model import model_worker
from warmturn.routing.config import Mechanism
from warmturn.routing.model import WorkerSpec
from warmturn.routing.settings import RoutingSettings
from warmturn.sim.fleet import FleetModel, WorkerModel
from warmturn.trace.model import Trace
from warmturn.worker.settings import BLOCK_TOKENS, ModelSettings, SimulatedModelSettings

# Longer blocks simulate faster, and the few tokens more that they recompute are lost in such prompts.
_LONG_PROMPT_TOKENS = 8192
_LONG_BLOCK_TOKENS = 64


def fleet_to_simulate(
    path: Path | None,
    model: ModelSettings,
    engine: EngineSettings,
    host: FleetSettings,
    routing: RoutingSettings,
    default_mechanisms: tuple[Mechanism, ...] = (Mechanism.KVCACHE_CENTRIC,),
) -> Fleet:
    """What the flags leave open is taken from a calibration. A file is taken as it would be launched."""
    if path is None:
        model = ModelSettings(**asdict(model))
        if model.hardware and is_calibration(model.hardware):
            model, engine, host = _as_calibrated(load_calibration(model.hardware), model, engine, host)
        elif model.model_path == SimulatedModelSettings.model_path:
            model = replace(model, model_path=AGENT_MODEL, hardware=model.hardware or AGENT_MODEL_HARDWARE)
    return describe_fleet(path, model, engine, host, routing, default_mechanisms, is_simulated=True)


def require_other_than_fleet(fleet: Fleet, fleet_file: Path | None, *outputs: Path | None) -> None:
    """No output may overwrite a file that describes the fleet."""
    for output in filter(None, outputs):
        require_other_files(output, fleet_file, hardware_file(fleet.model.hardware), Path(fleet.model.model_path))


def hardware_file(hardware: str | None) -> Path | None:
    return Path(hardware) if hardware and is_file(hardware) else None


def block_tokens_for(trace: Trace) -> int:
    is_long = fmean(request.input_length for request in trace.requests) > _LONG_PROMPT_TOKENS
    return _LONG_BLOCK_TOKENS if is_long else BLOCK_TOKENS


def model_fleet(fleet: Fleet, mechanism: Mechanism, block_tokens: int, length_scale: float = 1.0) -> FleetModel:
    fleet.require_mechanism(mechanism)
    require_simulable(fleet)
    require(
        ":" not in fleet.model.device or len(fleet.roles) == 1,
        f"--device {fleet.model.device} puts every worker on one card, and a simulation gives each its own: "
        "leave it out",
    )
    workers: list[WorkerModel] = []
    for host in fleet.hosts:
        for named_role, count in Counter(roles_on(host)).items():
            role = role_under(mechanism, named_role)
            arguments = read_server_arguments(host.extra_arguments(role), fleet.model.engine)
            spec = WorkerSpec(role.worker_name(0), role, capacity_tokens=0)
            # Modelling one reads the model's files, and a host's workers of one role differ only in name.
            worker = model_worker(fleet, mechanism, spec, arguments, host.tp_size(named_role), block_tokens)
            first = sum(each.spec.role is role for each in workers)
            names = map(role.worker_name, range(first, first + count))
            workers += [replace(worker, spec=replace(worker.spec, name=name)) for name in names]
    require(
        mechanism is Mechanism.PD_COLO or len({worker.profile.kv_bytes_per_token for worker in workers}) == 1,
        "KV cannot move between workers whose caches have different types: give all the same --kv-cache-dtype",
    )
    return FleetModel(tuple(workers), fleet.routing.resolved(mechanism, length_scale), fleet.engine.kv_events)


def require_simulable(fleet: Fleet) -> None:
    """Refuses what no simulation can follow, whatever the layout."""
    model = fleet.model
    require(
        model.speed_up is None, "--speed-up is for timed workers, and a simulation has no clock to outrun: leave it out"
    )
    require_plain_command(fleet.engine.program(), model.engine)
    if model.hardware and is_calibration(model.hardware):
        device = load_calibration(model.hardware).hardware
        require(
            not _is_other_device(device, model.device),
            f"{model.hardware} was measured on {device}, not on --device {model.device}: leave that out",
        )
    else:
        require(
            model.device != "cpu",
            f"--device cpu is no {find_card(model.hardware).name}: give a calibration of it as --hardware",
        )


def _is_other_device(measured_on: str, device: str) -> bool:
    """A calibration has only the driver's name for its device, or none. In doubt it passes."""
    if device == "cpu":
        return any(name in measured_on.upper() for name in ("NVIDIA", "H100", "H200", "H20"))
    return device != "auto" and "CPU" in measured_on.upper()


def modelled_settings(fleet: FleetModel) -> dict[str, Any]:
    """What a result holds for, as it is stored."""
    worker = fleet.workers[-1]
    profile = worker.profile
    link = profile.link_in_words
    if worker.limits.host_page_count:
        link += f", and {profile.host_bytes_per_s / 1e9:.3g} GB/s to the host tier, assumed"
    if worker.limits.disk_page_count:
        link += f", and {worker.disk_bytes_per_s / 1e9:.3g} GB/s to the disk tier, assumed"
    return {
        "model": profile.model,
        "gpu": profile.hardware,
        "data_types": types_in_words(profile),
        "cost_origin": profile.origin,
        "ideal_prefill_of": f"{profile.model} on {profile.hardware}",
        "link": link,
        "link_gb_per_s": profile.link_bytes_per_s / 1e9,
        "is_link_measured": profile.is_link_measured,
    }


def _as_calibrated(
    profile: CostProfile, model: ModelSettings, engine: EngineSettings, host: FleetSettings
) -> tuple[ModelSettings, EngineSettings, FleetSettings]:
    types = types_of(profile)
    if model.model_path == SimulatedModelSettings.model_path:
        model = replace(model, model_path=profile.model)
    if model.engine == ModelSettings.engine and profile.engine in ("vllm", "sglang"):
        model = replace(model, engine="vllm" if profile.engine == "vllm" else "sglang")
    if model.device == "auto" and model.engine != "timed" and "CPU" in profile.hardware:
        model = replace(model, device="cpu")
    if model.dtype == "auto":
        model = replace(model, dtype=types.dtype)
    if engine.kv_cache_dtype == "auto":
        engine = replace(engine, kv_cache_dtype=types.kv_cache_dtype)
    words = ["--quantization", types.quantization] if types.quantization else []
    if profile.is_eager and model.engine == "vllm":
        words.append("--enforce-eager")
    # Before the user's own, which then go over them and are checked.
    host = replace(host, extra_server_args=f"{shlex.join(words)} {host.extra_server_args}".strip())
    return model, engine, host
