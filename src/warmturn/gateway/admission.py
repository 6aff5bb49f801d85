"""Asking a turn's worker how it stands before the turn is sent: for worker admission, and for backpressure."""

import asyncio
import logging

import aiohttp

from warmturn.common.errors import UsageError
from warmturn.gateway.dialects.base import Upstream
from warmturn.gateway.introduction import fetcher
from warmturn.routing.model import Route
from warmturn.wire.kv import Admission

log = logging.getLogger(__name__)

_TIMEOUT_S = 1.0


async def ask_for_admission(
    worker: Upstream, route: Route, http: aiohttp.ClientSession, longest_pause_s: float
) -> tuple[Admission | None, float]:
    """Waits as the worker recommends. Returns its last answer, or None if it gave none, and the seconds waited."""
    fetch, paused_s = fetcher(worker.url, http, _TIMEOUT_S), 0.0
    while True:
        try:
            answer = await worker.dialect.admission(worker, route, fetch)
        except UsageError as error:
            log.debug("%s gave no admission answer: %s", worker.spec.name, type(error).__name__)
            return None, paused_s
        pause_s = min(answer.recommended_pause_ms / 1000, longest_pause_s - paused_s) if answer else 0.0
        if pause_s < 0.001:
            return answer, paused_s
        await asyncio.sleep(pause_s)
        paused_s += pause_s
