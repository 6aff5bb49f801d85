"""The JSON in a checkpoint's folder: its configuration files, and the headers of its weights."""

import json
from collections import Counter
from pathlib import Path
from typing import Any

import msgspec

from warmturn.common.errors import UsageError
from warmturn.common.lines import USUAL_LIMIT

_LENGTH_BYTES = 8
_LANGUAGE_MODEL_KEYS = ("text_config", "llm_config", "language_config")


class _Tensor(msgspec.Struct):
    dtype: str = ""
    data_offsets: tuple[int, int] = (0, 0)


def read_json_object(file: Path) -> dict[str, Any]:
    with file.open("rb") as stream:
        content = stream.read(USUAL_LIMIT.size_bytes + 1)
    try:
        USUAL_LIMIT.check(content)
        # Python's own parser, since it wrote these files, `Infinity` and all.
        found = json.loads(content)
    except (ValueError, RecursionError) as error:
        raise UsageError(f"{file}: {error}") from error
    if not isinstance(found, dict):
        raise UsageError(f"{file}: expected a JSON object")
    return found


def language_model_key(config: dict[str, Any]) -> str | None:
    """Returns where a checkpoint that also takes images keeps its language model's configuration."""
    return next((key for key in _LANGUAGE_MODEL_KEYS if config.get(key) and isinstance(config[key], dict)), None)


def tensor_bytes_by_dtype(folder: Path) -> Counter[str]:
    """Over the safetensors files that a loader would read."""
    shards = sorted(folder.glob("*.safetensors"))
    index = folder / "model.safetensors.index.json"
    if shards and index.is_file() and isinstance(weight_map := read_json_object(index).get("weight_map"), dict):
        named = set(map(str, weight_map.values()))
        shards = [shard for shard in shards if shard.name in named]
    sizes = Counter[str]()
    for shard in filter(Path.is_file, shards):
        for tensor in _tensors(shard):
            start, end = tensor.data_offsets
            sizes[tensor.dtype] += end - start
    return sizes


def _tensors(shard: Path) -> list[_Tensor]:
    """Empty for a file that is only Git LFS's pointer, or damaged. Whatever loads the weights reports that."""
    with shard.open("rb") as stream:
        length = int.from_bytes(stream.read(_LENGTH_BYTES), "little")
        if length > USUAL_LIMIT.size_bytes:
            return []
        header = stream.read(length)
    try:
        USUAL_LIMIT.check(header)
        return list(msgspec.json.decode(header, type=dict[str, _Tensor]).values())
    except (msgspec.DecodeError, ValueError, RecursionError):
        return []
