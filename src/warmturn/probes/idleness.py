"""Making sure that a worker serves us, and only us."""

import asyncio
import time

from warmturn.common.errors import UsageError, require
from warmturn.probes.engines.base import Inspector, Traffic

# Engines publish their counts a moment after they answer.
_SETTLE_S = 3.0
_POLL_S = 0.05
# A worker must count this share of what we sent. A connector may leave a prompt's last tokens to the other side.
_LEAST_COUNTED_SHARE = 0.9


class IdleCheck:
    """Sets the worker's own count of prompt tokens against ours, which also shows requests that came and went."""

    def __init__(self, inspector: Inspector, url: str) -> None:
        self._inspector = inspector
        self._url = url
        self._tokens_at_start = 0
        self._sent_tokens = 0
        self._answered_tokens = 0
        self._unanswered_requests = 0

    async def start(self) -> None:
        deadline_s = time.monotonic() + _SETTLE_S
        while (traffic := await self._inspector.traffic()).requests_in_flight:
            require(
                time.monotonic() < deadline_s,
                f"{self._url} is serving others ({traffic.requests_in_flight} requests in flight): "
                "take it out of its router, or measure an idle worker",
            )
            await asyncio.sleep(_POLL_S)
        self._tokens_at_start = traffic.prompt_tokens

    def note_sent(self, prompt_tokens: int) -> None:
        self._sent_tokens += self._inspector.counted_tokens(prompt_tokens)
        self._unanswered_requests += 1

    def note_answered(self, prompt_tokens: int) -> None:
        self._answered_tokens += self._inspector.counted_tokens(prompt_tokens)
        self._unanswered_requests -= 1

    async def verify(self) -> None:
        """Call it with nothing of ours in flight, before keeping what was measured since the last call."""
        deadline_s = time.monotonic() + _SETTLE_S
        while fault := self._fault(await self._inspector.traffic()):
            if time.monotonic() >= deadline_s:
                raise UsageError(f"{self._url} {fault}")
            await asyncio.sleep(_POLL_S)

    def _fault(self, traffic: Traffic) -> str | None:
        counted_tokens = traffic.prompt_tokens - self._tokens_at_start
        if counted_tokens > self._sent_tokens or traffic.requests_in_flight > self._unanswered_requests:
            return "was serving others during the measurement: take it out of its router, or measure an idle worker"
        if counted_tokens < _LEAST_COUNTED_SHARE * self._answered_tokens:
            return (
                f"counted {max(counted_tokens, 0)} of the {self._answered_tokens} prompt tokens that it was sent, "
                "so it has restarted or stands for several workers: name one worker's own address"
            )
        return None
