"""Layers that keep a state of a fixed size: linear attention, state spaces and short convolutions."""

from warmturn.cost.architecture.fields import Fields
from warmturn.cost.architecture.parts import Mixer

_DEFAULT_KERNEL_SIZE = 4


def recurrent_of(fields: Fields) -> Mixer:
    if fields.get("ssm_state_size", "mamba_d_state"):
        return _state_space(fields)
    if fields.get("linear_num_value_heads"):
        key_width = fields.count("linear_num_key_heads") * fields.count("linear_key_head_dim")
        heads = fields.count("linear_num_value_heads")
        value_width = heads * fields.count("linear_value_head_dim")
        return _linear(fields, heads, fields.count("linear_key_head_dim"), key_width, value_width)
    own = fields.within("linear_attn_config")
    heads = own.optional("num_heads") or fields.count("linear_num_heads", "num_attention_heads")
    head_dim = own.optional("head_dim") or fields.count("linear_head_dim", "head_dim")
    return _linear(fields.overlaid(own), heads, head_dim, heads * head_dim, heads * head_dim)


def convolution_of(fields: Fields) -> Mixer:
    hidden = fields.count("hidden_size")
    rows = (fields.optional("conv_L_cache") or _DEFAULT_KERNEL_SIZE) - 1
    return Mixer(parameters=4 * hidden**2, heads=fields.count("num_attention_heads"), conv_state_elements=rows * hidden)


def _linear(fields: Fields, heads: int, key_dim: int, key_width: int, value_width: int) -> Mixer:
    hidden = fields.count("hidden_size")
    # Queries, keys and values each go through a short convolution.
    convolved = 2 * key_width + value_width
    # Kimi's gate is of low rank unless its file says otherwise.
    is_low_rank = fields.get("kda_layers", "linear_num_heads") and not fields.get("use_full_rank_gate")
    gate = key_dim * (hidden + value_width) if is_low_rank else hidden * value_width
    kernel_size = fields.optional("linear_conv_kernel_dim", "short_conv_kernel_size") or _DEFAULT_KERNEL_SIZE
    return Mixer(
        parameters=hidden * (convolved + value_width + 2 * heads) + gate,
        heads=heads,
        state_matrix_elements=key_dim * value_width,
        conv_state_elements=(kernel_size - 1) * convolved,
    )


def _state_space(fields: Fields) -> Mixer:
    hidden = fields.count("hidden_size")
    state_size = fields.count("ssm_state_size", "mamba_d_state")
    heads = fields.optional("mamba_num_heads", "mamba_n_heads")
    head_dim = 0 if fields.get("mamba_d_head") == "auto" else fields.optional("mamba_head_dim", "mamba_d_head")
    width = heads * head_dim or hidden * fields.count("expand", "mamba_expand")
    convolved = width + 2 * state_size * (fields.optional("n_groups", "mamba_n_groups", "mamba_num_groups") or 1)
    kernel_size = fields.optional("conv_kernel", "mamba_d_conv") or _DEFAULT_KERNEL_SIZE
    return Mixer(
        parameters=hidden * (convolved + 2 * width + heads),
        heads=heads or width,
        state_matrix_elements=width * state_size,
        conv_state_elements=(kernel_size - 1) * convolved,
    )
