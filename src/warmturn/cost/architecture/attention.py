"""Attention layers: over keys and values, a latent or compressed entries, and with an index or without."""

from dataclasses import replace

from warmturn.cost.architecture.fields import Fields
from warmturn.cost.architecture.parts import Lookup, Mixer

# Entries of more tokens than this are few enough to be read without an index.
_MOST_INDEXED_TOKENS = 4


def attention_of(fields: Fields, layer: int, name: str, is_windowed: bool) -> Mixer:
    fields = _as_windowed(fields) if is_windowed else _as_global(fields)
    if fields.get("compress_ratios", "compress_rates"):
        return _compressed(fields, layer, name)
    mixer = _latent(fields) if fields.get("kv_lora_rank") else _grouped(fields, is_windowed)
    (lookup,) = mixer.lookups
    if is_windowed:
        window = fields.count("sliding_window", "sliding_window_size", "attention_chunk_size")
        lookup = replace(lookup, most_entries=window, keeps="window")
    if layer >= fields.optional("num_hidden_layers") - fields.optional("num_kv_shared_layers") > 0:
        lookup = replace(lookup, keeps="none")
    mixer = replace(mixer, lookups=(lookup,))
    return mixer if is_windowed else _with_index(mixer, fields, layer)


def _as_windowed(fields: Fields) -> Fields:
    return fields.overlaid(fields.within("attention_other_setting")).preferring(
        num_attention_heads=("swa_num_attention_heads", "num_sliding_attention_heads"),
        num_key_value_heads=("swa_num_key_value_heads",),
        head_dim=("swa_head_dim",),
        v_head_dim=("swa_v_head_dim",),
    )


def _as_global(fields: Fields) -> Fields:
    return fields.preferring(num_key_value_heads=("num_global_key_value_heads",), head_dim=("global_head_dim",))


def _grouped(fields: Fields, is_windowed: bool) -> Mixer:
    hidden, heads = fields.count("hidden_size"), fields.count("num_attention_heads")
    kv_heads = fields.optional("num_key_value_heads", "num_attention_groups", "multi_query_group_num") or heads
    if heads % kv_heads:
        raise fields.error("`num_attention_heads` must be a multiple of `num_key_value_heads`")
    key_width = fields.optional("head_dim", "attention_head_dim", "kv_channels") or max(1, hidden // heads)
    value_width = fields.optional("v_head_dim") or key_width
    has_own_values = is_windowed or not fields.get("attention_k_eq_v")
    queries_and_output = heads * (key_width + value_width * (1 + _has_output_gate(fields)))
    flops = 2 * heads * (key_width + value_width)
    lookup = Lookup(
        elements=kv_heads * (key_width + value_width), kv_heads=kv_heads, prefill_flops=flops, decode_flops=flops
    )
    parameters = hidden * (queries_and_output + kv_heads * (key_width + value_width * has_own_values))
    return Mixer(parameters=parameters, heads=heads, lookups=(lookup,))


def _latent(fields: Fields) -> Mixer:
    hidden, heads, rank = map(fields.count, ("hidden_size", "num_attention_heads", "kv_lora_rank"))
    plain, rotated = fields.count("qk_nope_head_dim"), fields.optional("qk_rope_head_dim")
    value_width = fields.count("v_head_dim")
    expansion = rank * heads * (plain + value_width)
    output = heads * value_width * hidden * (1 + bool(fields.get("mla_use_output_gate")))
    parameters = _query_parameters(fields, heads * (plain + rotated)) + hidden * (rank + rotated) + expansion + output
    lookup = Lookup(
        elements=rank + rotated,
        prefill_flops=2 * heads * (plain + rotated + value_width),
        # A decode works on the latent itself.
        decode_flops=2 * heads * (2 * rank + rotated),
    )
    return Mixer(parameters=parameters, heads=heads, lookups=(lookup,), is_latent=True)


def _compressed(fields: Fields, layer: int, name: str) -> Mixer:
    """A short window of tokens, beside entries that each stand for several. One vector is both key and value."""
    hidden, heads, width = map(fields.count, ("hidden_size", "num_attention_heads", "head_dim"))
    output = fields.count("o_lora_rank") * (heads * width + fields.count("o_groups") * hidden)
    parameters = _query_parameters(fields, heads * width) + hidden * width + output
    entry = Lookup(elements=width, prefill_flops=4 * heads * width, decode_flops=4 * heads * width)
    window = replace(entry, most_entries=fields.count("sliding_window"), keeps="window")
    mixer = Mixer(parameters=parameters, heads=heads, lookups=(window,), is_latent=True)
    ratio = fields.of_layer(layer, "compress_ratios") or fields.within("compress_rates").optional(name)
    if not isinstance(ratio, int) or ratio < 0:
        raise fields.error("`compress_ratios` must be whole numbers")
    if not ratio:
        return mixer
    entries = replace(entry, entry_tokens=ratio)
    sources = fields.listed("kv_source_layer_ids")
    if sources is None or layer in sources:
        # Short entries overlap their neighbours.
        parameters += 2 * hidden * width * (2 if ratio == _MOST_INDEXED_TOKENS else 1)
    else:
        entries = replace(entries, keeps="none")
    mixer = replace(mixer, parameters=parameters, lookups=(entries, window))
    return _with_index(mixer, fields, layer) if ratio <= _MOST_INDEXED_TOKENS else mixer


def _with_index(mixer: Mixer, fields: Fields, layer: int) -> Mixer:
    """An index scores every entry cheaply, and attention then reads only the best."""
    fields = fields.overlaid(fields.within("sparse_attention_config"))
    blocks = fields.optional("index_topk_blocks", "sparse_topk_blocks")
    selected = fields.optional("index_topk", "indexer_budget") or blocks * fields.optional(
        "index_block_size", "sparse_block_size"
    )
    if not selected or fields.of_layer(layer, "sparse_attention_freq") == 0:
        return mixer
    first, *others = mixer.lookups
    lookups = [replace(first, most_entries=selected, prefill_flops=first.decode_flops), *others]
    sources = fields.listed("index_source_layer_ids")
    if fields.of_layer(layer, "indexer_types") == "shared" or (sources is not None and layer not in sources):
        return replace(mixer, lookups=tuple(lookups))
    heads = fields.count("index_n_heads", "indexer_n_heads", "sparse_num_index_heads")
    hidden, width = fields.count("hidden_size"), fields.count("index_head_dim", "indexer_head_dim", "sparse_index_dim")
    index = Lookup(
        elements=width,
        prefill_flops=2 * heads * width,
        decode_flops=2 * heads * width,
        entry_tokens=fields.optional("index_kpool", "indexer_compress_ratio") or first.entry_tokens,
        keeps=first.keeps,
        is_index=True,
    )
    parameters = (fields.optional("q_lora_rank") or hidden) * heads * width + hidden * (width + heads)
    return replace(mixer, parameters=mixer.parameters + parameters, lookups=(*lookups, index))


def _query_parameters(fields: Fields, width: int) -> int:
    hidden, rank = fields.count("hidden_size"), fields.optional("q_lora_rank")
    return rank * (hidden + width) if rank else hidden * width


def _has_output_gate(fields: Fields) -> bool:
    """Beside gated delta layers it has one, unless the file says otherwise."""
    return bool(fields.get("attn_output_gate", "attention_output_gate", "linear_num_value_heads"))
