"""What some publishers leave out of a configuration, since their class in Transformers supplies it."""

from typing import Any

_TIED = {"tie_word_embeddings": True}
_GEMMA = _TIED | {"head_dim": 256, "vocab_size": 256_000, "max_position_embeddings": 8192}
_SMALL_GEMMA = _GEMMA | {"num_attention_heads": 8, "num_key_value_heads": 4}
_GEMMA_3 = _SMALL_GEMMA | {"sliding_window_pattern": 6, "vocab_size": 262_208, "max_position_embeddings": 131_072}

_DEFAULTS: dict[str, dict[str, Any]] = {
    "cohere": _TIED,
    "cohere2": _TIED | {"sliding_window_pattern": 4},
    "gemma": _GEMMA,
    "gemma2": _SMALL_GEMMA | {"sliding_window_pattern": 2},
    "gemma3_text": _GEMMA_3,
    # Its MLP has no gate, though Gemma's has one under the same activation.
    "starcoder2": _TIED | {"mlp_hidden_act": "gelu_new"},
}


def with_defaults(config: dict[str, Any]) -> dict[str, Any]:
    return _DEFAULTS.get(str(config.get("model_type")), {}) | config
