"""From `--hardware` and a model to a cost profile."""

from pathlib import Path

from msgspec.structs import replace

from warmturn.common.errors import require
from warmturn.cost.architecture.reader import architecture_of
from warmturn.cost.cards import Card, bundled_cards, load_card
from warmturn.cost.configs import find_config, offline_config
from warmturn.cost.dtypes import DataTypes, Dtype, types_of_kv_size
from warmturn.cost.estimate import Estimate, ServerConfig
from warmturn.cost.hardware import achieved
from warmturn.cost.profile import CostProfile, load_profile
from warmturn.cost.quantization import Quantization, quantization_of

USUAL_HARDWARE = "h100"
# What is simulated, and what sets a TTFT target, where no model is named.
AGENT_MODEL = "Qwen/Qwen3-Coder-30B-A3B-Instruct"
AGENT_MODEL_HARDWARE = "h200"


def is_data_sheet(hardware: str | None) -> bool:
    return hardware is not None and hardware.lower().endswith(".toml")


def is_file(hardware: str | None) -> bool:
    return hardware is not None and hardware.strip().lower() not in bundled_cards()


def is_calibration(hardware: str | None) -> bool:
    return is_file(hardware) and not is_data_sheet(hardware)


def find_card(hardware: str | None) -> Card:
    if hardware and is_data_sheet(hardware):
        return load_card(_existing(hardware))
    return bundled_cards()[(hardware or USUAL_HARDWARE).strip().lower()]


def load_calibration(hardware: str) -> CostProfile:
    return load_profile(_existing(hardware))


def _existing(hardware: str) -> Path:
    names = ", ".join(bundled_cards())
    require(
        Path(hardware).is_file(), f"--hardware {hardware} is neither a calibration, a data sheet nor one of {names}"
    )
    return Path(hardware)


def types_of(profile: CostProfile) -> DataTypes:
    """The types that a calibration holds for. One that names none shows them by its bytes a token."""
    if profile.types:
        return profile.types
    config = find_config(profile.model)
    if config is None:
        return DataTypes()
    kv_elements = architecture_of(config, profile.model).kv_bytes_per_token(element_bytes=1)
    return types_of_kv_size(profile.kv_bytes_per_token / kv_elements)


def types_in_words(profile: CostProfile) -> str:
    """A quantised checkpoint needs no flag, so its types alone would not show it."""
    types = types_of(profile)
    config = find_config(profile.model)
    found = quantization_of(config) if config else None
    if found and found.bits != 16:
        types = replace(types, quantization=types.quantization or _widths_in_words(found))
    return str(types)


def _widths_in_words(quantization: Quantization) -> str:
    if not quantization.bits:
        return "quantised"
    if quantization.expert_bits:
        return f"{quantization.expert_bits}- and {quantization.bits}-bit"
    return f"{quantization.bits}-bit"


def find_profile(
    hardware: str | None, model_path: str, server: ServerConfig, link_gb_per_s: float | None = None
) -> CostProfile:
    if hardware and is_calibration(hardware):
        profile = load_calibration(hardware)
        _require_as_measured(hardware, profile, model_path, server)
    else:
        device = achieved(find_card(hardware), server.engine)
        profile = Estimate.of(offline_config(model_path), model_path, device, server).profile(model_path)
    if link_gb_per_s:
        return replace(profile, link_bytes_per_s=link_gb_per_s * 1e9, is_link_measured=False)
    return profile


def find_timed_profile(
    hardware: str | None, model_path: str, dtype: Dtype, link_gb_per_s: float | None
) -> tuple[CostProfile, Dtype]:
    """With the type of a timed worker's pages. Left at `auto`, it is a calibration's."""
    measured = DataTypes()
    if hardware and is_calibration(hardware):
        measured = types_of(load_calibration(hardware))
    require(measured.precision.kv > 1, f"{hardware} was measured with 8-bit KV, which timed workers lack: simulate it")
    types = DataTypes(dtype=measured.dtype if dtype == "auto" else dtype, quantization=measured.quantization)
    profile = find_profile(hardware, model_path, ServerConfig(types=types), link_gb_per_s)
    return profile, "bfloat16" if types.dtype == "auto" else types.dtype


def _require_as_measured(hardware: str, profile: CostProfile, model_path: str, server: ServerConfig) -> None:
    is_same = model_path.lower() == profile.model.lower()
    require(is_same, f"{hardware} was measured on {profile.model}, not on {model_path}")
    require(
        server.tp_size == profile.tp_size, f"{hardware} was measured at TP size {profile.tp_size}, not {server.tp_size}"
    )
    types = types_of(profile)
    precision = server.types.precision
    require(
        precision == types.precision,
        f"{hardware} holds only for the data types that it measured: {types}, not {precision}",
    )
    require(
        server.dp_size == 1 and not server.has_expert_parallel and not server.draft_tokens,
        f"{hardware} holds only for the server that it measured: leave out its flags for speculation and parallelism",
    )
