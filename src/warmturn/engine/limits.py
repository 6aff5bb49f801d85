"""What bounds one worker."""

from dataclasses import dataclass

from warmturn.engine.holds import HOLD_S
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
    hold_s: float = HOLD_S
    # Of one recurrent state. Only hybrid models have any.
    state_pages: int = 0
    host_page_count: int = 0
    prefill_order: PrefillOrder = "arrival"

    @property
    def capacity_tokens(self) -> int:
        """Of the longest request."""
        return (self.page_count - STATES_PER_REQUEST * self.state_pages) * self.block_tokens
