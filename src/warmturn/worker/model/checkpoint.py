"""Where a model's configuration and weights come from: a checkpoint, or a seeded generator."""

import logging
from pathlib import Path
from typing import Any, Protocol

import msgspec
import torch
import xxhash
from huggingface_hub.errors import StrictDataclassError
from transformers import AutoConfig, PreTrainedConfig
from transformers.models.llama.modeling_llama import LlamaRotaryEmbedding
from transformers.models.qwen3_5.modeling_qwen3_5 import Qwen3_5TextRotaryEmbedding
from transformers.utils.hub import cached_file

from warmturn.common.errors import UsageError, require
from warmturn.cost.configs import text_config
from warmturn.worker.model.shards import SINGLE_FILE, WEIGHT_INDEX, open_tensors, read_index

# By name, as transformers asks for them, since a mirror of the hub may list no files.
_CHECKPOINT_FILES = (
    *(WEIGHT_INDEX, SINGLE_FILE, "generation_config.json", "chat_template.jinja", "chat_template.json"),
    *("tokenizer.json", "tokenizer_config.json", "special_tokens_map.json", "added_tokens.json"),
    *("tokenizer.model", "vocab.json", "merges.txt"),
)


def fetch(model_path: str, with_weights: bool) -> Path:
    """The folder of a local or hub model. A copy that is already whole needs no network."""
    if Path(model_path).is_dir():
        return Path(model_path)
    require(not Path(model_path).exists(), f"{model_path} is a file: name its folder, or add --random-weights")
    # It would print each of its retries twice.
    logging.getLogger("huggingface_hub").setLevel(logging.ERROR)
    try:
        folder = Path(cached_file(model_path, "config.json") or "").parent
        for name in _CHECKPOINT_FILES if with_weights else ():
            cached_file(model_path, name, revision=folder.name, _raise_exceptions_for_missing_entries=False)
        if with_weights and (folder / WEIGHT_INDEX).exists():
            for shard in set(read_index(folder / WEIGHT_INDEX).values()):
                cached_file(model_path, shard, revision=folder.name)
        return folder
    except Exception as error:
        # The hub's client raises a dozen unrelated types, its HTTP library's among them.
        cause = next(iter(str(error).strip().splitlines()), type(error).__name__)
        raise UsageError(
            f"{model_path} is not a folder, and the model hub did not supply it: {cause} "
            "Check the name and the network, or name a folder, or give a bundled shape with --random-weights"
        ) from error


def parse_config(config: dict[str, Any], model_path: str) -> PreTrainedConfig:
    """Fill in the family's defaults, and refuse what our decoder would silently get wrong."""
    config = text_config(config)
    try:
        parsed: PreTrainedConfig = AutoConfig.for_model(**config)
    except (StrictDataclassError, ValueError, TypeError, KeyError) as error:
        raise UsageError(f"{model_path}: {error}") from error
    unsupported = {
        "quantised weights": "quantization_config" in config,
        "sliding-window attention": "sliding_attention" in (getattr(parsed, "layer_types", None) or ())
        or bool(config.get("use_sliding_window") and config["model_type"] == "qwen3_moe"),
        f"the {parsed.hidden_act} activation": parsed.hidden_act != "silu",
        "longrope positions": (parsed.rope_parameters or {}).get("rope_type") == "longrope",
    }
    for feature, is_used in unsupported.items():
        require(not is_used, f"{model_path} uses {feature}, which the built-in worker does not support")
    try:
        rotary_embedding(parsed)
    except (KeyError, TypeError, ValueError, ArithmeticError) as error:
        # transformers only warns of these while it parses.
        raise UsageError(f"{model_path}: rope_parameters {parsed.rope_parameters} cannot be used: {error!r}") from error
    return parsed


def rotary_embedding(config: PreTrainedConfig) -> LlamaRotaryEmbedding | Qwen3_5TextRotaryEmbedding:
    """From transformers, which knows every family's scaling."""
    embedding_class = Qwen3_5TextRotaryEmbedding if config.model_type == "qwen3_5_text" else LlamaRotaryEmbedding
    return embedding_class(config)  # type: ignore[arg-type]


class Weights(Protocol):
    def take(self, name: str, *shape: int, dtype: torch.dtype | None = None) -> torch.Tensor:
        """The named tensor, on the model's device, and in the model's data type unless told."""

    def fingerprint(self) -> bytes:
        """Of everything taken so far."""


class CheckpointWeights:
    def __init__(self, folder: Path, device: torch.device, dtype: torch.dtype) -> None:
        self._folder = folder
        self._device = device
        self._dtype = dtype
        self._hash = xxhash.xxh3_128()
        # A checkpoint that also takes images has its language model one level down.
        self._file_of = {
            name.replace(".language_model.", "."): (file, name) for name, file in open_tensors(folder).items()
        }
        require(bool(self._file_of), f"{folder} has no .safetensors weights: add them, or use --random-weights")

    def take(self, name: str, *shape: int, dtype: torch.dtype | None = None) -> torch.Tensor:
        require(name in self._file_of, f"{self._folder} lacks the tensor {name}")
        file, saved_name = self._file_of[name]
        tensor: torch.Tensor = file.get_tensor(saved_name)
        require(
            tensor.shape == shape,
            f"{self._folder}: {name} is {tuple(tensor.shape)}, and config.json says {shape}",
        )
        self._hash.update(tensor.view(torch.uint8).numpy().data)
        return tensor.to(self._device, dtype or self._dtype)

    def fingerprint(self) -> bytes:
        return self._hash.digest()


class RandomWeights:
    """The same on every worker with the same kind of device and the same PyTorch."""

    def __init__(self, deviation: float, device: torch.device, dtype: torch.dtype) -> None:
        self._deviation = deviation
        self._dtype = dtype
        self._generator = torch.Generator(device).manual_seed(0)
        self._samples: list[torch.Tensor] = []

    def take(self, name: str, *shape: int, dtype: torch.dtype | None = None) -> torch.Tensor:
        tensor = torch.empty(shape, dtype=dtype or self._dtype, device=self._generator.device)
        if name.endswith("norm.weight"):
            return tensor.fill_(1)
        if name.endswith("A_log"):
            # A state that fades slowly, so that a wrong one would show in the output.
            return tensor.fill_(-5)
        tensor.normal_(std=self._deviation, generator=self._generator)
        # GPUs of different sizes draw different numbers from one seed.
        self._samples.append(tensor.view(-1)[-16:].clone())
        return tensor

    def fingerprint(self) -> bytes:
        origin = msgspec.json.encode(["random", self._generator.device.type, str(torch.__version__)])
        return xxhash.xxh3_128_digest(origin + torch.cat(self._samples).float().cpu().numpy().tobytes())
