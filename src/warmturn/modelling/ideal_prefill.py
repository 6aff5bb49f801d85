"""The speeds from which a live run's TTFT target takes its ideal prefill times.

They follow from the options alone, as a simulation's do. A server that had a say would set its own target.
"""

from contextlib import suppress
from dataclasses import dataclass, replace

from msgspec import structs

from warmturn.common.errors import UsageError, require
from warmturn.cost.configs import offline_config
from warmturn.cost.dtypes import DataTypes, element_bytes_of
from warmturn.cost.estimate import Estimate, ServerConfig
from warmturn.cost.hardware import cpu
from warmturn.cost.lookup import AGENT_MODEL, AGENT_MODEL_HARDWARE, find_profile, is_calibration, load_calibration
from warmturn.cost.profile import CostProfile
from warmturn.fleet.model import Fleet, roles_on
from warmturn.modelling.server_arguments import read_server_arguments
from warmturn.modelling.server_config import server_of
from warmturn.wire.info import StepTimes
from warmturn.worker.settings import DEFAULT_MODEL, ModelSettings


@dataclass(frozen=True)
class IdealPrefill:
    # The model and the hardware, in words.
    basis: str
    step_times: StepTimes


def ideal_prefill_of(fleet: Fleet, hardware: str | None) -> IdealPrefill:
    """As `named_ideal_prefill`, but without `hardware` a model that cannot be estimated counts as the default one."""
    try:
        return named_ideal_prefill(fleet, hardware)
    except UsageError:
        if hardware:
            raise
        return _of_default_model(None)


def named_ideal_prefill(fleet: Fleet, hardware: str | None) -> IdealPrefill:
    """`hardware` goes over that of the fleet's timed workers, and over the one that it was planned for."""
    model = replace(fleet.model, hardware=hardware or fleet.model.hardware or fleet.planned_hardware)
    ideal = _at_real_speed(fleet, model)
    if model.speed_up is None:
        return ideal
    # Its other fields are counts and shares.
    seconds = {name: value for name, value in structs.asdict(ideal.step_times).items() if name.endswith("_s")}
    faster = {name: value / model.speed_up for name, value in seconds.items()}
    return IdealPrefill(f"{ideal.basis}, {model.speed_up:g} times faster", structs.replace(ideal.step_times, **faster))


def cpu_step_times(model: ModelSettings) -> StepTimes:
    """Returns a model's estimated step times on one CPU core."""
    is_wide = model.dtype == "float32"
    core = cpu(1, is_recent=not is_wide)
    server = ServerConfig(types=DataTypes(dtype=model.dtype))
    return Estimate.of(offline_config(model.model_path), model.model_path, core, server).step_times()


def _at_real_speed(fleet: Fleet, model: ModelSettings) -> IdealPrefill:
    if model.hardware and is_calibration(model.hardware):
        profile = load_calibration(model.hardware)
        require(
            model.model_path.lower() in (profile.model.lower(), DEFAULT_MODEL.lower()),
            f"{model.hardware} was measured on {profile.model}, not on {model.model_path}: leave out --model-path",
        )
        return _of_profile(profile)
    if model.device == "cpu" and model.hardware is None:
        return IdealPrefill(f"{model.model_path} on one CPU core", cpu_step_times(model))
    if model.model_path == DEFAULT_MODEL and model.device == "auto" and model.engine != "timed":
        return _of_default_model(model.hardware)
    kv_dtype = fleet.engine.kv_cache_dtype
    types = DataTypes(dtype=model.dtype, kv_cache_dtype=kv_dtype if element_bytes_of(kv_dtype) else "auto")
    host = fleet.hosts[-1]
    role = roles_on(host)[-1]
    tp_size = host.tp_size(role)
    # A live server may have arguments that no simulation follows.
    with suppress(UsageError):
        arguments = read_server_arguments(host.extra_arguments(role), model.engine)
        stated_types = structs.replace(types, quantization=arguments.quantization)
        server = server_of(model.engine, arguments, stated_types, tp_size)
        return _of_profile(find_profile(model.hardware, model.model_path, server))
    return _of_profile(find_profile(model.hardware, model.model_path, ServerConfig(types=types, tp_size=tp_size)))


def _of_default_model(hardware: str | None) -> IdealPrefill:
    return _of_profile(find_profile(hardware or AGENT_MODEL_HARDWARE, AGENT_MODEL, ServerConfig()))


def _of_profile(profile: CostProfile) -> IdealPrefill:
    ranks = f" x {profile.gpu_count}" if profile.gpu_count > 1 else ""
    return IdealPrefill(f"{profile.model} on {profile.hardware}{ranks}", profile.step_times)
