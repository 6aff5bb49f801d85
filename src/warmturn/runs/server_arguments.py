"""What a simulation takes from a worker's extra arguments, in each engine's spelling."""

import re
from dataclasses import dataclass, field
from itertools import pairwise
from typing import Any, get_args

from warmturn.common.errors import require
from warmturn.wire.kv import PrefillOrder

_ENGINES = ("builtin", "vllm", "sglang")
# For each of those engines in turn.
_SPELLINGS = {
    "max_step_tokens": ("--max-step-tokens", "--max-num-batched-tokens", "--chunked-prefill-size"),
    "max_running_requests": ("--max-running-requests", "--max-num-seqs", "--max-running-requests"),
    "context_tokens": (None, "--max-model-len", "--context-length"),
    "max_cache_tokens": ("--max-cache-tokens", None, "--max-total-tokens"),
    "prefill_order": ("--prefill-order", None, None),
    "quantization": (None, "--quantization", "--quantization"),
}
_CHOICES = {"prefill_order": get_args(PrefillOrder), "quantization": ("fp8",)}
_UNMODELLED = {
    "expert parallelism": ("--enable-expert-parallel", "-ep", "--ep", "--expert-parallel", "--moe-a2a", "--enable-ep"),
    "speculative decoding": ("--speculative", "--num-speculative", "-sc"),
    "pipeline parallelism": ("--pipeline-parallel", "--pp-size", "-pp"),
    "data parallelism within a server": ("--data-parallel", "--dp", "-dp", "--enable-dp"),
    "context parallelism": ("--decode-context-parallel", "--prefill-context-parallel", "-dcp", "-pcp"),
    "a TP size other than the fleet's": ("--tensor-parallel", "--tp", "-tp"),
}
_MULTIPLES = {"": 1, "k": 10**3, "K": 2**10, "m": 10**6, "M": 2**20}
_NO_LIMIT = 2**30


@dataclass(frozen=True, kw_only=True)
class ServerArguments:
    max_step_tokens: int | None = None
    max_running_requests: int | None = None
    context_tokens: int | None = None
    max_cache_tokens: int | None = None
    prefill_order: PrefillOrder = "arrival"
    quantization: str | None = None
    # The flags that no simulated figure depends on.
    passed_over: list[str] = field(default_factory=list)


def read_server_arguments(words: list[str], engine: str) -> ServerArguments:
    column = _ENGINES.index("builtin" if engine == "timed" else engine)
    own = {spellings[column]: name for name, spellings in _SPELLINGS.items()}
    told: dict[str, Any] = {"passed_over": []}
    for word, following in pairwise([*words, ""]):
        if not re.match(r"--?[a-z]", word):
            continue
        flag, has_value, value = word.partition("=")
        flag, value = "--quantization" if flag == "-q" else flag.replace("_", "-"), value if has_value else following
        for feature, starts in _UNMODELLED.items():
            is_off = value == "1" and "speculative" not in flag
            require(
                is_off or not flag.startswith(starts), f"the cost model does not know {feature}, which {flag} turns on"
            )
        if flag in own:
            told[own[flag]] = _value(own[flag], flag, value)
        else:
            is_foreign = any(flag in spellings for spellings in _SPELLINGS.values())
            require(not is_foreign, f"--extra-server-args: {flag} is another engine's flag, and not one of {engine}'s")
            told["passed_over"].append(flag)
    return ServerArguments(**told)


def _value(name: str, flag: str, text: str) -> str | int | None:
    if choices := _CHOICES.get(name):
        require(text in choices, f"the cost model knows {flag} {' and '.join(choices)}, not {text!r}")
        return text
    if text in ("-1", "auto"):
        return _NO_LIMIT if name == "max_step_tokens" else None
    found = re.fullmatch(r"([1-9]\d{0,11})([kKmM]?)", text)
    require(found is not None, f"--extra-server-args: {flag} takes a count above 0, not {text!r}")
    assert found is not None
    return int(found[1]) * _MULTIPLES[found[2]]
