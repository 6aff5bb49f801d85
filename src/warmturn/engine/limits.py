"""What bounds one worker."""

from dataclasses import dataclass, replace

from warmturn.wire.kv import PrefillOrder

# The states that one request can have at once: the checkpoint that it starts from, the one that it advances, and
# one from each place that it fetches from.
STATES_PER_REQUEST = 4


@dataclass(frozen=True)
class EngineLimits:
    page_count: int
    block_tokens: int
    max_step_tokens: int
    max_running_requests: int
    # The pages of one recurrent state. Only hybrid models have any.
    state_pages: int = 0
    host_page_count: int = 0
    # Only a simulation has a disk tier here, which stands for vLLM's disk connector.
    disk_page_count: int = 0
    prefill_order: PrefillOrder = "arrival"
    # SGLang stops its decodes while it has a prompt to compute.
    mixes_prefills_with_decodes: bool = True
    # The most that one request gets of a step, where data-parallel ranks each have a share of the step's tokens.
    max_chunk_tokens: int | None = None
    # A branch that its session has left goes before other blocks. vLLM and SGLang go by age alone.
    evicts_left_branches_first: bool = True

    @property
    def capacity_tokens(self) -> int:
        """The length of the longest request that fits."""
        return (self.page_count - STATES_PER_REQUEST * self.state_pages) * self.block_tokens

    @property
    def max_admitted_requests(self) -> int:
        """A step's budget bounds them too, since every decode has a token in each step."""
        return min(self.max_running_requests, self.max_step_tokens)

    def capped_at(self, tokens: int | None) -> "EngineLimits":
        if tokens is None:
            return self
        most_pages = STATES_PER_REQUEST * self.state_pages + max(1, tokens // self.block_tokens)
        return replace(self, page_count=min(self.page_count, most_pages))
