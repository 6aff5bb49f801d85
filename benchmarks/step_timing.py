"""Timing a server's steps from outside, as an HTTP client sees them. Servers that share a card take turns."""

import asyncio
import random
import statistics
import time

import msgspec

from warmturn.measure.client import COMPLETIONS_PATH

ROUNDS = 3
SHORT_ANSWER, LONG_ANSWER = 32, 160


def new_prompt(tokens):
    return random.choices(range(1000, 40_000), k=tokens)


async def generate(client, url, prompt, max_tokens=1, **fields):
    body = {"prompt": prompt, "max_tokens": max_tokens, "temperature": 0, "ignore_eos": True}
    streamed = {"stream": True, "stream_options": {"include_usage": True}}
    exchange = await client.generate(url + COMPLETIONS_PATH, msgspec.json.encode(body | streamed | fields))
    assert exchange.error is None, exchange.error
    return exchange


async def decode_step_s(client, url, prompts):
    """What longer answers add, so that the batch's start and end do not count."""

    async def batch_s(max_tokens):
        started_s = time.perf_counter()
        await asyncio.gather(*(generate(client, url, prompt, max_tokens) for prompt in prompts))
        return time.perf_counter() - started_s

    short_s = await batch_s(SHORT_ANSWER)
    return (await batch_s(LONG_ANSWER) - short_s) / (LONG_ANSWER - SHORT_ANSWER)


async def decode_steps_s(client, urls, batch, context):
    """For each server, over tokens whose contexts average `context`."""
    prompts = [new_prompt(context - (SHORT_ANSWER + LONG_ANSWER) // 2) for _ in range(batch)]
    return await medians(urls, lambda url: decode_step_s(client, url, prompts))


async def medians(cases, measure):
    """In rounds, so that a card whose speed drifts favours none. The first round warms up."""
    rounds = [[await measure(case) for case in cases] for _ in range(ROUNDS + 1)]
    return [statistics.median(times_s) for times_s in zip(*rounds[1:], strict=True)]
