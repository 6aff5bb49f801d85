"""Reading the flags that a user gives to vLLM or SGLang. Launchers, simulations and the planner all read them here."""

import re
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from itertools import pairwise

from warmturn.common.errors import require

# In each tuple, the first spelling is the one that we write.
VLLM_DP_SIZE = ("--data-parallel-size", "-dp")
SGLANG_DP_SIZE = ("--dp-size", "--data-parallel-size", "--data-parallel", "--dp")
SGLANG_ATTENTION_DP_SIZE = (
    "--attn-dp-size",
    "--attn-dp",
    "--attention-data-parallel-size",
    "--attention-data-parallel",
)
SGLANG_DP_ATTENTION = "--enable-dp-attention"

_FLAG = re.compile(r"--?[A-Za-z]")


@dataclass(frozen=True, kw_only=True)
class DataParallelism:
    size: int = 1
    # SGLang has two ways to split attention alone, among the GPUs of its TP size: this size, or `size` with the switch.
    attention_size: int = 1
    has_dp_attention: bool = False

    @property
    def rank_count(self) -> int:
        """Each has a KV cache, and ports, of its own."""
        return self.size * self.attention_size

    @property
    def tp_group_count(self) -> int:
        """How many times the server takes the GPUs of its TP size."""
        return 1 if self.has_dp_attention else self.size


def data_parallelism_in(words: Sequence[str]) -> DataParallelism:
    return DataParallelism(
        size=_size(words, *VLLM_DP_SIZE, *SGLANG_DP_SIZE),
        attention_size=_size(words, *SGLANG_ATTENTION_DP_SIZE),
        has_dp_attention=last_value(words, SGLANG_DP_ATTENTION) is not None,
    )


def flags_in(words: Sequence[str]) -> Iterator[tuple[str, str]]:
    """Each flag with its value. We do not know which are switches, so those get whatever comes next."""
    for word, following in pairwise([*words, ""]):
        if _FLAG.match(word):
            flag, equals, value = word.partition("=")
            # vLLM takes underscores too.
            yield flag.replace("_", "-"), value if equals else following


def last_value(words: Sequence[str], *spellings: str) -> str | None:
    """Of a flag that is given twice, an engine takes the last."""
    values = [value for flag, value in flags_in(words) if flag in spellings]
    return values[-1] if values else None


def _size(words: Sequence[str], *spellings: str) -> int:
    size = 1
    for flag, value in flags_in(words):
        if flag in spellings:
            is_size = re.fullmatch(r"[1-9][0-9]{0,2}", value) is not None
            require(is_size, f"{flag} takes a count above 0 and below 1000, not {value[:40]!r}")
            size = int(value)
    return size
