"""The dimensions of a model, read from its Hugging Face configuration with no other library."""

from pathlib import Path
from typing import Annotated, Any

import msgspec

from warmturn.common.errors import UsageError, require

FAMILIES = ("llama", "qwen2", "qwen3")

Dimension = Annotated[int, msgspec.Meta(ge=1, le=2**24)]


class ModelShape(msgspec.Struct, frozen=True):
    """Field names are those of `config.json`."""

    num_hidden_layers: Dimension
    hidden_size: Dimension
    intermediate_size: Dimension
    num_attention_heads: Dimension
    vocab_size: Dimension
    max_position_embeddings: Dimension
    num_key_value_heads: Dimension | None = None
    head_dim: Dimension | None = None

    def __post_init__(self) -> None:
        if self.num_attention_heads % self.kv_heads or self.head_width % 2 or not self.head_width:
            raise ValueError("num_attention_heads must be a multiple of num_key_value_heads, and head_dim even")

    @property
    def kv_heads(self) -> int:
        return self.num_key_value_heads or self.num_attention_heads

    @property
    def head_width(self) -> int:
        return self.head_dim or self.hidden_size // self.num_attention_heads

    @property
    def layer_parameters(self) -> int:
        """Weights that every token is multiplied by, over all layers."""
        attention = 2 * (self.num_attention_heads + self.kv_heads) * self.head_width
        return self.num_hidden_layers * self.hidden_size * (attention + 3 * self.intermediate_size)

    @property
    def embedding_parameters(self) -> int:
        return self.vocab_size * self.hidden_size

    @property
    def kv_elements_per_token(self) -> int:
        return 2 * self.num_hidden_layers * self.kv_heads * self.head_width


def shape_of(config: dict[str, Any], model_path: str) -> ModelShape:
    family = config.get("model_type")
    require(family in FAMILIES, f"{model_path}: model_type is {family!r}; supported are {', '.join(FAMILIES)}")
    try:
        return msgspec.convert(config, ModelShape)
    except msgspec.ValidationError as error:
        raise UsageError(f"{model_path}: {error}") from error


def kv_elements_per_token(config: dict[str, Any]) -> int | None:
    """For any family whose every layer keeps plain keys and values. None for the others."""
    config = config.get("text_config") or config
    if "kv_lora_rank" in config or set(config.get("layer_types") or ()) - {"full_attention"}:
        return None
    return msgspec.convert(config, ModelShape).kv_elements_per_token


def bundled_configs() -> dict[str, dict[str, Any]]:
    return msgspec.toml.decode(Path(__file__).with_name("shapes.toml").read_bytes(), type=dict[str, dict[str, Any]])


def find_config(model_path: str) -> dict[str, Any] | None:
    """The configuration in a folder or file, or a bundled one. None where it would need a download."""
    path = Path(model_path)
    if not path.exists():
        return next((config for name, config in bundled_configs().items() if name.lower() == model_path.lower()), None)
    file = path / "config.json" if path.is_dir() else path
    require(file.is_file(), f"{model_path} has no config.json: name a checkpoint's folder")
    try:
        return msgspec.json.decode(file.read_text("utf-8-sig"), type=dict[str, Any])
    except (msgspec.DecodeError, UnicodeDecodeError, RecursionError) as error:
        raise UsageError(f"{file}: {error}") from error
