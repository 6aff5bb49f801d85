"""From `--hardware` and a model to a cost profile."""

from pathlib import Path

from msgspec.structs import replace

from warmturn.common.errors import require
from warmturn.cost.estimate import Precision, estimate_profile, weight_bytes_in
from warmturn.cost.hardware import Hardware, bundled_hardware
from warmturn.cost.profile import CostProfile, load_profile
from warmturn.cost.shapes import offline_config, shape_of

USUAL_HARDWARE = "h100"


def is_calibration(hardware: str | None) -> bool:
    return hardware is not None and hardware.strip().lower() not in bundled_hardware()


def bundled_device(hardware: str | None) -> Hardware:
    return bundled_hardware()[(hardware or USUAL_HARDWARE).strip().lower()]


def load_calibration(hardware: str) -> CostProfile:
    names = ", ".join(bundled_hardware())
    require(Path(hardware).is_file(), f"--hardware {hardware} is neither a calibration file nor one of {names}")
    return load_profile(Path(hardware))


def find_profile(
    hardware: str | None, model_path: str, precision: Precision, tp_size: int, link_gb_per_s: float | None
) -> CostProfile:
    """A calibration holds only for what it measured."""
    if hardware and is_calibration(hardware):
        profile = load_calibration(hardware)
        is_same = model_path.lower() == profile.model.lower()
        require(is_same, f"{hardware} was measured on {profile.model}, not on {model_path}")
        require(tp_size == profile.tp_size, f"{hardware} was measured at TP size {profile.tp_size}, not {tp_size}")
        require(
            1 not in (precision.weights, precision.kv), f"{hardware} holds only for the data types that it measured"
        )
    else:
        config, device = offline_config(model_path), bundled_device(hardware)
        precision = Precision(
            precision.activations, weight_bytes_in(config, model_path) or precision.weights, precision.kv
        )
        profile = estimate_profile(model_path, shape_of(config, model_path), device, precision, tp_size)
    return replace(profile, link_bytes_per_s=link_gb_per_s * 1e9) if link_gb_per_s else profile
