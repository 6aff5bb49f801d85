"""From a worker's flags to how its engine spreads and runs the model."""

from warmturn.common.errors import require
from warmturn.cost.dtypes import DataTypes
from warmturn.cost.estimate import ServerConfig
from warmturn.modelling.server_arguments import ServerArguments

_MAX_DRAFT_TOKENS = 16
_MAX_DP_SIZE = 256
_DEFAULT_DRAFT_TOKENS = {"vllm": 1, "sglang": 3}
# Each drafts token by token, with a head of about one layer.
_DRAFT_METHODS = ("mtp", "eagle", "eagle3", "nextn")


def server_of(engine: str, arguments: ServerArguments, types: DataTypes, tp_size: int) -> ServerConfig:
    """`tp_size` is the engine's own flag, which in SGLang counts the GPUs of all data-parallel ranks."""
    data_parallelism = arguments.data_parallelism
    dp_size = data_parallelism.rank_count
    require(
        dp_size <= _MAX_DP_SIZE,
        f"--extra-server-args: a simulated server has at most {_MAX_DP_SIZE} data-parallel ranks: give fewer",
    )
    if engine == "sglang":
        require(
            data_parallelism.tp_group_count == 1,
            "without --enable-dp-attention, SGLang's --dp-size makes replicas: give so many more workers instead",
        )
        for flag, size in (("--attn-dp-size or --dp-size", dp_size), ("--ep-size", arguments.ep_size)):
            require(
                tp_size % size == 0,
                f"SGLang's {flag} {size} does not divide a TP size of {tp_size}: give one that does",
            )
        tp_size //= dp_size
    return ServerConfig(
        engine=engine,
        types=types,
        tp_size=tp_size,
        dp_size=dp_size,
        has_expert_parallel=arguments.has_expert_parallel or arguments.ep_size > 1,
        draft_tokens=_draft_tokens(engine, arguments),
    )


def ranks_counted_apart(engine: str, dp_size: int) -> int:
    """vLLM's limits on a step and its tiers' sizes are for each data-parallel rank, and SGLang's for all together."""
    return dp_size if engine == "vllm" else 1


def _draft_tokens(engine: str, arguments: ServerArguments) -> int:
    if arguments.draft_method is None:
        require(
            not (arguments.draft_tokens or arguments.verified_tokens),
            "--extra-server-args: a number of draft tokens needs its method of drafting",
        )
        return 0
    require(
        arguments.draft_method.lower().rpartition("_")[2] in _DRAFT_METHODS,
        f"--extra-server-args: the cost model knows speculation by {', '.join(_DRAFT_METHODS)}, "
        f"and not by {arguments.draft_method[:40]!r}: give one of those, or leave it out",
    )
    tokens = arguments.draft_tokens or _DEFAULT_DRAFT_TOKENS[engine]
    if arguments.verified_tokens:
        tokens = arguments.verified_tokens - 1
        require(
            tokens > 0 and arguments.draft_tokens in (None, tokens),
            "--speculative-num-draft-tokens must be one more than --speculative-num-steps",
        )
    require(
        tokens <= _MAX_DRAFT_TOKENS,
        f"--extra-server-args: the cost model knows up to {_MAX_DRAFT_TOKENS} draft tokens, not {tokens}: give fewer",
    )
    return tokens
