"""Attention layers: over keys and values, a latent or compressed entries, and with an index or without."""

from dataclasses import replace

from warmturn.cost.architecture.fields import Fields
from warmturn.cost.architecture.parts import CacheRead, Mixer

# Entries of more tokens than this are few enough to be read without an index.
_MOST_INDEXED_TOKENS = 4


def attention_of(fields: Fields, layer: int, name: str, is_windowed: bool) -> Mixer:
    fields = _as_windowed(fields) if is_windowed else _as_global(fields)
    if fields.get("compress_ratios", "compress_rates"):
        return _compressed(fields, layer, name)
    mixer = _latent(fields) if fields.get("kv_lora_rank") else _grouped(fields, is_windowed)
    (read,) = mixer.cache_reads
    if is_windowed:
        window = fields.count("sliding_window", "sliding_window_size", "attention_chunk_size")
        read = replace(read, max_entries=window, keeps="window")
    layers_with_own_kv = fields.optional("num_hidden_layers") - fields.optional("num_kv_shared_layers")
    if 0 < layers_with_own_kv <= layer:
        read = replace(read, keeps="none")
    mixer = replace(mixer, cache_reads=(read,))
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
    """Multi-head or grouped-query attention."""
    hidden = fields.count("hidden_size")
    heads = fields.count("num_attention_heads")
    kv_heads = fields.optional("num_key_value_heads", "num_attention_groups", "multi_query_group_num") or heads
    if heads % kv_heads:
        raise fields.error("`num_attention_heads` must be a multiple of `num_key_value_heads`")
    key_width = fields.optional("head_dim", "attention_head_dim", "kv_channels") or max(1, hidden // heads)
    value_width = fields.optional("v_head_dim") or key_width
    flops = 2 * heads * (key_width + value_width)
    read = CacheRead(
        elements=kv_heads * (key_width + value_width), kv_heads=kv_heads, prefill_flops=flops, decode_flops=flops
    )
    # The widths of the projections from and to the hidden state: queries, keys and output, then values and a gate.
    projected = heads * key_width + kv_heads * key_width + heads * value_width
    if is_windowed or not fields.get("attention_k_eq_v"):
        projected += kv_heads * value_width
    if _has_output_gate(fields):
        projected += heads * value_width
    return Mixer(parameters=hidden * projected, heads=heads, cache_reads=(read,))


def _latent(fields: Fields) -> Mixer:
    """MLA: all heads' keys and values are expanded from one cached vector."""
    hidden = fields.count("hidden_size")
    heads = fields.count("num_attention_heads")
    rank = fields.count("kv_lora_rank")
    nope_dim = fields.count("qk_nope_head_dim")
    rope_dim = fields.optional("qk_rope_head_dim")
    value_width = fields.count("v_head_dim")
    expansion = rank * heads * (nope_dim + value_width)
    output = heads * value_width * hidden
    gate = output if fields.get("mla_use_output_gate") else 0
    compression = hidden * (rank + rope_dim)
    parameters = _query_parameters(fields, heads * (nope_dim + rope_dim)) + compression + expansion + output + gate
    read = CacheRead(
        elements=rank + rope_dim,
        prefill_flops=2 * heads * (nope_dim + rope_dim + value_width),
        # A decode works on the latent itself.
        decode_flops=2 * heads * (2 * rank + rope_dim),
    )
    return Mixer(parameters=parameters, heads=heads, cache_reads=(read,), is_latent=True)


def _compressed(fields: Fields, layer: int, name: str) -> Mixer:
    """A short window of tokens, beside entries that each stand for several. One vector is both key and value."""
    hidden = fields.count("hidden_size")
    heads = fields.count("num_attention_heads")
    width = fields.count("head_dim")
    output = fields.count("o_lora_rank") * (heads * width + fields.count("o_groups") * hidden)
    parameters = _query_parameters(fields, heads * width) + hidden * width + output
    entry = CacheRead(elements=width, prefill_flops=4 * heads * width, decode_flops=4 * heads * width)
    window = replace(entry, max_entries=fields.count("sliding_window"), keeps="window")
    mixer = Mixer(parameters=parameters, heads=heads, cache_reads=(window,), is_latent=True)
    ratio = fields.of_layer(layer, "compress_ratios") or fields.within("compress_rates").optional(name)
    if not isinstance(ratio, int) or ratio < 0:
        raise fields.error("`compress_ratios` must be whole numbers")
    if not ratio:
        return mixer
    entries = replace(entry, tokens_per_entry=ratio)
    sources = fields.listed("kv_source_layer_ids")
    if sources is None or layer in sources:
        # Short entries overlap their neighbours.
        parameters += 2 * hidden * width * (2 if ratio == _MOST_INDEXED_TOKENS else 1)
    else:
        entries = replace(entries, keeps="none")
    mixer = replace(mixer, parameters=parameters, cache_reads=(entries, window))
    return _with_index(mixer, fields, layer) if ratio <= _MOST_INDEXED_TOKENS else mixer


def _with_index(mixer: Mixer, fields: Fields, layer: int) -> Mixer:
    """An index scores every entry cheaply, and attention then reads only the best."""
    fields = fields.overlaid(fields.within("sparse_attention_config"))
    selected = _selected_entries(fields)
    if not selected or fields.of_layer(layer, "sparse_attention_freq") == 0:
        return mixer
    first, *others = mixer.cache_reads
    cache_reads = [replace(first, max_entries=selected, prefill_flops=first.decode_flops), *others]
    sources = fields.listed("index_source_layer_ids")
    if fields.of_layer(layer, "indexer_types") == "shared" or (sources is not None and layer not in sources):
        return replace(mixer, cache_reads=tuple(cache_reads))
    heads = fields.count("index_n_heads", "indexer_n_heads", "sparse_num_index_heads")
    hidden = fields.count("hidden_size")
    width = fields.count("index_head_dim", "indexer_head_dim", "sparse_index_dim")
    index = CacheRead(
        elements=width,
        prefill_flops=2 * heads * width,
        decode_flops=2 * heads * width,
        tokens_per_entry=fields.optional("index_kpool", "indexer_compress_ratio") or first.tokens_per_entry,
        keeps=first.keeps,
        is_index=True,
    )
    parameters = (fields.optional("q_lora_rank") or hidden) * heads * width + hidden * (width + heads)
    return replace(mixer, parameters=mixer.parameters + parameters, cache_reads=(*cache_reads, index))


def _selected_entries(fields: Fields) -> int:
    """0 where there is no index."""
    blocks = fields.optional("index_topk_blocks", "sparse_topk_blocks")
    if entries := fields.optional("index_topk", "indexer_budget"):
        return entries
    return blocks * fields.optional("index_block_size", "sparse_block_size")


def _query_parameters(fields: Fields, width: int) -> int:
    hidden = fields.count("hidden_size")
    rank = fields.optional("q_lora_rank")
    return rank * (hidden + width) if rank else hidden * width


def _has_output_gate(fields: Fields) -> bool:
    """Attention beside gated delta layers has one, unless the file says otherwise."""
    return bool(fields.get("attn_output_gate", "attention_output_gate", "linear_num_value_heads"))
