"""Finding a model's `config.json`."""

from functools import cache
from pathlib import Path
from typing import Any

import msgspec

from warmturn.common.errors import UsageError, require
from warmturn.cost.model_files import language_model_key, read_json_object
from warmturn.cost.quantization import with_quantization


def text_config(config: dict[str, Any]) -> dict[str, Any]:
    """Of a checkpoint that also takes images, the language model alone."""
    inner_key = language_model_key(config)
    if inner_key is None:
        return config
    inherited = {name: config[name] for name in ("tie_word_embeddings", "quantization_config") if name in config}
    return {**config[inner_key], **inherited}


@cache
def bundled_configs() -> dict[str, dict[str, Any]]:
    listed = msgspec.toml.decode(Path(__file__).with_name("configs.toml").read_bytes(), type=dict[str, dict[str, Any]])
    configs = {}
    for name, config in listed.items():
        shape = listed.get(config.pop("shape_of", ""), {})
        configs[name] = shape | config
    return configs


def find_config(model_path: str) -> dict[str, Any] | None:
    """The configuration in a folder or file, or a bundled one. None where it would need a download.

    Its `quantization_config` says how the checkpoint is quantised, whichever of its files tells that.
    """
    path = Path(model_path)
    if not path.exists():
        by_name = {name.lower(): config for name, config in bundled_configs().items()}
        bundled = by_name.get(model_path.lower())
        return with_quantization(bundled, None) if bundled else None
    file = path / "config.json" if path.is_dir() else path
    require(file.is_file(), f"{model_path} has no config.json: name a checkpoint's folder")
    # Under another name it is a copy, and its neighbours may be other models'.
    folder = file.parent if file.name == "config.json" else None
    return with_quantization(read_json_object(file), folder)


def offline_config(model_path: str) -> dict[str, Any]:
    """For timed workers and simulations, which download nothing."""
    config = find_config(model_path)
    if config is None:
        raise UsageError(
            f"{model_path} is neither a folder, a config.json nor a bundled shape, and timed workers and simulations "
            f"download nothing. Bundled are {', '.join(bundled_configs())}"
        )
    return config
