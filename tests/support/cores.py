"""Prompts for the cores, which see no tokens: each letter is one block."""

import zlib

import numpy as np

from warmturn.engine.core import Engine, EngineLimits
from warmturn.engine.request import Request

BLOCK = 4


def chain(blocks):
    return np.array([zlib.crc32(blocks[: end + 1].encode()) for end in range(len(blocks))], np.int64)


def new_engine(pages=64, max_step_tokens=64, max_running_requests=8):
    return Engine(EngineLimits(pages, BLOCK, max_step_tokens, max_running_requests))


def new_request(blocks, output=1, **options):
    """Full blocks and one token more. The answer's blocks are all "!"."""
    return Request(chain(blocks + "!" * (output // BLOCK)), len(blocks) * BLOCK + 1, output, **options)


def drain(engine):
    """Run everything to its end, and return the requests in the order in which they finished."""
    finished = []
    while True:
        for pull in engine.admit(0.0):
            engine.finish_pull(pull, 0, 0.0)
        if not (step := engine.schedule(0.0)):
            return finished
        finished += engine.complete(step, 0.0)
