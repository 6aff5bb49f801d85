"""Which kind of mixer and of MLP each layer has. Publishers say so in a dozen ways."""

import re
from enum import Enum, auto

from warmturn.cost.architecture.fields import Fields

EXPERT_COUNT = ("n_routed_experts", "num_experts", "num_local_experts", "moe_num_experts")


class MixerKind(Enum):
    FULL = auto()
    WINDOW = auto()
    RECURRENT = auto()
    CONVOLUTION = auto()


class MlpKind(Enum):
    DENSE = auto()
    EXPERTS = auto()


_MIXERS = {
    **dict.fromkeys(("full_attention", "attention", "global_attention", "*"), MixerKind.FULL),
    **dict.fromkeys(("sliding_attention", "chunked_attention", "window_attention"), MixerKind.WINDOW),
    **dict.fromkeys(("linear_attention", "mamba", "M"), MixerKind.RECURRENT),
    "conv": MixerKind.CONVOLUTION,
}
# Those of a model in which a layer is either a mixer or an MLP.
_LONE_MLPS = {"mlp": MlpKind.DENSE, "-": MlpKind.DENSE, "moe": MlpKind.EXPERTS, "E": MlpKind.EXPERTS}
# Other fields say how such a layer selects or compresses.
_SELECTIVE = ("sparse", "indexed", "compressed")
# Every fourth layer of Llama 4 sees the whole context, which its file may leave unsaid.
_GLOBAL_AFTER_CHUNKS = 4


def layer_names(fields: Fields) -> list[str]:
    """Empty where the layers are not listed."""
    named = fields.get("hybrid_override_pattern", "layers_block_type", "layer_types")
    return [str(name) for name in named] if isinstance(named, list | str) else []


def kinds_of(fields: Fields, names: list[str], layer: int) -> tuple[MixerKind | None, MlpKind | None]:
    if not names:
        return _unlisted_mixer(fields, layer), _mlp(fields, layer)
    if layer >= len(names):
        raise fields.error("`layer_types` must name every layer")
    if names[layer] in _LONE_MLPS:
        return None, _LONE_MLPS[names[layer]]
    has_lone_mlps = not _LONE_MLPS.keys().isdisjoint(names)
    mixer = _listed_mixer(fields, names[layer])
    if has_lone_mlps:
        return mixer, None
    return mixer, _mlp(fields, layer)


def _listed_mixer(fields: Fields, name: str) -> MixerKind:
    if any(word in name for word in _SELECTIVE):
        return MixerKind.FULL
    if name not in _MIXERS:
        raise fields.error(f"the cost model does not know a layer of the type {name[:40]!r}")
    return _MIXERS[name]


def _unlisted_mixer(fields: Fields, layer: int) -> MixerKind:
    if _is_recurrent(fields, layer):
        return MixerKind.RECURRENT
    return MixerKind.WINDOW if _is_windowed(fields, layer) else MixerKind.FULL


def _is_recurrent(fields: Fields, layer: int) -> bool:
    if (from_one := fields.within("linear_attn_config").listed("kda_layers")) is not None:
        return layer + 1 in from_one
    if (attending := fields.listed("attn_layer_indices")) is not None:
        return layer not in attending
    if period := fields.optional("attn_layer_period"):
        return layer % period != fields.optional("attn_layer_offset")
    if fields.get("full_attention_interval", "linear_num_value_heads"):
        return (layer + 1) % (fields.optional("full_attention_interval") or 4) > 0
    return bool(fields.of_layer(layer, "attn_type_list") == 0)


def _is_windowed(fields: Fields, layer: int) -> bool:
    if (listed := fields.of_layer(layer, "hybrid_layer_pattern")) is not None:
        return bool(listed)
    if isinstance(pattern := fields.get("sliding_window_pattern"), str) and pattern:
        return pattern[layer % len(pattern)] == "L"
    if period := fields.optional("sliding_window_pattern", "_sliding_window_pattern"):
        return (layer + 1) % period > 0
    if fields.get("attention_chunk_size"):
        has_rope = fields.of_layer(layer, "no_rope_layers")
        if has_rope is None:
            return (layer + 1) % _GLOBAL_AFTER_CHUNKS > 0
        return bool(has_rope)
    if fields.get("use_sliding_window") is not None:
        return bool(fields.get("use_sliding_window")) and layer >= fields.optional("max_window_layers")
    return bool(fields.get("sliding_window")) and not fields.get("compress_ratios")


def _mlp(fields: Fields, layer: int) -> MlpKind:
    has_experts = fields.optional(*EXPERT_COUNT) > 1 and _is_expert_layer(fields, layer)
    return MlpKind.EXPERTS if has_experts else MlpKind.DENSE


def _is_expert_layer(fields: Fields, layer: int) -> bool:
    if (listed := fields.of_layer(layer, "mlp_layer_types", "moe_layer_freq")) is not None:
        return listed not in ("dense", 0)
    if (numbers := fields.get("moe_layers", "moe_layers_enum")) is not None:
        # A list, or its numbers in one string.
        return str(layer) in re.findall(r"\d+", str(numbers))
    if period := fields.optional("expert_layer_period"):
        return layer % period == fields.optional("expert_layer_offset")
    first = fields.optional("first_k_dense_replace", "num_dense_layers", "moe_layer_start_index")
    step = fields.optional("decoder_sparse_step", "interleave_moe_layer_step") or 1
    return layer >= first and (layer + 1) % step == 0 and layer not in (fields.listed("mlp_only_layers") or ())
