"""Noticing a server that passes its health checks and yet produces no token."""

import asyncio
import logging
import time

from warmturn.gateway.worker_server import WorkerServer

log = logging.getLogger(__name__)

_LOOKS_PER_STALL = 8


async def watch_for_stalls(server: WorkerServer) -> None:
    """The wait is summed over turns, since clients that give up early would otherwise hide a stall for ever."""
    interval_s = server.least_stall_s / _LOOKS_PER_STALL
    progress = server.progress
    waited_s = 0.0
    while True:
        await asyncio.sleep(interval_s)
        if server.progress != progress:
            progress = server.progress
            waited_s = 0.0
        elif server.owes_a_token():
            waited_s += interval_s
        if waited_s <= server.longest_silence_s():
            continue
        waited_s = 0.0
        for worker in {leg.worker for leg in server.waiting_legs()}:
            if server.router.has_serving_peer(worker):
                log.warning("%s has stalled: it produces no token, and its peers do", worker)
                server.router.health.note_stall(worker, time.monotonic())
                server.give_up_waiting_legs()
