"""Decode steps and prefills of the built-in worker beside vLLM, on one card. docs/benchmarks.md starts the two.

python benchmarks/worker_steps.py WORKER_URL VLLM_URL
"""

import asyncio
import sys

from step_timing import decode_steps_s, generate, medians, new_prompt

from warmturn.measure.client import Client

# Batch and context.
DECODES = ((1, 512), (8, 512), (32, 512), (64, 512), (1, 32_768))
# Cached and new tokens.
PREFILLS = ((0, 2048), (0, 8192), (0, 32_768), (32_768, 1024))


async def prefills_s(client, urls, cached_tokens, tokens):
    context = new_prompt(cached_tokens)

    async def prefill_s(url):
        return (await generate(client, url, context + new_prompt(tokens))).ttft_s

    return await medians(urls, prefill_s)


def report(name, ours_s, theirs_s):
    print(f"{name:40}{1000 * ours_s:10.2f}{1000 * theirs_s:10.2f}{ours_s / theirs_s:8.3f}", flush=True)


async def main(urls):
    print(f"{'Medians in ms. The target is a ratio of 1':40}{'warmturn':>10}{'vLLM':>10}{'ratio':>8}")
    async with Client() as client:
        for batch, context in DECODES:
            report(
                f"Decode step, batch {batch}, context {context}", *await decode_steps_s(client, urls, batch, context)
            )
        for cached_tokens, tokens in PREFILLS:
            report(f"Prefill of {tokens} after {cached_tokens}", *await prefills_s(client, urls, cached_tokens, tokens))


if __name__ == "__main__":
    asyncio.run(main(sys.argv[1:]))
