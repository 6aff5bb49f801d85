"""From a configuration to its layers."""

import math
from dataclasses import replace
from typing import Any

from warmturn.common.errors import UsageError
from warmturn.cost.architecture.attention import attention_of
from warmturn.cost.architecture.defaults import with_defaults
from warmturn.cost.architecture.fields import Fields
from warmturn.cost.architecture.kinds import MixerKind, MlpKind, kinds_of, layer_names
from warmturn.cost.architecture.mlps import dense_of, experts_of
from warmturn.cost.architecture.parts import Architecture, Mixer, Mlp
from warmturn.cost.architecture.recurrent import convolution_of, recurrent_of
from warmturn.cost.configs import text_config

_MAX_LAYERS = 4096
_MAX_FFN_MULT = 4096
# A pruned layer's MLP is as wide as the next multiple of this.
_WIDTH_MULTIPLE = 256


def architecture_of(config: dict[str, Any], model_path: str) -> Architecture:
    fields = Fields(with_defaults(text_config(config)), model_path)
    if fields.get("is_encoder_decoder"):
        raise fields.error("the cost model does not know a model with an encoder")
    names = layer_names(fields)
    layer_count = fields.optional("num_hidden_layers", "num_layers") or len(names)
    if not 0 < layer_count <= _MAX_LAYERS:
        raise fields.error(f"the cost model needs a `num_hidden_layers` from 1 to {_MAX_LAYERS}")
    layers = [_layer(fields, names, layer) for layer in range(layer_count)]
    if not names and fields.get("mamba_d_state") and all(mixer and mixer.cache_reads for mixer, _ in layers):
        raise fields.error("the cost model does not know layers that have both attention and a state")
    table_entries = fields.optional("vocab_size_per_layer_input") * fields.optional("hidden_size_per_layer_input")
    return Architecture(
        hidden_size=fields.count("hidden_size"),
        vocab_size=fields.count("vocab_size", "padded_vocab_size"),
        context_tokens=fields.count("max_position_embeddings", "model_max_length", "max_seq_len", "seq_length"),
        has_tied_embedding=bool(fields.get("tie_word_embeddings")),
        table_parameters=layer_count * table_entries,
        layer_count=layer_count,
        mixers=_with_a_growing_cache(fields, [mixer for mixer, _ in layers if mixer]),
        mlps=tuple(mlp for _, mlp in layers if mlp),
    )


def known_architecture(config: dict[str, Any] | None) -> Architecture | None:
    """None in place of a refusal, for callers that can do without."""
    try:
        return architecture_of(config, "") if config else None
    except UsageError:
        return None


def _layer(fields: Fields, names: list[str], layer: int) -> tuple[Mixer | None, Mlp | None]:
    mixer_kind, mlp_kind = kinds_of(fields, names, layer)
    overrides = fields.within("per_layer_config")
    # Its keys are the layers' numbers, padded with zeros or not.
    for digits in (1, 2, 3):
        fields = fields.overlaid(overrides.within(f"{layer:0{digits}}"))
    if isinstance(block := fields.of_layer(layer, "block_configs"), dict) and "ffn" in block:
        return _pruned_layer(fields, layer, fields.overlaid(Fields(block, "")))
    mlp = None
    if mlp_kind is MlpKind.EXPERTS:
        mlp = experts_of(fields)
    elif mlp_kind is MlpKind.DENSE:
        mlp = dense_of(fields)
    if mixer_kind is None:
        return None, mlp
    if mixer_kind is MixerKind.RECURRENT:
        return recurrent_of(fields), mlp
    if mixer_kind is MixerKind.CONVOLUTION:
        return convolution_of(fields), mlp
    name = names[layer] if names else ""
    return attention_of(fields, layer, name, is_windowed=mixer_kind is MixerKind.WINDOW), mlp


def _pruned_layer(fields: Fields, layer: int, block: Fields) -> tuple[Mixer | None, Mlp | None]:
    """An architecture search has cut each layer down to its own widths, or left half of it out."""
    mixer = None
    mlp = None
    if group := block.within("attention").optional("n_heads_in_group"):
        kv_heads = {"num_key_value_heads": fields.count("num_attention_heads") // group}
        mixer = attention_of(fields.overlaid(Fields(kv_heads, "")), layer, "", is_windowed=False)
    if isinstance(multiple := block.within("ffn").get("ffn_mult"), int | float) and 0 < multiple < _MAX_FFN_MULT:
        width = int(2 * multiple * fields.count("hidden_size") / 3)
        rounded_up = math.ceil(width / _WIDTH_MULTIPLE) * _WIDTH_MULTIPLE
        mlp = dense_of(fields.overlaid(Fields({"intermediate_size": rounded_up}, "")))
    return mixer, mlp


def _with_a_growing_cache(fields: Fields, mixers: list[Mixer]) -> tuple[Mixer, ...]:
    """Where every layer has a window, a prefix cache keeps what lies behind them."""
    cache_reads = [read for mixer in mixers for read in mixer.cache_reads]
    if not cache_reads:
        raise fields.error("the cost model does not know a model without attention")
    if any(read.keeps == "all" for read in cache_reads):
        return tuple(mixers)
    return tuple(
        replace(mixer, cache_reads=tuple(replace(each, keeps="all") for each in mixer.cache_reads)) for mixer in mixers
    )
