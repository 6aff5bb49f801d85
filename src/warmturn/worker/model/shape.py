"""The dimensions of a model that the built-in worker runs."""

from typing import Annotated, Any

import msgspec

from warmturn.common.errors import UsageError, require
from warmturn.cost.configs import text_config
from warmturn.worker.page_layout import ELEMENT_BYTES, PageLayout
from warmturn.worker.settings import BLOCK_TOKENS

FAMILIES = ("llama", "qwen2", "qwen3", "qwen3_moe", "qwen3_5_text")

Dimension = Annotated[int, msgspec.Meta(ge=1, le=2**24)]

_STATE_ELEMENT_BYTES = 4


class ModelShape(msgspec.Struct, frozen=True):
    """Field names are those of `config.json`."""

    num_hidden_layers: Annotated[int, msgspec.Meta(ge=1, le=4096)]
    hidden_size: Dimension
    intermediate_size: Dimension
    num_attention_heads: Dimension
    vocab_size: Dimension
    max_position_embeddings: Dimension
    model_type: str = ""
    num_key_value_heads: Dimension | None = None
    head_dim: Dimension | None = None
    # Gated delta layers, which keep a state in place of keys and values.
    layer_types: tuple[str, ...] | None = None
    full_attention_interval: Dimension = 4
    linear_num_key_heads: Dimension = 16
    linear_num_value_heads: Dimension = 32
    linear_key_head_dim: Dimension = 128
    linear_value_head_dim: Dimension = 128
    linear_conv_kernel_dim: Annotated[int, msgspec.Meta(ge=2, le=16)] = 4
    # Experts. Their count has two spellings.
    num_experts: Dimension | None = None
    num_local_experts: Dimension | None = None
    num_experts_per_tok: Dimension = 8
    moe_intermediate_size: Dimension = 768
    decoder_sparse_step: Dimension = 1
    mlp_only_layers: tuple[int, ...] | None = None

    def __post_init__(self) -> None:
        if self.num_attention_heads % self.kv_heads or self.head_width % 2 or not self.head_width:
            raise ValueError("num_attention_heads must be a multiple of num_key_value_heads, and head_dim even")
        if len(self.layer_types or ()) not in (0, self.num_hidden_layers) or not self.attention_layers:
            raise ValueError("layer_types must name every layer, and full_attention at least once")
        if self.linear_num_value_heads % self.linear_num_key_heads:
            raise ValueError("linear_num_value_heads must be a multiple of linear_num_key_heads")
        if 0 < self.experts < self.num_experts_per_tok:
            raise ValueError("num_experts_per_tok is more than there are experts")

    @property
    def kv_heads(self) -> int:
        return self.num_key_value_heads or self.num_attention_heads

    @property
    def head_width(self) -> int:
        return self.head_dim or self.hidden_size // self.num_attention_heads

    @property
    def is_qwen3_5(self) -> bool:
        return self.model_type == "qwen3_5_text"

    @property
    def experts(self) -> int:
        return self.num_experts or self.num_local_experts or 0

    def is_recurrent(self, layer: int) -> bool:
        if self.layer_types:
            return self.layer_types[layer] == "linear_attention"
        return self.is_qwen3_5 and (layer + 1) % self.full_attention_interval > 0

    def has_experts(self, layer: int) -> bool:
        is_sparse = (layer + 1) % self.decoder_sparse_step == 0 and layer not in (self.mlp_only_layers or ())
        return bool(self.experts) and is_sparse

    @property
    def recurrent_layers(self) -> int:
        return sum(map(self.is_recurrent, range(self.num_hidden_layers)))

    @property
    def attention_layers(self) -> int:
        return self.num_hidden_layers - self.recurrent_layers

    @property
    def delta_key_width(self) -> int:
        return self.linear_num_key_heads * self.linear_key_head_dim

    @property
    def delta_value_width(self) -> int:
        return self.linear_num_value_heads * self.linear_value_head_dim

    @property
    def convolved_width(self) -> int:
        """A gated delta layer's queries, keys and values."""
        return 2 * self.delta_key_width + self.delta_value_width

    @property
    def state_matrix_bytes(self) -> int:
        """A state is every recurrent layer's matrices in float32, and then every one's last convolved inputs."""
        return self.recurrent_layers * self.linear_key_head_dim * self.delta_value_width * _STATE_ELEMENT_BYTES

    def state_bytes(self, element_bytes: int) -> int:
        inputs = self.recurrent_layers * (self.linear_conv_kernel_dim - 1) * self.convolved_width
        return self.state_matrix_bytes + inputs * element_bytes

    def page_layout(self, dtype: str) -> PageLayout:
        state_bytes = self.state_bytes(ELEMENT_BYTES[dtype])
        return PageLayout(self.kv_heads, self.attention_layers, BLOCK_TOKENS, self.head_width, dtype, state_bytes)


def shape_of(config: dict[str, Any], model_path: str) -> ModelShape:
    family = text_config(config).get("model_type")
    require(family in FAMILIES, f"{model_path}: model_type is {family!r}; supported are {', '.join(FAMILIES)}")
    layer_types = text_config(config).get("layer_types")
    is_windowed = "sliding_attention" in str(layer_types) if layer_types else config.get("use_sliding_window")
    require(not is_windowed, f"{model_path} uses sliding-window attention, which the built-in worker lacks")
    try:
        return msgspec.convert(text_config(config), ModelShape)
    except msgspec.ValidationError as error:
        raise UsageError(f"{model_path}: {error}") from error
