"""Prompts for the cores, which see no tokens: each letter is one block."""

import zlib
from operator import attrgetter

import numpy as np

from warmturn.engine.limits import EngineLimits
from warmturn.engine.request import Request
from warmturn.engine.scheduler import Scheduler
from warmturn.routing.config import Mechanism
from warmturn.routing.model import Outcome, Prompt, Role, WorkerSpec
from warmturn.routing.router import Router
from warmturn.routing.settings import RoutingSettings
from warmturn.routing.workers import Needs
from warmturn.wire.apis import Usage

BLOCK = 4


def chain(blocks):
    return np.array([zlib.crc32(blocks[: end + 1].encode()) for end in range(len(blocks))], np.int64)


def new_scheduler(pages=64, max_step_tokens=64, max_running_requests=8, **limits):
    return Scheduler(EngineLimits(pages, BLOCK, max_step_tokens, max_running_requests, **limits))


def new_request(blocks, output=1, **options):
    """Full blocks and one token more. The answer's blocks are all "!"."""
    return Request(chain(blocks + "!" * (output // BLOCK)), len(blocks) * BLOCK + 1, output, **options)


def drain(scheduler):
    """Run everything to its end, and return the requests in the order in which they finished."""
    finished = []
    while True:
        for pull in scheduler.admit(0.0):
            scheduler.finish_fetch(pull, 0, 0.0)
        moves = scheduler.tiers.new_moves()
        for move in moves:
            scheduler.finish_move(move, 0.0)
        if step := scheduler.schedule(0.0):
            finished += scheduler.complete(step, 0.0)
        elif not moves:
            return finished


def served(scheduler, *arguments, **options):
    request = new_request(*arguments, **options)
    scheduler.submit(request, 0.0)
    drain(scheduler)
    return request


def prompt(blocks, **told):
    return Prompt(chain(blocks), 100 * len(blocks), **told)


def new_router(
    roles, mechanism="kvcache-centric", policy="kv-aware", capacity_tokens=10**6, host_tokens=0, threshold=200, **flags
):
    """Workers are named by their letter in `roles` and their place, such as P0 and D1."""
    kinds = {"P": Role.PREFILL, "D": Role.DECODE, "X": Role.DIRECT}
    specs = [
        WorkerSpec(f"{letter}{index}", kinds[letter], capacity_tokens, host_capacity_tokens=host_tokens)
        for index, letter in enumerate(roles)
    ]
    settings = RoutingSettings(policy=policy, kvcache_direct_max_uncached_tokens=threshold, **flags)
    return Router(specs, settings.resolved(Mechanism(mechanism)).config())


def reserved(router, blocks, session, now_s=0.0, target=None, **told):
    turn = router.identify(prompt(blocks, **told), session, now_s, Needs(target=target))
    router.reserve(turn, now_s)
    return turn


def serve(router, blocks, session, output_tokens=0, now_s=0.0, cached_tokens=None, **told):
    turn = reserved(router, blocks, session, now_s, **told)
    route = turn.route
    router.note_first_token(turn, now_s, is_timed=False)
    router.release(turn, Outcome.OK, now_s, Usage(None, output_tokens, cached_tokens))
    router.finish(turn, now_s)
    return route


def is_idle(router):
    in_flight = attrgetter("requests", "context_tokens", "awaited_requests", "awaited_tokens", "queued_prefill_tokens")
    return not any(any(in_flight(load)) for load in router.loads.values())
