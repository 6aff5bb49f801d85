"""Dense MLPs and experts."""

from warmturn.cost.architecture.fields import Fields
from warmturn.cost.architecture.kinds import EXPERT_COUNT
from warmturn.cost.architecture.parts import Mlp

_PER_TOKEN = (
    "num_experts_per_tok",
    "num_experts_per_token",
    "experts_per_token",
    "top_k_experts",
    "moe_top_k",
    "moe_k",
)
_SHARED_WIDTH = (
    "shared_expert_intermediate_size",
    "moe_shared_expert_intermediate_size",
    "shared_intermediate_size",
    "share_expert_dim",
)
_UNGATED = ("relu", "relu2", "gelu_new", "gelu_fast", "xielu")


def dense_of(fields: Fields) -> Mlp:
    own_width = fields.optional("dense_intermediate_size", "intermediate_size_mlp")
    width = own_width or fields.count("intermediate_size", "ffn_hidden_size")
    if fields.get("block_auto_adjust_ff_dim"):
        width = 2 * width // 3
    return Mlp(common_parameters=_matrices(fields) * fields.count("hidden_size") * width)


def experts_of(fields: Fields) -> Mlp:
    hidden = fields.count("hidden_size")
    experts = fields.count(*EXPERT_COUNT)
    per_token = fields.count(*_PER_TOKEN)
    if per_token > experts:
        raise fields.error("`num_experts_per_tok` is more than there are experts")
    width = fields.count("moe_intermediate_size", "expert_intermediate_size", "intermediate_size")
    # Experts may work on a projection of the hidden state.
    latent = fields.optional("moe_latent_size", "routed_expert_hidden_size")
    router = hidden * experts
    projections = 2 * hidden * latent
    shared_experts = _matrices(fields) * hidden * _shared_width(fields, width)
    return Mlp(
        common_parameters=router + projections + shared_experts,
        experts=experts,
        experts_per_token=per_token,
        parameters_per_expert=_matrices(fields) * (latent or hidden) * width,
        input_width=latent or hidden,
    )


def _shared_width(fields: Fields, expert_width: int) -> int:
    if fields.get("enable_moe_block"):
        # The dense MLP runs beside the experts.
        return fields.count("intermediate_size")
    shared = fields.optional("n_shared_experts", "num_shared_experts")
    if not shared and fields.get("intermediate_size_mlp"):
        # Only Llama 4's file has that key, and it leaves its one shared expert unsaid.
        shared = 1
    return fields.optional(*_SHARED_WIDTH) or shared * expert_width


def _matrices(fields: Fields) -> int:
    return 2 if fields.get("mlp_hidden_act", "hidden_act") in _UNGATED else 3
