"""How many pages a worker has."""

import logging

from warmturn.common.errors import require
from warmturn.common.units import format_bytes
from warmturn.engine.limits import STATES_PER_REQUEST, EngineLimits
from warmturn.worker.page_layout import PageLayout
from warmturn.worker.settings import ModelSettings, WorkerSettings

log = logging.getLogger(__name__)


def engine_limits(
    layout: PageLayout, model: ModelSettings, settings: WorkerSettings, spare_bytes: int, step_tokens: int
) -> EngineLimits:
    """`spare_bytes` and `step_tokens` are the device's defaults."""
    cache_bytes = model.cache_bytes(spare_bytes)
    state_pages = STATES_PER_REQUEST * layout.state_pages
    least_bytes = (state_pages + 1) * layout.page_bytes
    least = (
        f"one request, which takes {format_bytes(least_bytes)}"
        if state_pages
        else f"one page of {format_bytes(least_bytes)}"
    )
    require(
        cache_bytes >= least_bytes,
        f"a KV cache of {format_bytes(max(cache_bytes, 0))} cannot hold {least}: "
        "raise --kv-cache-bytes, or free some memory",
    )
    page_count = cache_bytes // layout.page_bytes
    host_page_count = model.host_bytes // layout.page_bytes
    require(host_page_count > 0 or not model.host_bytes, f"--host-cache-bytes cannot hold {least}: raise it")
    limits = EngineLimits(
        page_count=page_count,
        block_tokens=layout.block_tokens,
        max_step_tokens=settings.max_step_tokens or step_tokens,
        max_running_requests=settings.max_running_requests,
        state_pages=layout.state_pages,
        host_page_count=host_page_count,
        prefill_order=settings.prefill_order,
    ).capped_at(settings.max_cache_tokens)
    if 0 < host_page_count <= limits.page_count:
        size = format_bytes(limits.page_count * layout.page_bytes)
        log.warning("the host tier holds a copy of the KV cache of %s, so it gains little until it is larger", size)
    return limits
