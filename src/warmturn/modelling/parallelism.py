"""From a worker's flags to how its engine spreads and runs the model."""

from warmturn.common.errors import require
from warmturn.cost.dtypes import DataTypes
from warmturn.cost.estimate import ServerConfig
from warmturn.modelling.server_arguments import ServerArguments

_MAX_DRAFT_TOKENS = 16
_MAX_DP_SIZE = 256
_USUAL_DRAFT_TOKENS = {"vllm": 1, "sglang": 3}
# Each drafts token by token, with a head of about one layer.
_DRAFT_METHODS = ("mtp", "eagle", "eagle3", "nextn")


def server_of(engine: str, told: ServerArguments, types: DataTypes, tp_size: int) -> ServerConfig:
    """`tp_size` is the engine's own flag, which in SGLang counts the GPUs of all data-parallel ranks."""
    dp_size = told.dp_size * told.attention_dp_size
    require(dp_size <= _MAX_DP_SIZE, f"a simulated server has at most {_MAX_DP_SIZE} data-parallel ranks")
    if engine == "sglang":
        require(
            told.dp_size == 1 or told.has_dp_attention,
            "without --enable-dp-attention, SGLang's --dp-size makes replicas: give so many more workers instead",
        )
        for flag, size in (("--attn-dp-size or --dp-size", dp_size), ("--ep-size", told.ep_size)):
            require(tp_size % size == 0, f"SGLang's {flag} {size} does not divide a TP size of {tp_size}")
        tp_size //= dp_size
    return ServerConfig(
        engine=engine,
        types=types,
        tp_size=tp_size,
        dp_size=dp_size,
        has_expert_parallel=told.has_expert_parallel or told.ep_size > 1,
        draft_tokens=_draft_tokens(engine, told),
    )


def ranks_counted_apart(engine: str, dp_size: int) -> int:
    """vLLM's limits on a step and its tiers' sizes are for each data-parallel rank, and SGLang's for all together."""
    return dp_size if engine == "vllm" else 1


def _draft_tokens(engine: str, told: ServerArguments) -> int:
    if told.draft_method is None:
        require(
            not (told.draft_tokens or told.verified_tokens), "a number of draft tokens needs its method of drafting"
        )
        return 0
    require(
        told.draft_method.lower().rpartition("_")[2] in _DRAFT_METHODS,
        f"the cost model knows speculation by {', '.join(_DRAFT_METHODS)}, and not by {told.draft_method[:40]!r}",
    )
    by_verified = told.verified_tokens and told.verified_tokens - 1
    tokens = told.draft_tokens or by_verified or _USUAL_DRAFT_TOKENS[engine]
    require(
        by_verified in (None, tokens), "--speculative-num-draft-tokens must be one more than --speculative-num-steps"
    )
    require(tokens <= _MAX_DRAFT_TOKENS, f"the cost model knows up to {_MAX_DRAFT_TOKENS} draft tokens, not {tokens}")
    return tokens
